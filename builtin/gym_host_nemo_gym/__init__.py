"""Speaks NeMo Gym's protocols: Resources sessions, agent sessions and the remote agent."""

from typing import TYPE_CHECKING

from gym_host.declarations import declaration
from gym_host.errors import ConfigurationError
from gym_host.plugins.hookspecs import hookimpl

if TYPE_CHECKING:
    from gym_host.runtime.runtime import Runtime, Setup
    from gym_host.server.app import Routes


@declaration(trylast=True)
def gym_commands() -> dict[str, str]:
    return {"agent": "gym_host_nemo_gym.cli:serve_agent"}


@hookimpl
def gym_agents() -> list[type]:
    from gym_host_nemo_gym.remote_agent import RemoteAgent

    return [RemoteAgent]


@hookimpl
def gym_builtin_routes(routes: Routes) -> None:
    from gym_host_nemo_gym import aggregate, resources_routes

    resources_routes.add_routes(routes)
    aggregate.add_routes(routes)
    routes.references.append("gym_host_nemo_gym.reference")


def create_agent_server(setup: Setup, resources_url: str | None = None) -> Runtime:
    """Return a runtime that serves the agent instead of environments."""
    from gym_host.plugins.discovery import normalize_name
    from gym_host_nemo_gym.agent_server import AgentServer

    if setup.agent.token_ids:
        raise ConfigurationError("an agent server passes NeMo's token ids on as they come; leave out --token-ids.")
    if "nemo_gym" in map(normalize_name, setup.disable):
        raise ConfigurationError("serving an agent needs the built-in plugin nemo_gym; do not disable it.")
    return AgentServer(setup, resources_url)
