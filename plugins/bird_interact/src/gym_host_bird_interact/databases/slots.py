"""A fixed pool of slots for connections or copies, which slow SQL cannot monopolize.

Some slots are reserved for short operations and have a time slice. An operation that exceeds its time slice continues
until another one needs the slot. It is then preempted, and restarted in a slot with a longer time slice.
"""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from contextvars import ContextVar

from gym_host_bird_interact.databases.time_accounting import enforce_active_timeout, track_wait

QUICK_SECONDS = 0.2
SHORT_SECONDS = 2.0


class _PreemptedError(Exception):
    def __init__(self, pool: SlotPool, time_slice: float) -> None:
        self.pool = pool
        self.time_slice = time_slice


class SlotPool:
    def __init__(self, total: int, reserved: Mapping[float, int]) -> None:
        """`reserved` maps a time slice, in active seconds, to the number of slots reserved for it."""
        self._free_counts = {math.inf: total - sum(reserved.values()), **dict(sorted(reserved.items(), reverse=True))}
        self._queues: dict[float, deque[asyncio.Future[float]]] = {
            time_slice: deque() for time_slice in self._free_counts
        }
        """Waiters by their minimum time slice. Like `_free_counts`, it is ordered by descending time slice."""
        self._min_time_slice = ContextVar("bird_interact_min_time_slice", default=math.inf)

    async def run[T](self, operation: Callable[[], Awaitable[T]]) -> T:
        """Run `operation`, which may `hold` a slot, and restart it if it is preempted."""
        min_time_slice = min(self._free_counts)
        while True:
            token = self._min_time_slice.set(min_time_slice)
            try:
                return await operation()
            except _PreemptedError as error:
                if error.pool is not self:
                    raise
                min_time_slice = min(time_slice for time_slice in self._free_counts if time_slice > error.time_slice)
            finally:
                self._min_time_slice.reset(token)

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[None]:
        """Hold a slot for the duration of the block. Outside `run`, the slot is never preempted."""
        time_slice = await self._acquire(self._min_time_slice.get())
        try:
            if time_slice == math.inf:
                yield
            else:
                async with enforce_active_timeout(
                    lambda seconds: seconds > time_slice and self._find_waiters(time_slice) is not None,
                    lambda: _PreemptedError(self, time_slice),
                ):
                    yield
        finally:
            self._release(time_slice)

    async def _acquire(self, min_time_slice: float) -> float:
        for time_slice, free_count in self._free_counts.items():
            if free_count and time_slice >= min_time_slice:
                self._free_counts[time_slice] -= 1
                return time_slice
        grant: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        self._queues[min_time_slice].append(grant)
        try:
            with track_wait():
                return await grant
        except asyncio.CancelledError:
            if not grant.cancelled():
                self._release(grant.result())
            raise

    def _release(self, time_slice: float) -> None:
        if queue := self._find_waiters(time_slice):
            queue.popleft().set_result(time_slice)
        else:
            self._free_counts[time_slice] += 1

    def _find_waiters(self, time_slice: float) -> deque[asyncio.Future[float]] | None:
        """Return the non-empty queue with the largest minimum time slice that `time_slice` satisfies, if any."""
        for min_time_slice, queue in self._queues.items():
            while queue and queue[0].cancelled():
                queue.popleft()
            if queue and min_time_slice <= time_slice:
                return queue
        return None


def create_reader_slots(total: int) -> SlotPool:
    return SlotPool(total, {QUICK_SECONDS: 4, SHORT_SECONDS: 4})
