"""The main coroutine of a worker process under `--workers`."""

import socket
from dataclasses import dataclass

from gym_host.concurrency import process
from gym_host.concurrency.scheduler import Scheduler
from gym_host.episodes.metrics import Counts
from gym_host.server.address import WorkerAddress
from gym_host.server.routing import Router
from gym_host.workers.channel import Channel
from gym_host.workers.service import Control, ServerConfig, run_service

_MAX_SPINNING_THREADS = 4


@dataclass
class WorkerConfig:
    """Sent to a worker over its channel, so that `secret` appears on no command line."""

    plan: ServerConfig
    descriptors: tuple[int, int]
    """The file descriptors of the public socket and of the worker's own socket."""
    ports: tuple[int, ...]
    replica: str
    secret: str
    down: frozenset[int]
    slot: int

    async def serve(self, channel: Channel) -> int:
        public, own = map(_open_inherited_socket, self.descriptors)
        address = WorkerAddress(
            self.plan.options, public, own, self.slot, self.ports, self.replica, self.secret, self.down
        )
        router = Router(address, self.plan.setup.limits)
        control = _ParentControl(channel, router)
        # A signal never forces shutdown: a service manager may signal the worker as well as its parent.
        process.on_stop_signal(control.stop)
        channel.listen_in_background(control).add_done_callback(lambda _: control.stop(force=True))
        return await run_service(self.plan, router, control)


class _ParentControl(Control):
    """Handles the parent's calls, and reports status to it."""

    def __init__(self, channel: Channel, router: Router) -> None:
        super().__init__()
        self._channel = channel
        self._router = router
        router.address.collect_totals = self._collect_totals
        router.address.broadcast_flag = lambda flag: channel.call("broadcast_flag", flag)

    def configure_stall_handling(self, scheduler: Scheduler, stall_timeout: float) -> None:
        scheduler.monitor.set_hard_timeout(2 * stall_timeout + 60)  # in case the parent has exited
        scheduler.max_spinning = _MAX_SPINNING_THREADS

    def set_down(self, slots: frozenset[int]) -> None:
        self._router.address.down = slots

    def add_flags(self, flags: set[str]) -> None:
        self._router.address.flags |= flags

    def get_counts(self) -> Counts:
        return self._router.metrics.counts

    def stop(self, force: bool = False) -> None:
        self.stopping.set()
        if force:
            self.force_shutdown.set()

    def on_ready(self, banner: str) -> None:
        self._channel.notify("on_ready", banner)

    def on_draining(self, open_episodes: int, grace_period: float) -> None:
        self._channel.notify("on_draining", open_episodes)

    async def on_drained(self) -> None:
        await self._channel.call("on_drained", self.get_counts())

    async def _collect_totals(self) -> Counts:
        return await self._channel.call("collect_totals") or self.get_counts()


def _open_inherited_socket(descriptor: int) -> socket.socket:
    inherited = socket.socket(fileno=descriptor)
    inherited.set_inheritable(False)
    return inherited
