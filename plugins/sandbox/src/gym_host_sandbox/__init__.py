"""A sandbox for each episode. As a plugin, it adds a shell and file tools to any environment."""

from gym_host import hookimpl
from gym_host_sandbox.backend import check_backend
from gym_host_sandbox.docker import prepare_image
from gym_host_sandbox.options import get_default_backend
from gym_host_sandbox.sandbox import CommandResult, Sandbox, open_sandbox
from gym_host_sandbox.toolset import SandboxToolset

__all__ = ["CommandResult", "Sandbox", "check_backend", "get_default_backend", "open_sandbox", "prepare_image"]


@hookimpl
def gym_toolsets() -> list[type]:
    return [SandboxToolset]
