"""Runs the rollouts that a file lacks, with bounded concurrency and retries, and writes each as it ends."""

import asyncio
import itertools
import logging
import os
from collections import deque
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic
from typing import Any, BinaryIO, NoReturn

from gym_host.episodes.outcomes import Outcome, build_rollout
from gym_host.episodes.tasks import EpisodeId
from gym_host.errors import ConfigurationError
from gym_host.failures import read_failure
from gym_host.http_client.retries import Retries
from gym_host_checkpoints.rollout_journal import JournalTarget
from gym_host_eval.rollouts.attachments import store_attachments
from gym_host_eval.rollouts.attempts import OUTAGE_POLL_SECONDS, has_agent_acted, is_lost_attempt
from gym_host_eval.rollouts.keys import RolloutKey
from gym_host_eval.rollouts.reader import Rollout
from gym_host_eval.rollouts.writer import append, wrap_write_errors
from gym_host_eval.runner.broken_tools import BrokenToolDetector
from gym_host_eval.runner.circuit_breaker import RecentFailures, get_failure_signature
from gym_host_eval.runner.journals import JournalDirectory, has_diverged
from gym_host_eval.runner.plan import RolloutPlan
from gym_host_eval.runner.resume import AttemptCounts, ResumeState
from gym_host_eval.runner.sources import EnvironmentInfo

log = logging.getLogger(__name__)

_MAX_TASK_ID_LENGTH = 900
_OUTAGE_STREAK_LENGTH = 8
"""This many consecutive rollouts with the same failure indicate an outage."""
_ADVICE_BY_KIND = {
    "model_unreachable": "; check that the model's server is up, and its address (--model-url)",
    "no_agent": "; with --url, these are options of the host",
    "host_unreachable": "; check that the host is up",
}


