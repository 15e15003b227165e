"""`/v1/episodes`, `/v1/tasks` and `/v1/environments`."""

import asyncio
import functools
from collections.abc import Awaitable
from typing import Annotated

from fastapi import Query, Request, Response

from gym_host.episodes.environment import get_lowest_reward
from gym_host.runtime.episode_service import OpenRequest, TurnRequest
from gym_host.server.app import Routes
from gym_host.server.asgi import App, Receive, Scope, Send
from gym_host.server.json_io import build_body_schema, build_json_response, get_tools_base_url, read_json_object
from gym_host.server.middleware import Layer, Middleware


def add_routes(routes: Routes) -> None:
    app, runtime, router = routes.app, routes.runtime, routes.router
    service, limits = runtime.service, runtime.setup.limits
    routes.references.append("gym_host.server.episodes_api.reference")

    def route_to_worker(local_app: App, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        match scope["path"].split("/"):
            case ["", "v1", "episodes"] if scope["method"] == "POST":
                key = dict(scope["headers"]).get(b"idempotency-key")
                return router.dispatch(
                    router.select_by_hash(key) if key else router.select_round_robin(scope),
                    local_app,
                    scope,
                    receive,
                    send,
                )
            case ["", "v1", "episodes", handle, *_]:
                return router.dispatch(router.get_owner(service.handles, handle), local_app, scope, receive, send)
        return local_app(scope, receive, send)

    routes.middleware.append(Middleware(Layer.WORKER_ROUTING, route_to_worker))

    @app.post("/v1/episodes", status_code=201, openapi_extra=build_body_schema(OpenRequest))
    async def open_episode(request: Request) -> Response:
        """Open an episode, and get its input, its tools and the token that calls them."""
        body = await read_json_object(request, limits)
        return build_json_response(
            await service.open(body, _get_idempotency_key(request), get_tools_base_url(request, runtime.pool)), 201
        )

    @app.post("/v1/episodes/{id}/turns", openapi_extra=build_body_schema(TurnRequest))
    async def take_turn(id: str, request: Request) -> Response:
        """Submit the agent's output. Function calls in it are run, and their outputs are the next input."""
        return build_json_response(
            await service.turn(id, await read_json_object(request, limits), _get_idempotency_key(request))
        )

    @app.get("/v1/episodes/{id}")
    async def get_episode(id: str) -> Response:
        """Read the episode's state, once it waits for you or has ended."""
        return build_json_response(await service.find(id).get_state())

    @app.get("/v1/episodes/{id}/progress")
    async def get_progress(id: str, known: str | None = None) -> Response:
        """Read what has happened so far, without waiting. It includes the calls that came over MCP."""
        return build_json_response(service.find(id).get_progress(known))

    @app.delete("/v1/episodes/{id}")
    async def end_episode(id: str) -> Response:
        """End the episode ungraded."""
        return build_json_response(await service.find(id).end())

    @app.get("/v1/environments")
    async def list_environments(request: Request) -> Response:
        """List the environments that are served."""
        entries = []
        for loaded in runtime.catalog:
            entry = {**loaded.describe(), "lowest_reward": get_lowest_reward(loaded.environment)}
            for describe in routes.environment_describers:
                entry |= await describe(loaded, request.query_params)
            entries.append(entry)
        return build_json_response({"environments": entries})

    @app.get("/v1/tasks")
    async def list_tasks(
        environment: str | None = None,
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        search: Annotated[str, Query(max_length=1000)] = "",
    ) -> Response:
        """List or search the tasks, a page at a time."""
        page = functools.partial(runtime.catalog.get_page, environment, offset, limit, search)
        return build_json_response(await asyncio.to_thread(page) if search else page())  # a search reads every task


def _get_idempotency_key(request: Request) -> str | None:
    return request.headers.get("idempotency-key") or None
