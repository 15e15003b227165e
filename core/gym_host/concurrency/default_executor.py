"""The default executor of an event loop in which hosts are running."""

import asyncio
import gc
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from gym_host.concurrency.context import current_episode


class _EpisodeExecutor(ThreadPoolExecutor):
    """Sends `asyncio.to_thread` within an episode to the threads of its host, and other work to `fallback`."""

    def __init__(self, previous: ThreadPoolExecutor | None, fallback: ThreadPoolExecutor) -> None:
        self.previous = previous
        self.fallback = fallback
        self.user_count = 0

    def submit[**P, T](self, function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> Future[T]:
        episode = current_episode.get()
        pool = episode.scheduler.threads if episode and episode.scheduler else self.fallback
        return pool.submit(function, *arguments, **keywords)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self.fallback.shutdown(wait, cancel_futures=cancel_futures)


@contextmanager
def use_episode_threads(loop: asyncio.AbstractEventLoop, fallback: ThreadPoolExecutor | None = None) -> Iterator[None]:
    """Replace the default executor of `loop` until the last of any overlapping blocks ends.

    Work outside episodes goes to `fallback`, or else to the previous executor.
    """
    executor = _get_default_executor(loop)
    if not isinstance(executor, _EpisodeExecutor):
        executor = _EpisodeExecutor(executor, fallback or executor or ThreadPoolExecutor(None, "asyncio"))
        loop.set_default_executor(executor)
    executor.user_count += 1
    try:
        yield
    finally:
        executor.user_count -= 1
        if not executor.user_count:
            if _get_default_executor(loop) is executor:  # otherwise the program has set its own since
                _set_default_executor(loop, executor.previous)
            if executor.fallback is not executor.previous:
                executor.fallback.shutdown(wait=False)


def _get_default_executor(loop: asyncio.AbstractEventLoop) -> ThreadPoolExecutor | None:
    """No loop has a getter, and uvloop keeps the executor in a C field that only the garbage collector exposes."""
    candidates = [loop._default_executor] if hasattr(loop, "_default_executor") else gc.get_referents(loop)
    return next((candidate for candidate in candidates if isinstance(candidate, ThreadPoolExecutor)), None)


def _set_default_executor(loop: asyncio.AbstractEventLoop, executor: ThreadPoolExecutor | None) -> None:
    """asyncio's setter rejects `None`, and uvloop's accepts it."""
    if hasattr(loop, "_default_executor"):
        loop._default_executor = executor
    else:
        loop.set_default_executor(executor)  # type: ignore[arg-type]
