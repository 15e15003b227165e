"""Utilities for testing plugins, which `gym_host.testing` exports, and `gym-host check`."""

from gym_host.declarations import declaration


@declaration
def gym_commands() -> dict[str, str]:
    return {"check": "gym_host_testing.cli:check"}
