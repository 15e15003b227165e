"""Choosing the worker that a request belongs to, and forwarding the request to it."""

__lazy_modules__ = ["gym_host.server.forwarding"]

import asyncio
import functools
import itertools
import logging
import re
import zlib
from collections.abc import MutableMapping
from typing import Any, NamedTuple

from gym_host.concurrency.waiting import Signal
from gym_host.episodes.credentials import Credentials
from gym_host.episodes.metrics import MetricCounts
from gym_host.episodes.pool import get_shutdown_timeout
from gym_host.errors import HostError, describe
from gym_host.limits import Limits
from gym_host.server.address import WorkerAddress, generate_id
from gym_host.server.asgi import App, Receive, ReplayableBody, Scope, Send, get_request_cycle, send_error
from gym_host.server.forwarding import BufferedResponse, ForwardingClient

log = logging.getLogger(__name__)

FORWARDED = b"x-gym-host-forwarded-to"
"""On a forwarded request, the worker that it is addressed to. Only that worker echoes it in its response."""

_ANY_WORKER = b"any"
_OWNER = re.compile(r"(?P<replica>\w+)\.(?P<slot>\d+)\.\w+@(?P<host>.*):(?P<port>\d+)")
_CREDENTIAL_CACHE_SIZE = 8192
_PROBE = {"method": "GET", "raw_path": b"/livez", "query_string": b"", "headers": [(b"host", b"localhost")]}
_PROBE_TIMEOUT = 10
_MAX_RESENDS = 3
_MISDIRECTED = HostError(421, "This request was forwarded to a worker that no longer has this address.")
_NO_RESPONSE = HostError(502, "The worker that this request belongs to does not answer.")


class Destination(NamedTuple):
    address: tuple[str, int]
    owner: bytes


