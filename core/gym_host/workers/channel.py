"""Two-way RPC between the parent process and one worker."""

import asyncio
import inspect
import itertools
import pickle
import socket
from collections.abc import Awaitable
from typing import Any, Self

from gym_host.concurrency.waiting import run_shielded

_LENGTH_BYTES = 8


class Channel:
    """Sends pickled messages over a socket pair, which no other process can access."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._request_ids = itertools.count()
        self._pending: dict[int, asyncio.Future[Any]] = {}

    @classmethod
    async def open(cls, sock: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=sock))

    @property
    def is_closed(self) -> bool:
        return self._writer.is_closing()

    def close(self) -> None:
        self._writer.close()
        for request_id in list(self._pending):
            self._resolve(request_id, None)

    async def receive_first_message(self) -> Any:
        """Return the arguments of the first message, or `None` if the peer has disconnected."""
        try:
            return (await self._receive())[2]
        except asyncio.IncompleteReadError, ConnectionError:
            return None

    def listen_in_background(self, handler: object) -> asyncio.Task[None]:
        self._listen_task = asyncio.create_task(self.listen(handler))
        return self._listen_task

    def notify(self, method: str, *arguments: Any) -> None:
        self._send(None, method, arguments)

    def call(self, method: str, *arguments: Any) -> asyncio.Future[Any]:
        """Call the peer's `method`. The future gets its result, or `None` if the peer has disconnected."""
        request_id, future = next(self._request_ids), asyncio.get_running_loop().create_future()
        if self._send(request_id, method, arguments):
            self._pending[request_id] = future
        else:
            future.set_result(None)
        return future

    async def listen(self, handler: object) -> None:
        """Dispatch the peer's calls to the methods of `handler`, until the peer disconnects."""
        try:
            while True:
                request_id, method, value = await self._receive()
                if method is None:
                    self._resolve(request_id, value)
                elif inspect.isawaitable(result := getattr(handler, method)(*value)):
                    run_shielded(self._send_result_when_done(request_id, result))
                elif request_id is not None:
                    self._send(request_id, None, result)
        except asyncio.IncompleteReadError, ConnectionError:
            return
        finally:
            self.close()

    async def _receive(self) -> Any:
        length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
        return pickle.loads(await self._reader.readexactly(length))

    async def _send_result_when_done(self, request_id: int, result: Awaitable[Any]) -> None:
        try:
            self._send(request_id, None, await result)
        except Exception:
            self.close()  # otherwise the peer would wait forever
            raise

    def _resolve(self, request_id: int, value: Any) -> None:
        if not (future := self._pending.pop(request_id)).done():
            future.set_result(value)

    def _send(self, request_id: int | None, method: str | None, value: Any) -> bool:
        if self._writer.is_closing():
            return False
        message = pickle.dumps((request_id, method, value))
        self._writer.write(len(message).to_bytes(_LENGTH_BYTES) + message)
        return True
