"""The `bfcl` environment: task listing, single-turn and multi-turn episodes, and per-category accuracy."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from statistics import fmean
from typing import Any

from gym_host import Cleanup, Environment, EpisodeRequest, Grade, ReferenceTurn
from gym_host_bfcl import backends, single_turn
from gym_host_bfcl.categories import CATEGORIES, MULTI_TURN, NO_CALL_EXPECTED, BFCLSettings
from gym_host_bfcl.definitions import get_backend_specs
from gym_host_bfcl.multi_turn import MultiTurn
from gym_host_bfcl.tasks import BFCLTask, read_tasks


class BFCLEnvironment(Environment[BFCLTask]):
    """The Berkeley Function Calling Leaderboard: call the right functions with the right arguments, or none."""

    name = "bfcl"
    Settings = BFCLSettings
    settings: BFCLSettings

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Load the upstream code at startup, so that no episode waits for it and a missing package fails early."""
        get_backend_specs(list(backends.BACKEND_CLASSES), [])
        for name in backends.BACKEND_CLASSES:
            backends.get_backend_class(name)
        yield

    def tasks(self) -> Iterator[dict[str, Any]]:
        for category in self.settings.categories:
            yield from read_tasks(category)

    async def run(self, request: EpisodeRequest[BFCLTask], cleanup: Cleanup) -> Grade:
        task = request.task
        if task.category in MULTI_TURN:
            episode = MultiTurn(task)
            served = await self.serve_tools(request, episode.toolset, cleanup)
            agent = await self.seed_agent(request, served, cleanup, max_steps=episode.max_steps)
            return await episode.play(agent, served)
        served = await self.serve_tools(request, single_turn.get_toolset(task), cleanup)
        agent = await self.seed_agent(request, served, cleanup, max_steps=1)
        error = single_turn.get_error_type(task, await agent.respond())
        return Grade(reward=error is None, error_type=error)

    async def solve(self, task: BFCLTask, turn: ReferenceTurn) -> str:
        if task.category in NO_CALL_EXPECTED:
            return "None of my tools can do that."
        if task.category in MULTI_TURN:
            calls = [backends.parse_call(task.involved_classes, source) for source in task.ground_truth[turn.index]]
        else:
            calls = single_turn.get_gold_calls(task)
        for name, arguments in calls:
            await turn.call(name, arguments)
        return "Done." if calls else "I cannot do that yet."

    def metrics(self, rollouts: Iterable[Mapping[str, Any]]) -> dict[str, float]:
        """Like `mean_reward`, an accuracy is the mean over tasks of each task's mean."""
        rewards: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in CATEGORIES}
        for rollout in rollouts:
            task = rollout["task"]
            rewards[task["category"]][task["task_id"]].append(rollout["reward"])
        return {f"accuracy/{name}": fmean(map(fmean, tasks.values())) for name, tasks in rewards.items() if tasks}
