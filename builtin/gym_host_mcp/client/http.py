"""The SDK's HTTP transports, with a client that reports each failed request in the same way under both SDK versions."""

import contextlib
import functools
import importlib
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from gym_host.http_client.proxies import get_proxy_url
from gym_host_mcp.client.parameters import ServerParameters
from gym_host_mcp.sdk_version import IS_SDK_1

httpx: Any = importlib.import_module("httpx" if IS_SDK_1 else "httpx2")

HTTP_STATUS = "gym-host/http-status"
"""A key in the `data` of a JSON-RPC error that stands for a failed request. 0 means that no valid response arrived."""

_CONNECT_TIMEOUT = 30
_STREAM_OPTIONS: dict[str, Any] = {} if IS_SDK_1 else {"max_sse_event_size": None}
_create_ssl_context = functools.cache(httpx.create_ssl_context)  # it blocks for milliseconds


@asynccontextmanager
async def open_http_streams(parameters: ServerParameters) -> AsyncIterator[tuple[Any, Any]]:
    assert parameters.url is not None
    proxy = get_proxy_url(parameters.url)

    def create_client(**_: object) -> Any:
        return (httpx.AsyncClient if parameters.uses_sse else _Client)(
            headers={name: value.strip() for name, value in parameters.headers.items()},
            timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT),  # `tool_timeout` limits a call
            limits=httpx.Limits(max_connections=None),
            verify=_create_ssl_context(),
            proxy=proxy,
            trust_env=False,
        )

    if parameters.uses_sse:
        async with sse_client(parameters.url, httpx_client_factory=create_client, **_STREAM_OPTIONS) as streams:  # type: ignore[arg-type]
            yield streams
        return
    async with (
        create_client() as client,
        streamable_http_client(parameters.url, http_client=client, **_STREAM_OPTIONS) as streams,
    ):
        yield streams[:2]


class _Client(httpx.AsyncClient):  # type: ignore[misc]
    """Turns a failed request into a JSON-RPC error. The SDK would hide its status, end the session or wait forever."""

    async def send(self, request: Any, **options: Any) -> Any:
        if request.method != "POST":
            return await super().send(request, **options)
        try:
            response = await super().send(request, **options)
            if response.is_success and response.headers.get("content-type", "").startswith("text/event-stream"):
                if IS_SDK_1:
                    response.stream = _TerminatedStream(response.stream, request)
                return response
            async with contextlib.aclosing(response):
                body = await response.aread()
        except httpx.RequestError as error:
            return _build_response(request, 0, type(error).__name__)
        if response.status_code == 202 or response.is_redirect:
            return response
        message = _parse_message(body)
        if response.is_success:
            return response if message else _build_response(request, 0, "the response is not JSON-RPC")
        detail = f": {rpc_error.get('message')}" if isinstance(rpc_error := message.get("error"), dict) else ""
        return _build_response(request, response.status_code, f"HTTP status {response.status_code}{detail}")


class _TerminatedStream(httpx.AsyncByteStream):  # type: ignore[misc]
    """Appends an error to an event stream. The SDK reads that far only if the stream has no response."""

    def __init__(self, stream: Any, request: Any) -> None:
        self._stream = stream
        self._request = request

    async def __aiter__(self) -> AsyncIterator[bytes]:
        is_resumable = False
        with contextlib.suppress(httpx.RequestError):
            async for chunk in self._stream:
                is_resumable = is_resumable or b"\nid:" in b"\n" + chunk
                yield chunk
            if is_resumable:
                return
        yield b"\n\ndata: %b\n\n" % json.dumps(_build_error(self._request, 0, "the response ended early")).encode()

    async def aclose(self) -> None:
        await self._stream.aclose()


def _parse_message(body: bytes) -> dict[str, Any]:
    """Return the JSON-RPC response in `body`, or an empty dict."""
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(body):
            case ({"jsonrpc": "2.0", "result": dict()} | {"jsonrpc": "2.0", "error": dict()}) as message:
                return dict(message)
    return {}


def _build_error(request: Any, status: int, reason: str) -> dict[str, Any]:
    error = {"code": -32603, "message": reason, "data": {HTTP_STATUS: status}}
    return {"jsonrpc": "2.0", "id": json.loads(request.content).get("id"), "error": error}


def _build_response(request: Any, status: int, reason: str) -> Any:
    return httpx.Response(200, json=_build_error(request, status, reason), request=request)
