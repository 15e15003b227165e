"""An environment whose tools, their answers and the grading all come from the task."""

from gym_host.plugins.hookspecs import hookimpl
from gym_host.probe.environment import ProbeEnvironment


@hookimpl
def gym_environments() -> list[type[ProbeEnvironment]]:
    return [ProbeEnvironment]
