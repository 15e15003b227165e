"""`--plugin sandbox`: adds an empty sandbox's tools to any environment. A command agent runs inside that sandbox."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from pydantic import Field

from gym_host import EpisodeToolset, ToolResult, ToolSpec, TypedToolset
from gym_host_sandbox.backend import check_backend
from gym_host_sandbox.options import Options
from gym_host_sandbox.sandbox import Sandbox
from gym_host_sandbox.tools import SandboxState


class SandboxToolset(SandboxState, EpisodeToolset):
    class Settings(Options):
        command_timeout: float = Field(120, gt=0, description="The seconds that a command of the bash tool may take.")

    def __init__(self, settings: Settings) -> None:
        self.agent_sandbox = self._sandbox = Sandbox(settings)
        self._tools = TypedToolset(self.agent_sandbox._create_tools(settings.command_timeout))

    @classmethod
    @contextlib.asynccontextmanager
    async def lifespan(cls, settings: Settings) -> AsyncIterator[Settings]:
        await check_backend(settings.backend)
        yield settings

    def specs(self) -> list[ToolSpec]:
        return list(self._tools.specs())

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        return await self._tools.call(name, arguments)

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *_: object) -> None:
        await self.agent_sandbox.close()
