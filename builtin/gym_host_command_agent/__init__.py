"""Runs a program, such as Codex, as the agent."""

from typing import TYPE_CHECKING

from gym_host.plugins.hookspecs import hookimpl

if TYPE_CHECKING:
    from gym_host.runtime.runtime import Runtime
    from gym_host.server.gateway import Gateway


@hookimpl
def gym_agents() -> list[type]:
    from gym_host_command_agent.agent import CommandAgent

    return [CommandAgent]


@hookimpl
def gym_builtin_gateway_created(runtime: Runtime, gateway: Gateway) -> None:
    """A command in a sandbox reaches the gateway through its episode's socket."""
    from gym_host.plugins.discovery import normalize_name
    from gym_host_command_agent.agent import CommandAgent

    if normalize_name(runtime.setup.agent.agent) == CommandAgent.name and isinstance(
        agent := runtime.agent, CommandAgent
    ):
        agent.gateway, agent.limits = gateway, runtime.pool.limits
