"""The rewards of a set of rollouts, by task, and their statistics."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gym_host_eval.statistics.estimates import (
    compute_confidence_interval,
    compute_pass_rates,
    mean,
    round_interval,
    round_statistic,
)
from gym_host_eval.statistics.means import update_mean


@dataclass(slots=True)
class TaskScore:
    """One task's rollouts that did not fail."""

    rollouts: int = 0
    """The number of graded rollouts."""
    passes: int = 0
    mean: float = 0
    first_attempt_count: int = 0
    """Graded rollouts without a lost attempt. The floor counts their rewards."""
    first_attempt_mean: float = 0
    penalized_count: int = 0
    """Masked rollouts, and graded rollouts after a lost attempt. The floor counts them as the lowest reward."""


@dataclass(slots=True)
class Scores:
    """The scores of one environment, or of one group of its tasks."""

    masked: int = 0
    retried_count: int = 0
    declared_lowest: float = math.inf
    """The environment's `lowest_reward`."""
    tasks: defaultdict[Hashable, TaskScore] = field(default_factory=lambda: defaultdict(TaskScore))
    failures: dict[Hashable, tuple[Hashable, bool]] = field(default_factory=dict)
    """Each failed rollout's task, and whether it counts in the floor."""

    def add_graded(self, task: Hashable, reward: float, *, passed: bool, is_retried: bool) -> None:
        score = self.tasks[task]
        score.rollouts += 1
        score.passes += passed
        score.mean = update_mean(score.mean, reward, score.rollouts)
        if is_retried:
            self.retried_count += 1
            score.penalized_count += 1
        else:
            score.first_attempt_count += 1
            score.first_attempt_mean = update_mean(score.first_attempt_mean, reward, score.first_attempt_count)

    def add_masked(self, task: Hashable) -> None:
        self.masked += 1
        self.tasks[task].penalized_count += 1

    def compute_floors(self, observed_lowest: float) -> dict[Hashable, float]:
        """Return each task's floor. A failure counts as `declared_lowest` or `observed_lowest`, whichever is less."""
        lowest = min(self.declared_lowest, observed_lowest)
        failure_counts = Counter(task for task, is_counted in self.failures.values() if is_counted)
        floors = dict.fromkeys(failure_counts, lowest)
        for task, score in self.tasks.items():
            penalized_count = score.penalized_count + failure_counts[task]
            weight = penalized_count / (penalized_count + score.first_attempt_count)
            floors[task] = score.first_attempt_mean * (1 - weight) + lowest * weight
        return floors


def compute_reward_statistics(parts: Sequence[Scores], observed_lowest: float) -> dict[str, Any]:
    """Return the counts, mean, floor, interval and pass rates of all `parts` combined, as JSON."""
    scores = [score for part in parts for score in part.tasks.values() if score.rollouts]
    means = sorted(score.mean for score in scores)
    floors = [floor for part in parts for floor in part.compute_floors(observed_lowest).values()]
    rates = compute_pass_rates(Counter((score.rollouts, score.passes) for score in scores))
    graded, masked = sum(score.rollouts for score in scores), sum(part.masked for part in parts)
    failures = sum(len(part.failures) for part in parts)
    return {
        "episodes": graded + masked + failures,
        "graded": graded,
        "masked": masked,
        "failures": failures,
        "played_again": sum(part.retried_count for part in parts),
        "tasks": len(scores),
        "mean_reward": round_statistic(mean(means)) if means else None,
        "mean_reward_floor": round_statistic(mean(floors)) if floors else None,
        "reward_interval": round_interval(compute_confidence_interval(means)),
        "pass_at_k": {str(k): round_statistic(pass_at_k) for k, (pass_at_k, _) in rates.items()},
        "pass_all_k": {str(k): round_statistic(pass_all_k) for k, (_, pass_all_k) in rates.items()},
    }
