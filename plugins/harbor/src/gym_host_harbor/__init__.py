"""Runs a directory of tasks in Harbor's format, each in a sandbox."""

from gym_host import hookimpl
from gym_host_harbor.environment import HarborEnvironment


@hookimpl
def gym_environments() -> list[type[HarborEnvironment]]:
    return [HarborEnvironment]
