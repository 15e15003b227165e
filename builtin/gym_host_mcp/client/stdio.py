"""The stdio transport. The SDK's own leaves a server's children running, and passes on other variables."""

import asyncio
import contextlib
import json
import marshal
import os
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, cast

import anyio
from mcp import types
from mcp.shared.message import SessionMessage
from pydantic import TypeAdapter

from gym_host.concurrency.inherited_variables import get_default_variables
from gym_host.limits import MIB
from gym_host_mcp.client.parameters import EPISODE_DIR, ServerParameters

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_MAX_MESSAGE_BYTES = 256 * MIB
_STDERR_BUFFER_BYTES = 16 * 1024
_message_adapter: TypeAdapter[Any] = TypeAdapter(types.JSONRPCMessage)


class ServerProcess(asyncio.SubprocessProtocol):
    """A stdio server. It is also the write stream of its session."""

    def __init__(self, parameters: ServerParameters, directory: str | None) -> None:
        self.stderr = b""
        """The end of the server's standard error."""
        self.status: int | None = None
        self.protocol_error: str | None = None
        self._parameters = parameters
        self._directory = directory
        self._buffer = bytearray()
        self._messages, self._read_stream = anyio.create_memory_object_stream[Any](float("inf"))
        self._exited = asyncio.Event()
        self._stderr_closed = asyncio.Event()

    @asynccontextmanager
    async def open_streams(self, closed: asyncio.Event) -> AsyncIterator[tuple[Any, Any]]:
        """Start the server, and stop it on exit. `closed` is set when it has hung up."""
        self._closed = closed
        loop = asyncio.get_running_loop()
        control, remote = socket.socketpair()
        with self._messages, self._read_stream, control:
            with remote:
                transport, _ = await loop.subprocess_exec(
                    lambda: self,
                    *(sys.executable, "-I", "-S", _SUPERVISOR, str(remote.fileno())),
                    pass_fds=[remote.fileno()],
                    start_new_session=True,
                )
            self._stdin = cast(asyncio.WriteTransport, transport.get_pipe_transport(0))
            try:
                control.setblocking(False)
                await loop.sock_sendall(control, self._serialize_command())
                yield self._read_stream, self
            finally:
                self._stdin.close()
                control.close()
                await self._exited.wait()
                with anyio.move_on_after(1):  # a process that could not be killed may hold the pipe
                    await self._stderr_closed.wait()
                self.status = transport.get_returncode()
                transport.close()

    def _serialize_command(self) -> bytes:
        def expand(text: str) -> str:
            return text.replace(EPISODE_DIR, self._directory or "")

        parameters = self._parameters
        variables = get_default_variables() | {name: expand(value) for name, value in parameters.env.items()}
        command, cwd = list(map(expand, parameters.command)), expand(parameters.cwd or "")
        return marshal.dumps((command, variables, cwd, self._directory, os.getpid()))

    async def send(self, item: SessionMessage) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

    async def aclose(self) -> None:
        return None

    async def __aenter__(self) -> None:
        return None

    async def __aexit__(self, *details: object) -> None:
        return None

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if fd == 2:
            self.stderr = (self.stderr + data)[-_STDERR_BUFFER_BYTES:]
        elif not self._closed.is_set():
            self._buffer += data
            if b"\n" in data:
                *lines, self._buffer = self._buffer.split(b"\n")
                for line in lines:
                    self._receive_line(line.decode(errors="replace"))
            elif len(self._buffer) > _MAX_MESSAGE_BYTES:
                self._reject_output(f"sent a message of over {_MAX_MESSAGE_BYTES} bytes")

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        (self._stderr_closed if fd == 2 else self._closed).set()

    def process_exited(self) -> None:
        self._exited.set()

    def _receive_line(self, line: str) -> None:
        try:
            # Pydantic's parser rejects a lone surrogate, which JavaScript sends when it truncates a string.
            message = _message_adapter.validate_python(json.loads(line))
        except ValueError, RecursionError:
            if line.startswith("{") and '"jsonrpc"' in line:  # any other line is a log line
                self._reject_output("sent an invalid JSON-RPC message")
            return
        with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            self._messages.send_nowait(SessionMessage(message))

    def _reject_output(self, reason: str) -> None:
        self.protocol_error = reason
        self._closed.set()
