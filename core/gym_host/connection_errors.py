"""Recognizing an exception that reports a failed connection or a closed stream, without importing its library.

Types and error codes decide. A message counts only whole, since it often quotes an agent's arguments.
"""

import errno
import re
import socket
import traceback
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from typing import Any
from urllib.parse import urlsplit

_CLASS_NAMES = frozenset({"ConnectionError", "ConnectError", "ConnectTimeout", "APIConnectionError"})
"""In any package, such as builtins, requests, redis, httpx and openai."""
_HTTPX_CLASS_NAMES = ("NetworkError", "RemoteProtocolError", "ProxyError")
_CLASS_NAMES_BY_PACKAGE = {
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "anyio": ("BrokenResourceError", "BrokenWorkerProcess", "ClosedResourceError", "EndOfStream", "IncompleteRead"),
    "asyncio": ("IncompleteReadError",),
    "concurrent": ("BrokenExecutor",),
    "http": ("BadStatusLine", "IncompleteRead", "NotConnected"),
    "httpcore": _HTTPX_CLASS_NAMES,
    "httpcore2": _HTTPX_CLASS_NAMES,
    "httpx": _HTTPX_CLASS_NAMES,
    "httpx2": _HTTPX_CLASS_NAMES,
    "pexpect": ("EOF",),
    "playwright": ("TargetClosedError",),
    "pymongo": ("ConnectionFailure",),
    "requests": ("ChunkedEncodingError",),
    "smtplib": ("SMTPServerDisconnected",),
    "socket": ("gaierror",),
    "ssl": ("SSLEOFError", "SSLZeroReturnError"),
    "trio": ("BrokenResourceError", "ClosedResourceError", "EndOfChannel"),
    "urllib3": ("ConnectTimeoutError", "ProtocolError", "ProxyError"),
    "websocket": ("WebSocketConnectionClosedException",),
    "websockets": ("ConnectionClosed",),
}
_ERRNOS = frozenset(
    {errno.EBADF, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETRESET, errno.ENETUNREACH}
    | {errno.ENOTCONN, errno.ETIMEDOUT}
)
_CLOSED_STREAM_MESSAGES = frozenset(
    {"I/O operation on closed file", "handle is closed", "Cannot operate on a closed database", "Session is closed"}
    | {"Cannot send a request, as the client has been closed"}
    | {f"{operation} closed file" for operation in ("write to", "flush of", "read of", "readline of", "peek of")}
)
"""The standard library, aiohttp and httpx have no type or code for these, so the whole message is compared."""
_STREAM_MODULES = ("multiprocessing.connection", "ftplib")
"""An `EOFError` from any other module is about truncated data."""
_HTTP_STATUS_CLASS_NAMES = frozenset({"HTTPError", "HTTPStatusError", "ClientResponseError", "APIStatusError"})
_UNAVAILABLE_STATUSES = (429, 502, 503, 504)
_CONNECTION_SQLSTATES = ("08", "57P01", "57P02", "57P03", "53300")
_LIBPQ_BUSY_MESSAGE = "another command is already in progress"
"""The connection is intact, and an earlier statement, such as an agent's `COPY`, has not ended."""
_MYSQL_CONNECTION_CODES = (2002, 2003, 2006, 2013)
_MCP_CONNECTION_CLOSED = -32000
_URL_GETTERS = (attrgetter("request.url"), attrgetter("request_info.url"), attrgetter("url"))
"""Where requests and httpx, aiohttp, and urllib keep the URL of a failed request."""
_DEFAULT_PORTS = (None, 80, 443)


def is_connection_error(error: BaseException, untrusted_text: str = "") -> bool:
    """Return whether `error`, one of its causes or a member of its exception group is a connection error.

    `untrusted_text` is a tool call's arguments. A message that occurs in it proves nothing, and a server whose address
    occurs in it is the agent's choice, not the tool's back end.
    """
    try:
        members = list(_walk_exceptions(error))
        if not any(_matches_connection_error(member, untrusted_text) for member in members):
            return False
        addresses = (address for member in members for address in _iter_addresses(member))
        return not any(_contains_address(untrusted_text, *address) for address in addresses)
    except Exception:  # a plugin's exception class may have attributes that raise
        return False


