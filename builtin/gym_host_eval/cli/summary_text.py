"""Formats a summary for the terminal."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gym_host.cli.terminal import escape_unprintable, format_count, truncate_text

_MAX_NAME_LENGTH = 100
_MAX_LISTED_TOOLS = 20


def format_summary(report: Mapping[str, Any], failure_examples: Mapping[str, str]) -> str:
    return format_rows(_iter_rows(report, failure_examples))


def format_rows(rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<14}{escape_unprintable(text)}" for label, text in rows)


def _iter_rows(report: Mapping[str, Any], failure_examples: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    yield "Episodes", _format_counts(report)
    yield "Mean reward", _format_reward(report)
    if floor := _format_floor(report):
        yield "Reward floor", floor
    if len(report["environments"]) > 1:
        parts = {name: format_summary_line(part) for name, part in report["environments"].items()}
        yield from iter_section_rows("Environments", parts)
    for label, rates in (("pass@k", report["pass_at_k"]), ("pass^k", report["pass_all_k"])):
        if rates and (label == "pass@k" or len(rates) > 1):
            yield label, "   ".join(f"k={k}: {rate:.3f}" for k, rate in rates.items())
    if report["graded"] > report["tasks"]:
        yield "", _describe_pass_tasks(report)
    if report["pass_threshold"] != 1 or "pass_field" in report:
        subject = f"a value in {report['pass_field']}" if "pass_field" in report else "a reward"
        yield "", f"a pass is {subject} of {report['pass_threshold']:g} or more"
    if "groups" in report:
        yield "Grouped by", report["group_by"]
        yield from iter_section_rows("", {name or '""': _format_group(part) for name, part in report["groups"].items()})
    yield from iter_section_rows("Means", {name: _format_metric(value) for name, value in report["means"].items()})
    failures = report["failure_kinds"].items()
    yield from iter_section_rows(
        "Failures", {kind: f"{count:,}: {truncate_text(failure_examples[kind], 300)}" for kind, count in failures}
    )
    if set(report["stop_reasons"]) - {"completed"}:
        yield from iter_section_rows(
            "Stop reasons", {reason: f"{count:,}" for reason, count in report["stop_reasons"].items()}
        )
    yield from _iter_tool_rows(report["tools"])
    if any(report["tokens"].values()):
        yield "Tokens", format_tokens(report["tokens"])
    if ids := report.get("token_ids"):
        yield (
            "Token ids",
            f"{format_count(ids['calls'], 'model call')} in {format_sequences(ids['sequences'], ids['breaks'])}",
        )
    yield from iter_section_rows(
        "Role tokens", {role: format_tokens(tokens) for role, tokens in report["role_tokens"].items()}
    )
    yield from iter_section_rows("Metrics", {name: _format_metric(value) for name, value in report["metrics"].items()})


def _describe_pass_tasks(report: Mapping[str, Any]) -> str:
    max_k, text = (
        max(map(int, report["pass_at_k"])),
        f"every k is over the same {format_count(report['tasks'], 'task')}",
    )
    if report["graded"] == max_k * report["tasks"]:
        return text
    return f"{text}; k stops at {max_k}, the fewest graded rollouts that a task has"


def _iter_tool_rows(tools: Mapping[str, Mapping[str, int]]) -> Iterator[tuple[str, str]]:
    """Yield rows for the most called tools, in their original order. Per-task tools can number thousands."""
    listed_names = set(sorted(tools, key=lambda name: -tools[name]["calls"])[:_MAX_LISTED_TOOLS])
    yield from iter_section_rows(
        "Tools", {name: _format_tool_usage(usage) for name, usage in tools.items() if name in listed_names}
    )
    if unlisted := [usage for name, usage in tools.items() if name not in listed_names]:
        yield "", f"and {len(unlisted):,} more, with {_format_tool_usage(*unlisted)}; --json lists them all"


def _format_tool_usage(*usages: Mapping[str, int]) -> str:
    text = ", ".join(format_count(sum(usage[f"{noun}s"] for usage in usages), noun) for noun in ("call", "error"))
    counts = {status: sum(usage[status] for usage in usages) for status in ("raised", "rejected")}
    details = ", ".join(f"{count:,} {status}" for status, count in counts.items() if count)
    return f"{text} ({details})" if details else text


def _format_counts(report: Mapping[str, Any]) -> str:
    return "{episodes:,} ({graded:,} graded, {masked:,} masked, {failures:,} failed)".format_map(report)


def _format_reward(report: Mapping[str, Any]) -> str:
    if report["mean_reward"] is None:
        return "none"
    return format_estimate(report["mean_reward"], report["tasks"], report["reward_interval"])


def format_estimate(value: float, tasks: int, bounds: list[float] | None, format_spec: str = ".3f") -> str:
    interval = f" (95% interval {bounds[0]:{format_spec}} to {bounds[1]:{format_spec}})" if bounds else ""
    return f"{value:{format_spec}} over {format_count(tasks, 'task')}{interval}"


def _format_floor(report: Mapping[str, Any]) -> str:
    """Return an empty string if the floor equals the mean."""
    if report["mean_reward_floor"] == report["mean_reward"]:
        return ""
    labels = {"failures": "failed", "masked": "masked", "played_again": "played again after a failed attempt"}
    reasons = ", ".join(f"{report[key]:,} {text}" for key, text in labels.items() if report[key])
    return f"{report['mean_reward_floor']:.3f}, counting as the lowest reward: {reasons}"


def format_summary_line(report: Mapping[str, Any], *, always_floor: bool = False) -> str:
    has_floor = report["mean_reward_floor"] is not None and (always_floor or _format_floor(report))
    floor = f"; floor {report['mean_reward_floor']:.3f}" if has_floor else ""
    return f"{_format_reward(report)}{floor}; {_format_counts(report)}"


def _format_group(report: Mapping[str, Any]) -> str:
    rates = report["pass_at_k"]
    end_rates = {k: rates[k] for k in [*rates][:1] + [*rates][-1:]}
    return "; ".join([format_summary_line(report), *(f"pass@{k} {rate:.3f}" for k, rate in end_rates.items())])


def format_tokens(tokens: Mapping[str, float]) -> str:
    cached = f" ({tokens['cached_tokens']:,} cached)" if tokens["cached_tokens"] else ""
    reasoning = f" ({tokens['reasoning_tokens']:,} reasoning)" if tokens["reasoning_tokens"] else ""
    text = f"{tokens['input_tokens']:,} in{cached}, {tokens['output_tokens']:,} out{reasoning}"
    if tokens["total_tokens"] > tokens["input_tokens"] + tokens["output_tokens"]:
        text += f", {tokens['total_tokens']:,} in all"
    if "cost" in tokens:
        text += f"; cost {tokens['cost']:,.6f}".rstrip("0").rstrip(".")
        if unknown := int(tokens["rollouts_without_cost"]):
            text += f", and unknown for {format_count(unknown, 'rollout')}"
    return text


def format_sequences(sequences: int, breaks: int) -> str:
    return f"{format_count(sequences, 'training sequence')}, with {format_count(breaks, 'break')}"


def _format_metric(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def iter_section_rows(label: str, entries: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    names = [escape_unprintable(truncate_text(name, _MAX_NAME_LENGTH)) for name in entries]
    width = max(map(len, names), default=0)
    for index, (name, text) in enumerate(zip(names, entries.values(), strict=True)):
        yield "" if index else label, f"{name:<{width}}  {text}"
