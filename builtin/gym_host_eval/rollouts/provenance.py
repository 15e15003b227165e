"""The setup that produced a rollout, in a comparable form without secrets.

Numbers, booleans and choices are stored verbatim. Other values may contain a key, so they are hashed after any password
is removed. Secret settings are omitted, so that a run resumes with a new key.
"""

import enum
import hashlib
import json
import os
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from gym_host.agents.options import AgentOptions
from gym_host.episodes.sampling import NO_SAMPLING, Sampling, build_sampling
from gym_host.plugins.discovery import normalize_name
from gym_host.plugins.loading import Plugin
from gym_host.runtime.catalog import LoadedEnvironment
from gym_host.runtime.runtime import Runtime, Setup
from gym_host.serialization import encode
from gym_host_eval.redaction.secrets import Secrets, is_secret, strip_passwords
from gym_host_eval.rollouts.fingerprints import get_plugin_digests
from gym_host_eval.rollouts.migrations import FORMER_VALUES, add_setup_defaults, is_former_value

_OPTIONS_BY_AGENT = {
    "simple": ("model", "model_api", "max_steps"),
    "reference": (),
    "remote": ("agent_url",),
    "command": ("agent_command", "agent_bind", "model_proxy"),
}
_MAX_FORMATTED_LENGTH = 200
_RECORDED_VARIABLES = ("GYM_HOST_SANDBOX_BACKEND",)
"""The environment variables that affect rewards without being a plugin's setting. An unset one is omitted."""
SOURCE_KEYS = {
    "sources": "the source",
    "agent_sources": "the source",
    "data_files": "a data file",
    "agent_data_files": "a data file",
}
"""The setup keys that hold digests by plugin name, and what a message calls their subject."""


def describe_setup(runtime: Runtime, loaded: LoadedEnvironment) -> dict[str, Any]:
    """Return the setup that determines an environment's rewards. It excludes connection and concurrency options."""
    agent = describe_agent_setup(runtime.setup.agent)
    settings = _describe_settings(runtime, _get_selected_agents(runtime))
    settings |= {f"agent_{key}": digests for key, digests in _collect_digests(_get_selected_agents(runtime)).items()}
    task_options = describe_task_options(runtime.setup)
    return dict(
        json.loads(encode({**agent, **settings, **task_options, **describe_environment_setup(runtime, loaded)}))
    )


def describe_task_options(setup: Setup) -> dict[str, Any]:
    """Return the options that map rows to tasks. They determine generated ids, so a change would mix task sets."""
    return {"map": dict(setup.columns), **setup.file_options.model_dump(mode="json")}


def describe_environment_setup(runtime: Runtime, loaded: LoadedEnvironment) -> dict[str, Any]:
    limits, environment_settings = runtime.setup.limits, loaded.environment.settings
    tool_plugins = {
        *(plugin for plugin, _ in runtime.plugins.toolsets),
        *runtime.plugins.get_implementers("gym_task_toolsets"),
    }
    fields = type(environment_settings).model_fields if isinstance(environment_settings, BaseModel) else {}
    former_values = {
        f"{loaded.name}.{name}": values
        for name, field in fields.items()
        if (values := get_field_metadata(field, FORMER_VALUES))
    }
    return {
        "sources": {},
        **_collect_environment_digests(runtime, loaded),
        **({FORMER_VALUES: former_values} if former_values else {}),
        **{name: value for name in _RECORDED_VARIABLES if (value := os.environ.get(name))},
        "tool_timeout": limits.tool_timeout,
        "max_calls": limits.max_calls,
        "tool_plugins": sorted(plugin.name for plugin in tool_plugins),
        "toolset": {
            plugin.name: values
            for plugin, options in runtime.toolset_options.items()
            if (values := options.model_dump(exclude_defaults=True))
        },
        "mcp_config": {
            plugin.name: _to_stored_value(plugin.definition) for plugin in tool_plugins if plugin.definition
        },
        "roles": {
            role: {"model": model.model or _to_stored_value(model.url), "api": model.api}
            for role, model in runtime.pool.roles.get_chosen_settings().items()
        },
        **dict(
            _iter_stored_fields(loaded.name, environment_settings)
            if isinstance(environment_settings, BaseModel)
            else ()
        ),
        **_describe_settings(runtime, runtime.plugins.toolsets),
    }


