"""The summary's `tokens`: the usage that model servers reported, added up."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from gym_host_eval.statistics.means import is_number

_USAGE_PATHS: dict[str, list[tuple[str, ...]]] = {
    "input_tokens": [("input_tokens",)],
    "output_tokens": [("output_tokens",)],
    "total_tokens": [("total_tokens",)],
    # OpenAI's path is first. The second is DeepSeek's for cached tokens, and SGLang's for reasoning tokens.
    "cached_tokens": [("input_tokens_details", "cached_tokens"), ("prompt_cache_hit_tokens",)],
    "reasoning_tokens": [("output_tokens_details", "reasoning_tokens"), ("reasoning_tokens",)],
}
_COST_UNIT = 10**12
"""Costs are summed as integers, so that the total is independent of their order."""


def add_tokens(tokens: Counter[str], usage: Any) -> None:
    """Add one rollout's `usage` to `tokens`. If a count is reported under two paths, the larger is used."""
    if not isinstance(usage, dict):
        return
    for name, paths in _USAGE_PATHS.items():
        tokens[name] += int(max(_get_number(usage, path) or 0 for path in paths))
    if (cost := _get_number(usage, ("cost",))) is not None and abs(cost) < _COST_UNIT:
        tokens["cost"] += round(cost * _COST_UNIT)
    else:
        tokens["rollouts_without_cost"] += 1


def sum_tokens(counters: Iterable[Counter[str]]) -> dict[str, float]:
    """Return the totals as JSON. `cost` is present only if a server reported one."""
    tokens: Counter[str] = Counter()
    for counter in counters:
        tokens.update(counter)
    totals: dict[str, float] = {name: tokens[name] for name in _USAGE_PATHS}
    if "cost" in tokens:
        totals |= {"cost": tokens["cost"] / _COST_UNIT, "rollouts_without_cost": tokens["rollouts_without_cost"]}
    return totals


def _get_number(value: Any, path: tuple[str, ...]) -> float | None:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if is_number(value) else None
