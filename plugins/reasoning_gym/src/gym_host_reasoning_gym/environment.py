"""The `reasoning_gym` environment: generates a task, sends its question, and scores the reply."""

import hashlib
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from statistics import fmean
from typing import Any

from pydantic import Field
from reasoning_gym.utils import SYSTEM_PROMPTS

from gym_host import (
    Cleanup,
    ConfigurationError,
    Environment,
    EpisodeError,
    EpisodeRequest,
    Grade,
    ReferenceTurn,
    Task,
    run_in_process,
)
from gym_host_reasoning_gym.catalog import CATEGORIES
from gym_host_reasoning_gym.generation import DatasetSpec, Entry, generate_entry, get_dataset
from gym_host_reasoning_gym.grading import compute_reward, extract_final_answer, needs_grading_subprocess
from gym_host_reasoning_gym.settings import SEED_COUNT, DatasetName, ReasoningGymSettings
from gym_host_reasoning_gym.solutions import MIN_REFERENCE_REWARDS, get_solution

_GRADING_MEMORY_BYTES = 2**29
_GENERATION_MEMORY_BYTES = 2**32


class ReasoningGymTask(Task):
    dataset: DatasetName
    number: int = Field(ge=0, lt=SEED_COUNT)

    @property
    def expected_rewards(self) -> dict[str, float]:
        return {"reference": MIN_REFERENCE_REWARDS.get(self.dataset, 1.0)}


class ReasoningGymEnvironment(Environment[ReasoningGymTask]):
    """Solve a generated puzzle or problem from Reasoning Gym, and give the result in answer tags."""

    name = "reasoning_gym"
    Settings = ReasoningGymSettings
    settings: ReasoningGymSettings

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._specs = {name: DatasetSpec(name) for name in CATEGORIES}
        for name, options in self.settings.difficulty.items():
            self._specs[name] = DatasetSpec(name, options, hashlib.sha256(repr(options).encode()).hexdigest()[:6])
        for name in (*self.settings.difficulty, *self.settings.datasets):
            try:
                get_dataset(self._specs[name])
            except (AssertionError, ValueError, TypeError) as error:
                raise ConfigurationError(
                    f"{name} rejects its difficulty options: {error}; change difficulty.{name}."
                ) from None
        yield

    def tasks(self) -> Iterator[dict[str, Any]]:
        """Interleave the datasets, so that `--limit` selects a mix."""
        for index in range(self.settings.size):
            number = (self.settings.first_number + index) % SEED_COUNT
            for name in self.settings.datasets:
                task_id = f"{name}-{number}-{self._specs[name].digest}".rstrip("-")
                yield {"task_id": task_id, "dataset": name, "category": CATEGORIES[name], "number": number}

    async def run(self, request: EpisodeRequest[ReasoningGymTask], cleanup: Cleanup) -> Grade:
        spec = self._specs[request.task.dataset]
        entry = await self._generate_entry(spec, request.task.number)
        agent = await self.seed_agent(request, None, cleanup, instructions=SYSTEM_PROMPTS[self.settings.prompt])
        answer = extract_final_answer((await agent.respond(entry["question"])).answer)
        reward = 0.0 if answer is None else await self._compute_reward(spec, answer, entry)
        return Grade(
            reward=reward if self.settings.partial_credit else float(reward == 1),
            answered=answer is not None,
            extracted_answer=answer,
            expected_answer=get_solution(spec.name, entry),
        )

    async def solve(self, task: ReasoningGymTask, turn: ReferenceTurn) -> str:
        solution = get_solution(task.dataset, await self._generate_entry(self._specs[task.dataset], task.number))
        return "Reasoning Gym has no solution to this task." if solution is None else f"<answer>{solution}</answer>"

    def metrics(self, rollouts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
        """Return each dataset's mean of per-task mean rewards."""
        rewards: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for rollout in rollouts:
            rewards[rollout["task"]["dataset"]][rollout["task_id"]].append(rollout["reward"])
        return {name: fmean(map(fmean, tasks.values())) for name, tasks in sorted(rewards.items())}

    async def _generate_entry(self, spec: DatasetSpec, number: int) -> Entry:
        try:
            if not spec.needs_generation_subprocess:
                return generate_entry(spec, number)
            timeout = self.settings.generation_timeout
            return await run_in_process(generate_entry, spec, number, timeout=timeout, memory=_GENERATION_MEMORY_BYTES)
        except Exception as error:
            advice = "; raise generation_timeout or lower the difficulty" if isinstance(error, TimeoutError) else ""
            reason = f"{spec.name} cannot generate task {number} ({type(error).__name__}: {error}){advice}"
            # A RuntimeError may mean that the subprocess was killed. Other errors would recur on a retry.
            raise EpisodeError(reason, terminal=not isinstance(error, RuntimeError)) from error

    async def _compute_reward(self, spec: DatasetSpec, answer: str, entry: Entry) -> float:
        if not needs_grading_subprocess(spec, answer):
            return compute_reward(spec, answer, entry)
        try:
            timeout = self.settings.grading_timeout
            return await run_in_process(
                compute_reward, spec, answer, entry, timeout=timeout, memory=_GRADING_MEMORY_BYTES
            )
        except TimeoutError, MemoryError:
            return 0.0
