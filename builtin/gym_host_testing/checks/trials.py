"""Episodes that a check plays itself."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from gym_host.agents.base import AgentInput, AgentOutput, AgentSession, BaseAgent, play_solution
from gym_host.agents.options import AgentOptions
from gym_host.episodes.environment import ReferenceTurn, has_reference
from gym_host.episodes.lifecycle import RunningEpisode
from gym_host.episodes.outcomes import Outcome
from gym_host.episodes.tasks import EpisodeId, Task
from gym_host.errors import EpisodeError
from gym_host.models.items import Item
from gym_host.runtime.catalog import LoadedEnvironment
from gym_host.runtime.runtime import Runtime
from gym_host.tools.records import Arguments
from gym_host.tools.specs import ToolResult

Call = Callable[[str, Arguments], Awaitable[ToolResult]]
Play = Callable[[ReferenceTurn, list[Item]], Awaitable[str | None]]
"""Plays one turn, given the tools."""

CHECK_EPISODE_ID = EpisodeId(rollout_id="check")
"""Shared by all trials, since callers reuse ids and an environment may use the id as a random seed."""
_MAX_JUNK_TURNS = 20
_MAX_SOLUTION_TURNS = 1000


@dataclass(frozen=True, slots=True)
class Trial:
    """An episode that has ended."""

    task: Task
    outcome: Outcome
    cleanup_errors: dict[str, str]

    @property
    def reward(self) -> float | None:
        """`None` if the episode failed or is masked."""
        result = self.outcome.result
        return None if result is None or result["mask_sample"] else float(result["reward"])

    @property
    def step_rewards(self) -> list[float]:
        """What `add_reward()` credited to each turn, as opposed to a grade's own field of this name."""
        result = self.outcome.result
        return result["step_rewards"] if result and any("steps" in turn for turn in result["turns"]) else []

    @property
    def failure(self) -> str | None:
        return self.outcome.failure["failure_reason"] if self.outcome.failure else None

    @property
    def calls(self) -> list[dict[str, Any]]:
        return list(self.outcome.result["tool_calls"]) if self.outcome.result else []


class CheckContext:
    """One environment under check, an evenly spaced sample of its tasks, and the trials so far."""

    def __init__(self, runtime: Runtime, loaded: LoadedEnvironment, url: str, limit: int) -> None:
        self.runtime = runtime
        self.loaded = loaded
        self.url = url
        all_tasks = list(loaded.tasks.values())
        count = min(limit, len(all_tasks))
        self.tasks = [all_tasks[index * len(all_tasks) // count] for index in range(count)]
        self.tools: dict[str, list[Item]] = {}
        """By the id of each task that opens."""
        self.idle_trials: dict[str, Trial] = {}
        self.reference_trials: dict[str, Trial] = {}
        self.junk_failure_ids: set[str] = set()
        self.has_unrepeatable_state = False
        """Whether a check has found that episodes share state, or that a replay differs."""

    @property
    def opened_tasks(self) -> list[Task]:
        return [task for task in self.tasks if task.task_id in self.tools]

    def get_solution(self, task: Task) -> Play | None:
        environment = self.loaded.environment
        return (lambda turn, _: environment.solve(task, turn)) if has_reference(environment) else None

    async def play(self, task: Task, play: Play, *, is_solution: bool = False) -> Trial:
        async with self.start_episode(task, play, is_solution=is_solution) as episode:
            return await wait_for_trial(episode)

    @asynccontextmanager
    async def start_episode(
        self, task: Task, play: Play, *, is_solution: bool = False
    ) -> AsyncIterator[RunningEpisode]:
        """Yield a running episode. Leaving the block cancels it, if it has not ended."""
        agent = _TrialAgent(self.runtime.setup.agent, play, is_solution)
        episode = await self.runtime.start_run(
            self.loaded, task, episode_id=CHECK_EPISODE_ID, rollout_index=None, agent=agent
        )
        try:
            yield episode
        finally:
            cancel_episode(episode)
            await episode.wait()


async def wait_for_trial(episode: RunningEpisode) -> Trial:
    outcome = await episode.wait()
    return Trial(episode.task, outcome.materialize(), episode.cleanup_errors or {})


def cancel_episode(episode: RunningEpisode) -> None:
    episode.abort(EpisodeError("the check cancelled the episode", kind="cancelled"))


async def do_nothing(turn: ReferenceTurn, tools: list[Item]) -> str:
    return ""


def intercept_calls(play: Play, interceptor: Callable[[Call, str, Arguments], Awaitable[ToolResult]]) -> Play:
    """Wrap `play` so that each tool call goes through `interceptor(call, name, arguments)`."""
    return lambda turn, tools: play(
        ReferenceTurn(turn.input, turn.index, functools.partial(interceptor, turn.call)), tools
    )


class PausedPlay:
    """A play that waits at the start of its first turn until it is released."""

    def __init__(self, play: Play) -> None:
        self._play = play
        self._paused = asyncio.Event()
        self._released = asyncio.Event()

    async def __call__(self, turn: ReferenceTurn, tools: list[Item]) -> str | None:
        self._paused.set()
        await self._released.wait()
        return await self._play(turn, tools)

    async def wait_until_paused(self, episode: RunningEpisode) -> None:
        """Wait until the play is paused, or `episode` has ended without a turn."""
        wait_task = asyncio.create_task(episode.wait())
        wait_task.add_done_callback(lambda _: self._paused.set())
        try:
            await self._paused.wait()
        finally:
            wait_task.cancel()

    def release(self) -> None:
        self._released.set()


class _TrialAgent(BaseAgent):
    """Plays one episode. It has a turn limit, since an environment may request turns indefinitely."""

    name = "check"

    def __init__(self, options: AgentOptions, play: Play, is_solution: bool) -> None:
        super().__init__(options)
        self._play = play
        self._max_turns = _MAX_SOLUTION_TURNS if is_solution else _MAX_JUNK_TURNS
        self._turn_count = 0

    async def respond(self, state: AgentSession, input: AgentInput) -> AgentOutput:
        items = await play_solution(lambda turn: self._play(turn, input.tools), state, input, self._turn_count)
        self._turn_count += 1
        return AgentOutput(items, stop_reason="max_steps" if self._turn_count >= self._max_turns else None)
