"""Workers in the test's event loop, each with its own runtime and real sockets."""

import contextlib
import dataclasses
from dataclasses import dataclass

import httpx
import pytest
from pydantic import BaseModel

from gym_host import ToolResult, episode_tool
from gym_host.runtime.host import build_setup
from gym_host.runtime.runtime import Runtime
from gym_host.server.address import WorkerAddress
from gym_host.server.listener import bind_socket, serve_runtime
from gym_host.server.options import ServerOptions
from gym_host.server.routing import Router
from helpers.environments import define_tool_environment
from helpers.servers import create_http_client

SECRET = "shared by the replicas"


class Text(BaseModel):
    text: str


class Tools:
    gate = None

    def __init__(self):
        self.reward = 0

    @episode_tool
    async def add(self) -> int:
        """Add one."""
        self.reward += 1
        return self.reward

    @episode_tool
    async def echo(self, arguments: Text) -> str:
        """Return the text."""
        return arguments.text

    @episode_tool
    async def decline(self) -> ToolResult:
        """Return an error."""
        return ToolResult({"reason": "no"}, is_error=True)

    @episode_tool
    async def slow_add(self) -> int:
        """Add one when the test says so."""
        await self.gate.wait()
        return await self.add()


@dataclass
class Worker:
    address: WorkerAddress
    runtime: Runtime
    router: Router
    http: httpx.AsyncClient
    stack: contextlib.AsyncExitStack

    def get_forwarded_count(self, result):
        return self.router.metrics.counts.get(("forwarded", result), [0])[0]


class Fleet(contextlib.AsyncExitStack):
    """Owns the listening sockets, as the supervisor process does, so they stay open after a worker stops."""

    async def start_replica(self, name, worker_count, secret=SECRET, **options):
        options = ServerOptions(**options)
        public_socket, *worker_sockets = (
            self.enter_context(bind_socket(options.host, 0)) for _ in range(worker_count + 1)
        )
        ports = tuple(listener.getsockname()[1] for listener in worker_sockets)
        addresses = [
            WorkerAddress(options, public_socket, listener, slot, ports, name, secret)
            for slot, listener in enumerate(worker_sockets)
        ]
        return [await self.start(address) for address in addresses]

    async def start(self, address):
        stack = await self.enter_async_context(contextlib.AsyncExitStack())
        setup = build_setup([define_tool_environment(Tools)], None, None, {"max_tool_body_bytes": 300_000})
        runtime = await stack.enter_async_context(Runtime(dataclasses.replace(setup, secret=address.secret)))
        router = Router(dataclasses.replace(address, public=address.public.dup(), own=address.own.dup()), setup.limits)
        await stack.enter_async_context(serve_runtime(runtime, address.options, router))
        http = await self.enter_async_context(create_http_client(f"http://127.0.0.1:{address.port}"))
        return Worker(address, runtime, router, http, stack)


@pytest.fixture
async def fleet():
    async with Fleet() as fleet:
        yield fleet


@pytest.fixture(params=["sibling", "replica"])
async def pair(request, fleet):
    """Return two workers, either of the same replica or of different replicas."""
    if request.param == "sibling":
        return await fleet.start_replica("a", 2)
    return [*await fleet.start_replica("a", 1), *await fleet.start_replica("b", 1)]
