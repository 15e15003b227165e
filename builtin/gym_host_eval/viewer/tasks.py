"""The table of tasks: each one's mean in one file, or its change between two."""

import math
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from gym_host_eval.statistics.comparison import ScoredRun, TaskPair
from gym_host_eval.statistics.estimates import round_statistic
from gym_host_eval.statistics.scores import TaskScore

TaskRow = dict[str, Any]


class TaskSelection(BaseModel):
    """A filter and a sort order for tasks. Without `sort`, the lowest mean or the largest loss is first."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    environment: str = ""
    task: str = ""
    change: Literal["", "won", "lost", "tied", "unpaired"] = ""
    sort: Literal["", "task_id", "mean", "floor", "graded", "passed", "mean_a", "mean_b", "difference"] = ""
    descending: bool = False


def iter_task_rows(run: ScoredRun) -> Iterator[TaskRow]:
    for environment in sorted(run.tasks):
        scores = run.summary.get_scores(environment).tasks
        for task_id, result in run.compute_results(environment).items():
            score = scores.get(task_id) or TaskScore()
            yield {
                "environment": environment,
                "task_id": task_id,
                "mean": _round_finite(result.mean),
                "floor": _round_finite(result.floor),
                "graded": score.rollouts,
                "passed": score.passes,
            }


def build_pair_row(pair: TaskPair) -> TaskRow:
    change = pair.difference
    return {
        "environment": pair.environment,
        "task_id": pair.task_id,
        "mean_a": _round_finite(pair.a.mean if pair.a else None),
        "mean_b": _round_finite(pair.b.mean if pair.b else None),
        "difference": _round_finite(change),
        "change": "unpaired" if change is None else "won" if change > 0 else "lost" if change < 0 else "tied",
        "only_in": "B" if pair.a is None else "A" if pair.b is None else None,
        "changed_fields": [*pair.changed_fields],
    }


def select_tasks(rows: list[TaskRow], selection: TaskSelection) -> list[TaskRow]:
    """Filter `rows` and sort them stably. Tasks without a value are last in both directions."""
    substring = selection.task.strip().casefold()
    column = selection.sort or ("difference" if rows and "difference" in rows[0] else "mean")
    rows = [
        row
        for row in rows
        if selection.environment in ("", row["environment"])
        and selection.change in ("", row.get("change"))
        and substring in row["task_id"].casefold()
    ]
    known = [row for row in rows if row.get(column) is not None]
    known.sort(key=lambda row: row[column], reverse=selection.descending)
    return known + [row for row in rows if row.get(column) is None]


def _round_finite(value: float | None) -> float | None:
    return round_statistic(value) if value is not None and math.isfinite(value) else None
