"""`MCPToolset`. The SDK is imported when the first server starts."""

import asyncio
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakValueDictionary

from pydantic import SecretStr

from gym_host.concurrency.context import waiting
from gym_host.errors import ConfigurationError
from gym_host.tools.from_task import TaskToolset
from gym_host.tools.specs import EpisodeToolset, ToolResult, ToolSpec
from gym_host_eval.redaction.secrets import register_secrets
from gym_host_mcp.client.directory import EpisodeDirectory
from gym_host_mcp.client.parameters import ServerParameters, to_text, to_text_mapping
from gym_host_mcp.client.results import convert_result

if TYPE_CHECKING:
    from gym_host_mcp.client.connection import Connection

_PUBLIC_HEADERS = ("accept", "content-type", "user-agent")
_MAX_CONCURRENT_STARTS = 4 * (os.process_cpu_count() or 1)
"""With more, the servers would slow each other past the start timeout."""
_start_semaphores: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()


class MCPToolset(EpisodeToolset):
    """The tools of an MCP server: a `command` that runs for one episode, or a `url`. Create one for each episode.

    `${EPISODE_DIR}` in `command`, `env` or `cwd` is an empty temporary directory, which `directory` then names.
    `prefix` is added to each tool's name.
    """

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]] | None = None,
        *,
        env: Mapping[str, str | os.PathLike[str]] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        prefix: str = "",
    ) -> None:
        if not isinstance(command, list | tuple | None):
            raise ConfigurationError('MCPToolset takes a list as command=, such as ["python", "server.py"].')
        parameters = ServerParameters(
            tuple(to_text(argument, "each item of command") for argument in command or ()),
            to_text_mapping(env, "env"),
            None if cwd is None else to_text(cwd, "cwd"),
            None if url is None else to_text(url, "url"),
            to_text_mapping(headers, "headers"),
        )
        self._set_parameters(parameters, prefix)

    def _set_parameters(self, parameters: ServerParameters, prefix: str = "") -> None:
        self.restorable = parameters.url is None
        self.directory: Path | None = None
        self._parameters = parameters
        self._prefix = prefix
        self._episode_directory: EpisodeDirectory | None = None
        self._stack: AsyncExitStack | None = None
        self._tools: TaskToolset | None = None

    async def __aenter__(self) -> Self:
        if self._stack is not None:
            raise ConfigurationError("this MCPToolset is already in use; create one for each episode, inside run().")
        self._stack = stack = AsyncExitStack()
        try:
            definitions = await self._connect(stack)
            prefixed = [{**tool, "name": self._prefix + tool["name"]} for tool in definitions]
            self._tools = TaskToolset(prefixed, self._handle_call)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *details: object) -> None:
        stack, self._stack = self._stack, None
        if stack is not None:
            await asyncio.shield(asyncio.ensure_future(stack.aclose()))

    def specs(self) -> list[ToolSpec]:
        return self._get_tools().specs()

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        return await self._get_tools().call(name, arguments)

    def _get_tools(self) -> TaskToolset:
        if self._tools is None:
            raise ConfigurationError("this MCPToolset has not started; serve it first, or enter it with `async with`.")
        return self._tools

    async def _connect(self, stack: AsyncExitStack) -> list[dict[str, Any]]:
        """Return the tool definitions."""
        self._connection = await open_connection(self._parameters, stack, lambda: self._create_directory(stack))
        return self._connection.tools

    def _create_directory(self, stack: AsyncExitStack) -> str | None:
        if not self._parameters.uses_episode_directory:
            return None
        server_key = self._parameters.name or [self._prefix, *self._parameters.command]
        directory = self._episode_directory = EpisodeDirectory(server_key)
        stack.push_async_callback(asyncio.to_thread, directory.remove)
        self.directory = directory.path
        return str(directory.path)

    async def _handle_call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        if self._episode_directory is not None:
            self._episode_directory.check_arguments(arguments)
        return convert_result(await self._send_call(name.removeprefix(self._prefix), arguments))

    async def _send_call(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        connection = self._connection
        try:
            return await connection.call_tool(name, arguments)
        except asyncio.CancelledError:
            if not self.restorable:  # the server is not this episode's own, so a timeout may not be due to the call
                await connection.check_health()
            raise


async def open_connection(
    parameters: ServerParameters, stack: AsyncExitStack, create_directory: Callable[[], str | None] = lambda: None
) -> Connection:
    """Return an open connection, which `stack` closes.

    `create_directory` is called just before the server starts, since only its supervisor cleans up after a killed host.
    """
    headers = [SecretStr(value) for name, value in parameters.headers.items() if name.lower() not in _PUBLIC_HEADERS]
    register_secrets([parameters.env, headers, " ".join(parameters.command), parameters.url])
    semaphore = _start_semaphores.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_MAX_CONCURRENT_STARTS))
    async with AsyncExitStack() as start:
        with waiting():
            # The import takes most of a second, in which other episodes' calls must continue.
            module = await asyncio.to_thread(importlib.import_module, "gym_host_mcp.client.connection")
            if parameters.command:
                await start.enter_async_context(semaphore)
        connection: Connection = module.Connection(parameters, create_directory())
        stack.push_async_callback(connection.close)
        await connection.open()
    return connection
