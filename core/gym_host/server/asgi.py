"""Reading a request and sending a response in plain ASGI."""

import itertools
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from gym_host.errors import HostError, build_error_body
from gym_host.serialization import encode

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]
Headers = dict[bytes, bytes]

JSON = (b"content-type", b"application/json")
END_OF_BODY = {"type": "http.response.body"}
_OK_RESPONSE_TEMPLATE = b"HTTP/1.1 200 OK\r\n%b: %b\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n%b"
_STATUS_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class ClientDisconnectError(Exception):
    """The client disconnected before its whole request was received."""


class ReplayableBody:
    """A request's body that can be read more than once."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._messages: list[MutableMapping[str, Any]] = []

    def create_receive(self) -> Receive:
        """Return a `receive` that starts at the beginning of the body."""
        indexes = itertools.count()

        async def receive() -> MutableMapping[str, Any]:
            if (index := next(indexes)) < len(self._messages):
                return self._messages[index]
            self._messages.append(message := await self._receive())
            return message

        return receive


def get_request_cycle(receive: Receive) -> Any:
    """Return uvicorn's private state of the request, whose `disconnected` can be read without waiting, or `None`."""
    return getattr(receive, "__self__", None)


def get_bearer_token(headers: Headers) -> bytes:
    authorization = headers.get(b"authorization", b"")
    return authorization[7:].strip() if authorization[:7].lower() == b"bearer " else b""


def get_first_segment(scope: Scope) -> str:
    path: str = scope["path"]
    return path[1:].partition("/")[0]


def build_too_large_error(limit: int) -> HostError:
    return HostError(413, f"The body is longer than the limit of {limit} bytes.")


async def read_body(headers: Headers, receive: Receive, limit: int) -> bytes | None:
    """Return the body, or `None` as soon as it is known to be longer than `limit`."""
    if int(headers.get(b"content-length", 0)) > limit:
        return None
    chunks: list[bytes] = []
    size = 0
    while True:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientDisconnectError
        chunk: bytes = message.get("body", b"")
        size += len(chunk)
        if size > limit:
            return None
        if not message.get("more_body"):
            return b"".join((*chunks, chunk)) if chunks else chunk
        chunks.append(chunk)


def get_status_headers(status: int) -> dict[str, str]:
    """Return the headers that HTTP specifies for an error response with this `status`."""
    return _STATUS_HEADERS.get(status, {})


async def send_error(send: Send, error: HostError) -> None:
    body = encode(build_error_body(error))
    headers = [JSON, (b"content-length", b"%d" % len(body))]
    headers += [(name.encode(), value.encode()) for name, value in get_status_headers(error.status).items()]
    await send({"type": "http.response.start", "status": error.status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def try_write_response(send: Any, content_type: bytes, body: bytes) -> bool:
    """Write a 200 response to uvicorn's socket in one call, which saves an eighth of a call's CPU time.

    The caller then sends `END_OF_BODY`. Return False without writing if `send` is not uvicorn's own or is unusable.
    These attributes are private to uvicorn, so `pyproject.toml` bounds its version, and a test shows that they work.
    """
    try:
        cycle = send.__self__
        [(name, date)], write = cycle.default_headers, cycle.transport.write
        if not cycle.keep_alive or cycle.disconnected or cycle.response_started:
            return False
    except AttributeError, ValueError:
        return False
    cycle.response_started = True
    write(_OK_RESPONSE_TEMPLATE % (name, date, content_type, len(body), body))
    return True


def coalesce_writes(send: Send) -> Send:
    """Wrap `send` so that the headers and the body of a 200 JSON response are sent in one write."""
    pending: list[MutableMapping[str, Any]] = []

    async def send_coalesced(message: MutableMapping[str, Any]) -> None:
        if message.get("status") == 200:
            if [header for header in message["headers"] if header[0] != b"content-length"] == [JSON]:
                return pending.append(message)
        elif pending:
            head = pending.pop()
            if not message.get("more_body") and try_write_response(send, JSON[1], message.get("body", b"")):
                return await send(END_OF_BODY)
            await send(head)
        return await send(message)

    return send_coalesced
