"""One WebSocket connection: replies to each request in order, until the client disconnects."""

import asyncio
import contextlib
from typing import Any

from fastapi import WebSocket, WebSocketDisconnect

from gym_host_openenv.rpc import handle_rpc
from gym_host_openenv.session import Session
from gym_host_openenv.session_registry import SessionRegistry
from gym_host_openenv.wire import ProtocolError, parse_json, serialize_reply

_RECEIVE = "websocket.receive"
_WATCH_DELAY_SECONDS = 0.1
_MAX_READ_AHEAD_BYTES = 1024 * 1024
_MESSAGE_OVERHEAD = 256


class Connection:
    """One task reads, handles and replies. A second task detects a disconnect, only during a slow request."""

    __slots__ = (
        "_busy",
        "_disconnected",
        "_read_ahead",
        "_registry",
        "_session",
        "_socket",
        "_task",
        "_timer",
        "_watcher",
    )

    def __init__(self, socket: WebSocket, session: Session, registry: SessionRegistry) -> None:
        self._socket = socket
        self._session = session
        self._registry = registry
        self._task: asyncio.Task[None] | None = None
        self._read_ahead: list[Any] = []
        """Messages that the watcher has received and that are not yet handled."""
        self._busy = False
        self._disconnected = False
        self._timer: asyncio.TimerHandle | None = None
        self._watcher: asyncio.Task[None] | None = None

    async def serve(self) -> None:
        # A separate task, so that resuming it does not traverse the thirty frames of the route's middleware.
        self._task = asyncio.create_task(self._serve_requests())
        try:
            with contextlib.suppress(WebSocketDisconnect):
                await self._task
        except asyncio.CancelledError:
            if not self._disconnected:
                raise
        finally:
            await self._session.close()

    async def _serve_requests(self) -> None:
        socket, session, loop = self._socket, self._session, asyncio.get_running_loop()
        while (message := self._read_ahead.pop(0) if self._read_ahead else await socket.receive())["type"] == _RECEIVE:
            self._busy = True
            if self._timer is None:  # never cancelled, so that quick requests share one
                self._timer = loop.call_later(_WATCH_DELAY_SECONDS, self._start_watcher_if_busy)
            try:
                match message := parse_json(_get_payload(message)):
                    case {"type": "step"}:
                        reply = await session.step(message.get("data"))
                    case {"type": "close"}:
                        await session.close()
                        return await socket.close()
                    case _:
                        reply = await self._handle_request(message)
            except ProtocolError as error:
                reply = serialize_reply("error", error.data)
            finally:
                self._busy = False
                if self._watcher is not None and not self._disconnected:
                    self._watcher.cancel()
                    self._watcher = None
            if self._disconnected:
                break
            await socket.send({"type": "websocket.send", "text": reply})
            del message, reply  # or an idle socket would hold them
        return None

    async def _handle_request(self, request: Any) -> str:
        match request:
            case {"type": "reset"}:
                return await self._session.reset(request.get("data"))
            case {"type": "state"}:
                return self._session.serialize_state()
            case {"type": "mcp"}:
                return serialize_reply("mcp", await handle_rpc(request.get("data"), self._registry, self._session))
        raise ProtocolError("UNKNOWN_TYPE", "A message is an object whose type is reset, step, state, mcp or close.")

    def _start_watcher_if_busy(self) -> None:
        self._timer = None
        if self._busy and self._watcher is None:
            self._watcher = asyncio.create_task(self._watch_for_disconnect())

    async def _watch_for_disconnect(self) -> None:
        size = sum(len(_get_payload(message)) + _MESSAGE_OVERHEAD for message in self._read_ahead)
        while size < _MAX_READ_AHEAD_BYTES:
            message = await self._socket.receive()
            if message["type"] != _RECEIVE and self._task is not None:
                self._disconnected = True
                self._task.cancel()
                return await self._session.close()  # here too, since a tool may swallow the cancellation
            self._read_ahead.append(message)
            size += len(_get_payload(message)) + _MESSAGE_OVERHEAD
        return None


def _get_payload(message: Any) -> str | bytes:
    return message.get("text") or message.get("bytes") or ""


async def reject_connection(socket: WebSocket, error: ProtocolError) -> None:
    """Send `error` as a message and close. OpenEnv's clients do not show the body of a rejected handshake."""
    with contextlib.suppress(WebSocketDisconnect):
        await socket.send_text(serialize_reply("error", error.data))
        await socket.close(1008)
