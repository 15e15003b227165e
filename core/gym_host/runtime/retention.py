"""Short-term retention of ended episodes, so that a caller can retry after a lost response."""

from collections import OrderedDict
from collections.abc import Callable

from gym_host.concurrency.timeouts import Deadlines
from gym_host.limits import Limits

_ENTRY_OVERHEAD_BYTES = 1024  # an entry's size in addition to its responses


class RetentionCache:
    """Calls `on_evict(key)` after `ended_seconds`, or past `ended_bytes`, which never evicts the newest key."""

    def __init__(self, limits: Limits, on_evict: Callable[[str], None]) -> None:
        self._capacity = limits.ended_bytes
        self._on_evict = on_evict
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._total_bytes = 0
        self._clock = Deadlines(limits.ended_seconds, self._evict)

    def retain(self, key: str, size: int) -> None:
        self._sizes[key] = size + _ENTRY_OVERHEAD_BYTES
        self._total_bytes += size + _ENTRY_OVERHEAD_BYTES
        self._clock.start(key)
        while self._total_bytes > self._capacity and len(self._sizes) > 1:
            self._evict(next(iter(self._sizes)))

    def close(self) -> None:
        self._clock.close()

    def _evict(self, key: str) -> None:
        self._total_bytes -= self._sizes.pop(key)
        self._clock.stop(key)
        self._on_evict(key)
