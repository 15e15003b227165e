"""`gym-host check`: test a plugin."""

import sys
from collections import Counter
from typing import Annotated, TextIO

import typer

from gym_host.cli.options import with_options
from gym_host.cli.terminal import escape_unprintable, reserve_stdout
from gym_host.concurrency import process
from gym_host.runtime.runtime import Setup
from gym_host_testing.checks.suite import DEFAULT_LIMIT, run_checks

_LIMIT_HELP = "Play this many tasks of each environment, spread evenly over all."


@with_options
def check(
    setup: Setup, limit: Annotated[int, typer.Option(min=1, metavar="N", help=_LIMIT_HELP)] = DEFAULT_LIMIT
) -> None:
    """Test a plugin: its tasks, tools, reward and cleanups. The exit status is 1 if a check fails."""
    counts = process.run(_print_report(setup, limit, sys.stdout))
    typer.echo(f"\n{counts['ok'] + counts['warn']} passed, {counts['FAIL']} failed, {counts['skip']} skipped")
    if counts["FAIL"]:
        raise typer.Exit(1)


async def _print_report(setup: Setup, limit: int, output: TextIO) -> Counter[str]:
    counts: Counter[str] = Counter()
    with reserve_stdout():
        async for result in run_checks(setup, limit):
            counts[result.status] += 1
            typer.echo("\n".join(map(escape_unprintable, result.format_lines())), output)
    return counts
