"""The public task and grade models, and the metrics over rollouts."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import model_validator

from gym_host import Grade, Task
from gym_host_bird_interact.data.records import Record
from gym_host_bird_interact.settings import Grading, Mode

_PUBLIC_FIELDS = frozenset({"instance_id", "selected_database", "amb_user_query", "category"})
_SECRET_FIELDS = (Record.model_fields.keys() | {"external_knowledge"}) - _PUBLIC_FIELDS


class BirdTask(Task):
    """Names one of the operator's tasks. Nothing else in a row decides how it is played or graded."""

    instance_id: str = ""

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls.model_validate({name: value for name, value in record if name in _PUBLIC_FIELDS})

    @model_validator(mode="after")
    def _set_id_and_drop_secrets(self) -> Self:
        """Drop ground truth fields: `--tasks` may name an official file, and task fields are listed and recorded."""
        self.instance_id = self.instance_id or self.task_id
        for name in _SECRET_FIELDS:
            (self.model_extra or {}).pop(name, None)
        return self


class BirdGrade(Grade):
    phase1_passed: bool
    phase2_passed: bool
    mode: Mode
    grading: Grading
    user: str
    """`deterministic`, whose scores are not comparable with the leaderboard, or `model:NAME`."""
    sample: bool
    """Whether the task is from the plugin's sample, which is not part of the benchmark."""
    questions: int
    submissions: int
    budget_left: float | None
    broken_gold: bool


def compute_metrics(rollouts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the benchmark's three metrics over all rollouts, and the ids of tasks whose ground truth failed."""
    fields_by_metric = {
        "mean_reward": "reward",
        "phase1_pass_rate": "phase1_passed",
        "phase2_pass_rate": "phase2_passed",
    }
    totals: Counter[str] = Counter()
    broken_task_ids = set()
    for rollout in rollouts:
        totals.update({"rollouts": 1, **{name: rollout.get(field) or 0 for name, field in fields_by_metric.items()}})
        if rollout.get("broken_gold"):
            broken_task_ids.add(str(rollout.get("instance_id") or rollout.get("task_id")))
    metrics: dict[str, Any] = {name: totals[name] / totals["rollouts"] for name in fields_by_metric if totals}
    return {**metrics, "broken_gold": sorted(broken_task_ids)} if broken_task_ids else metrics
