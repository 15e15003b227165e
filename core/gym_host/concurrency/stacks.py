"""Finding a plugin's line in a stack."""

import re
import sysconfig
from collections.abc import Iterable
from itertools import dropwhile, takewhile

from gym_host.distribution import get_host_directories

_STDLIB_DIRECTORY = sysconfig.get_path("stdlib") + "/"
_PACKAGE_DIRECTORY = re.compile(r".*/(?:site|dist)-packages/[^/]+")


def find_plugin_line(frames: Iterable[tuple[str, int | None]]) -> str | None:
    """Return the innermost line of the plugin that the host called, such as "/srv/quiz.py, line 12".

    `frames` are files and line numbers, innermost first. Frames of libraries that the plugin calls are skipped.
    """
    inner = dropwhile(lambda frame: frame[0].startswith(get_host_directories()) or _is_stdlib(frame[0]), frames)
    called = [
        frame for frame in takewhile(lambda frame: not _is_host_or_loop(frame[0]), inner) if not _is_stdlib(frame[0])
    ]
    if not called:
        return None
    file, line = next(frame for frame in called if _get_package(frame[0]) == _get_package(called[-1][0]))
    return f"{file}, line {line}"


def _is_host_or_loop(file: str) -> bool:
    return file.startswith(
        (*get_host_directories(), _STDLIB_DIRECTORY + "asyncio/events", _STDLIB_DIRECTORY + "asyncio/runners")
    )


def _is_stdlib(file: str) -> bool:
    return file.startswith("<") or (file.startswith(_STDLIB_DIRECTORY) and not _get_package(file))


def _get_package(file: str) -> str | None:
    """Return the directory of the installed package that contains `file`, or `None`."""
    match = _PACKAGE_DIRECTORY.match(file)
    return match[0] if match else None
