"""`gym-host compare A B`: two rollouts files or two suite directories, paired by task."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from gym_host.cli.terminal import print_notice, reserve_stdout
from gym_host.errors import ConfigurationError
from gym_host.paths import expand_path
from gym_host_eval.cli.comparison_text import format_comparison, format_suite_comparison
from gym_host_eval.cli.summary import AllowChanges
from gym_host_eval.rollouts.runs import read_run
from gym_host_eval.statistics.comparison import Comparison, ScoredRun
from gym_host_eval.statistics.options import SummaryOptions
from gym_host_eval.suite.layout import RunName, find_runs


def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="A rollouts file or a suite directory, such as a baseline.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The file or directory to compare with it.")],
    group_by: Annotated[
        str | None, typer.Option("--group-by", metavar="FIELD", help="Also compare within each value of this field.")
    ] = None,
    fail_on_regression: Annotated[
        bool, typer.Option("--fail-on-regression", help="Exit with status 1 if a paired interval lies below 0.")
    ] = False,
    allow_changes: AllowChanges = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the comparison as JSON.")] = False,
) -> None:
    """Pair two runs or two suites by task, and print how much better or worse B is than A."""
    a, b, options = expand_path(a), expand_path(b), SummaryOptions(group_by=group_by or None)
    grouping_errors: list[ConfigurationError] = []

    def compare_files(first: Path, second: Path) -> dict[str, Any]:
        runs = [ScoredRun(read_run([file], allow_changes=allow_changes), options) for file in (first, second)]
        for run in runs:
            try:
                run.summary.check_fields()
            except ConfigurationError as error:
                grouping_errors.append(error)
        return Comparison(runs[0], runs[1], (str(first), str(second))).report()

    with reserve_stdout():
        if a.is_dir() and b.is_dir():
            runs_a, runs_b = find_runs(a), find_runs(b)
            pairs = _pair_runs(runs_a, runs_b)
            results = {
                str(name_b): {
                    **name_b._asdict(),
                    "model_a": name_a.model,
                    **compare_files(runs_a[name_a], runs_b[name_b]),
                }
                for name_a, name_b in pairs.items()
            }
            missing = [name for name in runs_a if name not in pairs]
            report = {
                "results": [*results.values()],
                "only_in_a": [name._asdict() for name in missing],
                "only_in_b": [name._asdict() for name in runs_b if name not in pairs.values()],
            }
        elif a.is_dir() or b.is_dir():
            raise ConfigurationError(f"only one of {a} and {b} is a directory; name two files or two directories.")
        else:
            report = compare_files(a, b)
            results, missing = {str(b): report}, []
    if len(grouping_errors) == 2 * len(results):  # a field that only some of the runs have is valid
        raise grouping_errors[0]
    format_text = format_suite_comparison if a.is_dir() else format_comparison
    typer.echo(json.dumps(report) if as_json else format_text(report, (str(a), str(b))))
    if fail_on_regression:
        _check_regressions(results, missing)


def _pair_runs(runs_a: Mapping[RunName, Path], runs_b: Mapping[RunName, Path]) -> dict[RunName, RunName]:
    """Pair runs by model and benchmark, or by benchmark alone if each side has one model."""
    models_a, models_b = ({name.model for name in runs} for runs in (runs_a, runs_b))
    has_one_model = len(models_a) == len(models_b) == 1
    candidates = {name: name._replace(model=min(models_b)) if has_one_model else name for name in runs_a}
    if not (pairs := {name_a: name_b for name_a, name_b in candidates.items() if name_b in runs_b}):
        raise ConfigurationError(
            f"the directories share no run: A has {min(runs_a)}, and B has {min(runs_b)}; "
            "to compare two models, name their directories, as in DIR/MODEL."
        )
    return pairs


def _check_regressions(results: Mapping[str, Mapping[str, Any]], missing: list[RunName]) -> None:
    """Exit with 1 for a regression. Raises `ConfigurationError` if a run cannot be tested for one."""
    if regressions := [name for name, result in results.items() if result["regressed"]]:
        print_notice(f"regression in {', '.join(regressions)}: the paired interval of the mean or floor lies below 0.")
        raise typer.Exit(1)
    if missing:
        raise ConfigurationError(f"--fail-on-regression cannot test {', '.join(map(str, missing))}, which B lacks.")
    if untested := [name for name, result in results.items() if result["interval"] is None]:
        raise ConfigurationError(
            f"--fail-on-regression cannot test {', '.join(untested)}: an interval needs two tasks graded in both runs."
        )
