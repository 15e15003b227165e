"""The report as JSON data: each run's summary, and each model's mean over the benchmarks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gym_host_eval.statistics.estimates import mean, round_interval, round_statistic
from gym_host_eval.suite.layout import RunName

Report = dict[str, Any]


def build_report(summaries: Mapping[RunName, Mapping[str, Any]], expected: Iterable[RunName] = ()) -> Report:
    """The runs in `expected` set the order, and have a row and a column even without a summary."""
    names = list(dict.fromkeys([*expected, *summaries]))
    models = list(dict.fromkeys(name.model for name in names))
    benchmarks = list(dict.fromkeys(name.benchmark for name in names))
    results = [{**name._asdict(), "planned": None, **summaries[name]} for name in names if name in summaries]
    means = [
        {"model": model, **_compute_mean([result for result in results if result["model"] == model], len(benchmarks))}
        for model in models
    ]
    return {"models": models, "benchmarks": benchmarks, "results": results, "means": means}


def index_results(report: Report) -> dict[tuple[str, str], dict[str, Any]]:
    """Return the results by model and benchmark."""
    return {(result["model"], result["benchmark"]): result for result in report["results"]}


def is_partial(result: Mapping[str, Any]) -> bool:
    """Return whether a result or a mean has fewer rollouts than its suite requested."""
    return bool(result["episodes"] < (result["planned"] or 0))


def _compute_mean(results: Sequence[Mapping[str, Any]], benchmark_count: int) -> dict[str, Any]:
    """A mean that omitted a benchmark could not be compared with other models', so it is `None`."""
    means: dict[str, Any] = {}
    for key in ("mean_reward", "mean_reward_floor"):
        values = [result[key] for result in results if result[key] is not None]
        means[key] = round_statistic(mean(values)) if len(values) == benchmark_count else None
    tokens = {key: sum(result["tokens"][key] for result in results) for key in ("input_tokens", "output_tokens")}
    if costs := [result["tokens"]["cost"] for result in results if "cost" in result["tokens"]]:
        tokens["cost"] = round_statistic(math.fsum(costs))
        tokens["rollouts_without_cost"] = sum(map(_count_rollouts_without_cost, results))
    return {
        **means,
        "reward_interval": _combine_intervals(results, means["mean_reward"]),
        "episodes": sum(result["episodes"] for result in results),
        "planned": sum(max(result["planned"] or 0, result["episodes"]) for result in results),
        "tokens": tokens,
    }


def _count_rollouts_without_cost(result: Mapping[str, Any]) -> int:
    tokens = result["tokens"]
    return int(tokens.get("rollouts_without_cost", result["episodes"] if any(tokens.values()) else 0))


def _combine_intervals(results: Sequence[Mapping[str, Any]], center: float | None) -> list[float] | None:
    """Return the interval of the mean of independent estimates: their margins on each side add in quadrature."""
    if center is None or not all(result["reward_interval"] for result in results):
        return None
    below, above = (
        math.hypot(*(result["reward_interval"][side] - result["mean_reward"] for result in results)) / len(results)
        for side in (0, 1)
    )
    return round_interval((center - below, center + above))
