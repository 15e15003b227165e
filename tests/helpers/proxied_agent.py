"""Lets a test act as the program of `--agent command --model-proxy`. The real command only waits for the test."""

import asyncio
import shlex
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from gym_host import ToolResult, episode_tool
from gym_host.testing import ScriptedModel
from helpers.environments import define_tool_environment
from helpers.servers import http_host
from helpers.waiting import wait_until

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
RUN = {
    "episode_id": {"rollout_id": "r"},
    "task": {"task_id": {"taskset": "test", "task_id": "t"}, "task_input": {"prompt": "Go."}},
    "failure_details": True,
}
SHELL = {"type": "function", "function": {"name": "shell", "parameters": {"type": "object"}}}


class Tools:
    @episode_tool
    async def finish(self) -> ToolResult:
        """End the episode."""
        return ToolResult("Finished.", ends="episode")


def build_waiting_command(directory):
    """Build a command that writes its variables to `directory`, then runs the script that `end_turn` puts there."""
    return (
        f"cd {shlex.quote(str(directory))}; env >new; mv new variables; "
        "until [ -e ending ]; do sleep 0.005; done; mv ending ended; . ./ended"
    )


def user(text):
    return {"role": "user", "content": text}


@dataclass
class Program:
    directory: Path
    http: httpx.AsyncClient
    run_task: asyncio.Task
    variables: dict | None = None
    requests: list | None = None
    """The requests that the model received."""

    async def wait_until_started(self):
        file = self.directory / "variables"
        await wait_until(lambda: file.exists() or self.run_task.done())
        assert file.exists(), self.run_task.result().text
        self.variables = dict(line.partition("=")[::2] for line in file.read_text().splitlines())
        file.unlink()
        return self

    @property
    def key(self):
        return {"Authorization": f"Bearer {self.variables['OPENAI_API_KEY']}"}

    async def post(self, api, body, **options):
        url = self.variables["ANTHROPIC_BASE_URL"] + PATHS.get(api, api)
        return await self.http.post(url, json=body, **{"headers": self.key, **options})

    async def chat(self, *messages, tools=(SHELL,), **fields):
        return await self.post("chat", {"messages": messages or [user("Go.")], "tools": tools, **fields})

    def end_turn(self, script):
        (self.directory / "script").write_text(script)
        (self.directory / "script").rename(self.directory / "ending")

    async def exit(self, status=0, printed="Done."):
        self.end_turn(f"echo {shlex.quote(printed)}; exit {status}")
        return await self.wait_for_outcome()

    async def wait_for_outcome(self):
        """Wait for the episode's result, or else its failure."""
        answer = (await self.run_task).json()
        return answer.get("result") or answer["failure"]


@asynccontextmanager
async def start_proxied_program(directory, script, plugin=None, reported_context_length=None, **options):
    """Start an episode, and yield a `Program` whose first turn has begun."""
    async with ScriptedModel(script, context_length=reported_context_length) as model:
        agent = {"agent": "command", "agent_command": build_waiting_command(directory), "model_proxy": True}
        model_options = {"model": "ours", "model_url": model.url, "model_api": "chat", "model_retries": 0}
        async with http_host(plugin or define_tool_environment(Tools), **{**agent, **model_options, **options}) as http:
            run_task = asyncio.create_task(http.post("/run", json=RUN))
            try:
                yield await Program(directory, http, run_task, requests=model.requests).wait_until_started()
            finally:
                run_task.cancel()
