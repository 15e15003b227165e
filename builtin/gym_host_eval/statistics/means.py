"""The summary's `means`: each score and each numeric field of the grades, averaged as the reward is."""

import sys
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from gym_host.episodes.outcomes import HOST_FIELDS
from gym_host_eval.statistics.estimates import mean

MAX_NAMES = 50
_NOT_AVERAGED = HOST_FIELDS | {"reward", "mask_sample"}

_Key = tuple[str, bool]
"""A name, and whether it is in `scores`."""


class GradeMeans:
    """The means of one environment. Only the first `MAX_NAMES` names count, since names may vary by task."""

    def __init__(self) -> None:
        self._offsets: dict[_Key, int] = {}
        self._tasks: defaultdict[Hashable, array[float]] = defaultdict(lambda: array("d"))
        """For each task, a count and a mean at each key's offset."""

    def add(self, task: Hashable, rollout: Mapping[str, Any]) -> None:
        for key, value in iter_numeric_fields(rollout):
            if key not in self._offsets and len(self._offsets) == MAX_NAMES:
                continue
            offset, row = self._offsets.setdefault(key, 2 * len(self._offsets)), self._tasks[task]
            row.extend([0] * (offset + 2 - len(row)))
            row[offset] += 1
            row[offset + 1] = update_mean(row[offset + 1], value, row[offset])

    def compute_means(self) -> dict[str, float]:
        """Average each value over the tasks that have it. A score named like a field is called `scores.NAME`."""
        return {name: mean(sorted(values.values())) for name, values in self.iter_task_means()}

    def iter_task_means(self) -> Iterator[tuple[str, dict[Hashable, float]]]:
        """Yield each name, in sorted order, with its mean in each task that has it."""
        offsets = {
            f"scores.{name}" if is_score and (name, False) in self._offsets else name: offset
            for (name, is_score), offset in self._offsets.items()
        }
        for name, offset in sorted(offsets.items()):
            rows = self._tasks.items()
            yield name, {task: row[offset + 1] for task, row in rows if offset < len(row) and row[offset]}


def is_number(value: Any) -> bool:
    """Return whether `value` is a finite number or a bool."""
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def update_mean(mean: float, value: float, count: float) -> float:
    """Return the mean of `count` values, given the `mean` of all but the last `value`. A sum could overflow."""
    return mean + (value / count - mean / count)


def iter_numeric_fields(rollout: Mapping[str, Any]) -> Iterator[tuple[_Key, float]]:
    for name, value in rollout.items():
        if name not in _NOT_AVERAGED and is_number(value) and not name.startswith("_ng_"):
            yield (name, False), value
    if isinstance(scores := rollout.get("scores"), dict):
        yield from (((name, True), value) for name, value in scores.items() if is_number(value))
