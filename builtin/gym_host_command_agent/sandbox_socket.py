"""The socket through which one episode's sandbox reaches the gateway."""

import asyncio
import contextlib
import contextvars
import hmac
import logging
import socket

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from gym_host.errors import HostError
from gym_host.server.asgi import App, Receive, Scope, Send, get_bearer_token, send_error
from gym_host.server.routing import FORWARDED

MAX_CONNECTIONS = 32

_KEEP_ALIVE_SECONDS = 75
_ACCEPT_RETRY_SECONDS = 0.1
_REPLACED_HEADERS = (b"authorization", b"x-api-key", FORWARDED)
_UNAUTHORIZED = HostError(401, "From a sandbox, a request needs its own episode's token or model key.")

_server_log = logging.getLogger(f"{__name__}.uvicorn")
_server_log.setLevel(logging.ERROR)  # otherwise a program could flood the log with invalid requests


class _Connection(H11Protocol):
    """Uses h11, which unlike the faster httptools limits header size and handles one request at a time."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config, ServerState(), {})
        self.logger, self.access_log = _server_log, False
        self.lost = asyncio.Event()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.lost.set()


class SandboxSocket:
    """Forwards only requests with one of `credentials`, which the gateway restricts to that episode's routes."""

    def __init__(self, gateway: App, listener: socket.socket) -> None:
        self.credentials: list[str] = []
        self._gateway = gateway
        self._listener = listener
        self._config = uvicorn.Config(
            self._handle_request,
            interface="asgi3",
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._connection_slots = asyncio.Semaphore(MAX_CONNECTIONS)
        listener.setblocking(False)
        # As on the worker's own socket, a request starts in no episode's context.
        self._task = asyncio.create_task(self._accept(), context=contextvars.Context())

    async def close(self) -> None:
        self._task.cancel()
        try:
            await asyncio.wait([self._task])
        finally:
            self._listener.close()

    async def _accept(self) -> None:
        async with asyncio.TaskGroup() as connections:
            while await self._connection_slots.acquire():  # further connections wait in the listen backlog
                try:
                    accepted, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                except OSError:
                    self._connection_slots.release()
                    await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                else:
                    connections.create_task(self._serve(accepted))

    async def _serve(self, accepted: socket.socket) -> None:
        """Serve a connection. It holds its slot until its request is done, since a disconnect cancels no tool call."""
        connection = _Connection(self._config)
        with contextlib.suppress(OSError):
            transport, _ = await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, accepted)
            try:
                await connection.lost.wait()
            finally:
                transport.abort()
        if connection.tasks:
            await asyncio.wait(connection.tasks)
        self._connection_slots.release()

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        for token in (get_bearer_token(headers), headers.get(b"x-api-key", b"")):
            if any(hmac.compare_digest(token, credential.encode()) for credential in self.credentials):
                other_headers = [header for header in scope["headers"] if header[0] not in _REPLACED_HEADERS]
                scope["headers"] = [*other_headers, (b"authorization", b"Bearer " + token)]
                # Wrapped, so that `try_write_response` does not bypass h11.
                return await self._gateway(scope, receive, lambda message: send(message))
        return await send_error(send, _UNAUTHORIZED)
