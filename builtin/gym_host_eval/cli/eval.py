"""`gym-host eval`: run and grade tasks into a rollouts file, and print its summary."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from gym_host.cli.options import with_options
from gym_host.cli.terminal import print_notice
from gym_host.datasets.selection_options import SelectionOptions
from gym_host.runtime.runtime import Setup
from gym_host_eval.cli.batch import run_batch
from gym_host_eval.cli.summary_text import format_summary
from gym_host_eval.runner.evaluation import describe_excess_failures, resolve_output_path, run_evaluation
from gym_host_eval.runner.plan import EvalOptions
from gym_host_eval.statistics.options import SummaryOptions


@with_options
def evaluate(
    setup: Setup,
    choice: SelectionOptions,
    summary_options: SummaryOptions,
    options: EvalOptions,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The rollouts file to write or resume.")
    ] = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Run on this host, with its agent and settings.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Run and grade tasks, and print a summary. With -o, the same command again resumes."""
    with resolve_output_path(output) as path:
        advice = f"{path} keeps what has finished, and the same command resumes the run" if output else ""
        coroutine = run_evaluation(replace(setup, choice=choice), options, summary_options, path, url)
        report, failure_examples = run_batch(coroutine, advice)
    typer.echo(json.dumps(report) if as_json else format_summary(report, failure_examples))
    if not as_json:
        typer.echo(f"{'Rollouts':<14}{output or 'not kept; -o FILE keeps them'}")
    if failure_rate_error := describe_excess_failures(report, options):
        print_notice(failure_rate_error)
    if failure_rate_error or report["failures"] == report["episodes"]:
        raise typer.Exit(1)
