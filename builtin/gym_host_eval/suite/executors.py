"""Runs a suite's shards through a plugin's `SuiteExecutor`, and resubmits those that end early."""

import asyncio
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import aclosing
from importlib.metadata import entry_points
from pathlib import Path

from gym_host.cli.terminal import print_notice
from gym_host.errors import ConfigurationError, unwrap_error
from gym_host.plugins.loading import wrap_plugin_errors
from gym_host_eval.suite.executor_api import ShardJob, SuiteExecutor
from gym_host_eval.suite.file import Suite
from gym_host_eval.suite.layout import RunName, find_rollouts_files, get_shard_directory, read_state, write_state
from gym_host_eval.suite.progress import SetProgress
from gym_host_eval.suite.shards import ShardStatus, get_status_path, merge_shards

_ENTRY_POINT_GROUP = "gym_host.executors"
_MAX_ATTEMPTS_WITHOUT_PROGRESS = 3
_POLL_SECONDS = 1


def find_executor_names() -> set[str]:
    """`slurm` is always included, so that a file with a `[slurm]` table also runs where that plugin is absent."""
    return {"slurm", *entry_points(group=_ENTRY_POINT_GROUP).names}


def load_executor(name: str, suite: Suite) -> SuiteExecutor:
    points = entry_points(group=_ENTRY_POINT_GROUP)
    if name not in points.names:
        installed = ", ".join(sorted(points.names)) or "none"
        raise ConfigurationError(
            f"no executor named {name!r} is installed (installed: {installed}); install its plugin."
        )
    with wrap_plugin_errors(f"executor {name!r} cannot be used"):
        executor: SuiteExecutor = points[name].load()(suite.executor_tables.get(name, {}))
    return executor


class ShardSupervisor:
    def __init__(self, suite: Suite, directory: Path, executor: SuiteExecutor, shard_count: int) -> None:
        self._suite = suite
        self._directory = directory.absolute()
        self._executor = executor
        self._shards = [(index, shard_count) for index in range(shard_count)]
        self._written_bytes = Counter[int]()
        self._attempts_without_progress = Counter[int]()
        self._errors: dict[RunName, str] = {}

    async def run(self, set_progress: SetProgress) -> dict[RunName, str]:
        """Run every shard to its end. Return the error of each run that a shard could not complete."""
        for run in self._suite.runs:  # an earlier command may have had another shard count
            merge_shards(self._directory, run.name)
        jobs = [self._prepare_job(shard) for shard in self._shards]
        try:
            async with asyncio.TaskGroup() as group:
                poller = group.create_task(self._poll_progress(set_progress))
                await self._run_jobs(jobs)
                poller.cancel()
        except ExceptionGroup as errors:
            raise unwrap_error(errors) from None
        return self._errors

    def _prepare_job(self, shard: tuple[int, int]) -> ShardJob:
        write_state(get_status_path(self._directory, shard), ShardStatus())
        arguments = ("suite", self._suite.path.absolute(), "-o", self._directory, "--shard", "{}/{}".format(*shard))
        command = (sys.executable, "-m", "gym_host", *map(str, arguments))
        return ShardJob(shard[0], command, get_shard_directory(self._directory, shard) / "output.log")

    async def _run_jobs(self, jobs: Sequence[ShardJob]) -> None:
        async with asyncio.TaskGroup() as resubmissions, aclosing(self._executor.run(jobs)) as ended_jobs:
            unreported = set(jobs)
            with wrap_plugin_errors("the executor failed"):
                async for job in ended_jobs:
                    unreported.remove(job)
                    if self._record_exit(job):
                        resubmissions.create_task(self._run_jobs([job]))
            if unreported:
                raise ConfigurationError(f"the executor returned before {len(unreported)} of its jobs had ended.")

    def _record_exit(self, job: ShardJob) -> bool:
        """Return whether to resubmit `job`."""
        shard = self._shards[job.index]
        label = "shard {}/{}".format(*shard)
        if (status := self._read_status(shard)).is_finished:
            self._errors |= {name: f"in {label}, {message}" for name, message in status.errors}
            return False
        paths = find_rollouts_files(get_shard_directory(self._directory, shard), "*/*")
        if (written_bytes := sum(path.stat().st_size for path in paths)) > self._written_bytes[job.index]:
            self._written_bytes[job.index], self._attempts_without_progress[job.index] = written_bytes, 0
        else:
            self._attempts_without_progress[job.index] += 1
        if self._attempts_without_progress[job.index] < _MAX_ATTEMPTS_WITHOUT_PROGRESS:
            print_notice(f"{label} ended early, so it is submitted again; its log is {job.log_path}.")
            return True
        message = f"{label} ended {_MAX_ATTEMPTS_WITHOUT_PROGRESS} times without a new rollout; see {job.log_path}."
        self._errors = {run.name: message for run in self._suite.runs} | self._errors
        return False

    def _read_status(self, shard: tuple[int, int]) -> ShardStatus:
        return read_state(get_status_path(self._directory, shard), ShardStatus)

    async def _poll_progress(self, set_progress: SetProgress) -> None:
        while True:
            statuses = await asyncio.to_thread(lambda: [*map(self._read_status, self._shards)])
            fraction = sum(status.fraction for status in statuses) / len(statuses)
            set_progress(
                fraction, f"{sum(status.is_finished for status in statuses)} of {len(statuses)} shards finished"
            )
            await asyncio.sleep(_POLL_SECONDS)
