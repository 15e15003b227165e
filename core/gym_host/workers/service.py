"""The lifecycle of one server process: start-up, serving and graceful shutdown."""

import asyncio
import contextlib
import faulthandler
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

from gym_host.concurrency import process
from gym_host.concurrency.scheduler import Scheduler
from gym_host.concurrency.timeouts import cancel_on_event
from gym_host.runtime.runtime import Runtime, Setup
from gym_host.server.address import WorkerAddress
from gym_host.server.listener import bind_socket, serve_runtime
from gym_host.server.options import ServerOptions
from gym_host.server.routing import Router

log = logging.getLogger(__name__)

_GC_THRESHOLD = 20_000
_WATCHDOG_MARGIN_SECONDS = 2


@dataclass
class ServerConfig:
    """What to serve. It is pickled for each worker, so its functions must be module-level, or a `partial` of one."""

    setup: Setup
    options: ServerOptions
    new_runtime: Callable[[Setup], Runtime]
    banner: Callable[[Runtime, str], str]


class Control:
    """Tells a server when to stop, and receives its status. This base class handles signals and prints."""

    def __init__(self) -> None:
        self.stopping = asyncio.Event()
        self.force_shutdown = asyncio.Event()
        self.was_ready = False

    def handle_signal(self) -> None:
        """The first signal stops the server, and the second skips the rest of the grace period."""
        (self.force_shutdown if self.stopping.is_set() else self.stopping).set()

    def configure_stall_handling(self, scheduler: Scheduler, stall_timeout: float) -> None:
        """There is no supervisor, so a stalled process exits and its service manager can restart it."""
        scheduler.monitor.exits_on_stall = True
        scheduler.monitor.set_hard_timeout(stall_timeout + _WATCHDOG_MARGIN_SECONDS)
        if sys.platform != "win32":
            signal.signal(signal.SIGTSTP, _suspend)

    def on_ready(self, banner: str) -> None:
        self.was_ready = True
        print(banner, flush=True)

    def on_draining(self, open_episodes: int, grace_period: float) -> None:
        if open_episodes and grace_period:
            count_text = "1 open episode" if open_episodes == 1 else f"{open_episodes} open episodes"
            print(f"Waiting up to {grace_period:g} s for {count_text}.", file=sys.stderr)

    async def on_drained(self) -> None:
        """Called once every episode has ended. The sockets close when this returns."""


def _suspend(signal_number: int, frame: object) -> None:
    """Stop the process on Ctrl-Z without counting the suspended time as a stall."""
    faulthandler.cancel_dump_traceback_later()
    os.kill(os.getpid(), signal.SIGSTOP)


async def serve_in_process(plan: ServerConfig) -> int:
    """Serve in this process until a stop signal arrives, and return the exit status."""
    control = Control()
    process.on_stop_signal(control.handle_signal, cancel_startup=True)
    with bind_socket(plan.options.host, plan.options.port) as public:
        try:
            status = await run_service(plan, Router(WorkerAddress(plan.options, public), plan.setup.limits), control)
        except asyncio.CancelledError:
            if control.was_ready or not process.stop_signals:
                raise
    return status if control.was_ready else process.get_startup_exit_status()


async def run_service(plan: ServerConfig, router: Router, control: Control) -> int:
    grace_period, url = plan.options.grace_period, None
    async with contextlib.AsyncExitStack() as stack:
        async with cancel_on_event(control.stopping):
            runtime = plan.new_runtime(replace(plan.setup, secret=router.address.secret))
            await stack.enter_async_context(runtime)
            url = await stack.enter_async_context(serve_runtime(runtime, plan.options, router))
        if url is None or process.stop_signals:
            return 0
        scheduler, status = runtime.pool.scheduler, 0

        def stop_on_stuck_threads() -> None:
            nonlocal status
            log.error("%d threads are stuck, so this worker shuts down", len(scheduler.threads.stuck))
            status = 1
            control.stopping.set()

        scheduler.on_too_many_stuck = stop_on_stuck_threads
        control.configure_stall_handling(scheduler, plan.setup.limits.stall_timeout)
        # Open episodes are long-lived and hold little garbage, so the collector need not walk them often.
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD)
        control.on_ready(plan.banner(runtime, url))
        await control.stopping.wait()
        admission = runtime.pool.admission
        admission.accepting = False
        control.on_draining(admission.used_slot_count, grace_period)
        async with cancel_on_event(control.force_shutdown, grace_period):
            await admission.emptied()
            await router.wait_until_idle()
        await runtime.end_episodes()
        await control.on_drained()
    return status
