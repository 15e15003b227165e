"""`/seed_session`, `/verify` and `/close_session`: every environment as a NeMo Gym Resources Server."""

from collections.abc import Awaitable
from functools import partial
from typing import Any

from fastapi import Request, Response

from gym_host.server.app import Routes
from gym_host.server.asgi import App, Receive, Scope, Send
from gym_host.server.json_io import build_json_response
from gym_host.server.middleware import Layer, Middleware
from gym_host.server.tool_calls import call_tool, send_tool_response, send_unrecorded
from gym_host.tools.records import RECORDED
from gym_host.tools.runner import ToolRunner
from gym_host_nemo_gym.resources_sessions import CloseRequest, ResourcesSessions, SeedRequest, VerifyRequest
from gym_host_nemo_gym.session_routing import SessionRouting
from gym_host_nemo_gym.single_turn_player import TurnLimit

_SEED, _VERIFY, _CLOSE = _PATHS = ("/seed_session", "/verify", "/close_session")


def add_routes(routes: Routes) -> None:
    pool, router = routes.runtime.pool, routes.router
    has_mcp = "/mcp" in routes.gateway_config.tool_routes
    resources = ResourcesSessions(routes.runtime.catalog, pool, TurnLimit(router.address), has_mcp=has_mcp)
    credentials = resources.sessions.credentials
    routing = SessionRouting(router, credentials, "gym_host_session", "resources_session_id", (_SEED, _CLOSE))

    async def call_session_tool(cookie: str, scope: Scope, receive: Receive, send: Send) -> None:
        if isinstance(result := resources.get_runner(cookie), ToolRunner):
            name, headers, limit = scope["path"][1:], dict(scope["headers"]), pool.limits.max_tool_body_bytes
            # NeMo Gym's agents give the body to their model as text, so a session gets images only if it asks.
            result = await call_tool(result, "POST", name, headers, receive, limit, images=b"false")
        await (
            send_tool_response(send, result)
            if result.status in RECORDED
            else send_unrecorded(send, result, pool.metrics)
        )

    def dispatch_tool_call(app: App, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """An agent posts whatever name its model wrote, so with the cookie, every other POST is a tool call."""
        if scope["method"] == "POST" and scope["path"] not in _PATHS and (cookie := routing.get_signed_cookie(scope)):
            owner = router.get_owner(credentials, cookie)
            return router.dispatch(owner, partial(call_session_tool, cookie), scope, receive, send)
        return app(scope, receive, send)

    def route_to_worker(app: App, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return routing.dispatch(app, scope, receive, send) if scope["path"] in _PATHS else app(scope, receive, send)

    routes.middleware.append(Middleware(Layer.COOKIE_AUTH, dispatch_tool_call))
    routes.middleware.append(Middleware(Layer.WORKER_ROUTING, route_to_worker))

    @routes.post(_SEED, SeedRequest)
    async def seed_session(request: Request, body: dict[str, Any]) -> Response:
        """Open an episode. The cookie that comes back calls its tools and verifies it."""
        content, cookie = await resources.seed(body, routing.get_cookie(request))
        return routing.set_cookie(build_json_response(content), cookie)

    @routes.post(_VERIFY, VerifyRequest)
    async def verify(request: Request, body: dict[str, Any]) -> Response:
        """End the agent's part and grade the episode. A repeat gets the first verdict."""
        return build_json_response(await resources.verify(body, routing.get_cookie(request)))

    @routes.post(_CLOSE, CloseRequest)
    async def close_session(request: Request, body: dict[str, Any]) -> Response:
        """Release the session. If that fails, it can be closed again."""
        response = build_json_response(await resources.close(body, cookie := routing.get_cookie(request)))
        return routing.set_cookie(response, "") if cookie else response

    @routes.app.get("/reverify_mode")
    async def reverify_mode() -> Response:
        """A grade depends on its episode's state, so a transcript alone cannot be graded again."""
        return build_json_response("unsupported")
