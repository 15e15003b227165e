"""Reads the plain values in the variables of a waiting `run()`, to compare state that no output has shown yet."""

import time
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import PurePath
from typing import Any

from gym_host.episodes.lifecycle import RunningEpisode
from gym_host.tools.typed import get_tool_object

_MAX_DEPTH = 4
_MAX_VALUES = 10_000
_CLOCK_TOLERANCE = 3600
_CLOCKS = (time.time, time.monotonic)


def read_variables(episode: RunningEpisode) -> dict[str, Any]:
    """Return the numbers and texts that the environment's own frames and toolsets reach, by expression."""
    package = type(episode.environment).__module__.partition(".")[0]
    tool_objects = map(get_tool_object, episode.runner._toolsets.values() if episode.runner else ())
    roots: dict[str, Any] = {type(tool_object).__name__: tool_object for tool_object in tool_objects}
    awaited: Any = episode._task.get_coro()
    while awaited is not None:
        frame = getattr(awaited, "cr_frame", None)
        if frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == package:
            roots = {**frame.f_locals, **roots}
        awaited = getattr(awaited, "cr_await", None)
    values = (entry for name, root in roots.items() for entry in _iter_values(name, root, package, _MAX_DEPTH))
    return dict(islice(values, _MAX_VALUES))


def find_different_variables(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return at most one name whose values differ: one object is often reached under several names."""
    return [name for name, value in first.items() if second.get(name, value) != value][-1:]


def _iter_values(name: str, value: object, package: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, int | float | str | bytes):
        if not _is_incidental(value):
            yield name, repr(value)
    elif depth and isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in ("id", "call_id"):  # of a conversation's item
                yield from _iter_values(f"{name}[{key!r:.40}]", item, package, depth - 1)
    elif isinstance(value, set | frozenset):
        yield name, sorted(repr(item) for item in value if isinstance(item, int | str))
    elif depth and type(value).__module__.partition(".")[0] == package:
        for key, item in getattr(value, "__dict__", {}).items():
            yield from _iter_values(f"{name}.{key}", item, package, depth - 1)


def _is_incidental(value: object) -> bool:
    """Return whether `value` is a clock reading or an absolute path, such as that of a temporary directory."""
    if isinstance(value, float):
        return any(abs(value - clock()) < min(_CLOCK_TOLERANCE, clock() / 2) for clock in _CLOCKS)
    return isinstance(value, str) and PurePath(value[:100]).is_absolute()
