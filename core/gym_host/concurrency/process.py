"""Process setup for a command: logging, the event loop and signal handlers."""

import asyncio
import contextlib
import faulthandler
import logging
import os
import signal
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from gym_host.concurrency.default_executor import use_episode_threads
from gym_host.concurrency.logs import EpisodeFormatter
from gym_host.concurrency.open_files import raise_open_files_limit
from gym_host.concurrency.thread_pool import ThreadPool
from gym_host.errors import ConfigurationError

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_THREADS_OUTSIDE_EPISODES = 256
INTERRUPTED_STATUS = 130

stop_signals: list[int] = []
"""The signals that have arrived during `run`."""
_startup_tasks: set[asyncio.Task[Any]] = set()


class _StartupCancelledError(asyncio.CancelledError):
    is_interrupt = True
    """If Python discards it in a finalizer, the `sys.unraisablehook` of the command exits."""


def run[T](coroutine: Coroutine[Any, Any, T], name: str = "") -> T:
    """Run a command's coroutine, on uvloop where that exists. `name` marks the process's log lines."""
    try:
        _configure_logging(name)
        raise_open_files_limit()
        if not faulthandler.is_enabled():
            faulthandler.enable(2)
        loop = _create_loop()
    except BaseException:
        coroutine.close()
        raise
    task = loop.create_task(coroutine)
    with (
        _cancel_on_interrupt(task),
        use_episode_threads(loop, ThreadPool(_THREADS_OUTSIDE_EPISODES)),
        asyncio.Runner(loop_factory=lambda: loop) as runner,
    ):
        while True:
            try:
                return runner.run(_await_task(task))
            except SystemExit:  # raised in a plugin's task, it stops the loop and also reaches the awaiter
                if task.done():
                    raise


@contextlib.contextmanager
def _cancel_on_interrupt(task: asyncio.Task[Any]) -> Iterator[None]:
    """Until `on_stop_signal` is called, Ctrl-C cancels `task` and then raises `KeyboardInterrupt`."""
    stop_signals.clear()
    handler = _create_signal_handler(task.get_loop(), task.cancel, cancel_startup=True)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        with contextlib.suppress(ValueError):  # not in the main thread
            signal.signal(signal.SIGINT, handler)
    try:
        yield
    except asyncio.CancelledError:
        if stop_signals and signal.getsignal(signal.SIGINT) is handler:
            raise KeyboardInterrupt from None
        raise
    finally:
        if signal.getsignal(signal.SIGINT) is handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _create_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


async def _await_task[T](task: asyncio.Task[T]) -> T:
    return await task


def on_stop_signal(callback: Callable[[], object], *, cancel_startup: bool = False) -> None:
    """Call `callback` in the loop on Ctrl-C or SIGTERM. The third ends the process, even if the loop is stuck.

    With `cancel_startup`, a signal that interrupts code within `cancellable_startup()` raises `CancelledError` there
    instead, since a slow import would keep the loop from calling `callback`.
    """
    handler = _create_signal_handler(asyncio.get_running_loop(), callback, cancel_startup=cancel_startup)
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, handler)


def _create_signal_handler(
    loop: asyncio.AbstractEventLoop, callback: Callable[[], object], *, cancel_startup: bool
) -> Callable[[int, object], None]:
    def handle_signal(signal_number: int, frame: object) -> None:
        stop_signals.append(signal_number)
        if len(stop_signals) >= 3:
            os._exit(128 + signal_number)
        if cancel_startup and (task := asyncio.current_task(loop)) in _startup_tasks:
            _startup_tasks.discard(task)
            raise _StartupCancelledError
        with contextlib.suppress(RuntimeError):  # the loop has closed, so the process is exiting
            loop.call_soon_threadsafe(callback)

    return handle_signal


@contextlib.contextmanager
def cancellable_startup() -> Iterator[None]:
    """Mark start-up code of the current task that a stop signal may cancel even while it blocks the loop."""
    task = asyncio.current_task() if asyncio._get_running_loop() else None
    if task is None or task in _startup_tasks:
        yield
        return
    _startup_tasks.add(task)
    try:
        yield
    finally:
        is_cancelled = task not in _startup_tasks
        _startup_tasks.discard(task)
        if is_cancelled:  # even if a plugin has caught or replaced the error
            raise asyncio.CancelledError


def get_startup_exit_status() -> int:
    """Return the status of a server that a signal stopped before it was ready."""
    return INTERRUPTED_STATUS if signal.SIGINT in stop_signals else 0


def _configure_logging(name: str) -> None:
    level = os.environ.get("GYM_HOST_LOG_LEVEL", "warning").upper()
    if level not in logging.getLevelNamesMapping():
        raise ConfigurationError("GYM_HOST_LOG_LEVEL must be debug, info, warning or error.")
    handler = logging.StreamHandler()
    origin = f"[{name}] %(name)s" if name else "%(name)s"
    handler.setFormatter(EpisodeFormatter(f"%(asctime)s %(levelname)s {origin}: %(message)s"))
    logging.basicConfig(level=level, handlers=[handler])
