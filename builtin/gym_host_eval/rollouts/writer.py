"""Writes a rollouts file, so that neither a crash nor a second writer corrupts it."""

import errno
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from compression import gzip
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

from gym_host.errors import ConfigurationError

log = logging.getLogger(__name__)

_COMPRESSION_MODULES = {".zst": "compression.zstd", ".xz": "compression.lzma", ".bz2": "compression.bz2"}


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to a `ConfigurationError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise ConfigurationError(f"cannot write {path}: {error.strerror or error}.") from None


def open_locked(path: Path) -> BinaryIO:
    """Open or create the file for reading and appending, with an exclusive lock until it is closed."""
    with wrap_write_errors(path):
        if path.exists() and not path.is_file():
            raise ConfigurationError(f"{path} is not a regular file; give -o a file's name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            file = path.open("a+b")
            if not _try_lock(file, path):
                file.close()
                raise ConfigurationError(f"another gym-host is writing {path}; wait for it, or give another -o FILE.")
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                file.seek(0)
                return file
            file.close()  # the previous lock holder replaced the file


def append(file: BinaryIO, data: bytes) -> None:
    """Write `data` without buffering, so that it survives a crash of this process."""
    while data:
        data = data[os.write(file.fileno(), data) :]


@contextmanager
def replace_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that atomically replaces `path` if the block succeeds."""
    target = path.resolve()
    descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name[:100]}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        shutil.copymode(target, name)
        Path(name).replace(target)
    finally:
        Path(name).unlink(missing_ok=True)


def open_compressor(file: BinaryIO, suffix: str) -> AbstractContextManager[Any]:
    """Return a writer to `file` in the compression format that `suffix` names, if any. It leaves `file` open."""
    if suffix == ".gz":
        return gzip.GzipFile(filename="", mode="wb", compresslevel=6, fileobj=file, mtime=0)
    module = _COMPRESSION_MODULES.get(suffix)
    return import_module(module).open(file, "wb") if module else nullcontext(file)


def _try_lock(file: BinaryIO, path: Path) -> bool:
    try:
        if sys.platform == "win32":
            raise OSError(errno.ENOSYS, "Windows has no flock")
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:  # some cluster file systems have no locks
        log.warning("%s cannot be locked (%s), so make sure that no other process writes it.", path, error.strerror)
    return True
