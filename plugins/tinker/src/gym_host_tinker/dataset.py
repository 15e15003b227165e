"""The dataset builder, and the rollout loop that plays one group."""

import asyncio
import logging
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import chz
import tinker
from tinker_cookbook.completers import TokenCompleter
from tinker_cookbook.exceptions import AllTrajectoriesFailedError
from tinker_cookbook.renderers import Renderer, get_renderer
from tinker_cookbook.rl.dataset_utils import cycle_permutation
from tinker_cookbook.rl.types import RLDataset, RLDatasetBuilder, RolloutError, RolloutLoop, Trajectory, TrajectoryGroup
from tinker_cookbook.tokenizer_utils import get_tokenizer

import gym_host as gh
from gym_host_tinker.episode import play_episode

log = logging.getLogger(__name__)

RETRY_DELAY_SECONDS = 2.0
_OUTAGE_ERRORS = (
    ConnectionError,
    TimeoutError,
    tinker.APIConnectionError,
    tinker.InternalServerError,
    tinker.RateLimitError,
)


@chz.chz
class GymHostDatasetBuilder(RLDatasetBuilder):
    """Builds the training and test datasets from the tasks of the host at `url`."""

    url: str
    model_name_for_tokenizer: str
    renderer_name: str
    environment: str | None = None
    batch_size: int = 32
    group_size: int = 8
    epochs: int = 1
    test_size: int = 0
    seed: int = 0
    context_length: int = 32768
    step_reward_weight: float = 0.0
    retries: int = 3

    async def __call__(self) -> tuple[RLDataset, RLDataset | None]:
        minimums = {"batch_size": 1, "group_size": 1, "epochs": 1, "context_length": 1, "test_size": 0, "retries": 0}
        for name, minimum in minimums.items():
            if getattr(self, name) < minimum:
                raise gh.ConfigurationError(f"{name} must be at least {minimum}, not {getattr(self, name)}.")
        async with gh.Client(self.url) as client:
            names = [self.environment] if self.environment else [entry["name"] for entry in await client.environments()]
            tasks = [(name, task_id) for name in names for task_id in await client.task_ids(name)]
        if self.test_size >= len(tasks):
            raise gh.ConfigurationError(f"the host has {len(tasks)} tasks, and test_size is {self.test_size}.")
        random.Random(self.seed).shuffle(tasks)
        renderer = get_renderer(self.renderer_name, get_tokenizer(self.model_name_for_tokenizer))
        train_loops = [GroupLoop(self, renderer, *task, self.group_size) for task in tasks[self.test_size :]]
        test_loops = [GroupLoop(self, renderer, *task, 1) for task in tasks[: self.test_size]]
        return (
            TaskDataset(train_loops, self.batch_size, self.epochs, self.seed),
            TaskDataset(test_loops, self.batch_size, 1, self.seed) if test_loops else None,
        )


@dataclass(frozen=True)
class TaskDataset(RLDataset):
    """Each epoch has every task once, in an order that depends only on `seed` and the epoch."""

    loops: Sequence[RolloutLoop]
    batch_size: int
    epochs: int
    seed: int

    def __len__(self) -> int:
        return self.epochs * math.ceil(len(self.loops) / self.batch_size)

    def get_batch(self, index: int) -> Sequence[RolloutLoop]:
        epoch, batch_index = divmod(index, len(self) // self.epochs)
        order, start = cycle_permutation(len(self.loops), self.seed, epoch), batch_index * self.batch_size
        return [self.loops[task_index] for task_index in order[start : start + self.batch_size]]


@dataclass(frozen=True)
class GroupLoop(RolloutLoop):
    """Not an `EnvGroupBuilder`, because the trainer applies its own penalties and reward clamps to those."""

    settings: GymHostDatasetBuilder
    renderer: Renderer
    environment: str
    task_id: str
    group_size: int

    def logging_tags(self) -> list[str]:
        return [self.environment]

    async def run(self, policy: TokenCompleter) -> TrajectoryGroup:
        try:
            async with gh.Client(self.settings.url) as client, asyncio.TaskGroup() as task_group:
                tasks = [
                    task_group.create_task(self._play_with_retries(client, policy)) for _ in range(self.group_size)
                ]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        group = TrajectoryGroup([], [], [])
        for outcome in (task.result() for task in tasks):
            if isinstance(outcome, RolloutError):
                log.warning("Dropped an episode of %s/%s: %s", self.environment, self.task_id, outcome.error_message)
                group.rollout_errors.append(outcome)
                continue
            trajectory, result = outcome
            fields = {"reward": result.reward, **(result.model_extra or {})}
            group.trajectories_G.append(trajectory)
            group.final_rewards_G.append(result.reward)
            group.metrics_G.append(
                {f"grade/{name}": float(value) for name, value in fields.items() if isinstance(value, int | float)}
            )
        if not group.trajectories_G:
            raise AllTrajectoriesFailedError(f"No episode of {self.environment}/{self.task_id} has a valid reward.")
        return group

    async def _play_with_retries(
        self, client: gh.Client, policy: TokenCompleter
    ) -> tuple[Trajectory, gh.Result] | RolloutError:
        retry_count = 0
        while isinstance(outcome := await self._play(client, policy), gh.Failure):
            if outcome.cause == "operator":
                raise gh.ConfigurationError(outcome.failure_reason)
            if not outcome.is_retryable or retry_count == self.settings.retries:
                return RolloutError(outcome.failure_kind or outcome.cause, outcome.failure_reason)
            await asyncio.sleep(RETRY_DELAY_SECONDS * 2**retry_count)
            retry_count += 1
        return RolloutError("masked", "the grade has mask_sample") if outcome[1].mask_sample else outcome

    async def _play(self, client: gh.Client, policy: TokenCompleter) -> tuple[Trajectory, gh.Result] | gh.Failure:
        settings, episode = self.settings, None
        try:
            async with await client.open_episode(environment=self.environment, task_id=self.task_id) as episode:
                return await play_episode(
                    episode, policy, self.renderer, settings.context_length, settings.step_reward_weight
                )
        except gh.EpisodeError as error:
            return error.failure or gh.Failure(failure_reason=error.reason, terminal=error.terminal)
        except gh.HostError as error:
            if error.status in (401, 403) or (episode is None and error.status in (404, 422)):
                raise gh.ConfigurationError(f"{settings.url} refused the episode: {error}") from None
            return gh.Failure(failure_reason=str(error), terminal=error.status in (413, 422), failure_kind="host_error")
        except (*_OUTAGE_ERRORS, tinker.RequestFailedError) as error:
            if isinstance(error, tinker.RequestFailedError) and error.category == "user":
                raise
            return gh.Failure(failure_reason=f"{type(error).__name__}: {error}", terminal=False)
