"""Formats a comparison of two runs for the terminal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gym_host.cli.terminal import format_count, truncate_text
from gym_host_eval.cli.summary_text import (
    format_estimate,
    format_rows,
    format_summary_line,
    format_tokens,
    iter_section_rows,
)
from gym_host_eval.rollouts.provenance import format_value
from gym_host_eval.suite.layout import RunName

_MAX_LISTED_TASKS = 5
_UNPAIRED_LABELS = {
    "only_in_a": "only in A",
    "only_in_b": "only in B",
    "graded_only_in_a": "graded only in A",
    "graded_only_in_b": "graded only in B",
}


def format_comparison(report: Mapping[str, Any], names: tuple[str, str]) -> str:
    return format_rows(_iter_rows(report, names))


def format_suite_comparison(report: Mapping[str, Any], names: tuple[str, str]) -> str:
    sections = [
        format_rows([("Benchmark", result["benchmark"]), *_iter_rows(result, _add_models(result, names))])
        for result in report["results"]
    ]
    unpaired = {
        _UNPAIRED_LABELS[key]: ", ".join(str(RunName(**run)) for run in report[key])
        for key in ("only_in_a", "only_in_b")
        if report[key]
    }
    changes = {
        str(RunName(result["model"], result["benchmark"])): _format_difference(result) for result in report["results"]
    }
    overview = [*iter_section_rows("All, B - A", changes), *iter_section_rows("Not paired", unpaired)]
    return "\n\n".join([*sections, format_rows(overview)])


def _add_models(result: Mapping[str, Any], names: tuple[str, str]) -> tuple[str, str]:
    return f"{result['model_a']} in {names[0]}", f"{result['model']} in {names[1]}"


def _iter_rows(report: Mapping[str, Any], names: tuple[str, str]) -> Iterator[tuple[str, str]]:
    prefix = "{}/" if len({*report["a"]["environments"], *report["b"]["environments"]}) > 1 else ""

    def format_task_name(task: Mapping[str, Any]) -> str:
        return f"{prefix.format(task['environment'])}{task['task_id']}"

    def format_tasks(tasks: Sequence[Mapping[str, Any]]) -> str:
        suffix = f" and {len(tasks) - _MAX_LISTED_TASKS:,} more" if len(tasks) > _MAX_LISTED_TASKS else ""
        return ", ".join(truncate_text(format_task_name(task), 60) for task in tasks[:_MAX_LISTED_TASKS]) + suffix

    for side, name in zip("ab", names, strict=True):
        yield side.upper(), name
        yield "", f"mean {format_summary_line(report[side], always_floor=True)}"
        if any(report[side]["tokens"].values()):
            yield "", f"tokens {format_tokens(report[side]['tokens'])}"
    yield "Mean, B - A", _format_difference(report)
    yield "Floor, B - A", _format_difference(report["floor"])
    yield "Tasks", _format_outcomes(report)
    if len(report["environments"]) > 1:
        parts = report["environments"].items()
        yield from iter_section_rows(
            "Environments", {name: f"{_format_difference(part)}; {_format_outcomes(part)}" for name, part in parts}
        )
    yield from iter_section_rows(
        "Means, B - A", {name: _format_difference(part) for name, part in report["means"].items()}
    )
    if "groups" in report:
        yield "Grouped by", report["group_by"]
        yield from iter_section_rows("", {name: _format_group(part) for name, part in report["groups"].items()})
    changes = {
        format_task_name(task): f"{task['mean_b'] - task['mean_a']:+.3f}  {_format_means(task)}"
        for task in report["largest_changes"]
    }
    yield from iter_section_rows("Most changed", changes)
    setups = {
        prefix.format(name) + key: f"A {format_value(values['a'])}, B {format_value(values['b'])}"
        for name, differences in report["setup_differences"].items()
        for key, values in differences.items()
    }
    yield from iter_section_rows("Setups", setups) if setups else [("Setups", "no difference is recorded")]
    unpaired = {
        text: f"{format_count(len(report[key]), 'task')}: {format_tasks(report[key])}"
        for key, text in _UNPAIRED_LABELS.items()
        if report[key]
    }
    yield from iter_section_rows("Not paired", unpaired)
    if changed := report["changed_tasks"]:
        fields = truncate_text(", ".join(sorted({field for task in changed for field in task["fields"]})), 200)
        yield (
            "Edited tasks",
            f"{format_count(len(changed), 'task')} with another {fields} in B: {format_tasks(changed)}",
        )


def _format_difference(statistics: Mapping[str, Any]) -> str:
    if statistics["difference"] is None:
        return "too large to compute" if statistics["paired"] else "none, since no task has one in both runs"
    estimate = format_estimate(statistics["difference"], statistics["paired"], statistics["interval"], "+.3f")
    return f"{estimate}; {_format_means(statistics)}"


def _format_group(statistics: Mapping[str, Any]) -> str:
    counts = "rollouts: A {episodes_a:,}, B {episodes_b:,}".format_map(statistics)
    return f"{_format_difference(statistics)}; {counts}"


def _format_means(statistics: Mapping[str, Any]) -> str:
    return f"A {statistics['mean_a']:.3f}, B {statistics['mean_b']:.3f}"


def _format_outcomes(statistics: Mapping[str, Any]) -> str:
    return "B won {won:,}, lost {lost:,}, tied {tied:,}".format_map(statistics)