class Runner:
    """`run` raises `ConfigurationError` for a failure that affects every episode, such as a wrong `--model-url`."""

    def __init__(
        self,
        plan: RolloutPlan,
        state: ResumeState,
        file: BinaryIO,
        path: Path,
        outage_timeout: float,
        journals: JournalDirectory | None,
    ) -> None:
        self._plan = plan
        self._outage_timeout = outage_timeout
        self._options = plan.options
        self._state = state
        self._file = file
        self._path = path
        self._journals = journals
        self._result_count = 0
        self._start_indexes = itertools.count()
        self._recent_failures = RecentFailures()
        self._broken_tools = BrokenToolDetector(state.summary, plan.options.max_refusals)
        self._requeued: deque[RolloutKey] = deque()
        """Rollouts that exhausted their retries during what was later identified as an outage."""
        self._outage_started_at: float | None = None
        self._abort_failures: list[tuple[dict[str, Any], bool]] = []
        """Each failure that aborted the run, and whether it is known that no agent caused it."""

    async def run(self, on_rollout: Callable[[Rollout], None]) -> None:
        state, plan = self._state, self._plan
        missing = (key for key in plan if key not in state.finished and key not in state.abandoned)
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(self._options.concurrency, len(plan) - state.planned_count)):
                    workers.create_task(self._run_worker(missing, on_rollout))
        except* ConfigurationError as errors:
            raise errors.exceptions[0] from None
        finally:
            for failure, is_general in self._abort_failures:  # after others have failed or been cancelled
                state.excused_offsets |= self._recent_failures.find_excused_offsets(failure, is_general=is_general)
            state.excused_offsets |= self._broken_tools.get_affected_offsets()
        with wrap_write_errors(self._path):
            os.fsync(self._file.fileno())

    async def _run_worker(self, missing: Iterator[RolloutKey], on_rollout: Callable[[Rollout], None]) -> None:
        for key in missing:
            on_rollout(await self._run_rollout(key))
            while self._requeued:
                await self._run_rollout(self._requeued.popleft())

    async def _run_rollout(self, key: RolloutKey) -> Rollout:
        """Run a rollout until it is graded or has exhausted its retries."""
        start_index, environment_index = next(self._start_indexes), self._broken_tools.allocate_index(key.environment)
        while True:
            rollout, offset, is_task_specific = await self._play_with_retries(key, start_index)
            self._broken_tools.add_rollout(rollout, environment_index, offset)
            if "failure" not in rollout or not self._is_general_outage(rollout, start_index, is_task_specific):
                # Any other failure may be the start of an outage, after which its episode continues.
                if self._journals and (is_task_specific or not read_failure(rollout["failure"]).is_retryable):
                    self._journals.remove(key)
                return rollout
            await self._wait_for_recovery(rollout)

    async def _play_with_retries(self, key: RolloutKey, start_index: int) -> tuple[Rollout, int, bool]:
        """Return the last attempt, its offset in the file, and whether its failure is known to be task-specific."""
        known_signature = self._state.known_failures.get(key)
        initial_result_count, retries = None, Retries(self._options.retries)
        while True:
            started = monotonic()
            rollout, outcome = await self._run_attempt(key)
            if "failure" not in rollout:
                offset = self._write_rollout(key, rollout, outcome)
                self._result_count, self._outage_started_at = self._result_count + 1, None
                self._recent_failures.discard_before(started)
                return rollout, offset, True
            failure = read_failure(rollout["failure"])
            initial_result_count = self._result_count if initial_result_count is None else initial_result_count
            is_last = not (retries.allow() and failure.is_retryable)
            has_agent_begun = rollout["run"]["agent_began"]
            # A failure that this task also had in an earlier run is task-specific.
            is_known = has_agent_begun and known_signature == get_failure_signature(rollout["failure"])
            if is_last or is_lost_attempt(rollout):  # immediately, so that a crash cannot lose it
                offset = self._write_rollout(key, rollout, outcome)
                self._recent_failures.add(key, rollout, offset, start_index if is_last else None)
            self._abort_on_fatal_failure(
                rollout, is_last, may_be_task_specific=is_known or (has_agent_begun and failure.is_unreachable)
            )
            if is_last:
                return (
                    rollout,
                    offset,
                    is_known or (failure.may_affect_all and self._result_count != initial_result_count),
                )
            await retries.wait()

    def _abort_on_fatal_failure(self, rollout: Rollout, is_last: bool, *, may_be_task_specific: bool) -> None:
        failure = read_failure(rollout["failure"])
        if failure.is_fatal:
            # A key that has worked is retried, since a server may briefly reject a valid one.
            if is_last or not self._result_count or not failure.may_be_transient_auth_error:
                self._abort(rollout)
        elif failure.may_affect_all and not self._result_count and not may_be_task_specific:
            self._abort(rollout)

    def _is_general_outage(self, rollout: Rollout, start_index: int, is_task_specific: bool) -> bool:
        """Return whether to wait and retry after the retries are exhausted. Aborts if every task would fail."""
        options, failure = self._options, read_failure(rollout["failure"])
        can_wait = bool(self._result_count and options.retries and self._outage_timeout)
        if is_task_specific:
            return False
        if failure.may_affect_all:
            if not failure.is_unreachable and has_agent_acted(rollout) and not self._is_streak(start_index):
                return False
            if not (can_wait and failure.is_unreachable):
                self._abort(rollout)
        elif not failure.is_unexplained_model_error:
            return False
        elif failure.terminal or not self._result_count:
            if len(self._recent_failures.find_streak(start_index, options.max_refusals)) < options.max_refusals:
                return False
            advice = "; if those tasks themselves are at fault, raise --max-refusals"
            prefix = f"{options.max_refusals} rollouts in a row met the same error, so "
            self._abort(rollout, prefix, advice, is_general=failure.terminal)
        elif not can_wait or (self._outage_started_at is None and not self._is_streak(start_index)):
            return False
        self._requeued += self._recent_failures.pop_matching(start_index)
        return True

    def _is_streak(self, start_index: int) -> bool:
        return len(self._recent_failures.find_streak(start_index, _OUTAGE_STREAK_LENGTH)) == _OUTAGE_STREAK_LENGTH

    async def _wait_for_recovery(self, rollout: Rollout) -> None:
        limit, failure = self._outage_timeout, rollout["failure"]
        if self._outage_started_at is None:
            self._outage_started_at = monotonic()
            log.warning(
                "A server is down, so the run is waiting for it, up to %g s: %s", limit, failure["failure_reason"]
            )
        elif monotonic() - self._outage_started_at > limit:
            self._abort(rollout, f"no rollout has been graded for {limit:g} s (--outage-timeout), so ")
        await asyncio.sleep(min(OUTAGE_POLL_SECONDS, limit))

    def _abort(self, rollout: Rollout, prefix: str = "", advice: str = "", *, is_general: bool = False) -> NoReturn:
        """Abort the run. Unless the agent may be the cause, attempts with this failure are removed from the file."""
        failure = read_failure(rollout["failure"])
        is_general = is_general or failure.is_fatal or not has_agent_acted(rollout)
        self._abort_failures.append((rollout["failure"], is_general))
        advice = advice or _ADVICE_BY_KIND.get(failure.failure_kind or "", "")
        raise ConfigurationError(f"{prefix}the run stopped: {failure.failure_reason.rstrip('.')}{advice}.")

    async def _run_attempt(self, key: RolloutKey) -> tuple[Rollout, Outcome]:
        """Run one attempt, and return its line and its outcome. An interrupted attempt is continued if possible."""
        attempts = self._state.attempts.get(key, AttemptCounts())
        if self._journals is None:
            rollout, outcome = await self._play(key, attempts, None)
        else:
            rollout, outcome = await self._play_journaled(key, attempts, self._journals)
        if outcome.result is None:
            self._state.attempts[key] = AttemptCounts.from_failure(rollout)
        return rollout, outcome

    async def _play_journaled(
        self, key: RolloutKey, attempts: AttemptCounts, journals: JournalDirectory
    ) -> tuple[Rollout, Outcome]:
        journal, journal_attempts = journals.open_attempt(key, attempts)
        rollout, outcome = await self._play(key, journal_attempts, journal)
        if not has_diverged(outcome):
            return rollout, outcome
        log.info("A rollout of the task %r starts again: %s", key.task_id, rollout["failure"]["failure_reason"])
        journals.remove(key)
        return await self._play(key, attempts, journals.open_attempt(key, attempts)[0])

    async def _play(
        self, key: RolloutKey, attempts: AttemptCounts, journal: JournalTarget | None
    ) -> tuple[Rollout, Outcome]:
        source = self._plan.source
        episode_id = EpisodeId(
            rollout_id=f"{key.task_id[:_MAX_TASK_ID_LENGTH]}-{key.rollout_index}", attempt=attempts.made
        )
        started_at, started = datetime.now(UTC), monotonic()
        outcome = await source.play(*key, episode_id, journal)
        info = source.info[key.environment]
        duration_ms = round((monotonic() - started) * 1000, 3)
        run = {
            "setup": info.setup,
            "episode_id": episode_id.model_dump(),
            "started_at": started_at.isoformat(timespec="milliseconds"),
            "duration_ms": duration_ms,
            "lost_attempts": attempts.lost,
            **({"lowest_reward": info.lowest_reward} if info.lowest_reward else {}),
            **({"task_digest": digest} if (digest := await _get_task_digest(info, key.task_id)) else {}),
            **({"agent_began": outcome.partial is not None} if outcome.result is None else {}),
        }
        row = {**source.get_row(key.environment, key.task_id), "task_id": key.task_id}
        rollout = {**build_rollout(key.environment, row, key.rollout_index, outcome), "run": run}
        return rollout, outcome

    def _write_rollout(self, key: RolloutKey, rollout: Rollout, outcome: Outcome) -> int:
        with wrap_write_errors(self._path):
            rollout = store_attachments(self._path, rollout)
            offset = os.lseek(self._file.fileno(), 0, os.SEEK_END)
            for chunk in outcome.to_document(rollout).iter_json(suffix=b"\n"):
                append(self._file, chunk)
        self._state.add(key, rollout)
        return offset


async def _get_task_digest(info: EnvironmentInfo, task_id: str) -> str | None:
    """Return the digest of the task's files at the end of an attempt, since they may be edited during the run."""
    if (files := info.task_files.get(task_id)) is None:
        return info.task_digests.get(task_id)
    previous_digest = files.digest
    if (digest := await asyncio.to_thread(files.refresh_digest)) != previous_digest:
        log.warning(
            "The files of the task %r have changed during the run, so its rollouts may differ in grading.", task_id
        )
    return digest
