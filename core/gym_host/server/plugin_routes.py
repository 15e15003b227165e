"""The routes that plugins add with `gym_routes`, each plugin's under `/v1/plugins/<name>`."""

import inspect
from typing import Any

from fastapi import APIRouter, routing
from starlette.routing import WebSocketRoute

from gym_host.errors import ConfigurationError, HostError
from gym_host.plugins.loading import Plugin, wrap_plugin_errors
from gym_host.runtime.host import RunningHost
from gym_host.server.app import Routes
from gym_host.server.asgi import (
    App,
    Receive,
    ReplayableBody,
    Scope,
    Send,
    build_too_large_error,
    read_body,
    send_error,
)
from gym_host.server.middleware import Layer, Middleware

_PREFIX = "/v1/plugins/"


async def add_routes(routes: Routes) -> None:
    runtime, app = routes.runtime, routes.app
    limit = runtime.setup.limits.max_body_bytes
    owners: dict[str, Plugin] = {}
    state: dict[str, object] = {}
    host = RunningHost(runtime, routes.router.address.options)
    for plugin, returned in runtime.plugins.call_at_start("gym_routes", host=host):
        with wrap_plugin_errors(f"the routes of {plugin.label} cannot be served"):
            if (router := await returned if inspect.isawaitable(returned) else returned) is None:
                continue
            if not isinstance(router, APIRouter):
                raise ConfigurationError(f"gym_routes must return a fastapi.APIRouter, not {type(router).__name__}.")
            if owners.setdefault(plugin.name, plugin) is not plugin:
                raise ConfigurationError("another plugin of that name has routes too; rename one.")
            app.include_router(router, prefix=_PREFIX + plugin.name, tags=[plugin.name])
            app.include_router(_build_websocket_docs_router(router), prefix=_PREFIX + plugin.name, tags=[plugin.name])
            lifespan: Any = router.lifespan_context(app)
            state.update(await routes.gateway_config.exit_stack.enter_async_context(lifespan) or {})

    async def limit_body(next_app: App, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith(_PREFIX):
            scope["state"] = dict(state)
            if scope["type"] == "http":
                body = ReplayableBody(receive)
                if await read_body(dict(scope["headers"]), body.create_receive(), limit) is None:
                    return await send_error(send, build_too_large_error(limit))
                receive = body.create_receive()
        return await next_app(scope, receive, send)

    if owners:
        routes.middleware.append(Middleware(Layer.BODY_LIMIT, limit_body, ("http", "websocket")))


def _build_websocket_docs_router(router: APIRouter) -> APIRouter:
    """OpenAPI has no WebSockets, so each is listed as the GET request that opens it."""
    docs_router = APIRouter()
    contexts: list[Any] = list(routing.iter_route_contexts(router.routes))
    get_paths = {route.path for route in contexts if "GET" in (getattr(route, "methods", None) or ())}
    for context in contexts:
        # In FastAPI 0.141, which usersim requires, only `starlette_route` has the path of an included WebSocket.
        route = getattr(context, "starlette_route", None) or context
        if isinstance(context.original_route, WebSocketRoute) and route.path not in get_paths:
            description = f"A WebSocket. {inspect.getdoc(route.endpoint) or ''}".strip()
            docs_router.get(route.path, name=route.name, description=description, status_code=101)(_require_upgrade)
    return docs_router


async def _require_upgrade() -> None:
    raise HostError(426, "This route is a WebSocket; connect to it with a WebSocket client.")
