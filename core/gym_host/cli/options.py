"""Flags generated from settings models, so that each setting is declared once.

A flag overrides its `GYM_HOST_*` variable, which overrides the `--config` file.
"""

import functools
import inspect
import os
import re
import tomllib
import typing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from gym_host.agents.options import AgentOptions
from gym_host.datasets.selection_options import SelectionOptions
from gym_host.datasets.task_file_options import TaskFileOptions
from gym_host.declarations import get_command_hooks
from gym_host.distribution import OPTIONAL_GROUP, get_builtin_entry_points
from gym_host.errors import ConfigurationError, suggest
from gym_host.file_arguments import get_argument_path
from gym_host.limits import Limits, Options
from gym_host.models.roles import get_key_variable, iter_role_fields
from gym_host.paths import expand_path
from gym_host.plugins.options import PluginOptions
from gym_host.runtime.runtime import Setup
from gym_host.server.options import ServerOptions

_METAVARS = {
    int: "N",
    float: "NUMBER",
    "rate": "FRACTION",
    "timeout": "SECONDS",
    "agent": "NAME",
    "model": "NAME",
    "by": "FIELD",
}
_OPTIONAL_PLUGINS = " or ".join(", ".join(get_builtin_entry_points(OPTIONAL_GROUP)).rsplit(", ", 1)) or "none"
_PLUGIN_OPTIONS = {
    "plugin": (list[str], "NAME", "A plugin to enable: its name, or the path of a .py file. Repeatable."),
    "tasks": (list[str], "[NAME=]FILE", "Tasks in place of the plugin's: JSON Lines, JSON, CSV, TSV or Parquet."),
    "map": (list[str], "FIELD=COLUMN", "Fill a field from a column, or from a template such as '{a} {b}'. Repeatable."),
    "set": (list[str], "[NAME.]KEY=VALUE", "One of a plugin's settings. Repeatable."),
    "role": (list[str], "ROLE.FIELD=VALUE", "A model that the environment needs, as in judge.model=NAME. Repeatable."),
    "toolset": (list[str], "NAME.FIELD=VALUE", "A toolset's prefix, include, exclude or environments. Repeatable."),
    "disable": (list[str], "NAME", f"Leave out a built-in plugin: {_OPTIONAL_PLUGINS}. Repeatable."),
    "config": (Path, "FILE.toml", "A file of these options; flags and variables win over it."),
}
# One file serves several commands, so each accepts the other commands' keys.
_SHARED_KEYS = {"plugin", "tasks", "map", "set", "role", "toolset", "disable"}.union(
    PluginOptions.model_fields,
    *(model.model_fields for model in (AgentOptions, Limits, ServerOptions, SelectionOptions, TaskFileOptions)),
)


def with_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Expand the command's parameters of type `Setup`, or of an `Options` model, into flags."""
    hints = typing.get_type_hints(command, include_extras=True)
    groups = {name: hint for name, hint in hints.items() if isinstance(hint, type) and issubclass(hint, Options)}
    setup_name = next((name for name, hint in hints.items() if hint is Setup), None)
    plain_parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY, annotation=hints[name])
        for name, parameter in inspect.signature(command).parameters.items()
        if name not in groups and name != setup_name
    ]
    models: list[type[Options]] = [*groups.values()]
    if setup_name:
        models = [PluginOptions, TaskFileOptions, AgentOptions, *models, Limits]
    flags = [_build_plugin_flag(name) for name in (_PLUGIN_OPTIONS if setup_name else ("config",))]
    flags += [
        _build_flag(name, model.model_fields[name], part)
        for model in models
        for part, name in _iter_declared_fields(model)
    ]
    config_keys = {name for model in models for name in model.model_fields}

    @functools.wraps(command)
    def run(**flag_values: Any) -> Any:
        config = parse_config(read_toml(path), path, config_keys) if (path := flag_values["config"]) else {}
        arguments = {parameter.name: flag_values[parameter.name] for parameter in plain_parameters}
        arguments.update({name: _build_options(model, flag_values, config) for name, model in groups.items()})
        if setup_name:
            arguments[setup_name] = _build_setup(flag_values, config)
        return command(**arguments)

    parameters = [*plain_parameters, *flags]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def build_from_config(config: dict[str, Any], models: Sequence[type[Options]]) -> tuple[Setup, list[Any]]:
    """Return the `Setup` and an instance of each of `models`. A variable applies only to a key that `config` lacks."""
    fields = (name for model in models for name in model.model_fields)
    variables: dict[str, Any] = {
        name: os.environ.get(f"GYM_HOST_{name.upper()}") or None for name in _SHARED_KEYS.union(fields) - config.keys()
    }
    return _build_setup(variables, config), [_build_options(model, variables, config) for model in models]


