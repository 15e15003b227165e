"""Bounded reading from a pipe whose output may be unbounded."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path

from gym_host_sandbox.output import OutputBuffer

_READ_BYTES = 1 << 16
_MAX_PIPE_BYTES = 1 << 20
_SHORT_READ_BYTES = 1024
_READ_DELAY = 0.002
_DISCARD_READ_DELAY = 0.05


class Stream:
    """Copies a pipe's output to `buffer`. Beyond the buffer's limit, reads are throttled."""

    def __init__(self, fd: int, buffer: OutputBuffer) -> None:
        self._fd = fd
        self._buffer = buffer
        self._read_delay = _READ_DELAY
        self._changed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self.is_closed = False
        self.on_close: Callable[[], None] | None = None
        self._resume_reading()

    @classmethod
    def create_fifo(cls, path: Path, buffer: OutputBuffer) -> Stream:
        make_fifo(path)
        return cls(os.open(path, os.O_RDONLY | os.O_NONBLOCK), buffer)

    async def read_until(self, delimiter: bytes) -> bytes:
        """Wait for `delimiter` or EOF, and return the buffer's content."""
        while delimiter not in (content := self._buffer.content) and not self.is_closed:
            self._changed.clear()
            await self._changed.wait()
        return content

    def finish(self) -> None:
        """Read what the pipe holds. Later output from background processes is read and discarded."""
        if not self.is_closed:
            self._read(_MAX_PIPE_BYTES)
        self._buffer, self._read_delay = OutputBuffer(0), _DISCARD_READ_DELAY

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._loop.remove_reader(self._fd)
            os.close(self._fd)
            self._changed.set()
            if self.on_close is not None:
                self.on_close()

    def _resume_reading(self) -> None:
        if not self.is_closed:
            self._loop.add_reader(self._fd, self._on_readable)

    def _on_readable(self) -> None:
        """Read, and pause beyond the limit or after a short read, so that the host does not wake for every line."""
        is_short = self._read(_READ_BYTES) < _SHORT_READ_BYTES
        if (is_short or self._buffer.dropped_bytes) and not self.is_closed:
            self._loop.remove_reader(self._fd)
            self._loop.call_later(self._read_delay, self._resume_reading)

    def _read(self, size: int) -> int:
        try:
            data = os.read(self._fd, size)
        except BlockingIOError:
            return 0
        if not data:
            self.close()
        self._buffer.write(data)
        self._changed.set()
        return len(data)


def make_fifo(path: Path) -> None:
    os.mkfifo(path)
    path.chmod(0o666)
