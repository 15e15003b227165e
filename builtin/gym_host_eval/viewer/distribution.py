"""The histogram of rewards."""

from bisect import bisect_left
from collections import Counter
from itertools import pairwise
from typing import Any

_MAX_BINS = 20


def build_histogram(rewards: list[float]) -> list[dict[str, Any]]:
    """Return one bin per distinct reward if there are few, and otherwise bins of equal width.

    `at` is a bin's lower edge. `min` and `max` are its extreme rewards, so they select exactly its rollouts.
    """
    if len(set(rewards)) <= _MAX_BINS:
        return [_build_bin(reward, [reward] * count) for reward, count in sorted(Counter(rewards).items())]
    ordered = sorted(rewards)
    low, high = ordered[0], ordered[-1]
    fractions = [number / _MAX_BINS for number in range(1, _MAX_BINS)]
    # Weighted, since high - low can overflow. Rounded, so that 0.15 starts its bin despite floating-point error.
    starts = [low, *sorted(max(low, float(f"{low * (1 - fraction) + high * fraction:.14g}")) for fraction in fractions)]
    boundaries = [*(bisect_left(ordered, start) for start in starts), len(ordered)]
    return [
        _build_bin(start, ordered[first:end]) for start, (first, end) in zip(starts, pairwise(boundaries), strict=True)
    ]


def _build_bin(start: float, ordered: list[float]) -> dict[str, Any]:
    low, high = (ordered[0], ordered[-1]) if ordered else (None, None)
    return {"at": start, "count": len(ordered), "min": low, "max": high}
