"""Reading `--toolset NAME.FIELD=VALUE` and `[toolset.NAME]`, and checking the names in them."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from gym_host.errors import ConfigurationError, describe_invalid, suggest
from gym_host.plugins.discovery import normalize_name
from gym_host.plugins.loading import Plugin
from gym_host.plugins.manager import PluginManager
from gym_host.tools.configured import ToolsetOptions, matches_any

_GLOB_CHARACTER = re.compile(r"[*?\[]")


def read_toolset_options(plugins: PluginManager, table: Mapping[str, Any]) -> dict[Plugin, ToolsetOptions]:
    """Return the options of each plugin that provides a toolset. The keys of `table` are `NAME` or `NAME.FIELD`."""
    providers = [*(plugin for plugin, _ in plugins.toolsets), *plugins.get_implementers("gym_task_toolsets")]
    values: dict[str, dict[str, Any]] = {normalize_name(plugin.name): {} for plugin in providers}
    for plugin in providers:
        if plugin.definition and any(
            other is not plugin and normalize_name(other.name) == normalize_name(plugin.name) for other in providers
        ):
            raise ConfigurationError(f"{plugin.label} has the name of another toolset; rename it.")
    for name, field, value in _iter_fields(table):
        if (fields := values.get(normalize_name(name))) is None:
            raise ConfigurationError(_describe_unknown_toolset(name, plugins, values))
        if field not in ToolsetOptions.model_fields:
            hint = suggest(field, ToolsetOptions.model_fields)
            raise ConfigurationError(f"--toolset {name} has no field {field!r}; {hint}")
        fields[field] = value
    environments = [normalize_name(cls.name) for _, cls in plugins.environments]
    options = {name: _validate_options(name, fields, environments) for name, fields in values.items()}
    return {plugin: options[normalize_name(plugin.name)] for plugin in providers}


def is_served_in(options: ToolsetOptions, environment: str) -> bool:
    patterns = options.environments
    return patterns is None or matches_any(normalize_name(environment), map(normalize_name, patterns))


def check_selected_tools(plugin: Plugin, options: ToolsetOptions, tools: Collection[str]) -> None:
    """Reject a name that is not in `tools`, since a misspelt `exclude` would serve the tool."""
    for field, patterns in (("include", options.include or ()), ("exclude", options.exclude)):
        for pattern in patterns:
            is_optional = field == "exclude" and _GLOB_CHARACTER.search(pattern)
            if not is_optional and not any(matches_any(tool, [pattern]) for tool in tools):
                raise ConfigurationError(
                    f"--toolset {plugin.name}.{field} names {pattern!r}, which is no tool of {plugin.label}; "
                    + suggest(pattern, tools)
                )


def _iter_fields(table: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    for key, value in table.items():
        name, _, field = key.rpartition(".")
        if isinstance(value, Mapping):
            yield from ((key, inner_field, inner_value) for inner_field, inner_value in value.items())
        elif name:
            yield name, field, value
        else:
            raise ConfigurationError(f"--toolset {key} lacks a name or a field; write --toolset NAME.FIELD=VALUE.")


def _describe_unknown_toolset(name: str, plugins: PluginManager, known: Collection[str]) -> str:
    if any(normalize_name(name) in (plugin.name, normalize_name(cls.name)) for plugin, cls in plugins.environments):
        return (
            f"--toolset cannot change the tools of the environment {name!r}, since its grader depends on them; "
            f"configure a toolset that is added to it: {suggest('', known)}"
        )
    return f"--toolset names {name!r}, which is no enabled toolset; {suggest(name, known)}"


def _validate_options(name: str, fields: Mapping[str, Any], environments: Collection[str]) -> ToolsetOptions:
    try:
        options = ToolsetOptions.model_validate(fields)
    except ValidationError as error:
        raise ConfigurationError(f"--toolset {name} is wrong: {describe_invalid(error)}.") from None
    for pattern in options.environments or ():
        if not any(matches_any(environment, [normalize_name(pattern)]) for environment in environments):
            raise ConfigurationError(
                f"--toolset {name}.environments names {pattern!r}, which is not served; "
                + suggest(pattern, environments)
            )
    return options
