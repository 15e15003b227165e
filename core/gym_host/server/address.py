"""A worker's sockets and URLs, and the state that it shares with the other workers of its host."""

import ipaddress
import os
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from gym_host.declarations import get_option_hooks
from gym_host.episodes.metrics import Counts
from gym_host.server.options import ServerOptions, format_url


def generate_id() -> str:
    return os.urandom(4).hex()


def get_shared_secret() -> str:
    return os.environ.get("GYM_HOST_SECRET") or os.urandom(32).hex()


@dataclass
class WorkerAddress:
    """With only `options` and `public`, it describes a host with a single worker."""

    options: ServerOptions
    public: socket.socket
    own: socket.socket | None = None
    slot: int = 0
    ports: tuple[int, ...] = ()
    """Each worker's own port, by slot."""
    replica: str = field(default_factory=generate_id)
    secret: str = field(default_factory=get_shared_secret, repr=False)
    down: frozenset[int] = frozenset()
    """The slots whose worker does not respond, is stopping or is being replaced."""
    collect_totals: Callable[[], Awaitable[Counts]] | None = None
    """Returns the metric counts summed over all workers."""
    flags: set[str] = field(default_factory=set)
    """Conditions that any worker of this host has detected. They are never cleared."""
    broadcast_flag: Callable[[str], Awaitable[None]] | None = None
    """Adds a flag to the `flags` of all workers."""

    def __post_init__(self) -> None:
        identities = get_option_hooks().gym_stored_identity(options=self.options)
        self.is_durable = bool(identities)
        """Whether a worker takes over the episodes of its slot from earlier workers, also of an earlier host."""
        if identities:
            self.replica, self.secret = identities[0]
        address, public_port = self.public.getsockname()[:2]
        is_wildcard = ipaddress.ip_address(address).is_unspecified
        self.sockets = [self.public, self.own] if self.own else [self.public]
        self.port: int = self.sockets[-1].getsockname()[1]
        self.local_host: str = ("::1" if ":" in address else "127.0.0.1") if is_wildcard else address
        self.url = format_url(self.local_host, public_port)
        """The public port, as reached from this machine."""
        self.host = self.options.advertise_host or (None if is_wildcard else self.options.host)
        """How others reach this machine, if that is known."""
        tool_port = public_port if self.is_durable else self.port  # a restart may change the worker's own port
        self.base_url = self.options.public_url or (self.host and format_url(self.host, tool_port))
        """Where tool accesses point."""

    async def set_flag(self, flag: str) -> None:
        """Add `flag` to the `flags` of every worker of this host."""
        self.flags.add(flag)
        if self.broadcast_flag is not None:
            await self.broadcast_flag(flag)
