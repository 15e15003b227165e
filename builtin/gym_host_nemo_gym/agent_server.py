"""What `gym-host agent` serves: agent sessions and, with a Resources Server, a `/run` of its own."""

import asyncio
import re
from collections.abc import Awaitable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from urllib.parse import quote

from fastapi import Request, Response

from gym_host.errors import ConfigurationError, HostError
from gym_host.plugins.hookspecs import hookimpl
from gym_host.plugins.loading import load_plugins
from gym_host.plugins.manager import PluginManager
from gym_host.plugins.options import PluginOptions
from gym_host.runtime.runtime import Runtime, Setup
from gym_host.server.app import Routes
from gym_host.server.asgi import App, Receive, Scope, Send
from gym_host.server.json_io import build_json_response
from gym_host.server.middleware import Layer, Middleware
from gym_host_nemo_gym import aggregate
from gym_host_nemo_gym.agent_sessions import (
    AgentCloseRequest,
    AgentSeedRequest,
    AgentSessions,
    ResponsesRequest,
)
from gym_host_nemo_gym.peers import (
    AGENT_CLOSE_PATH,
    AGENT_SEED_PATH,
    MAX_STEPS_HEADER,
    SANDBOXED_HEADER,
    STOP_REASON_HEADER,
)
from gym_host_nemo_gym.session_routing import SessionRouting
from gym_host_nemo_gym.single_agent_turn import SingleAgentTurn


class AgentRun(SingleAgentTurn):
    """Runs a row as NeMo Gym's agents do: a flat seed, one turn and a verify, for any `task_source`."""

    name = "agent_run"
    Settings = None  # type: ignore[assignment]

    def _check_source(self, source: object) -> None:
        return None


class AgentServer(Runtime):
    """A runtime that loads only the plugins' agents. Raises `ConfigurationError` if there is no agent."""

    def __init__(self, setup: Setup, resources_url: str | None) -> None:
        manager = PluginManager(load_plugins(setup.plugins, defaults=True, disable=setup.disable))
        agents = [
            _build_agent_plugin(plugin.name, [cls for owner, cls in manager.agents if owner is plugin])
            for plugin in manager.plugins
        ]
        server_plugins = [
            AgentRun,
            SimpleNamespace(gym_builtin_routes=_add_routes),
            *(["run_api"] if resources_url else []),
        ]
        setup = replace(setup, toolset={}, plugin_options=PluginOptions())  # the resources server has the tools
        super().__init__(replace(setup, plugins=[*agents, *server_plugins], defaults=False))
        if self.agent.name == "reference":
            raise ConfigurationError("the reference agent runs only beside its environment; choose another --agent.")
        settings = SingleAgentTurn.Settings.model_construct(resources_url=resources_url or "", resources_seed="flat")
        self.catalog.select_environment().environment.settings = settings
        self.has_resources = bool(resources_url)
        self.sessions = AgentSessions(self)

    async def end_episodes(self) -> None:
        await asyncio.gather(super().end_episodes(), self.sessions.close_all())


def _build_agent_plugin(name: str, agents: list[type]) -> object:
    return SimpleNamespace(name=name, gym_agents=hookimpl(lambda: agents))


@hookimpl(specname="gym_builtin_routes")
def _add_routes(routes: Routes) -> None:
    assert isinstance(routes.runtime, AgentServer)
    sessions = routes.runtime.sessions
    paths = (AGENT_SEED_PATH, AGENT_CLOSE_PATH)
    routing = SessionRouting(
        routes.router, sessions.sessions.credentials, "gym_host_agent_session", "agent_session_id", paths
    )
    routes.app.title = "gym-host agent"
    routes.middleware.append(Middleware(Layer.PATH_REWRITE, _strip_capture_prefix))
    routes.middleware.append(Middleware(Layer.WORKER_ROUTING, routing.dispatch))

    @routes.post(AGENT_SEED_PATH, AgentSeedRequest)
    async def seed_agent_session(request: Request, body: dict[str, Any]) -> Response:
        """Open a session with these tool accesses. The cookie that comes back plays its turns."""
        if request.headers.get(SANDBOXED_HEADER) == "true":
            sessions.reject_command_agent()
        response_body, cookie = await sessions.seed(body, routing.get_cookie(request))
        return routing.set_cookie(build_json_response(response_body), cookie)

    @routes.post("/v1/responses", ResponsesRequest)
    async def responses(request: Request, body: dict[str, Any]) -> Response:
        """Play one turn. The answer holds all its new items."""
        turn = await sessions.respond(body, routing.get_cookie(request), _parse_max_steps(request))
        response = build_json_response(turn.response)
        if turn.stop_reason is not None:
            response.headers[STOP_REASON_HEADER] = quote(turn.stop_reason)
        return response

    @routes.post(AGENT_CLOSE_PATH, AgentCloseRequest)
    async def close_agent_session(request: Request, body: dict[str, Any]) -> Response:
        """Release the session. A repeat gets the same receipt."""
        response = build_json_response(await sessions.close(body, cookie := routing.get_cookie(request)))
        return routing.set_cookie(response, "") if cookie else response

    if routes.runtime.has_resources:
        aggregate.add_routes(routes)
    else:
        for path in ("/run", "/aggregate_metrics"):
            routes.app.post(path, include_in_schema=False)(_reject_without_resources)


def _strip_capture_prefix(app: App, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
    scope["path"] = scope["path"].removeprefix("/training-token-capture")
    return app(scope, receive, send)


async def _reject_without_resources() -> Response:
    raise HostError(409, "This route needs a Resources Server: start gym-host agent with --resources-url URL.")


def _parse_max_steps(request: Request) -> int | None:
    header = request.headers.get(MAX_STEPS_HEADER)
    if header is not None and not re.fullmatch(r"[0-9]{1,18}", header):
        raise HostError(422, f"The header {MAX_STEPS_HEADER} must be a whole number.")
    return None if header is None else int(header)
