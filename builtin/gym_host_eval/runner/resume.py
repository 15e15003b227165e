"""Resumes a rollouts file: checks that it belongs to this run, and compacts it to one line per rollout."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from gym_host.errors import ConfigurationError
from gym_host.failures import read_failure
from gym_host.runtime.client import Client
from gym_host_eval.rollouts.attachments import get_attachment_directories, remove_directories
from gym_host_eval.rollouts.attempts import is_lost_attempt
from gym_host_eval.rollouts.keys import KeySet, RolloutKey, get_rollout_key
from gym_host_eval.rollouts.migrations import count_lost_attempts, get_attempt_number
from gym_host_eval.rollouts.reader import Line, Rollout, find_replaced_failures, read_lines
from gym_host_eval.rollouts.runs import get_setup, get_task_digest
from gym_host_eval.rollouts.setup_changes import describe_changes, suggest_flags
from gym_host_eval.rollouts.writer import append, open_locked, replace_atomically, wrap_write_errors
from gym_host_eval.runner.circuit_breaker import get_failure_signature
from gym_host_eval.runner.plan import RolloutPlan
from gym_host_eval.statistics.options import SummaryOptions
from gym_host_eval.statistics.summary import Summary

log = logging.getLogger(__name__)


class AttemptCounts(NamedTuple):
    """The number of attempts of one rollout so far."""

    made: int = 0
    lost: int = 0

    @classmethod
    def from_failure(cls, failed: Rollout) -> Self:
        return cls(get_attempt_number(failed) + 1, count_lost_attempts(failed) + is_lost_attempt(failed))


@dataclass
class ResumeState:
    """The contents of a rollouts file. A failure's line stays until a later line of its rollout replaces it."""

    summary: Summary
    finished: KeySet = field(default_factory=KeySet)
    seen: KeySet = field(default_factory=KeySet)
    abandoned: set[RolloutKey] = field(default_factory=set)
    """Failures that this run does not retry."""
    attempts: dict[RolloutKey, AttemptCounts] = field(default_factory=dict)
    known_failures: dict[RolloutKey, str] = field(default_factory=dict)
    """The signature of the earlier run's failure, for each rollout that is retried."""
    excused_offsets: set[int] = field(default_factory=set)
    """The offsets of lines to remove, failed or graded, since the operator's error decided their outcome."""
    planned_count: int = 0
    unplanned_count: int = 0
    """Rollouts of tasks or repeats that this run does not ask for. They stay in the file."""
    is_compact: bool = True

    def add(self, key: RolloutKey, rollout: Rollout) -> None:
        self.is_compact = self.is_compact and key not in self.seen
        self.seen.add(key)
        if key in self.finished:
            return
        self.summary.add(rollout)
        if "failure" not in rollout:
            self.finished.add(key)
            self.attempts.pop(key, None)


@asynccontextmanager
async def open_for_resume(
    path: Path, plan: RolloutPlan, summary_options: SummaryOptions
) -> AsyncIterator[tuple[BinaryIO, ResumeState]]:
    """Yield the locked file, ready for appending, and its state. A rejected file is unchanged."""
    while True:
        with open_locked(path) as file:
            with wrap_write_errors(path):
                state = await _load_state(file, path, plan, summary_options)
                if not state.is_compact:
                    _compact_file(file, path, state.excused_offsets)
                    continue
            try:
                yield file, state
            finally:
                if state.excused_offsets or not state.is_compact:
                    with wrap_write_errors(path):
                        _compact_file(file, path, state.excused_offsets)
            return


