"""The parent of several workers. It holds their sockets, replaces those that exit, and sums their metrics."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
from dataclasses import replace
from time import monotonic

from gym_host.concurrency import process
from gym_host.concurrency.timeouts import cancel_on_event
from gym_host.concurrency.waiting import Signal
from gym_host.episodes.metrics import Counts, MetricCounts
from gym_host.episodes.pool import get_shutdown_timeout
from gym_host.errors import ConfigurationError, HostError
from gym_host.limits import Limits
from gym_host.runtime.shared_task_files import share_task_files
from gym_host.server.address import generate_id, get_shared_secret
from gym_host.server.asgi import Receive, Scope, Send, send_error
from gym_host.server.listener import bind_socket, serve_app
from gym_host.workers.child import WorkerProcess
from gym_host.workers.exit_status import WorkerExit
from gym_host.workers.service import Control, ServerConfig
from gym_host.workers.serving_worker import WorkerConfig

log = logging.getLogger(__name__)

_METRICS_INTERVAL = 1
_MAX_RESTART_DELAY = 30
_EXIT_TIMEOUT = 5
_STOP_TIMEOUT = 2


async def supervise(plan: ServerConfig) -> int:
    """Serve until told to stop, and return the exit status."""
    options = plan.options
    if sys.platform == "win32":
        raise ConfigurationError("--workers needs Linux or macOS; start several hosts instead.")
    if options.worker_port + options.workers > 65536:
        raise ConfigurationError(f"--worker-port is too high for {options.workers} ports; choose a lower one.")
    with contextlib.ExitStack() as stack:
        public = stack.enter_context(bind_socket(options.host, options.port))
        ports = [options.worker_port and options.worker_port + slot for slot in range(options.workers)]
        worker_sockets = [stack.enter_context(bind_socket(options.host, port, "--worker-port")) for port in ports]
        setup = stack.enter_context(share_task_files(plan.setup))
        return await _Supervisor(replace(plan, setup=setup), public, worker_sockets).run()


class _Worker(WorkerProcess):
    def __init__(self, slot: int, parent: _Supervisor, limits: Limits) -> None:
        super().__init__(slot, limits, parent.notify_change)
        self.banner: str | None = None
        self.open_at_stop: int | None = None
        self.is_drained = False
        self.counts: Counts = {}
        self.collect_totals = parent.collect_totals
        self.broadcast_flag = parent.broadcast_flag
        self._parent = parent

    def on_ready(self, banner: str) -> None:
        self.banner = banner
        self._parent.notify_change()

    def on_draining(self, open_episodes: int) -> None:
        self.open_at_stop = open_episodes
        self._parent.notify_change()

    async def on_drained(self, counts: Counts) -> None:
        self.counts, self.is_drained = counts, True
        self._parent.notify_change()
        await self._parent.wait_until_all_drained()

    @property
    def is_serving(self) -> bool:
        return self.banner is not None and self.open_at_stop is None


class _Supervisor:
    def __init__(self, plan: ServerConfig, public: socket.socket, worker_sockets: list[socket.socket]) -> None:
        self._plan = plan
        self._public = public
        self._worker_sockets = worker_sockets
        self._replica, self._secret = generate_id(), get_shared_secret()
        self._control = Control()
        self._workers: dict[int, _Worker] = {}
        self._changed = Signal()
        self._exited_counts = MetricCounts()
        """The counts of workers that have exited, so that counters never decrease."""
        self._flags: set[str] = set()
        self._started = False
        self._startup_error: str | None = None
        self._status = 0

    async def run(self) -> int:
        control = self._control
        process.on_stop_signal(self._handle_signal)
        async with asyncio.TaskGroup() as tasks:
            restart_tasks = [
                tasks.create_task(self._run_restart_loop(slot)) for slot in range(len(self._worker_sockets))
            ]
            async with cancel_on_event(control.stopping):
                while sum(worker.is_serving for worker in self._workers.values()) < len(self._worker_sockets):
                    await self._changed.wait()
                self._started = True
                control.on_ready(self._workers[0].banner or "")
                while True:
                    await self.collect_totals()  # so that a crash loses only the most recent counts
                    await asyncio.sleep(_METRICS_INTERVAL)
            if process.stop_signals and not self._started:
                await asyncio.gather(*map(self._kill_unless_responding, self._workers.values()))
            await self._shut_down(restart_tasks)
        if process.stop_signals and not self._started:
            return process.get_startup_exit_status()
        if self._startup_error is not None:
            raise ConfigurationError(self._startup_error)
        return self._status

    def notify_change(self) -> None:
        self._changed.fire()
        for worker in self._workers.values():
            worker.channel.notify("set_down", self._get_down_slots())
            worker.channel.notify("add_flags", self._flags)

    def broadcast_flag(self, flag: str) -> None:
        """Send `flag` to every worker, including those that start later."""
        self._flags.add(flag)
        self.notify_change()

    async def collect_totals(self) -> Counts:
        """Sum the workers' counts. For an unresponsive worker, use the last counts that it reported."""

        async def refresh_counts(worker: _Worker) -> None:
            worker.counts = await worker.channel.call("get_counts") or worker.counts

        responsive = [worker for worker in self._workers.values() if worker.banner and worker.is_responsive]
        if refresh_tasks := [asyncio.create_task(refresh_counts(worker)) for worker in responsive]:
            await asyncio.wait(refresh_tasks, timeout=2 * _METRICS_INTERVAL)
        totals = MetricCounts()
        totals.add([self._exited_counts.counts, *(worker.counts for worker in self._workers.values())])
        totals.count("workers", by=sum(worker.is_serving and worker.is_responsive for worker in self._workers.values()))
        return totals.counts

    async def wait_until_all_drained(self) -> None:
        """At shutdown, a worker keeps forwarding requests until the other workers' episodes have ended too."""
        while self._control.stopping.is_set() and any(w.banner and not w.is_drained for w in self._workers.values()):
            await self._changed.wait()

    def _handle_signal(self) -> None:
        self._control.handle_signal()
        self._send_stop()

    def _send_stop(self) -> None:
        for worker in self._workers.values():
            worker.channel.notify("stop", self._control.force_shutdown.is_set())

    async def _kill_unless_responding(self, worker: _Worker) -> None:
        """A worker that is importing a slow plugin would delay the exit until that import ends."""
        if not (await asyncio.wait([worker.channel.call("stop")], timeout=_STOP_TIMEOUT))[0]:
            worker.signal_group(signal.SIGKILL)

    def _get_down_slots(self) -> frozenset[int]:
        serving_slots = {slot for slot, worker in self._workers.items() if worker.is_serving and worker.is_responsive}
        return frozenset(range(len(self._worker_sockets))) - serving_slots if self._started else frozenset()

    async def _shut_down(self, restart_tasks: list[asyncio.Task[None]]) -> None:
        grace_period, workers = self._plan.options.grace_period, self._workers
        deadline = monotonic() + grace_period + get_shutdown_timeout(self._plan.setup.limits) + _EXIT_TIMEOUT
        async with cancel_on_event(self._control.force_shutdown, _METRICS_INTERVAL):
            while any(worker.is_serving for worker in workers.values()):
                await self._changed.wait()
        self._control.on_draining(sum(worker.open_at_stop or 0 for worker in workers.values()), grace_period)
        await asyncio.wait(restart_tasks, timeout=deadline - monotonic())
        for slot, worker in workers.items():
            if not worker.is_drained or all(other.is_drained for other in workers.values()):
                log.error("worker %d did not shut down in time, and is killed", slot)
                worker.signal_group(signal.SIGKILL)
        await asyncio.wait(restart_tasks, timeout=self._plan.setup.limits.cleanup_timeout + _EXIT_TIMEOUT)
        for worker in workers.values():
            worker.signal_group(signal.SIGKILL)

    async def _run_restart_loop(self, slot: int) -> None:
        """Restart the worker in `slot` whenever it exits. Its socket stays open, so connections queue meanwhile."""
        control, restart_delay = self._control, 0.5
        while not control.stopping.is_set():
            try:
                worker, worker_exit = await self._run_worker(slot)
            except OSError as error:
                was_ready, message = False, f"worker {slot} cannot be started: {error.strerror}."
            else:
                was_ready = worker.banner is not None
                message = worker.startup_error or f"worker {slot} (process {worker.process.pid}) {worker_exit}."
                if worker_exit.stacks:
                    log.error("worker %d was running:\n%s", slot, worker_exit.stacks)
                if control.stopping.is_set():
                    self._status = 1 if worker_exit.status and was_ready else self._status
                    return
            if not self._started:
                self._startup_error = self._startup_error or message
                control.force_shutdown.set()
                control.stopping.set()
                self._send_stop()
            elif was_ready:
                log.warning("%s Starting a replacement.", message)
                self._exited_counts.count("worker_deaths")
                restart_delay = 0.5
            else:
                restart_delay = min(2 * restart_delay, _MAX_RESTART_DELAY)
                log.error("%s The next start is in %g s.", message, restart_delay)
                async with (
                    serve_app(_send_unavailable, [self._worker_sockets[slot].dup()]),
                    cancel_on_event(control.stopping, restart_delay),
                ):
                    await asyncio.Future()

    async def _run_worker(self, slot: int) -> tuple[_Worker, WorkerExit]:
        """Start a worker, and return it once it has exited."""
        descriptors = (self._public.fileno(), self._worker_sockets[slot].fileno())
        ports = tuple(sock.getsockname()[1] for sock in self._worker_sockets)
        setup = replace(self._plan.setup, log_resolved_settings=slot == 0 and not self._started)
        plan = replace(self._plan, setup=setup)
        config = WorkerConfig(plan, descriptors, ports, self._replica, self._secret, self._get_down_slots(), slot)
        worker = _Worker(slot, self, self._plan.setup.limits)
        await worker.start(config.serve, descriptors)
        self._workers[slot] = worker
        if self._control.stopping.is_set():
            self._send_stop()
        worker_exit = await worker.watch()
        del self._workers[slot]
        self._exited_counts.add_exited_worker(worker.counts)
        self.notify_change()
        return worker, worker_exit


async def _send_unavailable(scope: Scope, receive: Receive, send: Send) -> None:
    await send_error(send, HostError(503, "This worker has ended, and its replacement does not start."))
