"""The outermost ASGI app. It runs tool calls itself, and passes other requests through the middleware."""

import functools
from collections.abc import Awaitable, Callable, Mapping, MutableMapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from gym_host.episodes.credentials import TOKEN_PREFIX
from gym_host.episodes.pool import NO_TOKEN, EpisodePool
from gym_host.errors import HostError
from gym_host.runtime.runtime import Runtime
from gym_host.server.asgi import (
    App,
    ClientDisconnectError,
    Headers,
    Receive,
    Scope,
    Send,
    get_bearer_token,
    get_first_segment,
    send_error,
)
from gym_host.server.guard import Guard
from gym_host.server.middleware import Layer, Middleware, build_middleware_stack
from gym_host.server.routing import FORWARDED, Router
from gym_host.server.tool_calls import call_tool, send_tool_response, send_unrecorded
from gym_host.tools.names import RESERVED_NAMES
from gym_host.tools.records import RECORDED
from gym_host.tools.runner import ToolRunner

ToolRoute = Callable[[ToolRunner, Scope, Headers, Receive, Send], Awaitable[None]]
"""Handles a request whose episode token belongs to this runner."""

_ROLLOUT_PREFIX = "/ng-rollout/"
"""NeMo Gym's clients put `/ng-rollout/<id>` before every path, those of tools included. The id is ignored."""
_TOKEN_PREFIX = TOKEN_PREFIX.encode()
_PUBLIC_ROUTES = frozenset({"", "health", "healthz", "livez", "readyz", "ui", "docs"})
_ONLY_TOOLS = HostError(404, "Only the tools of running episodes are served to this caller.")


@dataclass(frozen=True)
class GatewayConfig:
    """Collects what the built-in plugins add to a `Gateway`, before it is constructed."""

    runtime: Runtime
    router: Router
    exit_stack: AsyncExitStack
    """Closed after the server has stopped accepting requests."""
    tool_routes: dict[str, ToolRoute] = field(default_factory=dict)
    """By path, the tool protocols other than `POST /<tool>`."""
    middleware: list[Middleware] = field(default_factory=list)


class Gateway:
    """A request with an episode token is a tool call, whatever its path, and reaches no other route.

    That keeps a model from opening or grading episodes, and keeps FastAPI off the hot path. Without an `app`, only
    tools and middleware are served.
    """

    def __init__(
        self,
        pool: EpisodePool,
        router: Router,
        app: App | None,
        tool_routes: Mapping[str, ToolRoute],
        middleware: Sequence[Middleware],
    ) -> None:
        self._pool = pool
        self._router = router
        self._tool_routes = dict(tool_routes)
        self._body_limit = pool.limits.max_tool_body_bytes
        app = app or _send_not_found
        websocket_app = build_middleware_stack(app, middleware, "websocket")
        self._guard = Guard(router.address.options, websocket_app, _PUBLIC_ROUTES)
        self._http_app = build_middleware_stack(app, [*middleware, Middleware(Layer.API_KEY, self._authorize)], "http")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers: Headers = dict(scope["headers"])
        if scope["type"] != "http":
            app = _send_not_found if get_bearer_token(headers).startswith(_TOKEN_PREFIX) else self._guard
            return await app(scope, receive, _allow_denial_response(send))
        if FORWARDED in headers:
            if (marking_send := await self._router.accept_forwarded(headers[FORWARDED], send)) is None:
                return None
            send = marking_send
        if error := self._guard.check_source(headers):
            return await send_error(send, error)
        path: str = scope["path"]
        if path.startswith(_ROLLOUT_PREFIX):
            path = scope["path"] = "/" + path[len(_ROLLOUT_PREFIX) :].partition("/")[2]
        token = get_bearer_token(headers)
        try:
            if runner := self._pool.runners.get(token):
                if path in self._tool_routes:
                    return await self._tool_routes[path](runner, scope, headers, receive, send)
                response = await call_tool(runner, scope["method"], path[1:], headers, receive, self._body_limit)
                if response.status in RECORDED:
                    return await send_tool_response(send, response)
                await send_unrecorded(send, response, self._pool.metrics)
            elif token.startswith(_TOKEN_PREFIX):
                owner = self._router.get_owner(self._pool.tokens, token.decode("latin-1"))
                local_app = functools.partial(self._handle_inactive_token, token)
                await self._router.dispatch(owner, local_app, scope, receive, send)
            else:
                await self._http_app(scope, receive, send)
        except ClientDisconnectError:
            return None

    async def _handle_inactive_token(self, token: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        pool = self._pool
        error = await pool.restore_by_token(token) if pool.restore_by_token else None
        if error is None and token in pool.runners:
            return await self(scope, receive, send)
        return await send_unrecorded(send, error or pool.get_token_error(token), pool.metrics)

    def _authorize(self, app: App, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Reject a tool call, which has no token here. Other requests need the API key."""
        is_tool_path = get_first_segment(scope) not in RESERVED_NAMES or scope["path"] in self._tool_routes
        if is_tool_path and scope["method"] == "POST":
            return send_unrecorded(send, NO_TOKEN, self._pool.metrics)
        return self._guard.require_key(app, scope, receive, send)


async def _send_not_found(scope: Scope, receive: Receive, send: Send) -> None:
    await send_error(send, _ONLY_TOOLS)


def _allow_denial_response(send: Send) -> Send:
    """Wrap a WebSocket's `send` so that it also accepts an HTTP response, which denies the handshake."""

    def send_message(message: MutableMapping[str, Any]) -> Awaitable[None]:
        return send({**message, "type": f"websocket.{message['type']}"} if message["type"][0] == "h" else message)

    return send_message
