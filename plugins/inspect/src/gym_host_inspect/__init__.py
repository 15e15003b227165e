"""Inspect's tasks as episodes, with the host's agent in place of the task's model."""

from gym_host import hookimpl
from gym_host_inspect.environment import InspectEnvironment


@hookimpl
def gym_environments() -> list[type[InspectEnvironment]]:
    return [InspectEnvironment]
