"""An environment whose tasks and settings say how it behaves."""

import asyncio
import math
import threading
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, SecretStr

from gym_host import (
    BaseEnvironmentServerWithTools,
    EpisodeError,
    Grade,
    Task,
    ToolResult,
    TypedToolset,
    episode_tool,
    hookimpl,
)


class QuizTask(Task):
    target: int = 1
    turns: int = 1
    max_steps: int | None = None
    fault: str | None = None
    passes: int | None = None
    """Only this many of the task's rollouts get the reward."""
    outages: int = 0
    held_by: str | None = None
    """The episode waits while this file exists."""


class Amount(BaseModel):
    amount: int


class Pile:
    def __init__(self, step):
        self.step, self.total = step, 0

    @episode_tool
    async def add(self, arguments: Amount) -> int:
        """Add to the pile."""
        self.total += arguments.amount * self.step
        return self.total

    @episode_tool
    async def submit(self) -> ToolResult:
        """Hand the pile in."""
        return ToolResult("Handed in \x1b[2J[bold]", ends="episode")


class Quiz(BaseEnvironmentServerWithTools[QuizTask]):
    name = "quiz"

    class Settings(BaseModel):
        step: int = 1
        extra_turns: int = 0
        grader: Literal["exact", "strict", "broken"] = "exact"
        database: str = ""
        judge: SecretStr = SecretStr("")
        api_key: str = ""
        headers: dict[str, str] = {}

    async def run(self, request, cleanup):
        task, pile = request.task, Pile(self.settings.step)
        if request.episode_id.attempt < task.outages:
            raise EpisodeError("the judge is down", kind="judge_down")
        while task.held_by and Path(task.held_by).exists():
            await asyncio.sleep(0.01)
        served = await self.serve_tools(request, TypedToolset(pile), cleanup)
        agent = await self.seed_agent(request, served, cleanup, max_steps=task.max_steps)
        count = task.turns + self.settings.extra_turns
        turns = [await agent.respond("Again." if number else None) for number in range(count)]
        if threading.current_thread() is threading.main_thread():  # a host in a thread shares the command's output
            print("a plugin's own chatter")
        return self._grade(request, pile, turns)

    def _grade(self, request, pile, turns):
        task = request.task
        if task.fault == "raises" or self.settings.grader == "broken":
            raise RuntimeError("the grader \x1b[31mbroke")
        right = pile.total == task.target and (self.settings.grader == "exact" or "sure" in turns[-1].text)
        if task.passes is not None:
            right = int(request.episode_id.rollout_id.rpartition("-")[2]) < task.passes
        return Grade(
            reward=math.nan if task.fault == "nan" else float(right),
            mask_sample=task.fault == "masked",
            parts={"total": math.inf if task.fault == "infinite" else pile.total},
            heard=[[turn.text, len(turn.calls), turn.stopped] for turn in turns],
        )

    async def solve(self, task, turn):
        if turn.index == 0:
            await turn.call("add", {"amount": task.target})
        return "Done."

    def metrics(self, rollouts):
        return {"counted": len(rollouts), "largest": max(rollout["parts"]["total"] for rollout in rollouts)}


@hookimpl
def gym_environments():
    return [Quiz]