class Router:
    """The methods that choose a worker return `None` for this worker. `dispatch` forwards to the chosen one."""

    def __init__(self, address: WorkerAddress, limits: Limits) -> None:
        self.address = address
        self.metrics = MetricCounts()
        self.owner = f"{address.replica}.{address.slot}.{generate_id()}@{address.host or ''}:{address.port}"
        """Names this process and its address. It is signed into every credential."""
        self._accepted_targets = (self.owner.encode(), _ANY_WORKER)
        self.limits = limits
        self._round_robin = itertools.count(address.slot)
        self._forwarding_client: ForwardingClient | None = None
        self._in_flight = 0
        self._idle = Signal()
        self._has_warned = False
        self._locate = functools.lru_cache(_CREDENTIAL_CACHE_SIZE)(self._locate_signed)

    def get_owner(self, credentials: Credentials, credential: str) -> Destination | None:
        """Return the worker that `credential` names. An address in an unsigned credential is never used."""
        try:
            return self._locate(credentials, credential)
        except ValueError:
            return None

    def select_by_hash(self, key: bytes, *, opens: bool = True) -> Destination | None:
        """Return the worker that `key` hashes to. If the request `opens` an episode, skip workers that are down."""
        address, first = self.address, zlib.crc32(key)
        slots = ((first + step) % len(address.ports) for step in range(len(address.ports)))
        return self._get_sibling(next((slot for slot in slots if not (opens and slot in address.down)), address.slot))

    def select_round_robin(self, scope: Scope) -> Destination | None:
        """Return the next worker, so that episodes are balanced even if one connection opens them all."""
        address = self.address
        if not address.ports or scope["server"][1] == address.port or any(h[0] == FORWARDED for h in scope["headers"]):
            return None
        slots = (next(self._round_robin) % len(address.ports) for _ in address.ports)
        return self._get_sibling(next((slot for slot in slots if slot not in address.down), address.slot))

    async def accept_forwarded(self, target: bytes, send: Send) -> Send | None:
        """Return a `send` that echoes the header. If `target` is another worker, send 421 and return `None`."""
        if target not in self._accepted_targets:
            await send_error(send, _MISDIRECTED)
            return None

        async def send_marked(message: MutableMapping[str, Any]) -> None:
            if "status" in message:
                message = {**message, "headers": [*message.get("headers", ()), (FORWARDED, target)]}
            await send(message)

        return send_marked

    async def dispatch(
        self, destination: Destination | None, local_app: App, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Forward the request, by one hop. `local_app` handles it if it is this worker's, or its owner has exited."""
        if destination is None or any(header[0] == FORWARDED for header in scope["headers"]):
            return await local_app(scope, receive, send)
        body, marker = ReplayableBody(receive), (FORWARDED, destination.owner)
        self._in_flight += 1
        try:
            response = await self._forward(destination, scope, body, receive)
        except OSError as error:
            if destination.owner == _ANY_WORKER or not await self._is_replaced(destination):
                log.warning("the worker at %s port %d does not answer: %s", *destination.address, describe(error))
                self.metrics.count("forwarded", "no_answer")
                return await send_error(send, _NO_RESPONSE)
        else:
            if marker in response.headers or destination.owner == _ANY_WORKER:
                self.metrics.count("forwarded", "answered")
                headers = [header for header in response.headers if header != marker]
                await send({"type": "http.response.start", "status": response.status, "headers": headers})
                return await send({"type": "http.response.body", "body": b"".join(response.chunks)})
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._idle.fire()
        self.metrics.count("forwarded", "owner_gone")
        return await local_app(scope, body.create_receive(), send)

    async def _forward(
        self, destination: Destination, scope: Scope, body: ReplayableBody, receive: Receive
    ) -> BufferedResponse:
        """On a durable host, send an idempotent request again if its worker dies: the replacement answers it."""
        is_resendable = self.address.is_durable and (
            scope["method"] != "POST" or any(header[0] == b"idempotency-key" for header in scope["headers"])
        )
        client, marker = self._get_forwarding_client(), (FORWARDED, destination.owner)
        resends_left = _MAX_RESENDS if is_resendable else 0
        while True:
            try:
                return await client.send_request(
                    destination.address, scope, body.create_receive(), marker, get_request_cycle(receive)
                )
            except ConnectionError:
                if (resends_left := resends_left - 1) < 0:
                    raise

    async def wait_until_idle(self) -> None:
        """Wait until no forwarded request is in flight."""
        if self._in_flight:
            await self._idle.wait()

    def close(self) -> None:
        if self._forwarding_client is not None:
            self._forwarding_client.close()

    def _locate_signed(self, credentials: Credentials, credential: str) -> Destination | None:
        claim = credentials.read(credential)
        if claim is None:
            raise ValueError("invalid signature")  # an exception is not cached
        address, match = self.address, _OWNER.fullmatch(claim.owner)
        if match is None:
            return None
        if match["replica"] == address.replica:
            if address.is_durable:  # the host may have been restarted with fewer workers
                return self._get_sibling(int(match["slot"]) % (len(address.ports) or 1))
            sibling = self._get_sibling(int(match["slot"]))
            return sibling and Destination(sibling.address, claim.owner.encode())
        if match["host"]:
            return Destination((match["host"], int(match["port"])), claim.owner.encode())
        if not self._has_warned:
            self._has_warned = True
            log.warning("a request belongs to a host that named no address; replicas need --advertise-host")
        return None

    def _get_sibling(self, slot: int) -> Destination | None:
        address = self.address
        return None if slot == address.slot else Destination((address.local_host, address.ports[slot]), _ANY_WORKER)

    def _get_forwarding_client(self) -> ForwardingClient:
        if self._forwarding_client is None:
            response_timeout = self.limits.episode_timeout + get_shutdown_timeout(self.limits)
            self._forwarding_client = ForwardingClient(self.address.options.keep_alive, response_timeout)
        return self._forwarding_client

    async def _is_replaced(self, destination: Destination) -> bool:
        """Return whether another process now listens at the owner's address."""

        async def receive_empty_body() -> MutableMapping[str, Any]:
            return {"type": "http.request"}

        marker = (FORWARDED, destination.owner)
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT):
                return (
                    marker
                    not in (
                        await self._get_forwarding_client().send_request(
                            destination.address, _PROBE, receive_empty_body, marker
                        )
                    ).headers
                )
        except OSError:
            return False
