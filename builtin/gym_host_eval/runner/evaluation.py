"""Runs one evaluation, for `gym-host eval` and for `evaluate()`."""

import os
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gym_host.cli.terminal import AdvanceProgress, format_count, print_notice, report_progress
from gym_host.datasets.decompression import COMPRESSION_SUFFIXES
from gym_host.errors import ConfigurationError
from gym_host.paths import expand_path
from gym_host.runtime.runtime import Setup
from gym_host.runtime.shared_task_files import share_task_files
from gym_host_eval.rollouts.reader import Rollout
from gym_host_eval.rollouts.recorded_options import apply_recorded_model_api
from gym_host_eval.runner.journals import open_journal_directory
from gym_host_eval.runner.plan import EvalOptions, RolloutPlan
from gym_host_eval.runner.remote_source import RemoteSource
from gym_host_eval.runner.resume import ResumeState, open_for_resume
from gym_host_eval.runner.runner import Runner
from gym_host_eval.runner.sources import Source, open_local_source
from gym_host_eval.runner.worker_source import WorkerSource
from gym_host_eval.statistics.options import SummaryOptions
from gym_host_eval.statistics.stored_metrics import store_metrics
from gym_host_eval.statistics.summary import GradedRollouts, is_graded

ProgressReporter = Callable[[int, int], AbstractContextManager[AdvanceProgress]]
"""Takes the number of planned rollouts, and the number that the file already has."""


@contextmanager
def resolve_output_path(output: str | os.PathLike[str] | None) -> Iterator[Path]:
    """Yield the path `output`, or a temporary path that is deleted after the block."""
    if output is not None:
        if (path := expand_path(output)).suffix in COMPRESSION_SUFFIXES and not path.exists():
            print_notice(f"{path} will hold plain text, since eval does not compress.")
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory, "rollouts")


async def run_evaluation(
    setup: Setup,
    options: EvalOptions,
    summary_options: SummaryOptions,
    path: Path,
    url: str | None,
    *,
    quiet: bool = False,
    progress: ProgressReporter | None = None,
    play_missing: bool = True,
    call_hook: bool = True,
    suite_names: Mapping[str, str] | None = None,
) -> tuple[dict[str, Any], dict[str, str]]:
    """Run the rollouts that the file lacks. Return its summary, and the first reason of each kind of failure.

    `progress` replaces the default display. `suite_names` is passed to `gym_evaluation_finished` as `suite`.
    """
    progress = progress or ((lambda *_: nullcontext(lambda _: None)) if quiet else report_progress)
    if url is None:  # further episodes would queue, and reach `queue_timeout`
        options = options.model_copy(update={"concurrency": min(options.concurrency, setup.limits.max_episodes)})
        setup = apply_recorded_model_api(setup, path)
    async with _open_source(setup, options, url) as source:
        plan = RolloutPlan(source, options)
        is_new_run = not path.exists()
        async with open_for_resume(path, plan, summary_options) as (file, state):
            if not quiet:
                _print_resume_status(state, plan, path)
            status = _ProgressStatus()
            with progress(len(plan), state.planned_count) as count:
                if play_missing:
                    with (
                        nullcontext()
                        if url
                        else open_journal_directory(path, source, state.finished, is_new_run=is_new_run)
                    ) as journals:
                        runner = Runner(plan, state, file, path, setup.limits.outage_timeout, journals)
                        await runner.run(lambda rollout: count(status.update(rollout)))
            summary = state.summary
            graded = [GradedRollouts(path, name, summary.count_graded(name)) for name in source.info]
            metrics = {
                rollouts.environment: await source.compute_metrics(rollouts.environment, rollouts)
                for rollouts in graded
                if rollouts
            }
        report = summary.report(metrics)
        store_metrics(path, report)
        if call_hook:
            setups = {name: info.setup for name, info in source.info.items()}
            details = {"setup": setups, "rollouts_path": str(path.absolute()), "suite": suite_names}
            await source.notify_finished(report | details)
    try:
        summary.check_fields()
    except ConfigurationError as error:  # a grade's fields are unknown before the run, whose summary must not be lost
        print_notice(str(error))
    return report, summary.failure_examples


def describe_excess_failures(report: dict[str, Any], options: EvalOptions) -> str | None:
    """Return an error message if more rollouts have failed than `--max-failure-rate` allows."""
    failures, episodes, max_rate = report["failures"], report["episodes"], options.max_failure_rate
    if max_rate is None or failures / episodes <= max_rate:
        return None
    total = format_count(episodes, "rollout")
    return f"{failures:,} of {total} failed, which is more than --max-failure-rate {max_rate:g}."


@asynccontextmanager
async def _open_source(setup: Setup, options: EvalOptions, url: str | None) -> AsyncIterator[Source]:
    if url is not None:
        async with RemoteSource(url, setup) as remote:
            await remote.connect()
            yield remote
    elif options.eval_workers and sys.platform != "win32":
        with share_task_files(setup) as shared_setup:
            workers = WorkerSource(shared_setup, options)
            async with workers.start():
                yield workers
    else:
        async with open_local_source(setup) as local:
            yield local


def _print_resume_status(state: ResumeState, plan: RolloutPlan, path: Path) -> None:
    if state.planned_count:
        print_notice(f"{path} has {state.planned_count:,} of {format_count(len(plan), 'rollout')} already.")
    if state.unplanned_count:
        rollouts = format_count(state.unplanned_count, "rollout")
        print_notice(f"{path} and its summary also keep {rollouts} that this run does not ask for.")


@dataclass
class _ProgressStatus:
    """The progress bar's status text, which covers only the rollouts of this run."""

    reward_sum: float = 0
    graded: int = 0
    failures: int = 0

    def update(self, rollout: Rollout) -> str:
        self.failures += "failure" in rollout
        if is_graded(rollout):
            self.reward_sum += rollout["reward"]
            self.graded += 1
        mean = f"reward {self.reward_sum / self.graded:.3f}, " if self.graded else ""
        return f"{mean}{self.failures:,} failed"