async def _load_state(file: BinaryIO, path: Path, plan: RolloutPlan, summary_options: SummaryOptions) -> ResumeState:
    lowest = {name: info.lowest_reward for name, info in plan.source.info.items()}
    state = ResumeState(Summary(lowest=lowest, options=summary_options))
    line = None
    for line in read_lines(file, path):
        if (rollout := line.rollout) is None:
            state.is_compact = state.is_compact and _is_interrupted_write(line)
            continue
        key, has_failed = get_rollout_key(rollout), "failure" in rollout
        change = await _describe_change(rollout, plan) if has_failed or not plan.options.allow_changes else None
        if change and not has_failed:
            raise ConfigurationError(
                f"{path} is from another run: {change} (line {line.number}); {_suggest_resume(rollout, plan)}"
                "give another -o FILE, or --allow-changes to mix the two."
            )
        state.add(key, rollout)
        is_retried = has_failed and (
            plan.options.retry_failed or change or read_failure(rollout["failure"]).is_retryable
        )
        if is_retried and key in plan:
            if not change or plan.options.allow_changes:  # otherwise they belong to another run
                state.attempts[key] = AttemptCounts.from_failure(rollout)
                state.known_failures[key] = get_failure_signature(rollout["failure"])
            continue
        if has_failed:
            state.abandoned.add(key)
        state.planned_count += key in plan
        state.unplanned_count += key not in plan
    if line is not None and state.is_compact and not line.data.endswith(b"\n"):
        if line.rollout is None:
            file.truncate(line.offset)
        else:
            append(file, b"\n")
    return state


def _compact_file(file: BinaryIO, path: Path, excused_offsets: set[int]) -> None:
    """Drop the failures that were replaced or excused, and move truncated and repeated lines to another file."""
    skipped_path = path.with_name(f"{path.name}.skipped")
    kept, moved_count, unused_directories = KeySet(), 0, set[Path]()
    file.seek(0, os.SEEK_END)  # discards the read buffer, which lacks the appended lines
    file.seek(0)
    dropped_offsets = excused_offsets | find_replaced_failures(file, path, excused_offsets)[0]
    with replace_atomically(path) as new_file:
        for line in read_lines(file, path):
            rollout, data = line.rollout, line.data.removesuffix(b"\n") + b"\n"
            if rollout is None and _is_interrupted_write(line):
                continue
            if line.offset in dropped_offsets or (
                rollout and "failure" in rollout and get_rollout_key(rollout) in kept
            ):
                unused_directories |= get_attachment_directories(path, rollout or {})
                continue
            if rollout is None or get_rollout_key(rollout) in kept:
                moved_count += 1
                with skipped_path.open("ab") as skipped:
                    skipped.write(data)
            else:
                kept.add(get_rollout_key(rollout))
                new_file.write(data)
    remove_directories(unused_directories)
    if moved_count:
        log.warning("Truncated or repeated lines of %s were moved to %s: %d in all.", path, skipped_path, moved_count)


def _is_interrupted_write(truncated: Line) -> bool:
    """Return whether a crash truncated the line. Any other truncated line may be an editing error, so it is kept."""
    return not truncated.data.endswith(b"\n")


async def _describe_change(rollout: Rollout, plan: RolloutPlan) -> str | None:
    environment, task_id, _ = get_rollout_key(rollout)
    if (info := plan.source.info.get(environment)) is None:
        return f"it holds rollouts of the environment {environment!r}"
    if changed := describe_changes(get_setup(rollout), info.setup):
        return ", ".join(changed)
    recorded, current = get_task_digest(rollout), info.task_digests.get(task_id)
    if recorded and current and recorded != current:
        return f"the files of the task {task_id!r} have changed"
    if task_id not in info.task_ids or await plan.source.is_same_task(environment, task_id, rollout["task"]):
        return None
    return f"the task {task_id!r} has changed"


def _suggest_resume(rollout: Rollout, plan: RolloutPlan) -> str:
    """Return the advice that names the flags of `rollout`'s run, or an empty string if flags cannot restore it."""
    setups = {name: info.setup for name, info in plan.source.info.items()}
    if rollout["environment"] not in setups:
        return ""
    flags = suggest_flags(get_setup(rollout), rollout["environment"], setups)
    action = "start the host" if isinstance(plan.source, Client) else "run it"
    return f"to continue that run, {action} {flags}. Otherwise " if flags else ""
