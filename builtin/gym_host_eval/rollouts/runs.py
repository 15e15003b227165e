"""Reads one or several rollouts files, such as shards, as one run with one setup and no duplicate rollouts."""

import logging
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gym_host.errors import ConfigurationError
from gym_host.paths import expand_path
from gym_host_eval.rollouts.attempts import is_lost_attempt
from gym_host_eval.rollouts.keys import FailureTracker, RolloutKey, get_rollout_key
from gym_host_eval.rollouts.migrations import count_lost_attempts
from gym_host_eval.rollouts.provenance import diff_setups, format_value
from gym_host_eval.rollouts.reader import (
    Rollout,
    open_rollouts,
    parse_rollout,
    read_lines,
    warn_truncated,
    wrap_read_errors,
)
from gym_host_eval.rollouts.task_content import TaskContent

log = logging.getLogger(__name__)

_FAILURE_BUFFER_BYTES = 1 << 20


class _Location(NamedTuple):
    path: Path
    line: int

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}"


def read_run(files: Iterable[str | os.PathLike[str]], *, allow_changes: bool = False) -> Iterator[Rollout]:
    """Yield the finished rollouts in file order, and then the unreplaced failures.

    Raises `ConfigurationError`, possibly after yielding rollouts, if there are none, if one is duplicated or, unless
    `allow_changes`, if an environment has two setups or a task id has two contents.
    """
    paths = [expand_path(file) for file in files]
    _check_distinct(paths)
    lost_attempts = _LostAttempts(paths if len(paths) > 1 else [])
    checker = ConsistencyChecker()
    finished: dict[RolloutKey, _Location] = {}
    failures = FailureTracker[tuple[str, _Location, int]]()
    with tempfile.SpooledTemporaryFile(_FAILURE_BUFFER_BYTES) as failure_buffer:  # a failure has a transcript too
        for location, data, rollout in _iter_lines(paths):
            key = get_rollout_key(rollout)
            if "failure" in rollout:
                if key not in finished:
                    failures.add_line(key, (key.environment, location, failure_buffer.tell()))
                    failure_buffer.write(data.rstrip(b"\n") + b"\n")
                continue
            if not allow_changes:
                checker.check(rollout, location)
            if (first := finished.setdefault(key, location)) is not location:
                raise ConfigurationError(_describe_duplicate(key, first, location))
            failures.add_line(key, None)
            yield lost_attempts.apply_count(rollout, location)
        if not finished and not failures.unreplaced:
            raise ConfigurationError(f"there are no rollouts in {' or '.join(map(str, paths))}.")
        # `eval` keeps an earlier setup's failures, so check one only if its file has no finished rollout.
        latest = {(location.path, name): key for key, (name, location, _) in failures.unreplaced.items()}
        to_check = {
            key
            for file_environment, key in latest.items()
            if file_environment not in checker.checked and not allow_changes
        }
        for failure_key, (_, location, offset) in failures.unreplaced.items():
            failure_buffer.seek(offset)
            failure = parse_rollout(failure_buffer.readline()) or {}
            if failure_key in to_check:
                checker.check(failure, location)
            yield lost_attempts.apply_count(failure, location)


def get_setup(rollout: Mapping[str, Any]) -> dict[str, Any]:
    setup: dict[str, Any] = rollout.get("run", {}).get("setup", {})
    return setup


def get_task_digest(rollout: Mapping[str, Any]) -> Any:
    """Return the digest of the task's own files, or `None` if the rollout records none."""
    return rollout.get("run", {}).get("task_digest")


