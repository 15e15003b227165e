"""`run_in_process`: a call that can be stopped, since it runs in another process."""

__lazy_modules__ = ["gym_host.concurrency.subprocesses"]

import asyncio
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from gym_host.concurrency.context import EpisodeContext, current_episode, waiting
from gym_host.concurrency.subprocesses import pickling, pool


async def run_in_process[T](
    function: Callable[..., T], *args: Any, timeout: float | None = None, memory: int | None = None
) -> T:
    """Run a module-level function in a warm process, and return its result. This is no security sandbox.

    `timeout` is in seconds of the call's own time, and `memory` in bytes that the call adds to its process. Past
    either, on a crash and on a cancellation, the process is killed with its children. Raises `TimeoutError`,
    `MemoryError`, `RuntimeError` for a crash, or the function's own exception.
    """
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    name = getattr(inner, "__qualname__", type(inner).__qualname__)
    if not callable(inner) or "<" in name or inspect.iscoroutinefunction(inner):
        raise TypeError(
            f"run_in_process() cannot run {name}: give it a plain def from the top level of a module, "
            "not a lambda, a nested function or an async def."
        )
    for keyword, limit in (("timeout", timeout), ("memory", memory)):
        if limit is not None and not limit > 0:
            raise ValueError(f"run_in_process() takes a positive {keyword} or None, not {limit!r}.")

    request = pickling.CallRequest(name, getattr(inspect.unwrap(inner), "__globals__", {}), function, args, memory)
    call = pool.Call(name, request.data, timeout, memory, asyncio.get_running_loop())
    pool.shared.submit(call)
    episode = current_episode.get() or EpisodeContext("")
    episode.process_calls += 1
    try:
        # Queueing behind the episode's own calls counts towards its time limits.
        with waiting() if episode.process_calls == 1 else contextlib.nullcontext():
            await call.started
        reply = await call.reply
    except BaseException:
        pool.shared.cancel(call)
        raise
    finally:
        episode.process_calls -= 1
    result: T = request.load_result(reply)
    return result


def close_idle_processes() -> None:
    """Terminate the idle warm processes."""
    if pool := sys.modules.get("gym_host.concurrency.subprocesses.pool"):
        pool.shared.close_idle()
