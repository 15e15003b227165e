"""The key of a rollout, and the rule that a later line with the same key replaces a failure."""

import sys
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple


class RolloutKey(NamedTuple):
    """Identifies a rollout in its file, independently of the order of the tasks."""

    environment: str
    task_id: str
    rollout_index: int


def get_rollout_key(rollout: Mapping[str, Any]) -> RolloutKey:
    return RolloutKey(sys.intern(rollout["environment"]), sys.intern(rollout["task_id"]), rollout["rollout_index"])


class KeySet:
    """A set of `RolloutKey` that stores one bit per rollout."""

    def __init__(self) -> None:
        self._bits: dict[str, dict[str, int]] = {}

    def __contains__(self, key: RolloutKey) -> bool:
        return bool(self._bits.get(key.environment, {}).get(key.task_id, 0) >> key.rollout_index & 1)

    def add(self, key: RolloutKey) -> None:
        tasks = self._bits.setdefault(key.environment, {})
        tasks[key.task_id] = tasks.get(key.task_id, 0) | 1 << key.rollout_index


class FailureTracker[T]:
    """Holds the caller's value, such as a file offset, for each failure that no later line has replaced.

    `eval` removes replaced failures when it exits, so they remain in a file only during a run or after a kill.
    """

    def __init__(self) -> None:
        self.unreplaced: dict[Hashable, T] = {}
        """By key, in the order of the lines."""

    def add_line(self, key: Hashable, failure: T | None) -> T | None:
        """Record a line, with `failure=None` if it did not fail. Return the failure that it replaces, if any."""
        replaced = self.unreplaced.pop(key, None)
        if failure is not None:
            self.unreplaced[key] = failure
        return replaced
