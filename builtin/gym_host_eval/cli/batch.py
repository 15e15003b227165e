"""The event loop and signal handling shared by the commands that run many episodes."""

import asyncio
from collections.abc import Coroutine
from typing import Any

import typer

from gym_host.cli.terminal import print_notice, reserve_stdout
from gym_host.concurrency import process


def run_batch[T](coroutine: Coroutine[Any, Any, T], advice: str = "") -> T:
    """Run `coroutine` until it returns or a stop signal cancels it. `advice` is printed after a cancellation."""

    async def run_until_signal() -> T:
        with reserve_stdout():
            task = asyncio.create_task(coroutine)
            process.on_stop_signal(task.cancel, cancel_startup=True)
            return await task

    try:
        return process.run(run_until_signal())
    except asyncio.CancelledError:
        print_notice(f"interrupted; {advice}." if advice else "interrupted.")
        raise typer.Exit(process.INTERRUPTED_STATUS) from None
    finally:
        coroutine.close()  # after an early Ctrl-C it has not started
