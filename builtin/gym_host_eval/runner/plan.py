"""The options of an evaluation, and the rollouts that it requests."""

from collections.abc import Iterator

from pydantic import Field

from gym_host.errors import ConfigurationError
from gym_host.limits import Options
from gym_host_eval.rollouts.attempts import DEFAULT_RETRIES
from gym_host_eval.rollouts.keys import RolloutKey
from gym_host_eval.rollouts.reader import MAX_REPEATS
from gym_host_eval.runner.sources import Source


class EvalOptions(Options):
    """Running and resuming"""

    repeats: int = Field(1, ge=1, le=MAX_REPEATS, description="Rollouts of each task.")
    concurrency: int = Field(16, ge=1, description="Episodes at a time.")
    eval_workers: int = Field(
        1, ge=0, le=1024, description="Processes that play the episodes. 0 plays them in this one."
    )
    retries: int = Field(DEFAULT_RETRIES, ge=0, description="Further attempts after a retryable failure.")
    max_refusals: int = Field(
        20, ge=1, description="Stop when this many rollouts in a row get the same model refusal or tool exception."
    )
    max_failure_rate: float | None = Field(
        None, ge=0, le=1, description="Exit with status 1 if more than this fraction of the rollouts failed."
    )
    retry_failed: bool = Field(False, description="On resuming, run terminal failures again too.")
    allow_changes: bool = Field(False, description="Resume although the model, a setting or a task has changed.")


class RolloutPlan:
    """Orders rollouts by `rollout_index` first, so that an interrupted run is an unbiased sample of the tasks."""

    def __init__(self, source: Source, options: EvalOptions) -> None:
        self.source = source
        self.options = options
        self._tasks = {name: info.task_ids for name, info in source.info.items()}
        if not len(self):
            raise ConfigurationError(f"{' and '.join(source.info)} came with no tasks; give --tasks FILE.")

    def __len__(self) -> int:
        return self.options.repeats * sum(map(len, self._tasks.values()))

    def __iter__(self) -> Iterator[RolloutKey]:
        for index in range(self.options.repeats):
            for environment, task_ids in self._tasks.items():
                yield from (RolloutKey(environment, task_id, index) for task_id in task_ids)

    def __contains__(self, key: RolloutKey) -> bool:
        return key.rollout_index < self.options.repeats and key.task_id in self._tasks.get(key.environment, ())
