"""An environment for subprocess tests. Each cleanup appends its rollout id to the file at `$LEDGER`."""

import asyncio
import contextlib
import logging
import os
import time
from pathlib import Path

from gym_host import BaseEnvironmentServerWithTools, Grade, TypedToolset, episode_tool, hookimpl


def append_to_ledger(line):
    with Path(os.environ["LEDGER"]).open("a") as ledger:
        ledger.write(f"{line}\n")


class Tools:
    def __init__(self):
        self.count = 0

    @episode_tool
    async def add(self) -> int:
        """Add one."""
        self.count += 1
        return self.count

    @episode_tool
    async def pid(self) -> int:
        """Name this process."""
        logging.getLogger("ledger").warning("asked for its process")
        return os.getpid()

    @episode_tool
    async def wait(self) -> None:
        """Never return."""
        append_to_ledger("waiting")
        await asyncio.Future()

    @episode_tool
    def block(self) -> None:
        """Hold a thread."""
        append_to_ledger("blocking")
        time.sleep(600)


class LedgerEnvironment(BaseEnvironmentServerWithTools):
    name = "ledger"

    def tasks(self):
        return [{"task_id": "t", "prompt": "Count."}]

    @contextlib.asynccontextmanager
    async def lifespan(self):
        if Path(os.environ["LEDGER"]).with_suffix(".broken").exists():
            raise RuntimeError("the database is away")
        yield

    async def run(self, request, cleanup):
        async def release():
            await asyncio.sleep(0.01)
            append_to_ledger(request.episode_id.rollout_id)

        tools = Tools()
        cleanup.register_cleanup("ledger", release)
        served_tools = await self.serve_tools(request, TypedToolset(tools), cleanup)
        await (await self.seed_agent(request, served_tools, cleanup)).respond()
        return Grade(reward=tools.count)


@hookimpl
def gym_environments():
    return [LedgerEnvironment]
