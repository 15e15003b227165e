"""The directory that `${EPISODE_DIR}` names."""

import contextlib
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from gym_host.errors import EpisodeError
from gym_host.models.usage_context import get_current_usage
from gym_host.serialization import compute_digest, encode
from gym_host_checkpoints.restorer import DIVERGED

_PREFIX = "gym-host-mcp-"
"""Not a worker's `temporary_prefix`: its parent would free the path while the server may still be running."""
_RANDOM_BYTES = 6


class EpisodeDirectory:
    """A restored episode gets the path that is in its record, so that recorded calls with absolute paths still work.

    `server_key` is a JSON value that distinguishes the server from the others of its episode.
    """

    def __init__(self, server_key: object) -> None:
        prefix = f"{_PREFIX}{compute_digest(server_key)[:6]}-"
        parent = Path(tempfile.gettempdir()).resolve()
        self._occupied_name: str | None = None
        if recorded_name := _find_recorded_name(prefix):
            self.path = parent / recorded_name
            with contextlib.suppress(FileExistsError):
                self.path.mkdir(mode=0o700)
                return
            self._occupied_name = recorded_name
        self.path = parent / f"{prefix}{os.urandom(_RANDOM_BYTES).hex()}"
        self.path.mkdir(mode=0o700)

    def check_arguments(self, arguments: dict[str, Any]) -> None:
        """Raise `EpisodeError` if `arguments` name the recorded directory, and another episode is using it."""
        if self._occupied_name and self._occupied_name.encode() in encode(arguments):
            reason = f"{DIVERGED}: a call names the directory {self._occupied_name}, which another episode is using"
            raise EpisodeError(reason, kind=DIVERGED, terminal=True)

    def remove(self) -> None:
        """Unlike `shutil.rmtree`, a `TemporaryDirectory` also removes read-only subdirectories."""
        empty_directory = tempfile.TemporaryDirectory(prefix=_PREFIX, dir=self.path.parent)
        with empty_directory as target, contextlib.suppress(FileNotFoundError):
            self.path.replace(target)


def _find_recorded_name(prefix: str) -> str | None:
    pattern = re.compile(rf"{prefix}[0-9a-f]{{{2 * _RANDOM_BYTES}}}".encode())
    usage = get_current_usage()
    matches = (pattern.search(encode(event)) for event in (usage.recorded_events if usage else ()))
    return next((match[0].decode() for match in matches if match), None)
