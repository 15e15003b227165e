"""Restores unset options from a rollouts file, since their defaults may have changed."""

import typing
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gym_host.models.settings import ModelApi
from gym_host.plugins.settings import PluginSettings
from gym_host.runtime.runtime import Runtime, Setup
from gym_host_eval.rollouts.provenance import get_field_metadata, is_stored_plainly
from gym_host_eval.rollouts.reader import read_lines, wrap_read_errors
from gym_host_eval.rollouts.runs import get_setup


def apply_recorded_model_api(setup: Setup, path: Path) -> Setup:
    """Return `setup` with the `model_api` of the file to resume, unless `--model-api` is given."""
    with wrap_read_errors(path):
        if "model_api" in setup.agent.model_fields_set or not path.is_file():
            return setup
        model_api = None
        with path.open("rb") as file:
            for line in read_lines(file, path):
                if line.rollout is not None:
                    model_api = get_setup(line.rollout).get("model_api")
                    if "failure" not in line.rollout:  # a failure may remain from an earlier setup
                        break
    if model_api not in typing.get_args(ModelApi):
        return setup
    return replace(setup, agent=setup.agent.model_copy(update={"model_api": model_api}))


def apply_recorded_limits(setup: Setup, recorded: Mapping[str, Any]) -> Setup:
    """Return `setup` with the recorded tool limits in place of the unset ones."""
    unset = {"tool_timeout", "max_calls"} - setup.limits.model_fields_set
    values = {name: value for name in unset if isinstance(value := recorded.get(name), int | float) and value > 0}
    return replace(setup, limits=setup.limits.model_copy(update=values))


def apply_recorded_settings(runtime: Runtime, recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Give the unset plugin settings their `recorded` values, before start-up. Return those that changed."""
    models = [(loaded.name, loaded.environment.settings) for loaded in runtime.catalog]
    models += [(plugin.name, runtime.settings.build(plugin, cls)) for plugin, cls in runtime.plugins.toolsets]
    values = dict(pair for name, model in models for pair in _find_recorded_values(name, name, model, recorded))
    if values:
        runtime.settings = PluginSettings(runtime.plugins, {**runtime.setup.settings, **values})
        for loaded in runtime.catalog:
            loaded.environment.settings = runtime.settings.build(loaded.plugin, type(loaded.environment))
    return values


def _find_recorded_values(
    prefix: str, option_prefix: str, model: Any, recorded: Mapping[str, Any], *, is_parent_set: bool = True
) -> Iterator[tuple[str, Any]]:
    """Yield the `--set` key and the recorded value of each field of `model` that is unset and was different."""
    if not isinstance(model, BaseModel):
        return
    for name, field in type(model).model_fields.items():
        key, option, value = f"{prefix}.{name}", f"{option_prefix}.{field.alias or name}", getattr(model, name)
        is_set = is_parent_set and name in model.model_fields_set
        if isinstance(value, BaseModel):
            yield from _find_recorded_values(key, option, value, recorded, is_parent_set=is_set)
        elif key in recorded and not (is_set or field.exclude or get_field_metadata(field, "grants_access")):
            is_new_default = field.default_factory is not None and recorded[key] == "default"
            current = model.model_dump(mode="json", include={name}, by_alias=False, fallback=str).get(name)
            if is_stored_plainly(recorded[key]) and not is_new_default and recorded[key] != current:
                yield option, recorded[key]
