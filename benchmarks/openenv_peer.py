"""gym-host beside OpenEnv's own server: `python benchmarks/openenv_peer.py`. Needs `openenv` and `plugins/openenv`.

Every server keeps a counter for each socket, and a step adds to it. gym-host serves `example_counter`, so it validates
the arguments, takes the episode's lock, keeps a time limit and records the call. OpenEnv's `create_fastapi_app` runs on
uvicorn with its defaults, less the access log, in the three ways that an author can write the counter:

- `async`: a typed action and `step_async`. That is the fastest, so the targets are set against it.
- `plain`: a typed action and `step`, which OpenEnv runs in a thread.
- `tools`: an `MCPEnvironment` with a FastMCP tool, the one that takes the same `call_tool` message as gym-host.

The echo is a bare ASGI app on uvicorn's own WebSockets, which sends each message back unread.

CPU: 32 sockets, each with one step in flight, and then one. They offer no compression, which would cost OpenEnv more.
Memory: resident bytes for each further socket with an open episode that has made one step. It is taken for sockets that
offer compression, as OpenEnv's clients do, and for sockets that do not.
"""

import asyncio
import resource
import sys
import zlib
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import cache, partial
from typing import Any

from websockets.client import ClientProtocol
from websockets.extensions.permessage_deflate import enable_client_permessage_deflate
from websockets.frames import Frame, Opcode
from websockets.uri import parse_uri

from harness import Report, Server, main, measure_cpu_costs, run_gym_host, run_server

