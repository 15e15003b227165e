"""A session of the SDK's client, for its versions 1 and 2, and the classification of its errors."""

import asyncio
import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import anyio
from mcp import ClientSession, types
from mcp.shared import exceptions
from pydantic import ValidationError

from gym_host.concurrency.timeouts import TimeLimit
from gym_host.errors import ConfigurationError, EpisodeError, describe
from gym_host_eval.redaction.secrets import Secrets
from gym_host_mcp.client.http import HTTP_STATUS, open_http_streams
from gym_host_mcp.client.parameters import ServerParameters
from gym_host_mcp.client.stdio import ServerProcess
from gym_host_mcp.sdk_version import IS_SDK_1, limit_sdk_logging

START_TIMEOUT = 60

_RpcError: Any = getattr(exceptions, "McpError" if IS_SDK_1 else "MCPError")
_CLOSE_TIMEOUT = 5
_HEALTH_TIMEOUT = 5
_MAX_TOOL_PAGES = 10_000
_MAX_STDERR_LENGTH = 1200
_REJECTION_STATUSES = (400, 403, 413, 422)
"""The statuses that a call's arguments can cause."""
_MAX_REMEMBERED_SERVERS = 1024
_reached_servers: dict[object, None] = {}
"""The servers to which this process has connected. A later failure to reach one is no configuration error."""


class _DisconnectedError(Exception):
    pass


