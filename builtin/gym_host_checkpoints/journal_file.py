"""An append-only file with one episode's header and events.

Its first line has the length and the CRC-32 of the committed content, and is rewritten after each append. So the tail
of an interrupted append is ignored, while a truncated or altered file is detected. The header follows on one line, and
then one line of events for each append.
"""

import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from gym_host.episodes.history import Event
from gym_host.limits import MIB
from gym_host.serialization import decode_trusted, encode
from gym_host_checkpoints.events import drop_superseded_snapshots
from gym_host_checkpoints.format import FORMAT_VERSION

_PREAMBLE = b"%016x %08x\n"
_PREAMBLE_SIZE = len(_PREAMBLE % (0, 0))


class DamagedJournalError(Exception):
    pass


class JournalFile:
    """It holds no file descriptor between calls. A method that raises `OSError` leaves the content as it was."""

    def __init__(self, path: Path, length: int = 0, checksum: int = 0) -> None:
        self.path = path
        self._length = self._compacted_length = length
        self._checksum = checksum

    @classmethod
    def load(cls, path: Path) -> tuple[Self, dict[str, Any], list[Event]]:
        """Return the file, its header and its events. Raises `OSError` or `DamagedJournalError`."""
        data = path.read_bytes()
        try:
            length, checksum = (int(field, 16) for field in data[:_PREAMBLE_SIZE].split())
        except ValueError:
            raise DamagedJournalError(f"{path.name} is not a journal") from None
        content = data[_PREAMBLE_SIZE : _PREAMBLE_SIZE + length]
        if not content or len(content) != length or zlib.crc32(content) != checksum:
            raise DamagedJournalError(f"{path.name} is truncated, or its checksum does not match")
        header, *batches = map(decode_trusted, content.splitlines())
        if (version := header.pop("format_version")) != FORMAT_VERSION:
            raise DamagedJournalError(f"{path.name} has format_version {version}, which this release does not read")
        events = drop_superseded_snapshots([event for batch in batches for event in batch])
        return cls(path, length, checksum), header, events

    @property
    def is_created(self) -> bool:
        return self._length > 0

    def create(self, header: Mapping[str, Any], events: Sequence[Event], encoded: bytes | None = None) -> None:
        """Write the file anew, atomically if it exists. `encoded` is the JSON of `events`, if the caller has it."""
        content = b"%b\n%b\n" % (encode({"format_version": FORMAT_VERSION, **header}), encoded or encode(events))
        checksum = zlib.crc32(content)
        path = self.path.with_suffix(".new") if self.is_created else self.path
        try:
            _write_at(path, os.O_CREAT | os.O_TRUNC, (_PREAMBLE % (len(content), checksum) + content, 0))
        except OSError:
            path.unlink(missing_ok=True)
            raise
        if self.is_created:
            path.replace(self.path)
        self._length = self._compacted_length = len(content)
        self._checksum = checksum

    def append(self, events: Sequence[Event], encoded: bytes | None = None) -> None:
        if self._length > 2 * self._compacted_length + MIB and any(event["type"] == "snapshot" for event in events):
            _, header, stored_events = self.load(self.path)
            return self.create(header, drop_superseded_snapshots([*stored_events, *events]))
        line = (encoded or encode(events)) + b"\n"
        length, checksum = self._length + len(line), zlib.crc32(line, self._checksum)
        _write_at(self.path, 0, (line, _PREAMBLE_SIZE + self._length), (_PREAMBLE % (length, checksum), 0))
        self._length, self._checksum = length, checksum
        return None


def _write_at(path: Path, flags: int, *writes: tuple[bytes, int]) -> None:
    """Write each of `writes`, which are data and an offset, in order."""
    descriptor = os.open(path, os.O_WRONLY | getattr(os, "O_BINARY", 0) | flags, 0o600)
    try:
        for data, offset in writes:
            os.lseek(descriptor, offset, os.SEEK_SET)
            written = 0
            while written < len(data):
                written += os.write(descriptor, memoryview(data)[written:])
    finally:
        os.close(descriptor)
