"""The entry point of an `eval` worker process, which runs the episodes that its parent requests."""

import asyncio
import contextlib
import logging
import os
import pickle
import sys
import tempfile
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from gym_host import paths
from gym_host.concurrency import activity, process
from gym_host.concurrency.logs import EpisodeFormatter
from gym_host.concurrency.timeouts import cancel_on_event
from gym_host.episodes.outcomes import Outcome
from gym_host.episodes.tasks import EpisodeId
from gym_host.errors import ConfigurationError
from gym_host.runtime.runtime import Setup
from gym_host.serialization import encode
from gym_host.workers.channel import Channel
from gym_host_checkpoints.rollout_journal import JournalTarget
from gym_host_eval.rollouts.provenance import SOURCE_KEYS
from gym_host_eval.rollouts.setup_changes import describe_changes
from gym_host_eval.runner.sources import LocalSource, open_local_source
from gym_host_eval.statistics.summary import GradedRollouts

_RECORD_FIELDS = ("name", "levelno", "levelname", "pathname", "lineno", "created", "msecs", "is_in_result", "is_note")


class _WorkerService:
    """The parent calls the public methods. Rows and outcomes travel as JSON, which no plugin's class can break."""

    def __init__(self) -> None:
        self.source: LocalSource
        self.stopping = asyncio.Event()

    def stop(self) -> bool:
        self.stopping.set()
        return True

    def describe(self) -> tuple[dict[str, Any], bytes]:
        """Return each environment's `EnvironmentInfo`, and the rows of its tasks."""
        info = {
            name: replace(environment_info, task_ids=dict.fromkeys(environment_info.task_ids))
            for name, environment_info in self.source.info.items()
        }
        rows = {
            name: {id: self.source.get_row(name, id) for id in environment_info.task_ids}
            for name, environment_info in info.items()
        }
        return info, encode(rows)

    async def is_same_task(self, environment: str, task_id: str, row: dict[str, Any]) -> bool:
        return await self.source.is_same_task(environment, task_id, row)

    async def play(
        self, environment: str, task_id: str, index: int, rollout_id: str, attempt: int, journal: JournalTarget | None
    ) -> bytes | Path | Outcome:
        """A large outcome goes through a file, which the parent deletes, so that neither process holds it twice."""
        episode_id = EpisodeId(rollout_id=rollout_id, attempt=attempt)
        outcome = await self.source.play(environment, task_id, index, episode_id, journal)
        if outcome.streamed_size:
            try:
                return _write_outcome(outcome)
            except OSError:  # TMPDIR is full or read-only, so the channel carries it
                return outcome
        return b"".join(outcome.iter_json())

    async def compute_metrics(self, graded: GradedRollouts) -> dict[str, Any]:
        return await self.source.compute_metrics(graded.environment, graded)

    async def notify_finished(self, summary: dict[str, Any]) -> bool:
        await self.source.notify_finished(summary)
        return True


def _write_outcome(outcome: Outcome) -> Path:
    descriptor, name = tempfile.mkstemp(prefix=paths.temporary_prefix)
    try:
        with os.fdopen(descriptor, "wb") as file:
            pickle.dump(outcome, file)
    except BaseException:
        Path(name).unlink(missing_ok=True)
        raise
    return Path(name)


def _check_sources(source: LocalSource, expected_setups: dict[str, dict[str, Any]]) -> None:
    """Raise `ConfigurationError` if this worker imported other code than the rollouts will record."""
    for name, info in source.info.items():
        sources = {key: value for key, value in info.setup.items() if key in SOURCE_KEYS}
        if changes := describe_changes(expected_setups.get(name, {}), sources):
            raise ConfigurationError(
                f"a worker cannot be replaced, since {' and '.join(changes)} during the run. "
                "Undo the edit and resume, or resume with --allow-changes."
            )


async def play_episodes(setup: Setup, expected_setups: dict[str, dict[str, Any]], channel: Channel) -> int:
    sys.stdout = sys.stderr
    logging.getLogger().handlers = [_ParentLogHandler(channel)]
    process.on_stop_signal(lambda: None)  # a service manager may signal every process, and the parent decides
    activity.track_all_tasks()
    service = _WorkerService()
    channel.listen_in_background(service).add_done_callback(lambda _: service.stop())
    async with contextlib.AsyncExitStack() as stack:
        async with cancel_on_event(service.stopping):
            service.source = await stack.enter_async_context(open_local_source(setup))
            _check_sources(service.source, expected_setups)
            scheduler = service.source.runtime.pool.scheduler
            scheduler.monitor.set_hard_timeout(2 * setup.limits.stall_timeout + 60)  # should the parent be gone
            scheduler.max_spinning, scheduler.on_too_many_stuck = 1, lambda: channel.notify("retire")
            channel.notify("ready")
        await service.stopping.wait()
    await channel.call("closed")  # so that the last log lines arrive
    return 0


class _ParentLogHandler(logging.Handler):
    """Forwards records to the parent, which owns the progress bar and suppresses duplicates."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self.setFormatter(EpisodeFormatter())
        self._channel, self._loop = channel, asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = {"msg": self.format(record), **{key: getattr(record, key, None) for key in _RECORD_FIELDS}}
            if self._channel.is_closed or self._loop.is_closed():
                print(fields["msg"], file=sys.stderr)
            elif threading.current_thread() is threading.main_thread():  # immediately, since the loop may block
                self._channel.notify("log", fields)
            else:
                self._loop.call_soon_threadsafe(self._channel.notify, "log", fields)
        except Exception:
            self.handleError(record)
