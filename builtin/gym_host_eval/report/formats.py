"""Renders a report as Markdown, CSV, LaTeX or JSON. Each format escapes names, so that they stay text."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from gym_host.cli.terminal import escape_unprintable
from gym_host_eval.report.data import Report, index_results, is_partial

ReportFormat = Literal["markdown", "csv", "latex", "json"]

_MISSING = "n/a"
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")  # `_` inside a word is not emphasis
_LATEX_ESCAPES = str.maketrans(
    {character: rf"\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*`"}  # `\\` takes `[` and `*` as its arguments
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
_CSV_COLUMNS = (
    *("model", "benchmark", "mean_reward", "interval_low", "interval_high", "mean_reward_floor"),
    *("tasks", "episodes", "planned", "masked", "failures", "input_tokens", "output_tokens", "cost"),
)


def format_report(report: Report, report_format: ReportFormat) -> str:
    formatters = {"markdown": _format_markdown, "csv": _format_csv, "latex": _format_latex}
    return json.dumps(report) if report_format == "json" else formatters[report_format](report)


def _iter_rows(report: Report) -> Iterator[list[str]]:
    """Yield the header, a row for each benchmark, and the rows of totals, without markup."""
    results, means = index_results(report), report["means"]
    yield ["Benchmark", *map(escape_unprintable, report["models"])]
    for benchmark in report["benchmarks"]:
        cells = (_format_cell(results.get((model, benchmark))) for model in report["models"])
        yield [escape_unprintable(benchmark), *cells]
    yield ["Mean", *map(_format_cell, means)]
    tokens = [mean["tokens"] for mean in means]
    if any(any(totals.values()) for totals in tokens):
        yield ["Tokens", *("{input_tokens:,} in, {output_tokens:,} out".format_map(totals) for totals in tokens)]
    if any("cost" in totals for totals in tokens):
        yield ["Cost", *map(_format_cost, tokens)]


def _format_cell(result: Mapping[str, Any] | None) -> str:
    if result is None:
        return _MISSING
    text = _MISSING if result["mean_reward"] is None else f"{result['mean_reward']:.3f}"
    if result["reward_interval"]:
        text += " ({:.3f} to {:.3f})".format(*result["reward_interval"])
    if result["mean_reward_floor"] not in (None, result["mean_reward"]):
        text += f", floor {result['mean_reward_floor']:.3f}"
    if is_partial(result):
        text += f", only {result['episodes']:,} of {result['planned']:,} rollouts"
    return text


def _format_cost(tokens: Mapping[str, float]) -> str:
    if "cost" not in tokens:
        return _MISSING
    return f"{'at least ' if tokens['rollouts_without_cost'] else ''}{tokens['cost']:,.6f}".rstrip("0").rstrip(".")


def _format_markdown(report: Report) -> str:
    rows = [[_MARKDOWN_SYNTAX.sub(r"\\\g<0>", cell) for cell in row] for row in _iter_rows(report)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths, strict=True))} |" for row in rows)


def _format_latex(report: Report) -> str:
    header, *rows = (
        " & ".join(re.sub("-(?=-)", "-{}", cell.translate(_LATEX_ESCAPES)) for cell in row) + r" \\"
        for row in _iter_rows(report)
    )
    rows.insert(len(report["benchmarks"]), r"\hline")
    begin = rf"\begin{{tabular}}{{{'l' * (1 + len(report['models']))}}}"
    return "\n".join([begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"])


def _format_csv(report: Report) -> str:
    """Write one row for each result and mean, so that every figure is a number in a column of its own."""
    output = io.StringIO()
    writer = csv.DictWriter(output, _CSV_COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for result in [*report["results"], *({**mean, "benchmark": "(mean)"} for mean in report["means"])]:
        low, high = result["reward_interval"] or (None, None)
        names = {key: _escape_formula(escape_unprintable(result[key])) for key in ("model", "benchmark")}
        writer.writerow({**result, **result["tokens"], **names, "interval_low": low, "interval_high": high})
    return output.getvalue().removesuffix("\n")


def _escape_formula(text: str) -> str:
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
