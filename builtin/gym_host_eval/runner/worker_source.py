"""Runs an evaluation's episodes in worker processes, so that no plugin can crash or hang the run."""

import asyncio
import contextlib
import functools
import json
import logging
import pickle
import signal
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from gym_host.concurrency.activity import hash_label
from gym_host.concurrency.waiting import Signal
from gym_host.episodes.lifecycle import format_episode_label
from gym_host.episodes.outcomes import Outcome, build_failure_outcome
from gym_host.episodes.pool import get_shutdown_timeout
from gym_host.episodes.tasks import EpisodeId
from gym_host.errors import ConfigurationError, describe
from gym_host.runtime.runtime import Setup
from gym_host.workers.child import WorkerProcess
from gym_host.workers.exit_status import WorkerExit
from gym_host_checkpoints.rollout_journal import JournalTarget
from gym_host_eval.runner.crashes import CrashHistory
from gym_host_eval.runner.journals import has_diverged, may_continue
from gym_host_eval.runner.plan import EvalOptions
from gym_host_eval.runner.sources import EnvironmentInfo
from gym_host_eval.runner.worker import play_episodes
from gym_host_eval.statistics.summary import GradedRollouts

log = logging.getLogger(__name__)

_STOP_ACK_TIMEOUT = 2
_EXIT_TIMEOUT = 5


class _Worker(WorkerProcess):
    is_ready = is_retiring = is_reserved = was_killed = False
    pending_requests = 0
    ending: WorkerExit | None = None

    def ready(self) -> None:
        self.is_ready = True
        self.notify_change()

    def retire(self) -> None:
        log.warning("Worker %d has threads that are stuck, and is replaced when its episodes have ended.", self.slot)
        self.is_retiring = True
        self.stop_if_retired()

    def stop_if_retired(self) -> None:
        if self.is_retiring and not self.pending_requests:
            self.stop()

    def stop(self) -> asyncio.Future[Any]:
        """Request a stop. The future completes when the worker acknowledges it."""
        self._kill_after(get_shutdown_timeout(self._limits))
        return self.channel.call("stop")

    def log(self, fields: dict[str, Any]) -> None:
        logging.getLogger().handle(logging.makeLogRecord(fields))

    def closed(self) -> None:
        self._kill_after(_EXIT_TIMEOUT)

    def _kill_after(self, seconds: float) -> None:
        """Kill the worker unless it exits within `seconds`. A plugin's blocked thread would prevent that."""

        def kill() -> None:
            if self.process.returncode is None:
                log.warning("Worker %d has not exited within %g s, so it is killed.", self.slot, seconds)
                self.was_killed = True
                self.signal_group(signal.SIGKILL)

        asyncio.get_running_loop().call_later(seconds, kill)


def _decode_outcome(response: bytes | Path | Outcome) -> Outcome:
    if isinstance(response, Outcome):
        return response
    if isinstance(response, bytes):
        return Outcome(**json.loads(response))
    with response.open("rb") as file:
        response.unlink()
        outcome: Outcome = pickle.load(file)
    return outcome


