"""`gym-host summary FILE...`: statistics of rollouts files, with no plugin loaded."""

import json
from pathlib import Path
from typing import Annotated

import typer

from gym_host.cli.options import with_options
from gym_host.cli.terminal import reserve_stdout
from gym_host_eval.cli.summary_text import format_summary
from gym_host_eval.rollouts.runs import read_run
from gym_host_eval.statistics.options import SummaryOptions
from gym_host_eval.statistics.summary import Summary

AllowChanges = Annotated[
    bool, typer.Option("--allow-changes", help="Count rollouts as one run although their setups or tasks differ.")
]


@with_options
def summary(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="The rollouts files of one run.")],
    options: SummaryOptions,
    allow_changes: AllowChanges = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Print the summary of a rollouts file, or of several, such as shards."""
    with reserve_stdout():
        totals = Summary(read_run(files, allow_changes=allow_changes), options=options)
        totals.check_fields()
    report = totals.report()
    typer.echo(json.dumps(report) if as_json else format_summary(report, totals.failure_examples))
