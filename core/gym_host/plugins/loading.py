"""Importing the requested plugins, and attributing start-up errors to them."""

import logging
import os
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pluggy

from gym_host.distribution import OPTIONAL_GROUP, get_builtin_entry_points
from gym_host.episodes.environment import BaseEnvironmentServer
from gym_host.errors import ConfigurationError, describe, suggest
from gym_host.paths import expand_path
from gym_host.plugins.discovery import (
    find_installed_plugins,
    get_default_entry_points,
    import_file,
    normalize_name,
    select_entry_point,
)
from gym_host.plugins.hookspecs import hookimpl

log = logging.getLogger(__name__)

PluginSource = str | os.PathLike[str] | object
"""An installed plugin's name, the path of a `.py` file, a module or object with hooks, or an environment."""


@dataclass(frozen=True, eq=False)
class Plugin:
    name: str
    namespace: object
    """The module or object that has the hooks."""
    kind: str = "plugin"
    definition: Mapping[str, Any] | None = field(default=None, repr=False)
    """For a plugin that is generated from a flag, the values that a resume compares in place of its source."""

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name!r}"


def load_plugins(
    sources: Iterable[PluginSource], *, defaults: bool = False, disable: Collection[str] = ()
) -> list[Plugin]:
    """Import each plugin once, in order. With `defaults`, the built-in ones that are not disabled follow.

    Raises `ConfigurationError`, naming the plugin and the cause.
    """
    entry_points = find_installed_plugins()
    disabled = {normalize_name(name) for name in disable}
    optional = get_builtin_entry_points(OPTIONAL_GROUP)
    for name in disabled.difference(optional):
        raise ConfigurationError(f"--disable cannot leave out {name!r}; {suggest(name, optional)}")
    default_points = get_default_entry_points() if defaults else {}
    disabled_packages = {name: default_points.pop(name).module for name in disabled.intersection(default_points)}
    plugins: dict[object, Plugin] = {}

    def load(name: str, identity: object, namespace: Callable[[], object]) -> None:
        if identity not in plugins:
            with wrap_plugin_errors(f"plugin {name!r} does not load"):
                plugins[identity] = Plugin(name, _ensure_hooks(namespace()))

    for source in sources:
        specifier = os.fspath(source) if isinstance(source, os.PathLike) else source
        if not isinstance(specifier, str):
            load(_get_plugin_name(specifier), id(specifier), partial(_return_source, specifier))
        elif specifier.endswith(".py"):
            if not (path := expand_path(specifier).resolve()).is_file():
                raise ConfigurationError(f"there is no file {path}; give --plugin a name or a .py file's path.")
            load(normalize_name(Path(specifier).stem), path, partial(import_file, path))
        else:
            point = select_entry_point(specifier, entry_points)
            for name in (name for name, package in disabled_packages.items() if point.module.startswith(package)):
                raise ConfigurationError(f"plugin {specifier!r} is part of {name}, so leave out --disable {name}.")
            load(normalize_name(specifier), point.value, point.load)
    for name, point in default_points.items():
        load(name, point.value, point.load)
    return list(plugins.values())


@contextmanager
def wrap_plugin_errors(message_prefix: str) -> Iterator[None]:
    """Convert an exception from plugin code into a `ConfigurationError` that starts with `message_prefix`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        log.debug("%s", message_prefix, exc_info=True)
        raise ConfigurationError(f"{message_prefix}: {describe(error)}{_format_location(error)}") from error


def _format_location(error: BaseException) -> str:
    if isinstance(error, ConfigurationError | SyntaxError | pluggy.PluginValidationError):
        return ""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f" ({frame.filename}, line {frame.lineno})"


def _get_plugin_name(source: object) -> str:
    name = getattr(source, "name", None) or getattr(source, "__name__", None) or type(source).__name__
    return normalize_name(str(name).rpartition(".")[2])


def _return_source(source: object) -> object:
    return source


def _ensure_hooks(source: object) -> object:
    if isinstance(source, type) and issubclass(source, BaseEnvironmentServer):
        return SimpleNamespace(gym_environments=hookimpl(lambda: [source]))
    return source
