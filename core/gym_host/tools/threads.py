"""Running a blocking tool in a thread."""

import asyncio
import contextvars
from collections.abc import Callable
from typing import Any

from gym_host.concurrency.context import current_episode


class ThreadStillRunning(asyncio.CancelledError):
    """The call was cancelled, but its thread cannot be: `finished` resolves when the thread returns."""

    def __init__(self, finished: asyncio.Future[Any]) -> None:
        super().__init__()
        self.finished = finished


async def run_in_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    episode = current_episode.get()
    if episode is None or episode.scheduler is None:  # a test calls the toolset itself
        return await asyncio.to_thread(_call_with_safe_exceptions, function, arguments)
    job = episode.scheduler.threads.submit(
        contextvars.copy_context().run, _call_with_safe_exceptions, function, arguments
    )
    finished = asyncio.wrap_future(job)
    try:
        return await asyncio.shield(finished)
    except asyncio.CancelledError:
        if job.cancel() or job.done():
            raise
        raise ThreadStillRunning(finished) from None


def _call_with_safe_exceptions(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return function(*arguments)
    except (StopIteration, GeneratorExit) as error:  # a future cannot carry these to the task that awaits it
        raise RuntimeError(f"the tool raised {type(error).__name__}") from error
