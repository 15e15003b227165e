"""Finding installed plugins, and importing plugin files."""

import hashlib
import importlib.util
import logging
import re
import sys
from collections.abc import Collection
from importlib.metadata import EntryPoint, distributions
from pathlib import Path
from types import ModuleType

from gym_host.distribution import (
    FALLBACK_GROUP,
    OPTIONAL_GROUP,
    PROJECT,
    REQUIRED_GROUP,
    get_builtin_entry_points,
    is_host_module,
)
from gym_host.errors import ConfigurationError, find_closest_name

log = logging.getLogger(__name__)


def normalize_name(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def find_installed_plugins() -> dict[str, list[EntryPoint]]:
    """Return the entry points of every installed plugin, by normalized name."""
    groups = (REQUIRED_GROUP, OPTIONAL_GROUP, FALLBACK_GROUP, PROJECT)
    found = {name: [point] for group in groups for name, point in get_builtin_entry_points(group).items()}
    for distribution in distributions():
        try:
            points = distribution.entry_points.select(group=PROJECT)
        except Exception:  # one package's broken metadata must not hide the others
            log.debug("skipped a package with unreadable entry points", exc_info=True)
            continue
        for point in points:
            if not is_host_module(point.value.partition(":")[0]):
                same_name = found.setdefault(normalize_name(point.name), [])
                if all(point.value != other.value for other in same_name):
                    same_name.append(point)
    return dict(sorted(found.items()))


def get_default_entry_points() -> dict[str, EntryPoint]:
    """Return the entry points of the plugins that are enabled without `--plugin`."""
    return get_builtin_entry_points(REQUIRED_GROUP) | get_builtin_entry_points(OPTIONAL_GROUP)


def select_entry_point(name: str, entry_points: dict[str, list[EntryPoint]]) -> EntryPoint:
    """Return the entry point that `--plugin NAME` selects. Raises `ConfigurationError` for none or several."""
    key = normalize_name(name)
    points = entry_points.get(key, [])
    if len(points) > 1 and key in get_default_entry_points():  # the built-in one is enabled regardless
        points = [point for point in points if not is_host_module(point.module)]
    if len(points) == 1:
        return points[0]
    if points:
        packages = " and ".join(point.dist.name if point.dist else point.value for point in points)
        raise ConfigurationError(f"plugin {name!r} is offered by {packages}; uninstall all but one.")
    if match := find_closest_name(key.removeprefix("gym_host_"), entry_points, cutoff=0.75):
        raise ConfigurationError(f"no plugin named {name!r} is installed; did you mean {match!r}?")
    directory = re.sub(r"\W", "_", key)
    raise ConfigurationError(
        f"no plugin named {name!r} is installed; install it with `pip install PATH_OR_GIT_URL` "
        f"(if it is one of gym-host's own, `pip install . ./plugins/{directory}` in a checkout)."
    )


def find_sibling_plugins(names: Collection[str]) -> list[str]:
    """Return the other plugins in the distributions that provide `names`, except built-in ones."""
    points = ((name, point) for name, same_name in find_installed_plugins().items() for point in same_name)
    packages = {name: point.dist.name for name, point in points if point.dist and not is_host_module(point.module)}
    providers = {packages.get(name) for name in names}
    return [name for name, package in packages.items() if package in providers and name not in names]


def import_file(path: Path) -> ModuleType:
    """Import a plugin that is one `.py` file, under a name that shadows no other module."""
    name = f"gym_host_file_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:8]}_{normalize_name(path.stem)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None  # every .py file has them
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
