"""Running a coroutine from synchronous code, whether or not that code is already inside an event loop."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any


def run_sync[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on a new loop, in another thread if this one has a loop. Ctrl-C cancels it and waits."""
    __tracebackhide__ = True
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)

    async def await_task() -> T:
        return await task

    def run_loop() -> T:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(await_task())

    if asyncio._get_running_loop() is None:
        return run_loop()
    with ThreadPoolExecutor(1) as executor:
        try:
            return executor.submit(run_loop).result()
        finally:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(task.cancel)
