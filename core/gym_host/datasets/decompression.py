"""Reading a file that may be compressed. It is read once, from its start, since it may be a pipe."""

import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from gym_host.errors import ConfigurationError

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")

# By module of the `compression` package. A zstd file may start with a skippable frame, as pzstd's do.
_MAGIC_NUMBERS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "lzma": rb"\xfd7zXZ\0",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
_HEAD_BYTES = 16


def get_compression(head: bytes) -> str | None:
    """Return the module of `compression` that reads a file which starts with `head`, if it is compressed."""
    return next((name for name, magic in _MAGIC_NUMBERS.items() if re.match(magic, head)), None)


@contextmanager
def open_decompressed(path: Path, max_bytes: float = float("inf")) -> Iterator[io.BufferedReader]:
    """Open `path` for reading, decompressed if its content is gzip, bzip2, xz or zstd.

    The first `peek()` returns at least 16 bytes, if there are that many. Only an uncompressed regular file is seekable.
    Raises `OSError` if `path` cannot be opened. Reading raises `ConfigurationError` if compressed data is damaged or
    truncated, or if it decompresses to more than `max_bytes`.
    """
    with path.open("rb") as file:
        stream: io.BufferedReader[Any] = file if file.seekable() else io.BufferedReader(_FullHeadReader(file))
        if (name := get_compression(stream.peek())) is None:
            yield stream
            return
        try:
            module = import_module(f"compression.{name}")
        except ImportError:
            raise ConfigurationError(f"{path} needs compression.{name}, which this Python was built without.") from None
        with module.open(stream) as decompressed:
            module_errors = [getattr(module, error) for error in ("LZMAError", "ZstdError") if hasattr(module, error)]
            errors = (zlib.error, OSError, *module_errors)
            yield io.BufferedReader(_CheckedReader(decompressed, path, name, max_bytes, errors))


class _FullHeadReader(io.RawIOBase):
    """The first read waits for `_HEAD_BYTES`, since a pipe may deliver a magic number in parts."""

    def __init__(self, source: io.BufferedIOBase) -> None:
        self._source = source
        self._byte_count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        source = self._source
        count = source.readinto1(buffer) if self._byte_count else source.readinto(memoryview(buffer)[:_HEAD_BYTES])
        self._byte_count += count
        return count


class _CheckedReader(_FullHeadReader):
    """Enforces `max_bytes`, and converts a decompressor's errors."""

    def __init__(
        self,
        source: io.BufferedIOBase,
        path: Path,
        compression: str,
        max_bytes: float,
        errors: tuple[type[Exception], ...],
    ) -> None:
        super().__init__(source)
        self._path, self._compression, self._max_bytes, self._errors = path, compression, max_bytes, errors

    def readinto(self, buffer: Any) -> int:
        try:
            count = super().readinto(buffer)
        except EOFError:
            raise ConfigurationError(
                f"{self._path} is a {self._compression} file that is cut short; download or write it again."
            ) from None
        except self._errors as error:
            raise ConfigurationError(
                f"{self._path} is a damaged {self._compression} file ({error}); download or write it again."
            ) from None
        if self._byte_count > self._max_bytes:
            raise ConfigurationError(
                f"{self._path} unpacks to more than {self._max_bytes:,} bytes; if that is right, unpack it first."
            )
        return count
