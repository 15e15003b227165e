"""The simple and reference agents."""

from typing import Any

from gym_host.agents.base import BaseAgent
from gym_host.agents.reference import ReferenceAgent
from gym_host.agents.simple import SimpleAgent
from gym_host.plugins.hookspecs import hookimpl


@hookimpl
def gym_agents() -> list[type[BaseAgent[Any]]]:
    return [SimpleAgent, ReferenceAgent]
