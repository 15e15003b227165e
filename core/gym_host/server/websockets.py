"""Uvicorn's WebSocket, with less CPU time for each message and less memory for each socket.

It uses attributes that are private to uvicorn, so `pyproject.toml` bounds its version, and tests show that they work.
"""

import asyncio
from typing import Any

from uvicorn.protocols.utils import ClientDisconnected
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import apply_mask  # type: ignore[attr-defined]
from websockets.protocol import State

_FINAL_TEXT_FRAME = 0x81
_MASKED = 0x80
_EXTENDED_LENGTH = 126
"""The value of the length field that means that the next two bytes hold the length."""


class _MessageQueue:
    """The part of `asyncio.Queue` that uvicorn uses, in a twentieth of its memory."""

    __slots__ = ("_loop", "_messages", "waiters")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.waiters: list[asyncio.Future[None]] = []
        self._loop = loop
        self._messages: list[Any] = []

    def empty(self) -> bool:
        return not self._messages

    def put_nowait(self, message: Any) -> None:
        self._messages.append(message)
        while self.waiters:
            if not (waiter := self.waiters.pop()).done():
                waiter.set_result(None)

    async def get(self) -> Any:
        while not self._messages:
            self.waiters.append(waiter := self._loop.create_future())
            try:
                await waiter
            except asyncio.CancelledError:
                self.waiters = [other for other in self.waiters if other is not waiter]
                raise
        return self._messages.pop(0)


class LeanWebSocket(WebSocketsSansIOProtocol):
    queue: Any
    _is_aligned = False
    """Whether each read since the handshake has been one whole frame, so that the next starts with a header."""
    _has_buffered_message = False
    """Whether a message is buffered in `conn`. The next write flushes it first, which preserves the order."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.queue = _MessageQueue(self.loop)
        self._app, self.app = self.app, self._run_app
        super().connection_made(transport)

    def handle_connect(self, event: Any) -> None:
        self._is_aligned = True
        super().handle_connect(event)

    def data_received(self, data: bytes) -> None:
        """A read that is one text message skips the general parser, which is a fifth of a tool step's CPU time."""
        if self._is_aligned:
            length_field = data[1] - _MASKED if len(data) > 1 else -1
            start, size = (8, int.from_bytes(data[2:4])) if length_field == _EXTENDED_LENGTH else (6, length_field)
            self._is_aligned = 0 <= length_field <= _EXTENDED_LENGTH and len(data) == start + size
            is_message = self._is_aligned and data[0] == _FINAL_TEXT_FRAME and not self.frames
            if is_message and size <= self.config.ws_max_size and self.conn.state is State.OPEN:
                self.curr_msg_data_type, self.frames = "text", [apply_mask(data[start:], data[start - 4 : start])]
                return self.send_receive_event_to_app()
        return super().data_received(data)

    async def send(self, message: Any) -> None:
        """Text is written once the other tasks that are ready have run. Consecutive writes take far less CPU time."""
        is_open = self.conn.state is State.OPEN and not self.disconnected and self.writable.is_set()
        if self._has_buffered_message or not is_open or (text := message.get("text")) is None:
            await self.writable.wait()
            if (
                self.close_sent and self.transport.is_closing()
            ):  # after an invalid frame; uvicorn would log a route error
                raise ClientDisconnected
            return await super().send(message)
        self.conn.send_text(text.encode())
        self._has_buffered_message = True
        self.loop.call_soon(self._flush_buffered)
        return None

    def _flush_buffered(self) -> None:
        self._has_buffered_message = False
        if not self.transport.is_closing() and (data := self.conn.data_to_send()):
            self.transport.write(b"".join(data))

    async def _run_app(self, *arguments: Any) -> Any:
        try:
            return await self._app(*arguments)
        finally:
            self._flush_buffered()  # uvicorn closes the socket next

    def send_receive_event_to_app(self) -> None:
        """Uvicorn stops reading after each message, at two system calls. That is needless if the app waits for it."""
        if self.read_paused or not self.queue.waiters:
            return super().send_receive_event_to_app()
        self.read_paused = True
        super().send_receive_event_to_app()
        self.read_paused = False
        return None

    def start_keepalive(self) -> None:
        """The handshake is over, so its parsed headers can go."""
        self.request.headers.clear()
        self.response.headers.clear()
        super().start_keepalive()

    def send_keepalive_ping(self) -> None:
        """A socket that is closing gets no ping, but the same time in which to read what is left."""
        super().send_keepalive_ping()
        if self.pong_timer is None and self.ping_timeout is not None:
            self.pong_timer = self.loop.call_later(self.ping_timeout, self.keepalive_timeout)

    def keepalive_timeout(self) -> None:
        """Closing waits for the write buffer to drain, which never happens if the client has stopped reading."""
        super().keepalive_timeout()
        if self.transport.get_write_buffer_size():
            self.transport.abort()
