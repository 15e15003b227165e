"""Estimators for a summary. The sampling unit is the task, since rollouts of one task are not independent."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache

_Z_975 = 1.959963984540054
_MAX_EXACT_DEGREES = 100
_MAX_CONSECUTIVE_K = 10


def mean(values: Sequence[float]) -> float:
    return math.fsum(value / len(values) for value in values)


def round_statistic(value: float) -> float:
    """Round off the floating-point error that depends on the order in which rollouts finished."""
    return round(float(value), 12) + 0.0


def round_interval(bounds: tuple[float, float] | None) -> list[float] | None:
    """Return `bounds` as JSON, or `None` if they overflowed."""
    return [*map(round_statistic, bounds)] if bounds and all(map(math.isfinite, bounds)) else None


def compute_confidence_interval(means: Sequence[float]) -> tuple[float, float] | None:
    """Return a 95% confidence interval for the mean of the tasks' `means`, or `None` for a single task.

    Within [0, 1] it is Wilson's interval with the variance of `means`, so that a perfect score on a few tasks has a
    nonzero width. Otherwise it is Student's.
    """
    count = len(means)
    if count < 2 or min(means) < 0 or max(means) > 1:
        return compute_student_interval(means)
    center, correction = mean(means), _Z_975**2 / count
    half_width = math.sqrt(correction * _sum_squared_deviations(means, center) / count + correction**2 / 4) / (
        1 + correction
    )
    center = (center + correction / 2) / (1 + correction)
    return max(center - half_width, 0), min(center + half_width, 1)


def compute_student_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return Student's 95% confidence interval for the mean of `values`, or `None` for a single value."""
    count = len(values)
    if count < 2 or not all(map(math.isfinite, values)):
        return None
    center = mean(values)
    half_width = _compute_t_critical_value(count - 1) * math.sqrt(
        _sum_squared_deviations(values, center) / (count - 1) / count
    )
    return center - half_width, center + half_width


def compute_pass_rates(tasks: Counter[tuple[int, int]]) -> dict[int, tuple[float, float]]:
    """Return unbiased pass@k and pass^k over all tasks, by k. `tasks` counts (rollouts, passes).

    k stops at the fewest rollouts that a task has. Omitting such a task at a larger k would bias the rate.
    """
    max_k = min((rollouts for rollouts, _ in tasks), default=0)
    candidates = {*range(1, _MAX_CONSECUTIVE_K + 1), *(2**power for power in range(max_k.bit_length())), max_k}
    rows, total = [(rollouts, passes, count) for (rollouts, passes), count in tasks.items()], tasks.total()
    rates = {}
    for k in sorted(k for k in candidates if 1 <= k <= max_k):
        all_fail = math.fsum(
            count * _compute_all_drawn_probability(rollouts - passes, rollouts, k) for rollouts, passes, count in rows
        )
        all_pass = math.fsum(
            count * _compute_all_drawn_probability(passes, rollouts, k) for rollouts, passes, count in rows
        )
        rates[k] = (1 - all_fail / total, all_pass / total)
    return rates


def _compute_all_drawn_probability(subset_size: int, total: int, k: int) -> float:
    """Return the probability that `k` draws without replacement from `total` items are all in one subset."""
    return math.prod((subset_size - drawn) / (total - drawn) for drawn in range(k)) if subset_size >= k else 0


def _sum_squared_deviations(values: Sequence[float], center: float) -> float:
    return sum((value - center) * (value - center) for value in values)


@cache
def _compute_t_critical_value(degrees: int) -> float:
    """Return the 97.5th percentile of Student's t, by bisection or by its Cornish-Fisher expansion."""
    if degrees <= _MAX_EXACT_DEGREES:
        low, high = 0.0, math.pi / 2
        while low < (angle := (low + high) / 2) < high:
            low, high = (angle, high) if _compute_t_central_probability(angle, degrees) < 0.95 else (low, angle)
        return math.sqrt(degrees) * math.tan(angle)
    terms = (
        _Z_975,
        (_Z_975**3 + _Z_975) / 4,
        (5 * _Z_975**5 + 16 * _Z_975**3 + 3 * _Z_975) / 96,
        (3 * _Z_975**7 + 19 * _Z_975**5 + 17 * _Z_975**3 - 15 * _Z_975) / 384,
        (79 * _Z_975**9 + 776 * _Z_975**7 + 1482 * _Z_975**5 - 1920 * _Z_975**3 - 945 * _Z_975) / 92160,
    )
    return math.fsum(term / degrees**power for power, term in enumerate(terms))


def _compute_t_central_probability(angle: float, degrees: int) -> float:
    """Return P(|t| < sqrt(degrees) * tan(angle)). The series has one term per two degrees of freedom."""
    sine, cosine = math.sin(angle), math.cos(angle)
    first_power, probability, weight = (1, 2 * angle / math.pi, 2 / math.pi) if degrees % 2 else (2, sine, 1 / 2)
    for power in range(first_power, degrees, 2):
        probability += weight * sine * cosine**power
        weight *= (power + 1) / (power + 2)
    return probability
