"""Settings with the value `"auto"`, which an environment resolves from all the tasks of its source."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from gym_host.episodes.environment import AnyEnvironment, BaseEnvironmentServer
from gym_host.episodes.tasks import Task
from gym_host.errors import ConfigurationError, describe_invalid

AUTO = "auto"


def get_auto_settings(environment: AnyEnvironment) -> list[str]:
    """Return the names of the settings that `environment.resolve_settings()` has yet to resolve."""
    has_resolver = type(environment).resolve_settings is not BaseEnvironmentServer.resolve_settings
    if not has_resolver or not isinstance(environment.settings, BaseModel):
        return []
    return [name for name, value in environment.settings if isinstance(value, str) and value == AUTO]


def resolve_auto_settings(environment: AnyEnvironment, tasks: Iterable[Task]) -> dict[str, Any]:
    """Apply what `resolve_settings(tasks)` returns, and return the settings that changed."""
    names = get_auto_settings(environment)
    values = environment.resolve_settings(tasks)
    if not isinstance(values, Mapping):
        raise ConfigurationError(f"resolve_settings() must return a mapping, not {type(values).__name__}.")
    for name, value in values.items():
        if name not in names and getattr(environment.settings, name, AUTO) != value:
            raise ConfigurationError(f"resolve_settings() returned {name}={value!r}, but {name} is not set to auto.")
    resolved = {name: values[name] for name in names if values.get(name, AUTO) != AUTO}
    _update_settings(environment, resolved)
    return resolved


def restore_auto_settings(environment: AnyEnvironment, recorded_setup: Mapping[str, Any]) -> None:
    """Give each `"auto"` setting the value in `recorded_setup`, a rollout's `run.setup`."""
    values = {name: recorded_setup.get(f"{environment.name}.{name}", AUTO) for name in get_auto_settings(environment)}
    for name, value in values.items():
        if isinstance(value, str) and value.startswith("sha256:"):
            raise ConfigurationError(
                f"the rollouts record only a hash of {environment.name}.{name}; give --tasks or --set {name}=VALUE."
            )
    _update_settings(environment, values)


def _update_settings(environment: AnyEnvironment, values: Mapping[str, Any]) -> None:
    if not values:
        return
    settings = environment.settings.model_copy()
    try:
        for name, value in values.items():
            settings.__pydantic_validator__.validate_assignment(settings, name, value)
    except ValidationError as error:
        raise ConfigurationError(
            f"a resolved setting of environment {environment.name!r} is invalid: {describe_invalid(error)}."
        ) from None
    environment.settings = settings
