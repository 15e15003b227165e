"""Separation of a call's active time from its waits for shared resources, and timeouts on the active time."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar
from time import monotonic

_trackers: ContextVar[tuple[WaitTracker, ...]] = ContextVar("bird_interact_waits", default=())


class WaitTracker:
    """Tracks the wait time of one block of code and of the tasks that it starts."""

    def __init__(self) -> None:
        self.sql_timed_out = False
        """Whether the block's own SQL exceeded its timeout."""
        self.enforce: Callable[[float], bool] | None = None
        """Called with the active seconds on each progress report. Returns whether it has cancelled the block."""
        self._started_at = self._changed_at = monotonic()
        self._wait_seconds = 0.0
        self._wait_count = 0

    @property
    def is_waiting(self) -> bool:
        return self._wait_count > 0

    @property
    def active_seconds(self) -> float:
        return (self._changed_at if self._wait_count else monotonic()) - self._started_at - self._wait_seconds

    @property
    def is_mostly_waiting(self) -> bool:
        return self.active_seconds < (monotonic() - self._started_at) / 2

    def update_wait_count(self, delta: int) -> None:
        """Record that a wait begins (`delta` is 1) or ends (-1). Overlapping waits count once."""
        now = monotonic()
        self._wait_seconds += now - self._changed_at if self._wait_count else 0
        self._changed_at = now
        self._wait_count += delta

    def add_wait(self, seconds: float) -> None:
        """Record a wait that was detected after it ended."""
        self._wait_seconds += seconds


@contextmanager
def measure_waits() -> Iterator[WaitTracker]:
    tracker = WaitTracker()
    token = _trackers.set((*_trackers.get(), tracker))
    try:
        yield tracker
    finally:
        tracker.enforce = None  # a task started in the block may outlive it
        _trackers.reset(token)


@contextmanager
def track_wait() -> Iterator[None]:
    """Count the duration of the block as wait time."""
    trackers = _trackers.get()
    for tracker in trackers:
        tracker.update_wait_count(1)
    try:
        yield
    finally:
        for tracker in trackers:
            tracker.update_wait_count(-1)


@asynccontextmanager
async def acquire_tracked[T](resource: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
    """Enter `resource`, counting the time to acquire it as wait time."""
    async with AsyncExitStack() as stack:
        with track_wait():
            entered = await stack.enter_async_context(resource)
        yield entered


def report_progress(wait_seconds: float) -> None:
    """Record `wait_seconds` of wait time since the last report, and enforce the timeouts."""
    active_trackers = _get_active_trackers()
    for tracker in active_trackers:
        tracker.add_wait(wait_seconds)
    for tracker in reversed(active_trackers):
        if tracker.enforce is not None and tracker.enforce(tracker.active_seconds):
            return


def report_sql_timeout() -> None:
    for tracker in _get_active_trackers():
        tracker.sql_timed_out = True


def _get_active_trackers() -> list[WaitTracker]:
    return [tracker for tracker in _trackers.get() if not tracker.is_waiting]


@asynccontextmanager
async def enforce_active_timeout(
    is_expired: Callable[[float], bool], make_error: Callable[[], Exception]
) -> AsyncIterator[None]:
    """Cancel the block and raise `make_error()` once `is_expired(active_seconds)` is true.

    The condition is checked on each `report_progress`.
    """

    def enforce(seconds: float) -> bool:
        if timeout.when() is None and is_expired(seconds):
            timeout.reschedule(0)
        return timeout.when() is not None

    try:
        async with asyncio.timeout(None) as timeout:
            with measure_waits() as tracker:
                tracker.enforce = enforce
                yield
    except TimeoutError:
        if timeout.expired():
            raise make_error() from None
        raise