def _collect_environment_digests(runtime: Runtime, loaded: LoadedEnvironment) -> dict[str, dict[str, str]]:
    """Return the digests of the environment's plugin and of each plugin that adds tools to it."""
    task_toolsets = [
        (plugin, type(plugin.namespace)) for plugin in runtime.plugins.get_implementers("gym_task_toolsets")
    ]
    return _collect_digests([*task_toolsets, *runtime.plugins.toolsets, (loaded.plugin, type(loaded.environment))])


def _collect_digests(components: Iterable[tuple[Plugin, type]]) -> dict[str, dict[str, str]]:
    """Return the setup entries `sources` and `data_files`. An empty one is omitted."""
    entries: dict[str, dict[str, str]] = {}
    for plugin, cls in components:
        for key, digest in zip(("sources", "data_files"), get_plugin_digests(plugin, cls), strict=True):
            if digest:
                entries.setdefault(key, {})[plugin.name] = digest
    return entries


def describe_agent_setup(options: AgentOptions) -> dict[str, Any]:
    """Return the options that this agent uses. A plugin's agent may use any."""
    agent = normalize_name(options.agent)
    setup = {
        "agent": agent,
        # A restarted model server often has a new address, so the address counts only without a model name.
        "model": options.model or _to_stored_value(options.model_url),
        "model_api": options.model_api,
        "max_steps": options.max_steps,
        "agent_url": _to_stored_value(options.agent_url),
        "agent_command": _to_stored_value(options.agent_command),
        "agent_bind": _to_stored_value(sorted(set(options.agent_bind)) or None),
        "model_proxy": options.model_proxy,
    }
    names = {
        "agent",
        *_OPTIONS_BY_AGENT.get(agent, setup),
        *(_OPTIONS_BY_AGENT["simple"] if options.model_proxy else ()),
    }
    used = {key: value for key, value in setup.items() if key in names}
    used["token_ids"] = options.token_ids
    # Stored verbatim, since each transcript holds them too.
    sampling = build_sampling(options)
    sampling_fields = {"sampling": dict(sampling.parameters), "system_prompt": sampling.system_prompt}
    return {**used, **(Secrets([options]).redact(sampling_fields) if sampling != NO_SAMPLING else sampling_fields)}


def get_recorded_sampling(setup: Mapping[str, Any]) -> Sampling:
    parameters, prompt = setup.get("sampling"), setup.get("system_prompt")
    return Sampling(parameters if isinstance(parameters, dict) else {}, prompt if isinstance(prompt, str) else None)


