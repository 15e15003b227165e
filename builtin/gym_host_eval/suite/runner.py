"""Runs a suite's evaluations one after another, whole or for one shard."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from gym_host.cli.terminal import AdvanceProgress, format_count, print_notice, reserve_stdout, truncate_text
from gym_host.errors import ConfigurationError, describe
from gym_host_eval.runner.evaluation import describe_excess_failures, run_evaluation
from gym_host_eval.suite.file import Suite, SuiteRun
from gym_host_eval.suite.layout import (
    RunName,
    RunRecord,
    find_rollouts_files,
    get_run_name,
    read_manifest,
    write_manifest,
    write_state,
)
from gym_host_eval.suite.progress import SetProgress
from gym_host_eval.suite.shards import ShardStatus, get_status_path, merge_shards, seed_shard

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_STATUS_WRITES = 1


@dataclass
class SuiteResult:
    summaries: dict[RunName, dict[str, Any]] = field(default_factory=dict)
    errors: dict[RunName, str] = field(default_factory=dict)
    exit_status: int = 0
    """The highest status with which `eval` would have exited."""

    def add_error(self, name: RunName, message: str, exit_status: int) -> None:
        self.errors[name] = message
        self.exit_status = max(self.exit_status, exit_status)

    @contextmanager
    def isolate_run(self, name: RunName) -> Iterator[None]:
        """Record an exception of the block as the error of the run `name`, so that the other runs continue."""
        try:
            with reserve_stdout():  # each run gets its own limit on repeated log records
                yield
        except Exception as error:
            if not (is_operator_error := isinstance(error, ConfigurationError)):
                log.exception("%s failed", name)
            self.add_error(name, describe(error), 2 if is_operator_error else 1)


def record_runs(suite: Suite, directory: Path) -> None:
    """List the suite's runs in the manifest. An earlier suite file's runs stay only if they have rollouts."""
    stored, paths = read_manifest(directory), find_rollouts_files(directory, "*/*")
    records = {
        run.name: _build_record(run, stored[run.name].planned if run.name in stored else None) for run in suite.runs
    }
    kept_names = {*records, *map(get_run_name, paths)}
    write_manifest(directory, {name: record for name, record in (stored | records).items() if name in kept_names})


async def run_suite(
    suite: Suite, directory: Path, set_progress: SetProgress, shard_errors: Mapping[RunName, str] | None = None
) -> SuiteResult:
    """Merge and complete each run. With `shard_errors`, the shards have ended, so no missing rollout is played."""
    result = SuiteResult()
    for index, run in enumerate(suite.runs):

        def record_planned(planned: int, run: SuiteRun = run) -> None:
            write_manifest(directory, read_manifest(directory) | {run.name: _build_record(run, planned)})

        with result.isolate_run(run.name):
            merge_shards(directory, run.name)
            if shard_errors and run.name in shard_errors:
                raise ConfigurationError(shard_errors[run.name])
            report, failure_examples = await run_evaluation(
                run.setup,
                run.options,
                run.summary_options,
                run.name.get_path(directory),
                run.url,
                quiet=True,
                progress=partial(_track_run, suite, index, set_progress, record_planned),
                play_missing=shard_errors is None,
                suite_names=run.name._asdict(),
            )
            result.summaries[run.name] = report
            for kind, count in report["failure_kinds"].items():
                reason = truncate_text(failure_examples[kind], 300)
                print_notice(f"{run.name}: {format_count(count, 'rollout')} failed with {kind}: {reason}")
            if report["failures"] == report["episodes"]:
                result.add_error(run.name, "every rollout failed.", 1)
            elif message := describe_excess_failures(report, run.options):
                result.add_error(run.name, message, 1)
        outcome = result.errors.get(run.name) or format_count(result.summaries[run.name]["episodes"], "rollout")
        print_notice(f"[{index + 1}/{len(suite.runs)}] {run.name}: {outcome}")
    return result


async def run_shard(suite: Suite, directory: Path, shard: tuple[int, int], set_progress: SetProgress) -> SuiteResult:
    """Play one shard of each run. Failure rates and `gym_evaluation_finished` apply only to the merged runs."""
    result, status_path, last_written_at = SuiteResult(), get_status_path(directory, shard), 0.0

    def publish_progress(fraction: float, status: str) -> None:
        nonlocal last_written_at
        set_progress(fraction, status)
        if time.monotonic() - last_written_at >= _SECONDS_BETWEEN_STATUS_WRITES:
            last_written_at = time.monotonic()
            write_state(status_path, ShardStatus(fraction=fraction))

    for index, run in enumerate(suite.runs):
        with result.isolate_run(run.name):
            try:
                result.summaries[run.name], _ = await run_evaluation(
                    replace(run.setup, choice=run.setup.choice.model_copy(update={"shard": shard})),
                    run.options,
                    run.summary_options,
                    seed_shard(directory, run.name, shard),
                    run.url,
                    progress=partial(_track_run, suite, index, publish_progress, lambda _: None),
                    call_hook=False,
                )
            except ConfigurationError as error:
                # A small benchmark leaves some shards empty. Only the message crosses from the worker process.
                if "--shard {}/{} is empty".format(*shard) not in str(error):
                    raise
    write_state(status_path, ShardStatus(fraction=1, is_finished=True, errors=[*result.errors.items()]))
    return result


def _build_record(run: SuiteRun, planned: int | None) -> RunRecord:
    return RunRecord(name=run.name, planned=planned, summary_options=run.summary_options.model_dump(exclude_unset=True))


@contextmanager
def _track_run(
    suite: Suite, index: int, set_progress: SetProgress, on_start: Callable[[int], None], planned: int, done: int
) -> Iterator[AdvanceProgress]:
    def update(status: str, increment: int = 1) -> None:
        nonlocal done
        done += increment
        text = f"[{index + 1}/{len(suite.runs)}] {suite.runs[index].name}: {done:,} of {planned:,}, {status}"
        set_progress((index + done / planned) / len(suite.runs), text)

    on_start(planned)
    update("starting", 0)
    yield update
