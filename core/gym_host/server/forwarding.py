"""An HTTP client that forwards a request to another worker and reads its response.

This does not use aiohttp, since with it a forwarded tool call costs 1.65 times the CPU (374 µs against 226 µs, both
workers together, in the load of `benchmarks/workers.py`). Behind a balancer, or with session cookies, most calls are
forwarded. The owner must also see exactly the bytes that the client sent.
"""

import asyncio
import contextlib
import socket
from time import monotonic

import httptools

from gym_host.concurrency.timeouts import Deadlines
from gym_host.server.asgi import ClientDisconnectError, Receive, Scope
from gym_host.tools.runner import ToolClient

Address = tuple[str, int]
Header = tuple[bytes, bytes]

_CONNECT_TIMEOUT = 5
_DISCONNECT_POLL_SECONDS = 0.25
_SMALL_BODY_BYTES = 64 * 1024
_MAX_IDLE_PER_ADDRESS = 256
_HOP_BY_HOP_HEADERS = frozenset({b"connection", b"keep-alive", b"te", b"upgrade", b"expect", b"date"})
# The kernel then detects an unreachable peer within 30 s.
_TCP_KEEPALIVE_OPTIONS = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 25_000}


class BufferedResponse:
    """A buffered response. Its methods are the parser's callbacks."""

    __slots__ = ("chunks", "headers", "is_complete", "should_close", "status")

    def __init__(self) -> None:
        self.status = 0
        self.headers: list[Header] = []
        self.chunks: list[bytes] = []
        self.is_complete = self.should_close = False

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name := name.lower()) not in _HOP_BY_HOP_HEADERS:
            self.headers.append((name, value))
        elif name == b"connection":
            self.should_close = b"close" in value.lower()

    def on_body(self, chunk: bytes) -> None:
        self.chunks.append(chunk)

    def on_message_complete(self) -> None:
        self.is_complete = True


class _Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader = reader
        self.writer = writer
        self.last_used = 0.0
        self.is_reusable = False
        self.client: ToolClient | None = None
        """The sender of the request that is being forwarded."""

    def close(self) -> None:
        self.writer.transport.abort()

    async def read_response(self, method: str) -> BufferedResponse:
        response = BufferedResponse()
        parser = httptools.HttpResponseParser(response)
        # A response to HEAD has a Content-Length but no body.
        data = (
            await self.reader.readuntil(b"\r\n\r\n") if method == "HEAD" else await self.reader.read(_SMALL_BODY_BYTES)
        )
        while data:
            parser.feed_data(data)
            if response.is_complete or method == "HEAD":
                response.status = parser.get_status_code()
                return response
            data = await self.reader.read(_SMALL_BODY_BYTES)
        raise ConnectionError("the connection closed before the response")

    async def stream_body(self, receive: Receive, chunked: bool) -> None:
        try:
            more_body = True
            while more_body:
                chunk, more_body = await _receive_chunk(receive)
                if chunked:
                    chunk = (b"%x\r\n%b\r\n" % (len(chunk), chunk) if chunk else b"") + (
                        b"" if more_body else b"0\r\n\r\n"
                    )
                self.writer.write(chunk)
                await self.writer.drain()
            self.is_reusable = True
        except ClientDisconnectError as error:
            self.reader.set_exception(error)
        except OSError, RuntimeError:  # the connection is closed, which the reader sees too
            return


