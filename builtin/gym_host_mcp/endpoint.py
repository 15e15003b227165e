"""`POST /mcp`: an episode's tools over MCP. The SDK implements the protocol, and is imported at the first request."""

import asyncio
import importlib
import json
from typing import Any

from gym_host.concurrency.waiting import run_shielded
from gym_host.limits import Limits
from gym_host.serialization import encode
from gym_host.server.asgi import JSON, App, Headers, Receive, Scope, Send, coalesce_writes, get_request_cycle, read_body
from gym_host.server.tool_calls import send_tool_response
from gym_host.tools.records import ToolResponse, build_error_response
from gym_host.tools.runner import ToolClient, ToolRunner

_ENVELOPE_BYTES = 64 * 1024
"""The size allowed for a message, excluding a call's arguments."""

_ONLY_POST = build_error_response(405, "This MCP server is stateless and takes only POST.")
_PARSE_ERROR = -32700
_encode_compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
# These describe the arguments, which the SDK does not get.
_STRIPPED_HEADERS = (b"content-length", b"mcp-param-")


class McpRequest:
    """One request's episode and arguments. The SDK's handlers find it in the ASGI scope."""

    __slots__ = ("_arguments", "_cycle", "_key", "_task", "is_cancelled", "runner")

    def __init__(self, runner: ToolRunner, arguments: bytes, key: bytes | None, cycle: ToolClient | None) -> None:
        self.runner = runner
        self.is_cancelled = False
        """Whether the client has sent `notifications/cancelled` for it. The call still runs to its end."""
        self._arguments = arguments
        self._key = key
        self._cycle = cycle
        self._task = asyncio.current_task()

    @property
    def disconnected(self) -> bool:
        return self.is_cancelled or (self._cycle is not None and self._cycle.disconnected)

    async def call(self, name: str) -> ToolResponse:
        runner, arguments, key = self.runner, self._arguments, self._key
        call = runner.call_once(name, arguments, key, self) if key else runner.call(name, arguments, self)
        # The SDK cancels its own tasks, and the call's timeout must not cancel one of those. The request's is safe.
        return await (call if asyncio.current_task() is self._task else run_shielded(call))


class McpEndpoint:
    """Serves every episode of a worker. Close it when no more requests can come."""

    def __init__(self, limits: Limits) -> None:
        self._body_limit = limits.max_tool_body_bytes + _ENVELOPE_BYTES
        self._app: asyncio.Future[App] | None = None
        self._server_task: asyncio.Task[None] | None = None
        self._calls: dict[tuple[ToolRunner, str | int], McpRequest] = {}
        """The calls in flight, by episode and JSON-RPC id."""

    async def __call__(self, runner: ToolRunner, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        """Handle a request whose episode token belongs to `runner`."""
        if scope["method"] != "POST":
            return await send_tool_response(send, _ONLY_POST)
        body = await read_body(headers, receive, self._body_limit)
        if body is None:
            return await send_tool_response(send, runner.build_too_large_error())
        try:
            message = json.loads(body)
            envelope, arguments = _split_arguments(message)
        except ValueError as error:
            return await _send_parse_error(send, str(error))
        except RecursionError:
            return await _send_parse_error(send, "it is nested too deeply")
        request = McpRequest(runner, arguments or b"", headers.get(b"idempotency-key"), get_request_cycle(receive))
        scope[McpRequest.__name__] = request
        scope["headers"] = [header for header in scope["headers"] if not header[0].startswith(_STRIPPED_HEADERS)]
        unread = [{"type": "http.request", "body": envelope}]

        async def receive_envelope() -> Any:
            if unread:
                return unread.pop()
            return await (receive() if arguments is None else asyncio.Future())  # a disconnect must not cancel a call

        key = None
        match message:
            case {"method": "tools/call", "id": str() | int() as request_id}:
                self._calls[key := (runner, request_id)] = request
            case {"method": "notifications/cancelled", "params": {"requestId": str() | int() as request_id}}:
                if cancelled := self._calls.get((runner, request_id)):
                    cancelled.is_cancelled = True
        try:
            app = await self._get_app()
            return await app(scope, receive_envelope, coalesce_writes(send))
        finally:
            if key is not None:
                self._calls.pop(key, None)

    async def close(self) -> None:
        if self._server_task is not None:
            self._server_task.cancel()
            await asyncio.wait([self._server_task])

    async def _get_app(self) -> App:
        if self._app is None:
            self._app = asyncio.get_running_loop().create_future()
            self._server_task = asyncio.create_task(_run_sdk_server(self._app))
        return self._app.result() if self._app.done() else await asyncio.shield(self._app)


async def _run_sdk_server(app: asyncio.Future[App]) -> None:
    """Start the SDK's server, set it as the result of `app`, and keep it running until cancelled."""
    try:
        # The import takes most of a second, in which other episodes' calls must continue.
        sdk = await asyncio.to_thread(importlib.import_module, "gym_host_mcp.sdk")
        manager = sdk.create_session_manager()
    except Exception as error:
        app.set_exception(error)
        return
    async with manager.run():
        app.set_result(manager.handle_request)
        await asyncio.Future()


def _split_arguments(message: Any) -> tuple[bytes, bytes | None]:
    """Return the message without a call's arguments, and those arguments unvalidated, or `None` if it is no call.

    The runner validates them for every protocol. The SDK would reject some errors without a record, and miss others.
    """
    match message:
        case {"method": "tools/call", "params": {"arguments": arguments} as params} if arguments is not None:
            del params["arguments"]
            text = _encode_compact(arguments)
            return encode(message), text.encode(errors="backslashreplace")
        case {"method": "tools/call"}:
            return encode(message), b""
    return encode(message), None


async def _send_parse_error(send: Send, reason: str) -> None:
    error = {"code": _PARSE_ERROR, "message": f"The body is not valid JSON: {reason}."}
    body = encode({"jsonrpc": "2.0", "id": None, "error": error})
    headers = [JSON, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 400, "headers": headers})
    await send({"type": "http.response.body", "body": body})
