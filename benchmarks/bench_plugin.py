"""The environment of `workers.py` and `soak.py`. The agent's first input is the process id."""

import asyncio
import functools
import os
from pathlib import Path

from pydantic import BaseModel

from gym_host import (
    BaseEnvironmentServerWithTools,
    Cleanup,
    EpisodeRequest,
    Grade,
    Task,
    TypedToolset,
    episode_tool,
    hookimpl,
)


class NoteArguments(BaseModel):
    text: str
    pause: float = 0


class Tools:
    def __init__(self) -> None:
        self.notes: list[str] = []

    @episode_tool
    async def note(self, arguments: NoteArguments) -> int:
        """Keep a text, and count those kept."""
        if arguments.pause:
            await asyncio.sleep(arguments.pause)
        self.notes.append(arguments.text)
        return len(self.notes)

    @episode_tool
    async def compute(self) -> int:
        """Keep a core busy for some milliseconds."""
        return sum(number * number for number in range(100_000))


@functools.cache
def open_ledger(path: str) -> int:
    return os.open(Path(path), os.O_WRONLY | os.O_APPEND | os.O_CREAT)


class BenchmarkEnvironment(BaseEnvironmentServerWithTools[Task]):
    name = "bench"

    class Settings(BaseModel):
        ledger: str = os.devnull
        """Each cleanup appends a line: the process id, the rollout id and the episode's notes."""
        use_pid: bool = True
        """If false, 0 stands for the process id, so that another worker can restore the episode."""

    settings: Settings

    def tasks(self) -> list[Task]:
        return [Task(task_id="t", prompt="Go.")]

    async def run(self, request: EpisodeRequest[Task], cleanup: Cleanup) -> Grade:
        tools, pid = Tools(), str(os.getpid() if self.settings.use_pid else 0)

        def write_ledger_line() -> None:
            line = " ".join([pid, request.episode_id.rollout_id, *tools.notes])
            os.write(open_ledger(self.settings.ledger), f"{line}\n".encode())

        cleanup.register_cleanup("ledger", write_ledger_line)
        served_tools = await self.serve_tools(request, TypedToolset(tools), cleanup)
        await (await self.seed_agent(request, served_tools, cleanup)).respond(pid)
        return Grade(reward=len(tools.notes))


@hookimpl
def gym_environments() -> list[type[BenchmarkEnvironment]]:
    return [BenchmarkEnvironment]