def diff_setups(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return both values of each key in which two setups differ. An unset sampling parameter is `None`.

    Any other key that one setup lacks belongs to another release, and is ignored.
    """
    if not first or not second or first == second:
        return {}
    first, second = add_setup_defaults(first), add_setup_defaults(second)
    changes = {key: (first[key], value) for key, value in second.items() if first.get(key, value) != value}
    changes.pop(FORMER_VALUES, None)
    for key, (before, after) in list(changes.items()):
        if is_former_value(second, key, before) or is_former_value(first, key, after):
            del changes[key]
        elif key in SOURCE_KEYS and isinstance(before, dict) and isinstance(after, dict):
            del changes[key]
            changes |= {f"{key}.{name}": digests for name, digests in _compare_sources(before, after)}
    match changes.get("sampling"):
        case (dict(before), dict(after)):
            del changes["sampling"]
            for name in {**before, **after}:
                if (name in before, before.get(name)) != (name in after, after.get(name)):
                    changes[f"sampling.{name}"] = (before.get(name), after.get(name))
    return changes


def _compare_sources(first: Mapping[str, Any], second: Mapping[str, Any]) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """Yield each plugin of `second` whose digest replaces one of `first`. Renaming a plugin changes nothing."""
    if removed := [digest for digest in first.values() if digest not in second.values()]:
        for name, digest in second.items():
            if digest not in first.values():
                yield name, (first.get(name, removed[0]), digest)


def is_stored_plainly(value: Any) -> bool:
    """Return whether `value`, from a setup, is the setting itself and not its hash."""
    return not (isinstance(value, str) and value.startswith("sha256:"))


def get_field_metadata(field: FieldInfo, name: str) -> Any:
    return field.json_schema_extra.get(name) if isinstance(field.json_schema_extra, dict) else None


def format_value(value: Any) -> str:
    """Format a setup's value for a message, truncated to `_MAX_FORMATTED_LENGTH`."""
    text = json.dumps(value, ensure_ascii=False)
    return (
        text if len(text) <= _MAX_FORMATTED_LENGTH else f"{text[:_MAX_FORMATTED_LENGTH]}... ({len(text):,} characters)"
    )


def collect_secrets(runtime: Runtime) -> Secrets:
    """Return the secrets of the settings that are in use."""
    plugin_models = _build_settings_models(runtime, [*runtime.plugins.toolsets, *_get_selected_agents(runtime)])
    environment_settings = [loaded.environment.settings for loaded in runtime.catalog]
    return Secrets(
        [
            runtime.setup.agent,
            {"api_key": runtime.setup.agent.get_model_key()},  # its variable may have any name
            *runtime.pool.roles.settings.values(),
            *environment_settings,
            *(model for _, model in plugin_models),
        ]
    )


def _get_selected_agents(runtime: Runtime) -> list[tuple[Plugin, type]]:
    agent_name = normalize_name(runtime.setup.agent.agent)
    return [(plugin, cls) for plugin, cls in runtime.plugins.agents if normalize_name(cls.name) == agent_name]


def _build_settings_models(
    runtime: Runtime, components: Iterable[tuple[Plugin, type]]
) -> Iterator[tuple[str, BaseModel]]:
    models = ((plugin.name, runtime.settings.build(plugin, cls)) for plugin, cls in components)
    return ((owner, model) for owner, model in models if model is not None)


def _describe_settings(runtime: Runtime, components: Iterable[tuple[Plugin, type]]) -> dict[str, Any]:
    return {
        key: value
        for owner, model in _build_settings_models(runtime, components)
        for key, value in _iter_stored_fields(owner, model)
    }


def _iter_stored_fields(prefix: str, model: BaseModel) -> Iterator[tuple[str, Any]]:
    for name, field in type(model).model_fields.items():
        key, value = f"{prefix}.{name}", getattr(model, name)
        choices = [typing.get_origin(kind) for kind in (field.annotation, *typing.get_args(field.annotation))]
        is_address_of_named_model = name.endswith("model_url") and getattr(model, name.removesuffix("_url"), None)
        if is_secret(name, value) or field.exclude or is_address_of_named_model:
            continue
        if isinstance(value, BaseModel):
            yield from _iter_stored_fields(key, value)
        elif field.default_factory is not None and name not in model.model_fields_set:
            yield key, "default"  # a generated default, such as a temporary directory, may vary
        elif isinstance(value, enum.Enum) or (Literal in choices and str not in typing.get_args(field.annotation)):
            yield key, to_jsonable_python(value, fallback=str)
        else:
            yield key, _to_stored_value(value)


def _to_stored_value(value: Any) -> Any:
    if value is None or isinstance(value, int) or (isinstance(value, float) and abs(value) < float("inf")):
        return value
    text = json.dumps(_strip_secrets(value), sort_keys=True)
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _strip_secrets(value: Any) -> Any:
    if isinstance(value, str):
        return strip_passwords(value)
    if isinstance(value, Mapping):
        return {str(key): _strip_secrets(item) for key, item in value.items() if not is_secret(key, item)}
    if isinstance(value, set | frozenset):
        return sorted(map(_strip_secrets, value), key=repr)
    if isinstance(value, list | tuple):
        return [_strip_secrets(item) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    return _strip_secrets(to_jsonable_python(value, fallback=lambda other: type(other).__name__))
