"""The interface of a plugin's sandbox, for agents that start programs."""

import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, runtime_checkable


class SandboxResult(Protocol):
    @property
    def exit_code(self) -> int: ...

    @property
    def stdout(self) -> str: ...

    @property
    def stderr(self) -> str: ...


@runtime_checkable
class AgentSandbox(Protocol):
    """One episode's sandbox, as given to `episode.agent(sandbox=)`. The environment opens and closes it."""

    async def bind(self, path: Path) -> None:
        """Mount the host's file or directory `path` read-only, at the same absolute path.

        It is called before the first turn. It may terminate the sandbox's processes, but preserves its files.
        """

    async def listen(self) -> tuple[socket.socket, str]:
        """Return a listening Unix socket, and the base URL at which programs in the sandbox reach it.

        It is called at most once, before the first turn. The caller serves on the socket, and closes it.
        """

    async def write(self, path: str, content: str) -> None:
        """Write a file in the sandbox, creating its parent directories. Raises `OSError` on failure."""

    async def run(self, command: str, *, input: str, env: Mapping[str, str], timeout: float | None) -> SandboxResult:
        """Run a shell command in the sandbox, with `env` added to its environment variables.

        Background processes keep running. Cancellation kills the command. It returns a result and does not raise,
        even if the agent has damaged the sandbox.
        """
