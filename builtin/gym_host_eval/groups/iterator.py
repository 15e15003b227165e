"""`iter_groups()`: an endless stream of groups from a `Host` or a `Client`."""

import asyncio
import logging
import random
from collections import Counter, deque
from collections.abc import Mapping
from time import monotonic
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

from gym_host.concurrency.waiting import Signal
from gym_host.datasets.selection import TaskSelector
from gym_host.datasets.selection_options import SelectionOptions
from gym_host.errors import ConfigurationError, HostError, describe_invalid
from gym_host.failures import read_failure
from gym_host.limits import Limits
from gym_host.runtime.connection import Connection
from gym_host.runtime.groups import Group
from gym_host_eval.groups.requests import MAX_GROUP_SIZE
from gym_host_eval.groups.schedule import Schedule, ScheduleState, TaskKey
from gym_host_eval.rollouts.attempts import OUTAGE_POLL_SECONDS

log = logging.getLogger(__name__)

_HOST_OUTAGE_SECONDS = Limits.model_fields["outage_timeout"].default
_HOST_OUTAGE_STATUSES = (502, 503, 504)
_MAX_FAILED_GROUPS = 20
_SKIPS_PER_WARNING = 1000


class _Options(BaseModel):
    model_config = ConfigDict(defer_build=True)

    group_size: int = Field(ge=1, le=MAX_GROUP_SIZE)
    concurrency: int = Field(ge=1)
    weights: dict[str, Annotated[FiniteFloat, Field(ge=0)]] | None
    seed: int | None
    skip_uniform: bool
    sampling: dict[str, Any] | None


