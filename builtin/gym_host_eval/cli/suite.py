"""`gym-host suite FILE.toml -o DIR`: run each benchmark for each model, and print the report."""

from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from gym_host.cli.terminal import print_notice, reserve_stdout
from gym_host.datasets.selection_options import SelectionOptions
from gym_host.errors import ConfigurationError, describe_invalid
from gym_host.paths import expand_path
from gym_host_eval.cli.batch import run_batch
from gym_host_eval.report.data import build_report
from gym_host_eval.report.formats import format_report
from gym_host_eval.suite.executors import ShardSupervisor, find_executor_names, load_executor
from gym_host_eval.suite.file import read_suite
from gym_host_eval.suite.progress import report_suite_progress
from gym_host_eval.suite.runner import SuiteResult, record_runs, run_shard, run_suite


def run_suite_file(
    file: Annotated[Path, typer.Argument(metavar="FILE.toml", help="The models, and a [[benchmark]] table for each.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The directory for MODEL/BENCHMARK.jsonl.")
    ],
    executor_name: Annotated[
        str | None, typer.Option("--executor", metavar="NAME", help="Run the shards on this scheduler, such as slurm.")
    ] = None,
    shard_count: Annotated[
        int | None, typer.Option("--shards", metavar="N", min=1, max=1000, help="Jobs for --executor. Default: 1.")
    ] = None,
    shard_text: Annotated[
        str | None,
        typer.Option("--shard", metavar="I/N|auto", help="Play only this part. The command without it merges them."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Run each benchmark of a file for each model. The same command again resumes."""
    if shard_count and not executor_name:
        raise ConfigurationError("--shards needs --executor NAME; to play one part here, give --shard I/N.")
    if shard_text and executor_name:
        raise ConfigurationError("--executor assigns the shards; give --shards N in place of --shard.")
    try:
        shard = SelectionOptions.model_validate({"shard": shard_text}).shard
    except ValidationError as error:
        raise ConfigurationError(f"--shard is wrong: {describe_invalid(error).removeprefix('shard: ')}.") from None
    directory = expand_path(output)
    with reserve_stdout():
        suite = read_suite(expand_path(file), find_executor_names())
        executor = load_executor(executor_name, suite) if executor_name else None
    if (shard or executor) and any(run.setup.choice.shard for run in suite.runs):
        raise ConfigurationError("the key shard, or GYM_HOST_SHARD, cannot be combined with --shard or --executor.")

    async def run_with_progress() -> SuiteResult:
        with report_suite_progress() as set_progress:
            if shard:
                return await run_shard(suite, directory, shard, set_progress)
            record_runs(suite, directory)
            supervisor = ShardSupervisor(suite, directory, executor, shard_count or 1) if executor else None
            shard_errors = await supervisor.run(set_progress) if supervisor else None
            return await run_suite(suite, directory, set_progress, shard_errors)

    result = run_batch(run_with_progress(), f"{output} keeps what has finished, and the same command resumes the suite")
    if result.summaries and not shard:
        report = build_report(result.summaries, [run.name for run in suite.runs])
        typer.echo(format_report(report, "json" if as_json else "markdown"))
    for name, message in result.errors.items():
        print_notice(f"{name} failed: {message}")
    raise typer.Exit(result.exit_status)
