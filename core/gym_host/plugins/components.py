"""Finding and validating the classes that a plugin provides: environments, toolsets and agents."""

import inspect
import re
from typing import Any

from gym_host.agents.base import BaseAgent
from gym_host.episodes.environment import BaseEnvironmentServer
from gym_host.episodes.function_form import FunctionEnvironment
from gym_host.errors import ConfigurationError
from gym_host.tools.specs import EpisodeToolset
from gym_host.tools.typed import get_class_specs

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


def find_function_environments(namespace: object, *, has_hooks: bool) -> list[type]:
    """Return a module's `@environment`s. Imported ones count only if its package defines none and it has no hooks."""
    values = getattr(namespace, "__dict__", {}).values()
    classes = list({cls: None for cls in values if isinstance(cls, type) and issubclass(cls, FunctionEnvironment)})
    package = getattr(namespace, "__name__", "").partition(".")[0]
    found = [cls for cls in classes if cls.__module__.partition(".")[0] == package] or ([] if has_hooks else classes)
    # A subclass that adds metrics or a lifespan replaces its base.
    return [cls for cls in found if not any(sub in found and sub.name == cls.name for sub in cls.__subclasses__())]


def check_component(hook: str, cls: Any) -> None:
    """Raise `ConfigurationError` unless `cls` is a valid result of `hook`."""
    if not isinstance(cls, type):
        raise ConfigurationError(f"{hook} must return a list of classes, not of {type(cls).__name__}.")
    if inspect.isabstract(cls):
        missing = ", ".join(sorted(cls.__abstractmethods__))  # type: ignore[attr-defined]
        raise ConfigurationError(f"{cls.__name__} must define {missing}.")
    if hook == "gym_toolsets":
        if not issubclass(cls, EpisodeToolset):
            get_class_specs(cls)
        return
    base, methods = (BaseAgent, ["respond"]) if hook == "gym_agents" else (BaseEnvironmentServer, ["run", "solve"])
    if not issubclass(cls, base):
        raise ConfigurationError(f"{cls.__name__}, from {hook}, must subclass {base.__name__}.")
    if not isinstance(name := getattr(cls, "name", None), str) or not _NAME.fullmatch(name):
        raise ConfigurationError(f"{cls.__name__} needs a name of letters, digits, '_', '.' and '-'.")
    for method in methods:
        if not inspect.iscoroutinefunction(inspect.unwrap(getattr(cls, method))):
            raise ConfigurationError(f"{cls.__name__}.{method} must be written with async def.")