class WorkerSource:
    def __init__(self, setup: Setup, options: EvalOptions) -> None:
        self.info: dict[str, EnvironmentInfo] = {}
        self._setup = setup
        self._options = options
        self._rows: dict[str, dict[str, dict[str, Any]]] = {}
        self._workers: dict[int, _Worker] = {}
        self._changed = Signal()
        self._crashes = CrashHistory()
        self._fatal_error: str | None = None
        self._is_stopping = False

    @contextlib.asynccontextmanager
    async def start(self) -> AsyncIterator[None]:
        """Raises `ConfigurationError` if the workers cannot start."""
        supervisors = [asyncio.create_task(self._supervise_slot(slot)) for slot in range(self._options.eval_workers)]
        for supervisor in supervisors:
            supervisor.add_done_callback(self._report_supervisor_error)
        try:
            self.info, rows = await self._call_worker("describe")
            self._rows = json.loads(rows)
            yield
        finally:
            self._is_stopping = True
            try:
                await asyncio.gather(*map(self._stop_worker, self._workers.values()))
                await asyncio.wait(supervisors)
            finally:
                for supervisor in supervisors:
                    supervisor.cancel()
                await asyncio.wait(supervisors)

    def get_row(self, environment: str, task_id: str) -> dict[str, Any]:
        return self._rows[environment][task_id]

    async def is_same_task(self, environment: str, task_id: str, row: dict[str, Any]) -> bool:
        return row == self._rows[environment].get(task_id) or await self._call_worker(
            "is_same_task", environment, task_id, row
        )

    async def compute_metrics(self, environment: str, graded: GradedRollouts) -> dict[str, Any]:
        try:
            return dict(await self._call_worker("compute_metrics", graded))
        except ConfigurationError as error:
            log.error("The summary lacks the metrics of %s: %s", environment, error)
            return {}

    async def notify_finished(self, summary: dict[str, Any]) -> None:
        try:
            await self._call_worker("notify_finished", summary)
        except ConfigurationError as error:
            log.error("gym_evaluation_finished did not complete: %s", error)

    async def play(
        self, environment: str, task_id: str, index: int, episode_id: EpisodeId, journal: JournalTarget | None = None
    ) -> Outcome:
        """Run one episode. After a crash, it is the same attempt if another episode caused that, or if it continues."""
        key = hash_label(format_episode_label(episode_id, environment))
        arguments = (environment, task_id, index, episode_id.rollout_id, episode_id.attempt, journal)
        crash_error = None
        while True:
            worker, response = await self._request("play", arguments, exclusive=self._crashes.is_suspect(key))
            if (ending := worker.ending) is None or response is not None:
                self._crashes.forget(key)
                outcome = _decode_outcome(response)
                return (
                    build_failure_outcome(crash_error, "agent", {})
                    if crash_error and has_diverged(outcome)
                    else outcome
                )
            if (error := self._crashes.record_loss(key, ending)) is not None:
                if error.terminal or not (journal and may_continue(journal, self.info[environment])):
                    return build_failure_outcome(error, "agent", {})
                crash_error = error

    async def _call_worker(self, method: str, *arguments: Any) -> Any:
        worker, response = await self._request(method, arguments)
        if response is None and worker.ending and worker.ending.may_be_external:
            worker, response = await self._request(method, arguments)
        if response is None:
            raise ConfigurationError(f"worker {worker.slot} {worker.ending}.")
        return response

    async def _request(
        self, method: str, arguments: tuple[Any, ...], *, exclusive: bool = False
    ) -> tuple[_Worker, Any]:
        """Call `method` on a worker. The response is `None` if the worker has exited."""
        worker = await self._acquire_worker(exclusive)
        worker.pending_requests += 1
        if (response := await worker.channel.call(method, *arguments)) is None:
            while worker.ending is None:
                if self._fatal_error is not None:
                    raise ConfigurationError(self._fatal_error)
                await self._changed.wait()
        else:
            worker.pending_requests -= 1
            worker.stop_if_retired()
            if worker.is_reserved:
                worker.is_reserved = not exclusive
                self._changed.fire()
        return worker, response

    async def _acquire_worker(self, exclusive: bool) -> _Worker:
        while self._fatal_error is None:
            ready = (
                candidate for candidate in self._workers.values() if candidate.is_ready and candidate.is_responsive
            )
            free = [
                candidate
                for candidate in ready
                if not (candidate.is_retiring or candidate.is_reserved or candidate.channel.is_closed)
            ]
            if not free:
                await self._changed.wait()
                continue
            worker = min(free, key=lambda candidate: candidate.pending_requests)
            worker.is_reserved = exclusive
            while exclusive and worker.pending_requests and worker.ending is None:
                await self._changed.wait()
            if not exclusive or not (worker.ending or worker.is_retiring):
                return worker
        raise ConfigurationError(self._fatal_error)

    async def _supervise_slot(self, slot: int) -> None:
        may_restart = True
        while not self._is_stopping and self._fatal_error is None:
            setup = replace(self._setup, log_resolved_settings=slot == 0 and not self.info)
            expected_setups = {name: info.setup for name, info in self.info.items() if not self._options.allow_changes}
            work = functools.partial(play_episodes, setup, expected_setups)
            worker = _Worker(slot, self._setup.limits, self._changed.fire)
            try:
                await worker.start(work, stdout=2)
            except OSError as error:
                self._fatal_error = f"a worker cannot be started: {error.strerror}."
                break
            self._workers[slot] = worker
            if self._is_stopping:
                worker.stop()
            ending = worker.ending = await worker.watch()
            del self._workers[slot]
            if not worker.is_ready and not (may_restart and ending.may_be_external):
                self._fatal_error = worker.startup_error or f"a worker {ending} while it was starting."
            elif ending.status and not (self._is_stopping or worker.was_killed):
                log.warning("Worker %d %s. Starting a replacement.\n%s", slot, ending, ending.stacks)
            may_restart = worker.is_ready
            self._changed.fire()
        self._changed.fire()

    def _report_supervisor_error(self, supervisor: asyncio.Task[None]) -> None:
        """Otherwise requests would wait forever for the worker that `supervisor` no longer replaces."""
        if not supervisor.cancelled() and (error := supervisor.exception()):
            log.error("A worker cannot be supervised.", exc_info=error)
            self._fatal_error = f"a worker cannot be supervised: {describe(error)}."
            self._changed.fire()

    async def _stop_worker(self, worker: _Worker) -> None:
        """Let `worker` run its cleanups, or kill it if it does not acknowledge the stop request."""
        acknowledgement = worker.stop()
        if (worker.pending_requests or not worker.is_ready) and not (
            await asyncio.wait([acknowledgement], timeout=_STOP_ACK_TIMEOUT)
        )[0]:
            worker.signal_group(signal.SIGKILL)