class ForwardingClient:
    """A pool of connections to other workers. It never sends a request twice."""

    def __init__(self, keep_alive: float, response_timeout: float) -> None:
        self._idle_timeout = keep_alive / 2  # well before the other end would close it
        self._idle: dict[Address, dict[_Connection, None]] = {}
        self._response_deadlines = Deadlines(response_timeout, _Connection.close)
        self._eviction_deadlines = Deadlines(self._idle_timeout, self._evict_expired)
        self._poll_deadlines = Deadlines(_DISCONNECT_POLL_SECONDS, self._propagate_disconnect)

    def close(self) -> None:
        self._poll_deadlines.close()
        self._response_deadlines.close()
        self._eviction_deadlines.close()
        for idle in self._idle.values():
            for connection in idle:
                connection.close()
        self._idle.clear()

    async def send_request(
        self, address: Address, scope: Scope, receive: Receive, marker: Header, client: ToolClient | None = None
    ) -> BufferedResponse:
        """Send the request with the extra header `marker`.

        Raises `OSError` if no response arrives. If `client` disconnects, closes the connection and raises
        `ClientDisconnectError`.
        """
        head, length = _build_request_head(scope, marker)
        is_small = length is not None and length <= _SMALL_BODY_BYTES
        more_body = is_small
        while more_body:
            chunk, more_body = await _receive_chunk(receive)
            head += chunk
        connection = self._acquire_connection(address) or await _connect(address)
        connection.is_reusable = is_small
        # The owner may reject a large body without reading it, so it is sent while the response is awaited.
        stream_task = None if is_small else asyncio.create_task(connection.stream_body(receive, length is None))
        connection.client = client
        self._response_deadlines.start(connection)
        self._poll_deadlines.start(connection)
        try:
            connection.writer.write(head)
            response = await connection.read_response(scope["method"])
        except (EOFError, RuntimeError, asyncio.LimitOverrunError, httptools.HttpParserError) as error:
            connection.close()
            raise ConnectionError("the response is not HTTP") from error
        except BaseException:
            connection.close()
            raise
        finally:
            connection.client = None
            self._response_deadlines.stop(connection)
            self._poll_deadlines.stop(connection)
            if stream_task is not None:
                stream_task.cancel()
        connection.is_reusable &= not response.should_close
        self._release_connection(address, connection)
        return response

    def _propagate_disconnect(self, connection: _Connection) -> None:
        if connection.client is not None and connection.client.disconnected:
            connection.is_reusable = False  # if the response has just arrived, the next request would get this error
            connection.reader.set_exception(ClientDisconnectError())
        else:
            self._poll_deadlines.start(connection)

    def _acquire_connection(self, address: Address) -> _Connection | None:
        idle = self._idle.get(address)
        while idle:
            connection, _ = idle.popitem()
            is_fresh = monotonic() - connection.last_used < self._idle_timeout
            if is_fresh and not connection.reader.at_eof() and not connection.writer.is_closing():
                return connection
            connection.close()
        return None

    def _release_connection(self, address: Address, connection: _Connection) -> None:
        if address not in self._idle:
            self._idle[address] = {}
            self._eviction_deadlines.start(address)
        if connection.is_reusable and len(self._idle[address]) < _MAX_IDLE_PER_ADDRESS:
            connection.last_used = monotonic()
            self._idle[address][connection] = None
        else:
            connection.close()

    def _evict_expired(self, address: Address) -> None:
        """Close expired connections, and remove `address` once it has none, since replicas can be removed."""
        idle, now = self._idle[address], monotonic()
        for connection in [connection for connection in idle if now - connection.last_used >= self._idle_timeout]:
            del idle[connection]
            connection.close()
        if idle:
            self._eviction_deadlines.start(address)
        else:
            del self._idle[address]


def _build_request_head(scope: Scope, marker: Header) -> tuple[bytes, int | None]:
    """Return the request line and headers, and the body's length, which is `None` if it is chunked."""
    target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
    lines = [b"%b %b HTTP/1.1" % (scope["method"].encode(), target), b": ".join(marker)]
    length: int | None = 0
    for header in scope["headers"]:
        name = header[0]
        if name not in _HOP_BY_HOP_HEADERS:
            lines.append(b": ".join(header))
            if name == b"content-length":
                length = int(header[1])
            elif name == b"transfer-encoding":
                length = None
    return b"\r\n".join(lines) + b"\r\n\r\n", length


async def _receive_chunk(receive: Receive) -> tuple[bytes, bool]:
    message = await receive()
    if message["type"] != "http.request":
        raise ClientDisconnectError
    return message.get("body", b""), message.get("more_body", False)


async def _connect(address: Address) -> _Connection:
    async with asyncio.timeout(_CONNECT_TIMEOUT):
        reader, writer = await asyncio.open_connection(*address)
    with contextlib.suppress(OSError):
        sock = writer.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_KEEPALIVE_OPTIONS.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return _Connection(reader, writer)
