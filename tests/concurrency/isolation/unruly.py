"""An environment that injects the fault that its task names, in its grader or in a tool. Every hang is bounded."""

import asyncio
import ctypes
import os
import resource
import signal
import threading
import time
from pathlib import Path

from pydantic import BaseModel

from gym_host import Environment, Grade, TypedToolset, episode_tool, hookimpl


def misbehave(how):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if how in ("spin", "power"):
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 60, resource.RLIM_INFINITY))
    match how:
        case "segfault":
            ctypes.string_at(0)  # the line of segfault
        case "abort":
            os.abort()  # the line of abort
        case "exit":
            os._exit(0)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "spin":
            while True: pass  # the line of spin  # fmt: skip  # noqa: E701
        case "power":
            _ = 9 ** len(how) ** 12  # the line of power
        case "sleep":
            time.sleep(60)  # the line of sleep
        case "block":
            time.sleep(2)
        case "compute":
            started = time.thread_time()
            while time.thread_time() - started < 0.02:
                pass
        case "own thread":
            threading.Thread(target=misbehave, args=["segfault"]).start()
            time.sleep(60)
        case "leave a thread":
            threading.Thread(target=time.sleep, args=[600], daemon=False).start()
        case "later":
            threading.Timer(0.1, misbehave, ["exit"]).start()


class Fault(BaseModel):
    how: str


class Tools:
    @episode_tool
    async def on_loop(self, fault: Fault) -> None:
        misbehave(fault.how)

    @episode_tool
    def in_thread(self, fault: Fault) -> None:
        misbehave(fault.how)

    @episode_tool
    def nap(self) -> None:
        time.sleep(0.3)


class Unruly(Environment):
    name = "unruly"

    class Settings(BaseModel):
        start_seconds: float = 0
        journal: str = os.devnull

    def tasks(self):
        time.sleep(self.settings.start_seconds)
        return [{"task_id": "honest", "prompt": "Go."}]

    def write_journal(self, text):
        with Path(self.settings.journal).open("a") as journal:
            print(text, file=journal)

    async def solve(self, task, turn):
        self.write_journal(f"played {task.task_id}")
        if (where := getattr(task, "where", "nap")) in ("on_loop", "in_thread", "nap"):
            await turn.call(where, {"how": getattr(task, "how", "")})
        await asyncio.sleep(getattr(task, "seconds", 0))

    async def run(self, request, cleanup):
        task = request.task
        cleanup.register_cleanup("note", lambda: self.write_journal(f"cleaned {task.task_id}"))
        served = await self.serve_tools(request, TypedToolset(Tools()), cleanup)
        await (await self.seed_agent(request, served, cleanup)).respond()

        async def step():
            misbehave(task.how)

        match getattr(task, "where", None):
            case "grader":
                await step()
            case "subtask":
                await asyncio.gather(step())
        return Grade(reward=all(call.status == "ran" for call in served.calls), pid=os.getpid())


@hookimpl
def gym_environments():
    return [Unruly]