class Connection:
    """Call `open()` once, and `close()` even if that fails. The SDK's contexts live in a task of their own."""

    def __init__(self, parameters: ServerParameters, directory: str | None = None) -> None:
        self.tools: list[dict[str, Any]] = []
        self._parameters = parameters
        self._process = ServerProcess(parameters, directory) if parameters.command else None
        self._session: Any = None
        self._task: asyncio.Task[None] | None = None
        self._error: BaseException | None = None
        self._opened = asyncio.Event()
        self._closed = asyncio.Event()
        self._request_scopes: set[anyio.CancelScope] = set()
        self._transport_scope = anyio.CancelScope()

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    async def open(self) -> None:
        """Start or reach the server, and read its tools."""
        limit_sdk_logging()
        self._task = asyncio.create_task(self._run_session(), context=contextvars.Context())
        identity = self._parameters.url or self._parameters.command
        try:
            with TimeLimit(START_TIMEOUT), self._track_request():
                await self._opened.wait()
                await self._initialize()
                self.tools = await self._list_tools()
        except Exception as error:
            await self.close()
            has_exited = self._process is not None and not isinstance(error, TimeoutError)
            is_denied = _get_http_status(error) in (401, 403)
            action = "does not start" if self._process else "cannot be reached"
            reason = self._format_reason(f"{action}: {self._describe_error(error)}")
            if identity in _reached_servers and not has_exited and not is_denied:
                raise EpisodeError(reason, kind="tool_unreachable") from None
            raise ConfigurationError(reason) from None
        _reached_servers[identity] = None
        if len(_reached_servers) > _MAX_REMEMBERED_SERVERS:
            del _reached_servers[next(iter(_reached_servers))]

    async def close(self) -> None:
        """Return when the server has stopped. It stops even if this call is cancelled."""
        self._closed.set()
        if self._task is not None:
            if self._process is None:  # an unresponsive server must not delay the episode's end
                self._transport_scope.deadline = anyio.current_time() + (_CLOSE_TIMEOUT if self._session else 0)
            await asyncio.shield(self._task)

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the result as it was sent. A JSON-RPC error becomes an error result, since arguments can cause one."""
        request: Any = types.CallToolRequest(params=types.CallToolRequestParams(name=name, arguments=arguments))
        try:
            with self._track_request():
                # The SDK's call_tool() would raise for a result that does not match the tool's output schema.
                result = await self._session.send_request(request, types.CallToolResult)
        except (_RpcError, _DisconnectedError, ValidationError) as error:
            if _is_rejection(error):
                return {"content": [{"type": "text", "text": self._describe_error(error)}], "isError": True}
            if self.is_closed:
                await self.close()  # for the exit status and the last output
            reason = self._format_reason(f"failed in a call of {name}: {self._describe_error(error)}")
            if (status := _get_http_status(error)) == 401:
                raise ConfigurationError(reason) from None
            if status == 404:  # the server has lost the session
                self._closed.set()
            raise EpisodeError(reason, kind="tool_unreachable") from None
        return dict(result.model_dump(by_alias=True, exclude_none=True))

    async def check_health(self) -> None:
        """Raise an outage unless the server responds."""
        try:
            with TimeLimit(_HEALTH_TIMEOUT), self._track_request():
                await self._session.list_tools()
        except Exception:
            raise EpisodeError(self._format_reason("has stopped responding"), kind="tool_unreachable") from None

    @contextlib.contextmanager
    def _track_request(self) -> Iterator[None]:
        """Raise `_DisconnectedError` in the block when the session ends."""
        if self.is_closed:
            raise _DisconnectedError
        with anyio.CancelScope() as scope:
            self._request_scopes.add(scope)
            try:
                yield
            finally:
                self._request_scopes.discard(scope)
        if scope.cancelled_caught:
            raise _DisconnectedError

    async def _run_session(self) -> None:
        transport = self._process.open_streams(self._closed) if self._process else open_http_streams(self._parameters)
        try:
            with self._transport_scope:
                async with transport as streams, ClientSession(*streams) as self._session:
                    self._opened.set()
                    await self._closed.wait()
                    await self._drain_responses()
        except Exception as error:
            self._error = error
        finally:
            self._closed.set()
            for scope in self._request_scopes:
                scope.cancel()

    async def _drain_responses(self) -> None:
        """Let the session deliver a response that the server sent just before it exited."""
        if self._request_scopes:
            await asyncio.sleep(0.05)

    async def _initialize(self) -> None:
        try:
            await self._session.initialize()
        except _RpcError as error:
            if IS_SDK_1 or not _is_rejection(error):
                raise
            try:
                await self._session.discover()  # since 2026, a server may lack the handshake
            except _RpcError:
                raise error from None

    async def _list_tools(self) -> list[dict[str, Any]]:
        tools: list[dict[str, Any]] = []
        cursors: set[str] = set()
        params = None
        while True:
            page = (await self._session.list_tools(params=params)).model_dump(by_alias=True)
            tools += page["tools"]
            if not (cursor := page["nextCursor"]):
                return tools
            if cursor in cursors or len(cursors) >= _MAX_TOOL_PAGES:
                raise ConfigurationError("its list of tools does not end")
            cursors.add(cursor)
            params = types.PaginatedRequestParams(cursor=cursor)

    def _describe_error(self, error: BaseException) -> str:
        if isinstance(error, TimeoutError):
            return f"no response within {START_TIMEOUT} s"
        if _is_disconnect(error):
            if self._process is not None and self._process.status is not None:
                return f"it {self._process.protocol_error or f'exited with status {self._process.status}'}"
            error = self._error or EpisodeError("it closed the connection")
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return str(error.error.message) if isinstance(error, _RpcError) else describe(error)

    def _format_reason(self, problem: str) -> str:
        """Every caller gets the reason, so it is redacted here, and before truncation can split a secret."""
        redact = Secrets().redact_error_text
        stderr = redact(self._process.stderr.decode(errors="replace")).strip() if self._process else ""
        tail = f"; its standard error ends with:\n{stderr[-_MAX_STDERR_LENGTH:]}" if stderr else "."
        return f"{self._parameters.label} {redact(problem).rstrip('.')}{tail}"


def _get_http_status(error: Any) -> int | None:
    data = error.error.data if isinstance(error, _RpcError) else None
    return data.get(HTTP_STATUS) if isinstance(data, dict) else None


def _is_rejection(error: Any) -> bool:
    """Return whether a working server has rejected the request."""
    if type(error) is not _RpcError:  # a subclass is the SDK's own error
        return False
    if (status := _get_http_status(error)) is not None:
        return status in _REJECTION_STATUSES
    return not _is_disconnect(error)


def _is_disconnect(error: Any) -> bool:
    if isinstance(error, _RpcError):  # servers use the code too, for their own errors
        return (error.error.code, error.error.message) == (types.CONNECTION_CLOSED, "Connection closed")
    return isinstance(error, _DisconnectedError)
