"""The entry points of the gym-host distribution, from which the core learns its built-in plugins.

`pyproject.toml` explains each group.
"""

__lazy_modules__ = ["importlib.metadata"]

import functools
from importlib.metadata import EntryPoint, EntryPoints, distribution
from importlib.util import find_spec
from pathlib import Path

from gym_host.errors import ConfigurationError

PROJECT = "gym_host"
"""pluggy's project name, and the entry-point group of the plugins that `--plugin` enables."""
REQUIRED_GROUP = "gym_host.required"
OPTIONAL_GROUP = "gym_host.optional"
FALLBACK_GROUP = "gym_host.fallback"
COMMANDS_GROUP = "gym_host.commands"
OPTIONS_GROUP = "gym_host.options"
GROUPS_GROUP = "gym_host.groups"


def get_builtin_entry_points(group: str) -> dict[str, EntryPoint]:
    """Return gym-host's own entry points in `group` by name, except those whose package has been deleted."""
    directories = _find_package_directories()
    points = _read_entry_points().select(group=group)
    return {point.name: point for point in points if _get_package(point.module) in directories}


def is_host_module(module_name: str) -> bool:
    """Return whether `module_name` belongs to the core or to a built-in package."""
    return _get_package(module_name) in get_host_packages()


@functools.cache
def get_host_packages() -> frozenset[str]:
    """Return the import names of the core and the built-in packages."""
    points = _read_entry_points()
    return frozenset(_get_package(point.module) for point in points if _get_package(point.group) == PROJECT)


@functools.cache
def get_host_directories() -> tuple[str, ...]:
    """Return the directories of the core and the built-in packages, each with a trailing slash."""
    return tuple(f"{directory}/" for directory in _find_package_directories().values())


@functools.cache
def _read_entry_points() -> EntryPoints:
    points = distribution("gym-host").entry_points
    if REQUIRED_GROUP not in points.groups:
        raise ConfigurationError(
            f"the installed gym-host lacks the entry-point group {REQUIRED_GROUP!r}; install it again with pip."
        )
    return points


@functools.cache
def _find_package_directories() -> dict[str, Path]:
    specs = filter(None, map(find_spec, get_host_packages()))
    return {spec.name: Path(spec.origin).parent for spec in specs if spec.origin}


def _get_package(dotted_name: str) -> str:
    return dotted_name.partition(".")[0]
