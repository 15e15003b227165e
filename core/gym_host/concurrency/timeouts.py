"""Timeouts that exclude the time an episode loses to other episodes, and cancellation on an event.

`Deadlines` calls a function for each key that expires. `TimeLimit` uses it to cancel a block.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from time import monotonic

from gym_host.concurrency.context import current_episode

_MIN_EXTENSION_SECONDS = 0.02


class Deadlines[KeyT: Hashable]:
    """Calls `on_expiry(key)` a fixed time after `start(key)`.

    All deadlines have the same duration, so they expire in the order they were started. Starting and stopping are
    dictionary operations, far cheaper than a timer of the event loop for each call and each episode.

    `delay(key, seconds)` returns the part of the last `seconds` to exclude. It is called only when a key expires.
    """

    def __init__(
        self, seconds: float, on_expiry: Callable[[KeyT], None], delay: Callable[[KeyT, float], float] | None = None
    ) -> None:
        self._get_delay = delay
        self._extended: dict[KeyT, asyncio.TimerHandle] = {}
        self._seconds = seconds
        self._on_expiry = on_expiry
        self._deadlines: OrderedDict[KeyT, float] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None

    def start(self, key: KeyT) -> None:
        """Set a deadline for `key`, which must not have one."""
        self._deadlines[key] = monotonic() + self._seconds
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._seconds, self._expire)

    def renew(self, key: KeyT) -> None:
        """Restart the deadline of `key`, if it has one."""
        if key in self._deadlines:
            self._deadlines[key] = monotonic() + self._seconds
            self._deadlines.move_to_end(key)
        elif self._extended and key in self._extended:
            self.stop(key)
            self.start(key)

    def stop(self, key: KeyT) -> None:
        self._deadlines.pop(key, None)
        if self._extended and (timer := self._extended.pop(key, None)):
            timer.cancel()

    def close(self) -> None:
        self._deadlines.clear()
        while self._extended:
            self._extended.popitem()[1].cancel()
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _expire(self) -> None:
        loop = asyncio.get_running_loop()
        now = monotonic()
        expired = []
        self._timer = None
        for key, deadline in self._deadlines.items():
            if deadline > now:
                self._timer = loop.call_later(max(deadline - now, 0.001), self._expire)
                break
            expired.append(key)
        for key in expired:
            if key in self._deadlines:
                self._expire_or_extend(key, self._deadlines.pop(key))

    def _expire_or_extend(self, key: KeyT, deadline: float) -> None:
        self._extended.pop(key, None)
        overdue = monotonic() - deadline
        if self._get_delay is not None and (remaining := self._get_delay(key, self._seconds + overdue) - overdue) > 0:
            extension = max(remaining, _MIN_EXTENSION_SECONDS)
            self._extended[key] = asyncio.get_running_loop().call_later(
                extension, self._expire_or_extend, key, deadline
            )
        else:
            self._on_expiry(key)


class TimeLimit:
    """Like `asyncio.timeout`, for a plain `with`, but excluding the current episode's scheduling delay."""

    __slots__ = ("_cancelling", "_deadlines", "_has_exited", "_task", "has_expired")

    def __init__(self, seconds: float) -> None:
        episode = current_episode.get()
        get_delay = (lambda _, elapsed: episode.delay(elapsed)) if episode else None
        self._deadlines = Deadlines(seconds, TimeLimit._expire, get_delay)
        self.has_expired = self._has_exited = False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._cancelling = task, task.cancelling()
        self._deadlines.start(self)

    def __exit__(self, error_type: type[BaseException] | None, error: BaseException | None, traceback: object) -> None:
        self._has_exited = True
        self._deadlines.close()
        if self.has_expired and self._task.uncancel() <= self._cancelling and isinstance(error, asyncio.CancelledError):
            raise TimeoutError from error

    def _expire(self) -> None:
        self._task.get_loop().call_soon(self._cancel)  # a result that is ready in this loop iteration takes precedence

    def _cancel(self) -> None:
        if not self._has_exited:
            self.has_expired = True
            self._task.cancel()


@asynccontextmanager
async def cancel_on_event(event: asyncio.Event, seconds: float | None = None) -> AsyncIterator[None]:
    """Cancel the block, without raising, when `event` is set or after `seconds`."""

    async def expire_on_event() -> None:
        await event.wait()
        if not timeout.expired():
            timeout.reschedule(0)

    timeout = asyncio.timeout(seconds)
    watcher = asyncio.create_task(expire_on_event())
    try:
        async with timeout:
            yield
    except TimeoutError:
        if not timeout.expired():
            raise
    finally:
        watcher.cancel()
