"""Cache keys, and a cross-process lock that is released when its process exits."""

import asyncio
import fcntl
import hashlib
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from gym_host import ConfigurationError

_LOCK_POLL_INTERVAL = 0.1


def compute_key(directory: Path | None, *extra_values: object) -> str:
    """Hash `extra_values` and the relative paths, contents, symlinks and executable bits in `directory`."""
    digest = hashlib.sha256(repr(extra_values).encode())
    if directory is not None:
        for path in sorted(directory.rglob("*")):
            content: object = None
            if path.is_file():
                with path.open("rb") as file:
                    content = hashlib.file_digest(file, "sha256").digest(), path.stat().st_mode & 0o100
            link = str(path.readlink()) if path.is_symlink() else None
            digest.update(repr((str(path.relative_to(directory)), link, content)).encode())
    return digest.hexdigest()[:32]


@asynccontextmanager
async def lock_entry(entry: Path) -> AsyncIterator[None]:
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock_fd = os.open(entry.with_suffix(".lock"), os.O_CREAT | os.O_RDWR, 0o600)
    except OSError as error:
        reason = f"harbor cannot write to {entry.parent} ({error.strerror}): choose another with --set cache_dir=DIR."
        raise ConfigurationError(reason) from None
    try:
        while not _try_lock(lock_fd):
            await asyncio.sleep(_LOCK_POLL_INTERVAL)
        yield
    finally:
        os.close(lock_fd)


def _try_lock(lock_fd: int) -> bool:
    try:
        fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
