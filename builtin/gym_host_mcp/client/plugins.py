"""A plugin for each entry of `--mcp-config`."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

from gym_host.errors import EpisodeError
from gym_host.plugins.hookspecs import hookimpl
from gym_host.plugins.loading import Plugin
from gym_host_mcp.client.config_file import ServerEntry, read_server_entries
from gym_host_mcp.client.parameters import ServerParameters
from gym_host_mcp.client.toolset import MCPToolset, open_connection

if TYPE_CHECKING:
    from gym_host_mcp.client.connection import Connection


def load_server_plugins(files: Iterable[str]) -> list[Plugin]:
    return [_build_plugin(entry) for file in files for entry in read_server_entries(file)]


def _build_plugin(entry: ServerEntry) -> Plugin:
    toolset = type("MCPToolset", (_SharedToolset if entry.is_shared else _EntryToolset,), {"entry": entry})
    namespace = SimpleNamespace(gym_toolsets=hookimpl(lambda: [toolset]))
    return Plugin(entry.name, namespace, "MCP server", entry.definition)


class _EntryToolset(MCPToolset):
    entry: ClassVar[ServerEntry]

    def __init__(self) -> None:
        self._set_parameters(self.entry.parameters)

    async def _connect(self, stack: AsyncExitStack) -> list[dict[str, Any]]:
        return self.entry.select_tools(await super()._connect(stack))


class _SharedServer:
    """A worker's connection to a stateless server. It is opened again after it has closed."""

    def __init__(self, parameters: ServerParameters) -> None:
        self.stack = AsyncExitStack()
        self._parameters = parameters
        self._connection: Connection | None = None
        self._lock = asyncio.Lock()

    async def get_connection(self) -> Connection:
        async with self._lock:
            if self._connection is None or self._connection.is_closed:
                await self.stack.aclose()
                self._connection = await open_connection(self._parameters, self.stack)
            return self._connection


class _SharedToolset(_EntryToolset):
    @classmethod
    @asynccontextmanager
    async def lifespan(cls, settings: None) -> AsyncIterator[_SharedServer]:
        server = _SharedServer(cls.entry.parameters)
        async with server.stack:
            yield server

    def __init__(self, server: _SharedServer) -> None:
        super().__init__()
        self.restorable = False
        self._server = server

    async def _connect(self, stack: AsyncExitStack) -> list[dict[str, Any]]:
        return self.entry.select_tools((await self._server.get_connection()).tools)

    async def _send_call(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        connection = self._connection = await self._server.get_connection()
        try:
            return await super()._send_call(name, arguments)
        except EpisodeError:
            if not connection.is_closed:
                raise
        # Another episode's call may have ended the server. On a connection of its own, only this call can.
        async with AsyncExitStack() as stack:
            self._connection = await open_connection(self._parameters, stack)
            return await super()._send_call(name, arguments)
