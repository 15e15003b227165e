"""The fixtures that the conformance tests share."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import pytest
import pytest_asyncio

from gym_host import Cleanup
from gym_host_sandbox import Sandbox, open_sandbox

CreateSandbox = Callable[..., Awaitable[Sandbox]]

COUNT_SLEEPS = "cat /proc/[0-9]*/comm 2>/dev/null | grep -cx sleep"
WAIT_FOR_SLEEP = f"until {COUNT_SLEEPS} >/dev/null; do :; done"
START_SERVER = (
    'python3 -c \'import socket; s = socket.create_server(("127.0.0.1", 12355)); open("/tmp/ready", "w")\n'
    'while True: s.accept()[0].sendall(b"served")\' & until [ -e /tmp/ready ]; do sleep 0.02; done'
)
CALL_SERVER = "head -c 6 </dev/tcp/127.0.0.1/12355"


@pytest.mark.asyncio
class SandboxFixtures:
    @pytest_asyncio.fixture
    async def create_sandbox(self, backend_options: dict[str, Any]) -> AsyncIterator[CreateSandbox]:
        sandboxes: list[Sandbox] = []

        async def create(**options: Any) -> Sandbox:
            sandboxes.append(sandbox := await open_sandbox(Cleanup(), **backend_options | options))
            return sandbox

        yield create
        for sandbox in sandboxes:
            await sandbox.close()

    @pytest_asyncio.fixture
    async def sandbox(self, create_sandbox: CreateSandbox) -> Sandbox:
        return await create_sandbox()
