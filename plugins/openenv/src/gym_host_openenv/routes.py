"""The routes of an OpenEnv server, under each environment's name."""

from typing import Any

from fastapi import APIRouter, Request, Response, WebSocket

from gym_host import Host, HostError
from gym_host_openenv.connection import Connection, reject_connection
from gym_host_openenv.environments import ServedEnvironment
from gym_host_openenv.rpc import PARSE_ERROR, handle_rpc, make_rpc_error
from gym_host_openenv.schemas import Action, Observation, State
from gym_host_openenv.session import Session
from gym_host_openenv.session_registry import SessionRegistry
from gym_host_openenv.wire import ProtocolError, dump_json, parse_json

_PROTOCOL_VERSION = "1.0.0"
"""`openenv validate` reads the version of the protocol from OpenAPI's `info.version`."""


async def create_router(host: Host) -> APIRouter:
    router = APIRouter()
    served = {
        _normalize_name(entry["name"]): (
            ServedEnvironment(host, entry["name"], entry["description"], await host.task_ids(entry["name"])),
            SessionRegistry(host.options["idle_timeout"], host.options["workers"]),
        )
        for entry in await host.environments()
    }

    def find_environment(environment: str) -> tuple[ServedEnvironment, SessionRegistry]:
        if found := served.get(_normalize_name(environment)):
            return found
        names = ", ".join(entry.name for entry, _ in served.values())
        advice = f"the base URL ends in /v1/plugins/openenv/NAME, with one of: {names}."
        raise HostError(404, f"There is no environment {environment[:100]!r} here; {advice}")

    async def serve_websocket(socket: WebSocket) -> None:
        """Plays one episode at a time, with OpenEnv's reset, step, state, mcp and close."""
        await socket.accept()
        session_id = socket.query_params.get("session_id")
        try:
            environment, registry = find_environment(socket.path_params["environment"])
            session = Session(environment)
            if session_id is not None:
                registry.attach(session_id, session)
        except (HostError, ProtocolError) as error:
            return await reject_connection(socket, ProtocolError("SESSION_ERROR", str(error)))
        try:
            return await Connection(socket, session, registry).serve()
        finally:
            if session_id is not None:
                registry.detach(session_id, session)

    router.add_websocket_route("/{environment}/ws", serve_websocket)  # FastAPI's route uses 4 KiB more per socket

    @router.post("/{environment}/mcp")
    async def mcp(environment: str, request: Request) -> Response:
        """OpenEnv's JSON-RPC: tools/list, tools/call, openenv/session/create and openenv/session/close."""
        _, registry = find_environment(environment)
        try:
            response = await handle_rpc(parse_json(await request.body()), registry)
        except ProtocolError as error:
            response = make_rpc_error(None, PARSE_ERROR, str(error))
        return Response(dump_json(response), media_type="application/json")

    @router.get("/{environment}/health")
    async def health(environment: str) -> dict[str, str]:
        """Whether the environment is served."""
        find_environment(environment)
        return {"status": "healthy"}

    @router.get("/{environment}/metadata")
    async def metadata(environment: str) -> dict[str, str]:
        """The environment's name and description."""
        found, _ = find_environment(environment)
        return {"name": found.name, "description": found.description}

    @router.get("/{environment}/schema")
    async def schema(environment: str) -> dict[str, Any]:
        """The JSON Schemas of an action, an observation and the state."""
        find_environment(environment)
        return {model.__name__.lower(): model.model_json_schema() for model in (Action, Observation, State)}

    @router.get("/{environment}/openapi.json")
    async def openapi(environment: str, request: Request) -> dict[str, Any]:
        """These routes as those of a server of their own."""
        found, _ = find_environment(environment)
        paths = {
            f"/{endpoint.__name__}": {
                method: {"description": endpoint.__doc__, "responses": {"200": {"description": "A JSON object."}}}
            }
            for method, endpoint in (("get", health), ("get", metadata), ("get", schema), ("post", mcp))
        }
        info = {"title": found.name, "description": found.description, "version": _PROTOCOL_VERSION}
        servers = [{"url": request.url.path.removesuffix("/openapi.json")}]
        return {"openapi": "3.1.0", "info": info, "servers": servers, "paths": paths}

    @router.post("/{environment}/reset", include_in_schema=False)
    @router.post("/{environment}/step", include_in_schema=False)
    @router.get("/{environment}/state", include_in_schema=False)
    async def reject_http_episode_request(environment: str) -> None:
        find_environment(environment)
        raise HostError(404, "An episode belongs to a socket: send reset, step and state to the WebSocket at /ws.")

    @router.websocket("/ws")
    async def reject_unnamed_environment(socket: WebSocket) -> None:
        """Reject a base URL without an environment name, and list the available names."""
        await socket.accept()
        try:
            find_environment("")
        except HostError as error:
            await reject_connection(socket, ProtocolError("SESSION_ERROR", error.message))

    return router


def _normalize_name(name: str) -> str:
    return name.lower().replace("-", "_")