class GroupIterator:
    """Groups start only in `__anext__`, so at most one window of them is open or waits for a busy consumer."""

    def __init__(self, connection: Connection, *, model: str | None, where: Any, **options: Any) -> None:
        try:
            self._options = _Options.model_validate(options)
            self._selection = SelectionOptions(where=where)
        except ValidationError as error:
            raise ConfigurationError(f"an argument of iter_groups() is wrong: {describe_invalid(error)}.") from None
        if self._options.skip_uniform and self._options.group_size == 1:
            raise ConfigurationError("skip_uniform would drop every group of one rollout; raise group_size.")
        self.model = model
        self._connection = connection
        self._window_size = max(self._options.concurrency // self._options.group_size, 1)
        seed = self._options.seed
        self._state = ScheduleState(seed=random.SystemRandom().getrandbits(48) if seed is None else seed)
        self._schedule: Schedule | None = None
        self._window: dict[asyncio.Task[Group], TaskKey] = {}
        """The groups that have started and have not been yielded or dropped."""
        self._finished: deque[asyncio.Task[Group]] = deque()
        self._changed = Signal()
        self._failed_streaks = Counter[str]()
        self._has_response = self._has_reward = self._is_closed = False

    @property
    def skipped_count(self) -> int:
        return self._state.skipped_count

    def state_dict(self) -> dict[str, Any]:
        state = self._state.model_dump(mode="json")
        state["pending"][:0] = map(list, self._window.values())
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            loaded = ScheduleState.model_validate(state)
        except ValidationError as error:
            raise ConfigurationError(f"this is not a result of state_dict(): {describe_invalid(error)}.") from None
        self._cancel_groups()
        self._state, self._schedule = loaded, None

    async def aclose(self) -> None:
        self._is_closed = True
        if cancelled := self._cancel_groups():
            await asyncio.wait(cancelled)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Group:
        consecutive_skips = 0
        while not self._is_closed:
            if (schedule := self._schedule) is None:
                task_ids, weights = await self._load_tasks()
                self._schedule = self._schedule or Schedule(self._state, task_ids, weights)
                continue
            self._fill_window(schedule)
            if not self._finished:
                await self._changed.wait()
                continue
            key, group = self._pop_finished_group()
            if not (self._options.skip_uniform and _record_uniformity(schedule, key, group)):
                self._fill_window(schedule)  # the next groups play while the consumer trains on this one
                return group
            self._state.skipped_count += 1
            consecutive_skips += 1
            if not consecutive_skips % _SKIPS_PER_WARNING:
                log.warning("skip_uniform has dropped the last %d groups, the last being %r.", consecutive_skips, group)
        raise StopAsyncIteration

    async def _load_tasks(self) -> tuple[dict[str, list[str]], dict[str, float]]:
        """Return the selected task ids and the weight of each environment that is drawn from."""
        connection, weights = self._connection, self._options.weights
        served = [environment["name"] for environment in await connection.environments()]
        names = served if weights is None else [name for name, weight in weights.items() if weight]
        selector, task_ids = TaskSelector(self._selection, {*served, *names}), {}
        for name in names:
            if self._selection.where:
                rows = ((row["task_id"], row) for row in await connection.tasks(name))
                task_ids[name] = sorted(selector.select_tasks(name, rows, lambda row: row))
            else:
                task_ids[name] = sorted(await connection.task_ids(name))
        selector.check()
        if weights is not None and (empty := [name for name in names if not task_ids[name]]):
            raise ConfigurationError(f"weights names the environment {empty[0]!r}, which has no task to play.")
        if not any(task_ids.values()):
            raise ConfigurationError("iter_groups() needs an environment that has tasks and a positive weight.")
        return task_ids, {name: weights[name] if weights else len(ids) for name, ids in task_ids.items() if ids}

    def _fill_window(self, schedule: Schedule) -> None:
        while len(self._window) < self._window_size:
            key = schedule.draw_task()
            task = asyncio.create_task(self._run_group(key, self.model))
            task.add_done_callback(self._handle_done)
            self._window[task] = key

    async def _run_group(self, key: TaskKey, model: str | None) -> Group:
        """Like `eval --url`, wait for a host that has worked and is down."""
        (environment, task_id), options, deadline = key, self._options, None
        while True:
            try:
                group = await self._connection.run_group(
                    environment=environment,
                    task_id=task_id,
                    group_size=options.group_size,
                    model=model,
                    sampling=options.sampling,
                )
            except (ConnectionError, HostError) as error:
                is_outage = not isinstance(error, HostError) or error.status in _HOST_OUTAGE_STATUSES
                deadline = deadline or monotonic() + _HOST_OUTAGE_SECONDS
                if not (is_outage and self._has_response and monotonic() < deadline):
                    raise
                log.warning("The host is unavailable, so a group is waiting for it: %s", error)
                await asyncio.sleep(OUTAGE_POLL_SECONDS)
            else:
                self._has_response = True
                self._has_reward = self._has_reward or any("failure" not in rollout for rollout in group.rollouts)
                return group

    def _handle_done(self, task: asyncio.Task[Group]) -> None:
        if not task.cancelled():
            task.exception()  # marks it as retrieved, in case the consumer never asks for this group
        if task in self._window:
            self._finished.append(task)
            self._changed.fire()

    def _pop_finished_group(self) -> tuple[TaskKey, Group]:
        """After an error, the window's tasks are pending again, so that the consumer can correct it and continue."""
        task = self._finished.popleft()
        try:
            self._check_failures(group := task.result())
        except BaseException:
            self._cancel_groups()
            raise
        return self._window.pop(task), group

    def _check_failures(self, group: Group) -> None:
        """Raise `ConfigurationError` if no group can be expected to have a reward."""
        failures = [read_failure(rollout["failure"]) for rollout in group.rollouts if "failure" in rollout]
        if len(failures) < len(group.rollouts):
            self._failed_streaks.pop(group.environment, None)
            return
        reason = failures[0].failure_reason.rstrip(".")
        if not self._has_reward and all(failure.is_unreachable for failure in failures):
            raise ConfigurationError(f"no rollout has been graded yet: {reason}.")
        log.warning("Every rollout of the task %r of %s failed: %s.", group.task_id, group.environment, reason)
        self._failed_streaks[group.environment] += not self._has_reward or failures[0].terminal
        if self._failed_streaks[group.environment] >= _MAX_FAILED_GROUPS:
            del self._failed_streaks[group.environment]
            raise ConfigurationError(f"{_MAX_FAILED_GROUPS} groups of {group.environment} in a row failed: {reason}.")

    def _cancel_groups(self) -> list[asyncio.Task[Group]]:
        """Cancel the groups in the window, and make their tasks pending."""
        window, self._window = self._window, {}
        self._state.pending[:0] = window.values()
        self._finished.clear()
        self._changed.fire()
        return [task for task in window if task.cancel()]


def _record_uniformity(schedule: Schedule, key: TaskKey, group: Group) -> bool:
    """Return whether the group has no two different rewards. One with fewer than two says nothing about its task."""
    rewards = [reward for reward in group.rewards if reward is not None]
    is_uniform = len(set(rewards)) <= 1
    if len(rewards) > 1:
        schedule.record_group(key, is_uniform=is_uniform)
    return is_uniform
