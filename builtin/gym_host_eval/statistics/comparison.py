"""Compares two runs, paired by task. It stores a few numbers per task, and no rollouts."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

from gym_host.errors import ConfigurationError
from gym_host_eval.rollouts.provenance import diff_setups
from gym_host_eval.rollouts.reader import Rollout
from gym_host_eval.rollouts.runs import get_setup
from gym_host_eval.rollouts.task_content import TaskContent
from gym_host_eval.statistics.estimates import compute_student_interval, mean, round_interval, round_statistic
from gym_host_eval.statistics.groups import sort_groups
from gym_host_eval.statistics.options import SummaryOptions
from gym_host_eval.statistics.scores import Scores
from gym_host_eval.statistics.summary import Summary

LARGEST_CHANGE_COUNT = 10


@dataclass(frozen=True, slots=True)
class TaskResult:
    """One task in one run. `mean` is `None` if no rollout was graded, and `floor` if none counts there either."""

    mean: float | None
    floor: float | None


@dataclass(frozen=True, slots=True)
class TaskPair:
    """One task in both runs. A side is `None` if that run lacks the task."""

    environment: str
    task_id: str
    a: TaskResult | None
    b: TaskResult | None
    changed_fields: tuple[str, ...] = ()
    """The fields in which the task itself differs."""

    def get_values(self, statistic: Literal["mean", "floor"] = "mean") -> tuple[float, float] | None:
        """Return the statistic of A and of B, or `None` if either lacks it."""
        a, b = getattr(self.a, statistic, None), getattr(self.b, statistic, None)
        return None if a is None or b is None else (a, b)

    @property
    def difference(self) -> float | None:
        """B's mean minus A's, if both have one. A tie is exactly 0."""
        return _compute_difference(*values) if (values := self.get_values()) else None


class ScoredRun:
    """One side of a comparison. Pass `read_run(...)`, or `add` each rollout."""

    def __init__(self, rollouts: Iterable[Rollout] = (), options: SummaryOptions | None = None) -> None:
        self.summary = Summary(options=options)
        self.tasks: defaultdict[str, dict[str, TaskContent]] = defaultdict(dict)
        """By environment and task id."""
        self._setups: defaultdict[tuple[str, bool], list[dict[str, Any]]] = defaultdict(list)
        for rollout in rollouts:
            self.add(rollout)

    def add(self, rollout: Rollout) -> None:
        self.summary.add(rollout)
        environment, task_id = rollout["environment"], rollout["task_id"]
        if task_id not in self.tasks[environment]:
            self.tasks[environment][task_id] = TaskContent(rollout["task"])
        if (setup := get_setup(rollout)) not in (known := self._setups[environment, "failure" in rollout]):
            known.append(setup)

    def get_setups(self, environment: str) -> list[dict[str, Any]]:
        """Return the setups of the finished rollouts, or else of the failures, which may be from an earlier run."""
        return self._setups[environment, False] or self._setups[environment, True]

    def compute_results(self, environment: str) -> dict[str, TaskResult]:
        return self._compute_task_results(self.summary.get_scores(environment), self.tasks.get(environment, ()))

    def compute_group_results(self, environment: str) -> dict[str, dict[str, TaskResult]]:
        """Return the results by group and task id. With a grade's field, one task may be in several groups."""
        return {
            group: self._compute_task_results(scores, map(str, scores.compute_floors(self.summary.observed_lowest)))
            for group, scores in self.summary.get_group_scores(environment).items()
        }

    def _compute_task_results(self, scores: Scores, task_ids: Iterable[str]) -> dict[str, TaskResult]:
        floors, results = scores.compute_floors(self.summary.observed_lowest), {}
        for task_id in task_ids:
            score = scores.tasks.get(task_id)
            results[task_id] = TaskResult(score.mean if score and score.rollouts else None, floors.get(task_id))
        return results


