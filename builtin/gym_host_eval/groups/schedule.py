"""The order in which `iter_groups()` draws tasks. All its state is in a `ScheduleState`, so that it can be resumed."""

import random
from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt

from gym_host.errors import ConfigurationError
from gym_host.serialization import compute_digest

type TaskKey = tuple[str, str]
"""An environment and a task id."""

_MAX_INTERVAL = 16
"""A task whose groups are always uniform is drawn in one of this many epochs."""


class _State(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class _EnvironmentState(_State):
    task_digest: str
    epoch: NonNegativeInt = 0
    position: NonNegativeInt = 0
    """The index of the next task in the epoch's order."""
    credit: FiniteFloat = 0
    """The draws that the environment is owed by its weight."""
    backoffs: dict[str, tuple[NonNegativeInt, NonNegativeInt]] = Field(default_factory=dict)
    """For each task whose last group was uniform: its interval in epochs, and the epochs that it has yet to skip."""


class ScheduleState(_State):
    format_version: Literal[1] = 1
    seed: int
    skipped_count: NonNegativeInt = 0
    environments: dict[str, _EnvironmentState] = Field(default_factory=dict)
    pending: list[TaskKey] = Field(default_factory=list)
    """Tasks that were drawn, and whose groups were not yielded. They are drawn first."""


class Schedule:
    """Interleaves environments in the proportions of `weights`, and shuffles each one's tasks for every epoch.

    It updates `state` in place. Raises `ConfigurationError` if `state` is for other tasks.
    """

    def __init__(self, state: ScheduleState, task_ids: Mapping[str, list[str]], weights: Mapping[str, float]) -> None:
        self._state = state
        self._task_ids = task_ids
        total_weight = sum(weights.values())
        self._shares = {name: weight / total_weight for name, weight in weights.items()}
        self._orders: dict[str, list[str]] = {}
        for name in weights:
            digest = compute_digest(task_ids[name])
            if state.environments.setdefault(name, _EnvironmentState(task_digest=digest)).task_digest != digest:
                raise ConfigurationError(
                    f"the iterator's state is for other tasks of {name!r}; use the same tasks and where=, "
                    f"or delete state['environments'][{name!r}] to start them again."
                )
            self._shuffle_tasks(name)
        state.pending = [key for key in state.pending if key[0] in weights and key[1] in task_ids[key[0]]]

    def draw_task(self) -> TaskKey:
        if self._state.pending:
            return self._state.pending.pop(0)
        name = self._draw_environment()
        environment = self._state.environments[name]
        while True:
            if environment.position >= len(self._orders[name]):
                environment.epoch, environment.position = environment.epoch + 1, 0
                self._shuffle_tasks(name)
            task_id = self._orders[name][environment.position]
            environment.position += 1
            interval, remaining = environment.backoffs.get(task_id, (1, 0))
            if not remaining:
                return name, task_id
            environment.backoffs[task_id] = (interval, remaining - 1)

    def record_group(self, key: TaskKey, *, is_uniform: bool) -> None:
        """Double the interval of a task with a uniform group. Any other group resets it."""
        name, task_id = key
        backoffs = self._state.environments[name].backoffs
        previous_interval, _ = backoffs.pop(task_id, (1, 0))
        if is_uniform:
            interval = min(2 * previous_interval, _MAX_INTERVAL)
            backoffs[task_id] = (interval, interval - 1)

    def _draw_environment(self) -> str:
        """Smooth weighted round-robin, so that even a small batch has the requested mix."""
        environments = self._state.environments
        for name, share in self._shares.items():
            environments[name].credit += share
        chosen = max(self._shares, key=lambda name: environments[name].credit)
        environments[chosen].credit -= 1
        return chosen

    def _shuffle_tasks(self, name: str) -> None:
        order = self._orders[name] = list(self._task_ids[name])
        random.Random(f"{self._state.seed}/{name}/{self._state.environments[name].epoch}").shuffle(order)