SOCKETS = 32
OPEN_EPISODES = 1000
RESET = '{"type": "reset", "data": {}}'
CALL = '{"type": "step", "data": {"type": "call_tool", "tool_name": "increment_counter", "arguments": {"count": 1}}}'
ACTION = '{"type": "step", "data": {"count": 1}}'
OFFLINE_ENVIRONMENT = {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_OFFLINE": "1", "FASTMCP_CHECK_FOR_UPDATES": "off"}
DEFLATE = enable_client_permessage_deflate(None)
SERVER_CASES = {
    "echo": ("/ws", CALL, b'"count": 1'),
    "OpenEnv, async": ("/ws", ACTION, b'"value":'),
    "OpenEnv, plain": ("/ws", ACTION, b'"value":'),
    "OpenEnv, tools": ("/ws", CALL, b'"is_error":false'),
    "gym-host": ("/v1/plugins/openenv/example_counter/ws", CALL, b'"is_error":false'),
}
"""Each server's WebSocket path, step message, and a substring of a successful reply."""


async def echo(scope: Any, receive: Any, send: Any) -> None:
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        return await send({"type": "http.response.body"})
    await receive()
    await send({"type": "websocket.accept"})
    while (message := await receive())["type"] == "websocket.receive":
        await send({"type": "websocket.send", "text": message["text"]})
    return None


def create_openenv_app(kind: str) -> Any:
    from fastmcp import FastMCP
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
    from openenv.core.env_server.mcp_environment import MCPEnvironment
    from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

    class Increment(Action):
        count: int

    class Count(Observation):
        value: int

    class Plain(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = property(lambda self: State())

        def reset(self, **keywords: Any) -> Count:
            self.count = 0
            return Count(value=0)

        def step(self, action: Increment, **keywords: Any) -> Count:
            self.count += action.count
            return Count(value=self.count)

    class Async(Plain):
        async def reset_async(self, **keywords: Any) -> Count:
            return self.reset()

        async def step_async(self, action: Increment, **keywords: Any) -> Count:
            return self.step(action)

    class Tools(MCPEnvironment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = property(lambda self: State())

        def __init__(self) -> None:
            tools = FastMCP("counter")

            @tools.tool
            async def increment_counter(count: int) -> int:
                """Add to the counter and return its new value."""
                self.count += count
                return self.count

            super().__init__(tools)

        def reset(self, **keywords: Any) -> Observation:
            self.count = 0
            return Observation()

        def _step_impl(self, action: Action, **keywords: Any) -> Observation:
            raise ValueError("only tools are served")

    model_types = (CallToolAction, CallToolObservation) if kind == "tools" else (Increment, Count)
    environment = {"async": Async, "plain": Plain, "tools": Tools}[kind]
    return create_fastapi_app(environment, *model_types, max_concurrent_envs=2 * OPEN_EPISODES)


def serve(kind: str, port: int) -> None:
    import uvicorn

    app, lifespan = (echo, "off") if kind == "echo" else (create_openenv_app(kind), "auto")
    uvicorn.run(app, port=port, lifespan=lifespan, log_level="critical", access_log=False)


def start_server(name: str) -> Any:
    if name == "gym-host":
        return run_gym_host("--plugin", "example_counter", "--plugin", "openenv")
    return run_server(sys.executable, __file__, name.rpartition(" ")[2], "{port}", env=OFFLINE_ENVIRONMENT)


class WebSocketClient(asyncio.Protocol):
    """A minimal WebSocket client, so that it does not compete with the server for CPU. It sends uncompressed."""

    def __init__(self, handshake: bytes) -> None:
        self._handshake = handshake
        self._buffer = b""
        self._inflate = zlib.decompressobj(-15).decompress
        self.reply: asyncio.Future[bytes] = asyncio.Future()

    @classmethod
    async def open(cls, port: int, path: str, compress: bool) -> WebSocketClient:
        client = ClientProtocol(parse_uri(f"ws://127.0.0.1:{port}{path}"), extensions=DEFLATE if compress else None)
        socket = cls(client.connect().serialize())
        await asyncio.get_running_loop().create_connection(lambda: socket, "127.0.0.1", port)
        if b" 101 " not in (head := await socket.reply):
            raise RuntimeError(f"the server answered {head!r}")
        return socket

    def request(self, text: str) -> asyncio.Future[bytes]:
        self.reply = asyncio.Future()
        self.transport.write(serialize_frame(Opcode.TEXT, text.encode()))
        return self.reply

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        transport.write(self._handshake)

    def data_received(self, data: bytes) -> None:
        data = self._buffer + data
        if self._handshake and data.endswith(b"\r\n\r\n"):
            self.reply.set_result(data)
            self._handshake = data = b""
        while not self._handshake and len(data) >= 2:
            start, length = (4, int.from_bytes(data[2:4])) if data[1] == 126 else (2, data[1])
            if len(data) < start + length:
                break
            kind, payload, data = data[0], data[start : start + length], data[start + length :]
            if kind & 0x0F == Opcode.PING:
                self.transport.write(serialize_frame(Opcode.PONG, payload))
            else:
                self.reply.set_result(self._inflate(payload + b"\0\0\xff\xff") if kind & 0x40 else payload)
        self._buffer = data


@cache
def serialize_frame(opcode: Opcode, data: bytes) -> bytes:
    return Frame(opcode, data).serialize(mask=True)


@asynccontextmanager
async def open_episodes(
    name: str, server: Server, count: int, compress: bool = False
) -> AsyncIterator[list[WebSocketClient]]:
    """Sockets, each with an open episode that has made one step."""
    sockets = []
    for _ in range(count):
        sockets.append(socket := await WebSocketClient.open(server.port, SERVER_CASES[name][0], compress))
        await socket.request(RESET)
        await run_steps(name, socket, 1)
    yield sockets
    for socket in sockets:
        socket.transport.close()


async def run_steps(name: str, socket: WebSocketClient, step_count: int) -> None:
    _, message, expected = SERVER_CASES[name]
    for _ in range(step_count):
        if expected not in (reply := await socket.request(message)):
            raise RuntimeError(f"{name} answered {reply[:500]!r}")


async def measure_step_cost(report: Report, servers: dict[str, Server], count: int) -> None:
    async def run_batch(name: str, sockets: list[WebSocketClient]) -> int:
        step_count = min((64 if name.endswith("tools") else 1600) // count, 380)  # 10,000 calls end an episode
        await asyncio.gather(*(run_steps(name, socket, step_count) for socket in sockets))
        return step_count * count

    async with AsyncExitStack() as stack:
        contenders = {}
        for name, server in servers.items():
            sockets = await stack.enter_async_context(open_episodes(name, server, count))
            contenders[name] = (server, partial(run_batch, name, sockets))
        costs = await measure_cpu_costs(contenders, 25)
    label = "step, one socket" if count == 1 else f"step, {count} sockets"
    for name, cost in costs.items():
        report.add_result(f"{label}, {name}", cost * 1e6, "us")
    for name in list(SERVER_CASES)[:-1]:
        bound = 0.8 if count > 1 and name != "echo" else None
        report.add_result(f"{label}, gym-host / {name}", costs["gym-host"] / costs[name], "x", at_most=bound)


async def measure_memory(report: Report, label: str, compress: bool) -> None:
    sizes = {}
    for name in ("echo", "OpenEnv, async", "OpenEnv, tools", "gym-host"):
        count = OPEN_EPISODES // 10 if name.endswith("tools") else OPEN_EPISODES
        with start_server(name) as server:
            async with open_episodes(name, server, SOCKETS, compress):
                before = server.get_rss_bytes()
                async with open_episodes(name, server, count, compress):
                    sizes[name] = (server.get_rss_bytes() - before) / count
        report.add_result(f"open episode, {label}, {name}", sizes[name] / 1024, "KiB")
    for name in ("OpenEnv, async", "OpenEnv, tools"):
        ratio = sizes["gym-host"] / sizes[name]
        report.add_result(f"open episode, {label}, gym-host / {name}", ratio, "x", at_most=0.5 if compress else None)


async def measure(report: Report) -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with ExitStack() as stack:
        servers = {name: stack.enter_context(start_server(name)) for name in SERVER_CASES}
        await measure_step_cost(report, servers, SOCKETS)
        await measure_step_cost(report, servers, 1)
    await measure_memory(report, "compression offered", True)
    await measure_memory(report, "not offered", False)


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(sys.argv[1], int(sys.argv[2]))
    else:
        main(measure)
