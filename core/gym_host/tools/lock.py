"""The lock that makes an episode's calls run one at a time."""

import asyncio
from collections import deque

from gym_host.concurrency.waiting import Signal


class CallLock:
    """A FIFO lock. Unlike `asyncio.Lock`, it can reject all its waiters."""

    __slots__ = ("_queue", "_released", "held")

    def __init__(self) -> None:
        self.held = False
        self._queue: deque[asyncio.Future[bool]] | None = None  # most episodes never need one
        self._released: Signal | None = None

    def try_acquire(self) -> bool:
        if self.held:
            return False
        self.held = True
        return True

    async def acquire(self) -> bool:
        """Queue for a lock that is held. Return false after `reject_waiters()`."""
        if self._queue is None:
            self._queue = deque()
        waiter = asyncio.get_running_loop().create_future()
        self._queue.append(waiter)
        try:
            acquired: bool = await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled() and waiter.result():
                self.release()
            raise
        return acquired

    def release(self) -> None:
        while self._queue:
            waiter = self._queue.popleft()
            if not waiter.done():
                waiter.set_result(True)
                return
        self.held = False
        if self._released is not None:
            self._released.fire()

    def reject_waiters(self) -> None:
        while self._queue:
            waiter = self._queue.popleft()
            if not waiter.done():
                waiter.set_result(False)

    async def wait_until_free(self, timeout: float) -> bool:
        if self.held:
            self._released = self._released or Signal()
            await asyncio.wait([self._released.wait()], timeout=max(timeout, 0))
        return not self.held
