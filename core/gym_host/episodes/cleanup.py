"""Cleanup callbacks, which run however an episode ends."""

import asyncio
import inspect
import logging
from collections.abc import Callable
from time import monotonic

from gym_host.concurrency.context import current_episode
from gym_host.concurrency.timeouts import TimeLimit
from gym_host.concurrency.waiting import Signal
from gym_host.errors import describe, is_interrupt

log = logging.getLogger(__name__)


class Cleanup:
    """The `cleanup` argument of `run()`."""

    __slots__ = ("_callbacks", "_running")

    def __init__(self) -> None:
        self._callbacks: list[tuple[str, Callable[[], object]]] = []
        self._running: Signal | None = None

    def register_cleanup(self, name: str, callback: Callable[[], object]) -> None:
        """Call `callback()` when the episode ends, in the event loop, and await what it returns. Last in, first out."""
        if not callable(callback):
            raise TypeError(f"cleanup {name!r} must be a function: pass it without calling it")
        self._callbacks.append((name, callback))


async def run_cleanups(cleanup: Cleanup, timeout: float, label: str) -> dict[str, str]:
    """Run every callback that has not yet succeeded. Return the error of each that fails, by name.

    Each gets half of the remaining `timeout`, and the last gets all of it, so one that hangs cannot starve the others.
    """
    while cleanup._running is not None:
        await cleanup._running.wait()
    running = cleanup._running = Signal()
    started, episode = monotonic(), current_episode.get()
    failed_callbacks: list[tuple[str, Callable[[], object]]] = []
    errors: dict[str, str] = {}
    try:
        while cleanup._callbacks:
            name, callback = cleanup._callbacks.pop()
            failed_callbacks.insert(0, (name, callback))
            elapsed = monotonic() - started
            elapsed -= episode.delay(elapsed) if episode and elapsed > timeout / 100 else 0
            callback_timeout = (timeout - elapsed) / (2 if cleanup._callbacks else 1)
            if error := await _run_callback(callback, callback_timeout):
                errors[name] = describe(error)
                log.error("%s: cleanup %r failed", label, name, exc_info=error)
            else:
                del failed_callbacks[0]
    finally:
        cleanup._callbacks += failed_callbacks
        cleanup._running = None
        running.fire()
    return errors


async def _run_callback(callback: Callable[[], object], timeout: float) -> BaseException | None:
    try:
        if inspect.isawaitable(pending := callback()):
            with TimeLimit(timeout):
                await pending
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task is not None and task.cancelling():
            raise
        return error
    except BaseException as error:
        if is_interrupt(error):
            raise
        return error
    return None
