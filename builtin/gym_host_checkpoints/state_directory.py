"""The layout of `--state-dir`: the host's identity, a lock for each worker slot, and one file for each episode."""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from gym_host.errors import ConfigurationError
from gym_host.limits import Limits
from gym_host.paths import expand_path

_IDENTITY = re.compile(r"([0-9a-f]{8}) ([0-9a-f]{64})\n")
_LOCK_TIMEOUT = 10
"""Seconds to wait for the worker of a killed host, which exits when it notices."""
_LOCK_POLL_SECONDS = 0.05


class StateDirectory:
    """Its methods raise `ConfigurationError` if the directory cannot be used."""

    def __init__(self, path: Path) -> None:
        self.path = expand_path(path).absolute()
        self._episodes = self.path / "episodes"

    def get_journal_path(self, episode_id: str) -> Path:
        return self._episodes / f"{episode_id}.journal"

    def get_final_state_path(self, episode_id: str) -> Path:
        return self._episodes / f"{episode_id}.ended"

    def load_identity(self) -> tuple[str, str]:
        """Return the replica id and the secret that signed the stored episodes. `GYM_HOST_SECRET` overrides that."""
        path = self.path / "identity"
        with self._wrap_errors():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._episodes.mkdir(mode=0o700, exist_ok=True)
            with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX)  # the workers of a new host start at the same time
                if not (content := file.read()) and not any(self._episodes.iterdir()):
                    file.write(content := f"{os.urandom(4).hex()} {os.urandom(32).hex()}\n".encode())
        if (match := _IDENTITY.fullmatch(content.decode(errors="replace"))) is None:
            raise ConfigurationError(f"{path} is damaged, so no stored episode can be served; give a new --state-dir.")
        return match[1], os.environ.get("GYM_HOST_SECRET") or match[2]

    @contextlib.contextmanager
    def lock_slot(self, slot: int) -> Iterator[None]:
        """Exclude any other process from the episodes of `slot`."""
        with self._wrap_errors():
            file = (self.path / f"worker-{slot}.lock").open("wb")
        with file:
            deadline = time.monotonic() + _LOCK_TIMEOUT
            while not _try_lock(file.fileno()):
                if time.monotonic() > deadline:
                    raise ConfigurationError(f"another host uses --state-dir {self.path}; give each its own.")
                time.sleep(_LOCK_POLL_SECONDS)
            yield

    def remove_expired(self, limits: Limits) -> None:
        """Remove the files of the episodes that nobody asked for again after their worker had exited."""
        now = time.time()
        for path in self._episodes.glob("*"):
            lifetime = limits.ended_seconds if path.suffix == ".ended" else limits.episode_timeout + limits.idle_timeout
            with contextlib.suppress(OSError):
                if now - path.stat().st_mtime > lifetime:
                    path.unlink()

    @contextlib.contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigurationError(f"--state-dir {self.path} cannot be used: {error.strerror}.") from None


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