class ConsistencyChecker:
    """Rejects a rollout whose setup or task differs from an earlier one's."""

    def __init__(self) -> None:
        self.checked: set[tuple[Path, str]] = set()
        """The pairs of file and environment that have been checked."""
        self._setups: defaultdict[str, list[tuple[dict[str, Any], _Location]]] = defaultdict(list)
        self._tasks: defaultdict[str, dict[str, tuple[TaskContent, _Location]]] = defaultdict(dict)
        self._task_digests: dict[tuple[str, str], tuple[Any, _Location]] = {}

    def check(self, rollout: Rollout, location: _Location) -> None:
        environment, task_id, setup = rollout["environment"], rollout["task_id"], get_setup(rollout)
        self.checked.add((location.path, environment))
        known = self._setups[environment]
        if all(setup != other for other, _ in known):
            for other, first in known:
                if setup_differences := diff_setups(other, setup):
                    description = ", ".join(
                        f"{key} is {format_value(old_value)} and {format_value(new_value)}"
                        for key, (old_value, new_value) in setup_differences.items()
                    )
                    raise _build_mismatch_error(first, location, f"setups of {environment!r}: {description}")
            known.append((setup, location))
        if digest := get_task_digest(rollout):
            earlier_digest, first = self._task_digests.setdefault((environment, task_id), (digest, location))
            if earlier_digest != digest:
                raise _build_mismatch_error(first, location, f"files for the task {task_id!r}")
        content = TaskContent(rollout["task"])
        earlier, first = self._tasks[environment].setdefault(task_id, (content, location))
        # `eval` resumes a file after the task's class has gained a field.
        if fields := earlier.find_changed_fields(content, shared_only=first.path is location.path):
            raise _build_mismatch_error(
                first, location, f"tasks under the id {task_id!r}: they differ in {', '.join(fields)}"
            )


class _LostAttempts:
    """Failed attempts count against the floor even if the rollout was played again into another file."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._lost: defaultdict[RolloutKey, list[tuple[Path, dict[str, Any], int]]] = defaultdict(list)
        setup: dict[str, Any] = {}
        for path in paths:
            for failure in _scan_failures(path):
                if count := count_lost_attempts(failure) + is_lost_attempt(failure):
                    setup = setup if setup == get_setup(failure) else get_setup(failure)  # one copy for many
                    self._lost[get_rollout_key(failure)].append((path, setup, count))

    def apply_count(self, rollout: Rollout, location: _Location) -> Rollout:
        for path, setup, count in self._lost.get(get_rollout_key(rollout), ()):
            if (
                path is not location.path
                and count > count_lost_attempts(rollout)
                and not diff_setups(setup, get_setup(rollout))
            ):
                rollout["run"] = {**rollout.get("run", {}), "lost_attempts": count}
        return rollout


def _check_distinct(paths: Sequence[Path]) -> None:
    seen: dict[Path, Path] = {}
    for path in paths:
        if (first := seen.setdefault(Path(os.path.realpath(path)), path)) is not path:
            names = f"{path} is named twice" if first == path else f"{first} and {path} are the same file"
            raise ConfigurationError(f"{names}, so its rollouts would count twice; name it once.")
        with wrap_read_errors(path):
            if len(paths) > 1 and path.is_fifo():
                raise ConfigurationError(f"{path} is a pipe, and several files are read twice; save it to a file.")


def _iter_lines(paths: Sequence[Path]) -> Iterator[tuple[_Location, bytes, Rollout]]:
    for path in paths:
        line = None
        with open_rollouts(path) as file:
            for line in read_lines(file, path):
                if line.rollout is None:
                    warn_truncated(line, path)
                else:
                    yield _Location(path, line.number), line.data, line.rollout
        if line is None and len(paths) > 1:  # such as a shard that stopped during start-up
            log.warning("%s holds no rollouts.", path)


def _scan_failures(path: Path) -> Iterator[Rollout]:
    """Yield the failures, parsing only the lines that may be one. `_iter_lines` reports damaged lines."""
    with open_rollouts(path) as file, wrap_read_errors(path):
        for data in file:
            if b'"failure"' in data:
                with suppress(ValueError):
                    if (rollout := parse_rollout(data)) and "failure" in rollout:
                        yield rollout


def _build_mismatch_error(first: _Location, second: _Location, subject: str) -> ConfigurationError:
    return ConfigurationError(
        f"{first} and {second} have different {subject}; "
        "gym-host compare takes two runs, and --allow-changes counts them as one."
    )


def _describe_duplicate(key: RolloutKey, first: _Location, second: _Location) -> str:
    environment, task_id, index = key
    advice = (
        "remove one of the lines"
        if first.path is second.path
        else "name files that share no rollout, such as shards, or give two runs to gym-host compare"
    )
    return (
        f"rollout {index} of the task {task_id!r} of {environment!r} would count twice: "
        f"it is in {first} and in {second}; {advice}."
    )
