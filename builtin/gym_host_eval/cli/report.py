"""`gym-host report PATH...`: a table and a plot of benchmarks by models."""

from pathlib import Path
from typing import Annotated

import typer

from gym_host.cli.options import with_options
from gym_host.cli.terminal import reserve_stdout
from gym_host.paths import expand_path
from gym_host_eval.cli.summary import AllowChanges
from gym_host_eval.report.formats import ReportFormat, format_report
from gym_host_eval.report.plot import check_plot_path, write_plot
from gym_host_eval.report.sources import read_report
from gym_host_eval.statistics.options import SummaryOptions


@with_options
def print_report(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Suite directories or rollouts files.")],
    options: SummaryOptions,
    report_format: Annotated[ReportFormat, typer.Option("--format", help="The table's format.")] = "markdown",
    plot: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Also draw the table, as .png, .svg or .pdf.")
    ] = None,
    allow_changes: AllowChanges = False,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format json.")] = False,
) -> None:
    """Print a table of benchmarks by models."""
    with reserve_stdout():
        if plot:
            check_plot_path(plot)
        report = read_report([*map(expand_path, paths)], options, allow_changes=allow_changes)
    typer.echo(format_report(report, "json" if as_json else report_format))
    if plot:
        write_plot(report, expand_path(plot))
