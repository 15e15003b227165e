"""Cumulative durations of time spans."""

import threading
import time
from bisect import bisect_right
from collections.abc import Callable

_MAX_SPANS = 100_000
_lock = threading.RLock()


class Spans:
    """Non-overlapping time spans. Thread-safe."""

    __slots__ = ("_ends", "_open_callbacks", "_open_since", "_totals")

    def __init__(self) -> None:
        self._ends = [0.0]
        self._totals = [0.0]
        """The cumulative duration at each span's end."""
        self._open_callbacks: set[object] = set()
        self._open_since = 0.0

    def add(self, end: float, seconds: float) -> None:
        with _lock:
            self._totals.append(self._totals[-1] + seconds)
            self._ends.append(end)
            if len(self._ends) > _MAX_SPANS:
                del self._ends[: _MAX_SPANS // 2], self._totals[: _MAX_SPANS // 2]

    def begin(self) -> Callable[[], None]:
        """Start a span or join the open one. Return an idempotent function that ends it."""

        def end() -> None:
            with _lock:
                if self._open_callbacks == {end}:
                    self.add(now := time.monotonic(), now - self._open_since)
                self._open_callbacks.discard(end)

        with _lock:
            self._open_since = self._open_since if self._open_callbacks else time.monotonic()
            self._open_callbacks.add(end)
        return end

    def get_seconds_since(self, start: float) -> float:
        with _lock:
            total = time.monotonic() - max(self._open_since, start) if self._open_callbacks else 0
            if (first := max(bisect_right(self._ends, start), 1)) < len(self._ends):
                part = min(self._totals[first] - self._totals[first - 1], self._ends[first] - start)
                total += part + self._totals[-1] - self._totals[first]
            return total