class Comparison:
    """Raises `ConfigurationError` if the runs share no task. `names` label them in that error."""

    def __init__(self, a: ScoredRun, b: ScoredRun, names: tuple[str, str] = ("A", "B")) -> None:
        self._a, self._b = a, b
        self.pairs = [pair for name in sorted({*a.tasks, *b.tasks}) for pair in self._iter_pairs(name)]
        """Every task of either run, by environment and task id."""
        if not any(pair.a and pair.b for pair in self.pairs):
            contents = "; ".join(f"{name} has {_describe_run(run)}" for name, run in zip(names, (a, b), strict=True))
            raise ConfigurationError(f"the runs share no task, by environment and task id: {contents}.")

    def report(self) -> dict[str, Any]:
        """Return the statistics as JSON."""
        shared = [pair for pair in self.pairs if pair.a and pair.b]
        environments = dict.fromkeys(pair.environment for pair in shared)
        changed_pairs = (pair for pair in shared if pair.difference)
        largest = heapq.nlargest(
            LARGEST_CHANGE_COUNT, changed_pairs, key=lambda pair: round_statistic(abs(pair.difference or 0))
        )
        unpaired = [pair for pair in shared if pair.difference is None]
        summary_a, summary_b = self._a.summary.report(), self._b.summary.report()
        statistics = _compute_statistics(shared)
        intervals = (statistics["interval"], statistics["floor"]["interval"])
        has_groups = "groups" in summary_a and summary_a["group_by"] == summary_b.get("group_by")
        return {
            "a": summary_a,
            "b": summary_b,
            **statistics,
            # The mean omits failed rollouts, so a model that crashes the grader regresses only in the floor.
            "regressed": any(interval and interval[1] < 0 for interval in intervals),
            "means": self._compare_grade_means([*environments]),
            **(self._compare_groups(environments, summary_a, summary_b) if has_groups else {}),
            "largest_changes": [
                {**_identify_task(pair), **_compute_means([pair.get_values() or (0, 0)])} for pair in largest
            ],
            "setup_differences": {
                name: found for name in environments if (found := self._find_setup_differences(name))
            },
            "only_in_a": [_identify_task(pair) for pair in self.pairs if pair.b is None],
            "only_in_b": [_identify_task(pair) for pair in self.pairs if pair.a is None],
            "graded_only_in_a": [_identify_task(pair) for pair in unpaired if pair.a and pair.a.mean is not None],
            "graded_only_in_b": [_identify_task(pair) for pair in unpaired if pair.b and pair.b.mean is not None],
            "changed_tasks": [
                {**_identify_task(pair), "fields": [*pair.changed_fields]} for pair in shared if pair.changed_fields
            ],
            "environments": {
                name: _compute_statistics([pair for pair in shared if pair.environment == name])
                for name in environments
            },
        }

    def _compare_grade_means(self, environments: Sequence[str]) -> dict[str, Any]:
        """Pair each score and numeric field over the tasks that have it in both runs."""
        changes = {}
        for environment in environments:
            means_b = dict(self._b.summary.get_grade_means(environment).iter_task_means())
            for name, tasks_a in self._a.summary.get_grade_means(environment).iter_task_means():
                tasks_b = means_b.get(name, {})
                if values := sorted((value, tasks_b[task]) for task, value in tasks_a.items() if task in tasks_b):
                    changes[f"{environment}/{name}" if len(environments) > 1 else name] = _compute_change(values)
        return changes

    def _compare_groups(
        self, environments: Iterable[str], summary_a: dict[str, Any], summary_b: dict[str, Any]
    ) -> dict[str, Any]:
        pairs: defaultdict[str, list[TaskPair]] = defaultdict(list)
        for environment in environments:
            groups_b = self._b.compute_group_results(environment)
            for group, tasks_a in self._a.compute_group_results(environment).items():
                tasks_b = groups_b.get(group, {})
                pairs[group] += [
                    TaskPair(environment, task_id, tasks_a[task_id], tasks_b[task_id])
                    for task_id in sorted(tasks_a.keys() & tasks_b.keys())
                ]
        groups = {
            group: {
                "episodes_a": summary_a["groups"].get(group, {}).get("episodes", 0),
                "episodes_b": summary_b["groups"].get(group, {}).get("episodes", 0),
                **_compute_statistics(pairs[group]),
            }
            for group in sort_groups({*summary_a["groups"], *summary_b["groups"]})
        }
        return {"group_by": summary_a["group_by"], "groups": groups}

    def _iter_pairs(self, environment: str) -> Iterator[TaskPair]:
        a, b = self._a.compute_results(environment), self._b.compute_results(environment)
        for task_id in sorted({*a, *b}):
            changed = []
            if task_id in a and task_id in b:
                changed = self._a.tasks[environment][task_id].find_changed_fields(self._b.tasks[environment][task_id])
            yield TaskPair(environment, task_id, a.get(task_id), b.get(task_id), tuple(changed))

    def _find_setup_differences(self, environment: str) -> dict[str, Any]:
        setups = product(self._a.get_setups(environment), self._b.get_setups(environment))
        return {key: {"a": a, "b": b} for setup_pair in setups for key, (a, b) in diff_setups(*setup_pair).items()}


def _compute_difference(a: float, b: float) -> float:
    """Return `b - a`, or 0 if they differ only by floating-point error."""
    return 0.0 if math.isclose(a, b, rel_tol=1e-12, abs_tol=1e-12) else b - a


def _compute_statistics(shared: Sequence[TaskPair]) -> dict[str, Any]:
    means = [values for pair in shared if (values := pair.get_values())]
    floors = [values for pair in shared if (values := pair.get_values("floor"))]
    changes = [_compute_difference(*values) for values in means]
    return {
        **_compute_change(means),
        "won": sum(change > 0 for change in changes),
        "lost": sum(change < 0 for change in changes),
        "tied": changes.count(0),
        "floor": _compute_change(floors),
    }


def _compute_change(values: Sequence[tuple[float, float]]) -> dict[str, Any]:
    interval = compute_student_interval([_compute_difference(*pair) for pair in values])
    return {"paired": len(values), **_compute_means(values), "interval": round_interval(interval)}


def _compute_means(values: Sequence[tuple[float, float]]) -> dict[str, float | None]:
    if not values:
        return dict.fromkeys(("mean_a", "mean_b", "difference"))
    a, b = map(mean, zip(*values, strict=True))
    change = round_statistic(_compute_difference(a, b))
    return {
        "mean_a": round_statistic(a),
        "mean_b": round_statistic(b),
        "difference": change if math.isfinite(change) else None,
    }


def _identify_task(pair: TaskPair) -> dict[str, str]:
    return {"environment": pair.environment, "task_id": pair.task_id}


def _describe_run(run: ScoredRun) -> str:
    parts = (f"{len(tasks):,} of {name!r}, such as {min(tasks)!r}" for name, tasks in run.tasks.items())
    return " and ".join(parts) or "none"