def _walk_exceptions(error: BaseException) -> Iterator[BaseException]:
    """Yield every exception that the traceback of `error` would show."""
    pending, visited = [error], set[int]()
    while pending:
        if id(error := pending.pop()) in visited:
            continue
        visited.add(id(error))
        yield error
        if (cause := error.__cause__ if error.__suppress_context__ else error.__context__) is not None:
            pending.append(cause)
        if isinstance(error, BaseExceptionGroup):
            pending.extend(error.exceptions)


def _iter_addresses(error: Any) -> Iterator[tuple[str | None, int | None]]:
    """Yield each host and port that `error` is known to be about."""
    for get_url in _URL_GETTERS:
        with suppress(AttributeError, RuntimeError, ValueError):  # httpx raises `RuntimeError` for an unset `request`
            parts = urlsplit(str(get_url(error)))
            yield parts.hostname, parts.port
    with suppress(AttributeError):  # aiohttp's `ClientConnectorError`
        yield error.host, error.port
    for frame, _ in traceback.walk_tb(error.__traceback__):  # the standard library's errors hold no address
        if frame.f_code is socket.create_connection.__code__:
            yield frame.f_locals["address"]


def _contains_address(text: str, host: str | None, port: int | None) -> bool:
    """Return whether `text` has `port`, and has `host` in a URL or at the start of a quoted value."""
    if not host or not re.search(rf"""(//\[?|[@'"]){re.escape(host)}(?![\w. -]|['"]:)""", text, re.IGNORECASE):
        return False
    return port in _DEFAULT_PORTS or re.search(rf"\b{port}\b", text) is not None


def _matches_connection_error(error: BaseException, untrusted_text: str) -> bool:
    for base in type(error).__mro__:
        package, name = base.__module__.partition(".")[0], base.__name__
        if name in _CLASS_NAMES or name in _CLASS_NAMES_BY_PACKAGE.get(package, ()):
            return True
        if _has_connection_code(error, package, name):
            return True
    if isinstance(error, OSError) and error.errno in _ERRNOS:
        return True
    if isinstance(error, EOFError):
        return _get_raising_module(error) in _STREAM_MODULES
    message = str(error).removesuffix(".")
    if isinstance(error, RuntimeError) and _get_raising_module(error) == "uvloop.loop":
        return message.endswith("the handler is closed")
    return message in _CLOSED_STREAM_MESSAGES and message not in untrusted_text


def _has_connection_code(error: object, package: str, name: str) -> bool:
    """For a base class that a library uses both for connection errors and for rejected requests."""
    match package, name:
        case _ if name in _HTTP_STATUS_CLASS_NAMES:
            response = getattr(error, "response", error)
            return (getattr(response, "status_code", None) or getattr(error, "status", None)) in _UNAVAILABLE_STATUSES
        case ("psycopg" | "psycopg2", "OperationalError") | ("asyncpg", "PostgresError"):
            sqlstate = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
            if sqlstate is None:  # the server sent no error
                return not str(error).rstrip().endswith(_LIBPQ_BUSY_MESSAGE)
            return bool(sqlstate.startswith(_CONNECTION_SQLSTATES))
        case ("psycopg2", "InterfaceError") | ("asyncpg", "InterfaceError"):
            return str(error) in ("connection already closed", "connection is closed")
        case "pymysql", "OperationalError":
            return next(iter(getattr(error, "args", ())), None) in _MYSQL_CONNECTION_CODES
        case "mcp", "McpError" | "MCPError":
            return getattr(getattr(error, "error", None), "code", None) == _MCP_CONNECTION_CLOSED
        case "grpc", "RpcError":
            return hasattr(error, "code") and error.code().name == "UNAVAILABLE"
    return False


def _get_raising_module(error: BaseException) -> str | None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return frames[-1].f_globals.get("__name__") if frames else None
