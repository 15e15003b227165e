"""Assigning `--set KEY=VALUE` to the `Settings` models of plugins."""

import contextlib
import json
import typing
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from gym_host.errors import ConfigurationError, describe_invalid, suggest
from gym_host.plugins.discovery import find_sibling_plugins, normalize_name
from gym_host.plugins.loading import Plugin
from gym_host.plugins.manager import PluginManager


class PluginSettings:
    """Assigns each setting to the one plugin that declares it."""

    def __init__(self, plugins: PluginManager, settings: Mapping[str, Any]) -> None:
        self._values: dict[Plugin, dict[str, Any]] = {plugin: {} for plugin in plugins.plugins}
        self._nested: dict[Plugin, dict[tuple[str, ...], Any]] = {plugin: {} for plugin in plugins.plugins}
        self._keys: dict[Plugin, set[str]] = {plugin: set() for plugin in plugins.plugins}
        self._names = {plugin: {plugin.name} for plugin in plugins.plugins}
        for plugin, component in (*plugins.environments, *plugins.toolsets, *plugins.agents):
            self._keys[plugin].update(_get_setting_keys(model) if (model := _get_settings_model(component)) else ())
        for plugin, environment in plugins.environments:
            self._names[plugin].add(normalize_name(environment.name))
        for key, value in settings.items():
            if isinstance(value, Mapping) and self._find_plugins_by_name(key) and not self._find_plugins_with_key(key):
                for inner, inner_value in value.items():
                    self._assign_setting(f"{key}.{inner}", inner_value)
            else:
                self._assign_setting(key, value)

    def build(self, plugin: Plugin, component: type) -> BaseModel | None:
        """Return the validated settings of one of the plugin's environments, toolsets or agents."""
        model = _get_settings_model(component)
        if model is None:
            return None
        values = {key: value for key, value in self._values[plugin].items() if key in _get_setting_keys(model)}
        for path, value in self._nested[plugin].items():
            if path[0] in _get_setting_keys(model):
                values = _set_nested_value(values, model, path, value, ".".join(path))
        try:
            return _validate_settings(model, values)
        except ValidationError as error:
            raise ConfigurationError(
                f"the settings of {plugin.label} are wrong: {describe_invalid(error)}; use --set KEY=VALUE."
            ) from None

    def _assign_setting(self, full_key: str, value: Any) -> None:
        """`full_key` is `[NAME.]KEY[.NESTED...]`, where an environment name may contain dots."""
        parts = full_key.split(".")
        length = next(
            (length for length in range(len(parts) - 1, 0, -1) if self._find_plugins_by_name(".".join(parts[:length]))),
            0,
        )
        named, key, path = (
            self._find_plugins_by_name(".".join(parts[:length])),
            parts[length].replace("-", "_"),
            parts[length + 1 :],
        )
        candidates = [plugin for plugin in self._find_plugins_with_key(key) if plugin in named or not length]
        if not candidates:
            known = {key for plugin in (named or self._keys) for key in self._keys[plugin]}
            if path and not length:
                hint = suggest(parts[0], {*known, *(plugin.name for plugin, keys in self._keys.items() if keys)})
                raise ConfigurationError(f"the setting {full_key!r} names no enabled plugin or setting; {hint}")
            hint = suggest(key, known)
            if others := find_sibling_plugins([plugin.name for plugin in self._keys]):
                hint += f" If it is a setting of {' or '.join(others)}, enable that with --plugin."
            raise ConfigurationError(f"there is no setting {full_key!r}; {hint}")
        if len(candidates) > 1:
            choices = " or ".join(f"{plugin.name}.{full_key}" for plugin in candidates)
            raise ConfigurationError(f"several plugins have the setting {key!r}; write {choices}.")
        if path:
            self._nested[candidates[0]][key, *path] = value
        else:
            self._values[candidates[0]][key] = value

    def _find_plugins_with_key(self, key: str) -> list[Plugin]:
        return [plugin for plugin, keys in self._keys.items() if key in keys]

    def _find_plugins_by_name(self, name: str) -> list[Plugin]:
        return [plugin for plugin, names in self._names.items() if normalize_name(name) in names]


def _get_settings_model(component: type) -> type[BaseModel] | None:
    model = getattr(component, "Settings", None)
    if model is not None and not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise ConfigurationError(f"{component.__name__}.Settings must be a Pydantic model.")
    return model


def _get_setting_keys(model: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]


def _set_nested_value(table: Any, kind: Any, path: tuple[str, ...], value: Any, label: str) -> Any:
    """Return a copy of `table`, of type `kind`, with `value` at `path`. Sibling fields keep their defaults."""
    if not path:
        return value
    if isinstance(table, str):
        with contextlib.suppress(ValueError):
            table = json.loads(table)
    if isinstance(table, BaseModel):
        table = {field.alias or name: getattr(table, name) for name, field in _get_set_fields(table)}
    if not isinstance(table, Mapping | None):
        raise ConfigurationError(f"there is no setting {label!r}, since its parent is not a table.")
    table, key, kinds = dict(table or {}), path[0], (kind, *typing.get_args(kind))
    model = next(
        (candidate for candidate in kinds if isinstance(candidate, type) and issubclass(candidate, BaseModel)), None
    )
    if model is None or typing.get_origin(kind) in (dict, Mapping):
        return {**table, key: _set_nested_value(table.get(key), kinds[-1], path[1:], value, label)}
    fields = dict(zip(_get_setting_keys(model), model.model_fields.values(), strict=True))
    if (field := fields.get(key := key.replace("-", "_"))) is None:
        if model.model_config.get("extra") != "allow":
            raise ConfigurationError(f"there is no setting {label!r}; {suggest(key, fields)}")
        return {**table, key: _set_nested_value(table.get(key), None, path[1:], value, label)}
    is_known = key in table or field.is_required() or not path[1:]
    inner = table.get(key) if is_known else field.get_default(call_default_factory=True, validated_data={})
    return {**table, key: _set_nested_value(inner, field.annotation, path[1:], value, label)}


def _get_set_fields(model: BaseModel) -> list[tuple[str, FieldInfo]]:
    return [(name, field) for name, field in type(model).model_fields.items() if name in model.model_fields_set]


def _validate_settings(model: type[BaseModel], values: dict[str, Any]) -> BaseModel:
    """Validate `values`, parsing a string as JSON only if its field rejects the string."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        for problem in error.errors():
            values = _parse_json_at(values, problem["loc"])
        return model.model_validate(values)


def _parse_json_at(value: Any, location: tuple[int | str, ...]) -> Any:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    elif isinstance(value, Mapping) and location and location[0] in value:
        return {**value, location[0]: _parse_json_at(value[location[0]], location[1:])}
    return value
