"""File access for the viewer, which needs random access and tolerates invalid lines."""

import json
import shutil
import tempfile
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from gym_host.datasets.decompression import open_decompressed
from gym_host.errors import ConfigurationError
from gym_host_eval.rollouts.reader import read_lines, wrap_read_errors

_MAX_LISTED_LINES = 5
_MAX_REASON_LENGTH = 200


def open_seekable(path: Path) -> tuple[BinaryIO, bool]:
    """Return the open file or a temporary decompressed copy, and whether it is a copy."""
    if path.exists() and not path.is_file():
        raise ConfigurationError(f"{path} is not a regular file; name a file that gym-host eval wrote.")
    with wrap_read_errors(path), open_decompressed(path) as file, ExitStack() as on_error:
        if file.seekable():
            return path.open("rb"), False
        copy = on_error.enter_context(tempfile.TemporaryFile())
        shutil.copyfileobj(file, copy)
        on_error.pop_all()
    return copy, True


def check_empty_file(file: BinaryIO, path: Path) -> None:
    """Raise `ConfigurationError` unless a file without rollouts is empty or holds a partly written line."""
    file.seek(0)
    deque(read_lines(file, path), maxlen=0)


@dataclass
class SkippedLines:
    """Counts the lines that hold no rollout, and keeps the reasons for the first few."""

    truncated: int = 0
    stray: int = 0
    first: list[dict[str, Any]] = field(default_factory=list)

    def add(self, number: int, data: bytes, error: ValueError) -> None:
        is_truncated = False
        if isinstance(error, json.JSONDecodeError | UnicodeDecodeError):
            is_truncated = data.startswith(b'{"') and getattr(error, "msg", None) != "Extra data"
            reason = "is cut short or damaged" if is_truncated else "is not one JSON value in UTF-8"
        else:
            reason = f"is not a rollout: {str(error)[:_MAX_REASON_LENGTH]}"
        self.truncated += is_truncated
        self.stray += not is_truncated
        if len(self.first) < _MAX_LISTED_LINES:
            self.first.append({"line": number, "reason": reason})