def _iter_declared_fields(model: type[Options]) -> Iterator[tuple[type[Options], str]]:
    """Yield each field with its declaring class, whose docstring is the field's heading in `--help`."""
    parts = (part for part in model.__mro__ if issubclass(part, Options))
    return ((part, name) for part in parts for name in inspect.get_annotations(part) if name in model.model_fields)


def _get_flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def _build_parameter(name: str, kind: Any, option: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _build_plugin_flag(name: str) -> inspect.Parameter:
    kind, metavar, text = _PLUGIN_OPTIONS[name]
    variable = "GYM_HOST_CONFIG" if name == "config" else None  # _get_repeated_values reads the others
    option = typer.Option(
        _get_flag_name(name), metavar=metavar, help=text, envvar=variable, show_envvar=False, rich_help_panel="Plugins"
    )
    return _build_parameter(name, kind, option)


def _build_flag(name: str, field: FieldInfo, model: type[Options]) -> inspect.Parameter:
    kind: Any = field.annotation
    is_repeatable = kind == list[str]  # its variable is read in _get_repeated_values
    option = typer.Option(
        _get_flag_name(name),
        metavar=None if kind is bool else _get_metavar(name, field),
        help=f"{field.description} Default: {field.default}." if field.default else field.description,
        envvar=None if is_repeatable else f"GYM_HOST_{name.upper()}",
        show_envvar=False,
        show_default=False,
        rich_help_panel=model.__doc__,
    )
    return _build_parameter(name, kind if kind is bool or is_repeatable else str, option)


def _get_metavar(name: str, field: FieldInfo) -> str:
    if isinstance(field.json_schema_extra, dict):
        return str(field.json_schema_extra["metavar"])
    kinds, word = (field.annotation, *typing.get_args(field.annotation)), name.rpartition("_")[2]
    choices = (choice for kind in kinds if typing.get_origin(kind) is Literal for choice in typing.get_args(kind))
    return "|".join(choices) or next((_METAVARS[key] for key in (word, *kinds[:2]) if key in _METAVARS), word.upper())


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigurationError(f"cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigurationError(f"{path} is not valid UTF-8 TOML: {error}.") from None


def parse_config(table: dict[str, Any], path: Path, known_keys: set[str]) -> dict[str, Any]:
    """Check the keys of `table`, from the file at `path`, and resolve its paths against that file's directory."""
    config = {key.replace("-", "_"): value for key, value in table.items()}
    known_keys = known_keys | _SHARED_KEYS
    if config.keys() - known_keys:  # only on demand, since the hook imports the commands' modules
        known_keys = known_keys.union(*get_command_hooks().gym_config_keys())
    for key in config.keys() - known_keys:
        raise ConfigurationError(f"{path} has the unknown key {key!r}; {suggest(key, known_keys)}")
    disable = config.get("disable", [])
    config["disable"] = [str(name) for name in (disable if isinstance(disable, list) else [disable])]
    for key in config.keys() & {"system_prompt", "task_id"}:
        config[key] = _resolve_file_arguments(path, config[key])
    for key, field in (AgentOptions.model_fields | PluginOptions.model_fields).items():
        is_path_list = field.annotation == list[str] and _get_metavar(key, field) in ("PATH", "FILE")
        if is_path_list and (value := config.get(key)):
            files = value if isinstance(value, list) else [value]
            config[key] = [
                _resolve_config_path(path, file) if file and isinstance(file, str) else file for file in files
            ]
    for key, example in (
        ("map", 'map.prompt = "question"'),
        ("role", 'role.judge.model = "NAME"'),
        ("toolset", 'toolset.NAME.prefix = "a_"'),
    ):
        if not isinstance(config.get(key, {}), dict):
            raise ConfigurationError(f"in {path}, {key} must be a table, such as {example}.")
    match config.get("plugin", []), config.get("tasks", {}), config.get("set", {}):
        case (str() | list()) as plugins, (str() | dict()) as tasks, dict():
            # Paths are relative to the config file.
            names = map(str, [plugins] if isinstance(plugins, str) else plugins)
            task_files = {"": tasks} if isinstance(tasks, str) else tasks
            config["plugin"] = [_resolve_config_path(path, name) if name.endswith(".py") else name for name in names]
            config["tasks"] = {name: _resolve_config_path(path, str(file)) for name, file in task_files.items()}
            return config
    raise ConfigurationError(f"in {path}, plugin must be a list, tasks a file name or a table, and set a table.")


def _resolve_config_path(config: Path, file: str) -> str:
    return str(config.parent / expand_path(file))


def _resolve_file_arguments(config: Path, value: Any) -> Any:
    if isinstance(value, list):
        return [_resolve_file_arguments(config, element) for element in value]
    return config.parent / file if (file := get_argument_path(value)) else value


def _build_options(model: type[Options], flag_values: dict[str, Any], config: dict[str, Any]) -> Any:
    values = {name: config[name] for name in model.model_fields if name in config}
    for name, field in model.model_fields.items():
        if (
            value := _get_repeated_values(name, flag_values) or None
            if field.annotation == list[str]
            else flag_values.get(name)
        ) is not None:
            values[name] = value
    if "port" in values and str(values["port"]).startswith("tcp://"):
        del values["port"]  # Kubernetes sets GYM_HOST_PORT to this for a service named gym-host
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        flag = f"{_get_flag_name(str(problem['loc'][0]))} is wrong: " if problem["loc"] else ""
        raise ConfigurationError(f"{flag}{problem['msg'].removeprefix('Value error, ')}.") from None


def _get_repeated_values(name: str, flag_values: dict[str, Any]) -> list[str]:
    """Return a repeatable flag's values. Newlines separate them in its variable, as do commas for plugin names."""
    if name not in flag_values:
        return []
    if isinstance(values := flag_values[name], list) and values:
        return values
    variable = os.environ.get(f"GYM_HOST_{name.upper()}", "")
    return [part for part in re.split(r"[\n,]" if name in ("plugin", "disable") else "\n", variable) if part]


def _parse_assignments(name: str, flag_values: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Return the config table `name`, overridden by the flag's `KEY=VALUE` pairs."""
    values: dict[str, str] = {}
    for assignment in _get_repeated_values(name, flag_values):
        key, equals, value = assignment.partition("=")
        if not equals:
            form = _PLUGIN_OPTIONS[name][1].removeprefix("[NAME.]")
            raise ConfigurationError(f"--{name} {assignment} has no value; write --{name} {form}.")
        if values.setdefault(key := key.strip(), value) != value:  # the values may be secrets, so they are not shown
            advice = f"to join columns, write --map '{key}={{A}} {{B}}'" if name == "map" else "give it once"
            raise ConfigurationError(f"--{name} {key} is given twice, with different values; {advice}.")
    return {key: value for key, value in config.get(name, {}).items() if key not in values} | values


def _build_setup(flag_values: dict[str, Any], config: dict[str, Any]) -> Setup:
    roles = _parse_assignments("role", flag_values, config)
    for role, field, _ in iter_role_fields(roles):
        if field in ("api_key", "key"):
            raise ConfigurationError(f"a role's key is never given as an option; set {get_key_variable(role)}.")
    tasks: dict[str, str] = {}
    for source in _get_repeated_values("tasks", flag_values):
        is_named = re.match(r"[^/=]*=", source) and not Path(source).exists()
        name, _, file = source.partition("=") if is_named else ("", "", source)
        if name in tasks:
            raise ConfigurationError("--tasks takes one file for each environment; join the files into one.")
        tasks[name] = file
    return Setup(
        _get_repeated_values("plugin", flag_values) or config.get("plugin", []),
        _parse_assignments("set", flag_values, config),
        tasks or config.get("tasks", {}),
        _build_options(Limits, flag_values, config),
        _build_options(AgentOptions, flag_values, config),
        _get_repeated_values("disable", flag_values) or config.get("disable", []),
        _parse_assignments("map", flag_values, config),
        roles,
        file_options=_build_options(TaskFileOptions, flag_values, config),
        toolset=_parse_assignments("toolset", flag_values, config),
        plugin_options=_build_options(PluginOptions, flag_values, config),
    )
