"""Bounded buffering of a command's output."""

from collections.abc import Buffer


def join_truncated(head: Buffer, dropped_bytes: int, tail: Buffer) -> bytes:
    """Join the head and tail of an output, with a notice of `dropped_bytes` between them if there are any."""
    notice = f"\n[... {dropped_bytes} bytes of output were cut here ...]\n" if dropped_bytes else ""
    return b"".join((head, notice.encode(), tail))


class OutputBuffer:
    """Keeps the head and tail of a stream, `limit` bytes in total."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._head, self._tail = bytearray(), bytearray()
        self.dropped_bytes = 0
        """Once this is nonzero, a back end should throttle its reads, so that endless output costs the host little."""

    @property
    def content(self) -> bytes:
        return join_truncated(self._head, self.dropped_bytes, self._tail)

    def write(self, data: bytes) -> None:
        head_capacity = self._limit - self._limit // 2 - len(self._head)
        self._head += data[:head_capacity]
        self._tail += data[head_capacity:]
        excess_bytes = max(0, len(self._tail) - self._limit // 2)
        del self._tail[:excess_bytes]
        self.dropped_bytes += excess_bytes
