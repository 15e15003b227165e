"""The directory beside a rollouts file that holds the journals of its unfinished rollouts."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gym_host.episodes.outcomes import Outcome
from gym_host.serialization import compute_digest, encode
from gym_host_checkpoints.journal_file import DamagedJournalError, JournalFile
from gym_host_checkpoints.restorer import DIVERGED
from gym_host_checkpoints.rollout_journal import JournalTarget
from gym_host_eval.rollouts.keys import KeySet, RolloutKey
from gym_host_eval.runner.resume import AttemptCounts
from gym_host_eval.runner.sources import EnvironmentInfo, Source

log = logging.getLogger(__name__)

_AGENTS_WITHOUT_JOURNALS = ("reference", "command", "remote")
"""They call no model, or their state is in another process."""


class JournalDirectory:
    """A journal belongs to one attempt. Its header has that attempt's numbers, and a digest of its setup and task."""

    def __init__(self, path: Path, source: Source, started: KeySet) -> None:
        self._started = started
        """The rollouts that may have a journal."""
        self._path = path
        self._source = source
        self._setup_digests = {name: compute_digest(info.setup) for name, info in source.info.items()}

    def open_attempt(self, key: RolloutKey, counts: AttemptCounts) -> tuple[JournalTarget, AttemptCounts]:
        """Return the journal and the counts of the interrupted attempt of `key`, or else of a new one with `counts`."""
        path, digest = self._get_path(key), self._compute_digest(key)
        if key in self._started and path.exists():
            if (header := _read_header(path)).get("digest") == digest:
                counts = AttemptCounts(**header["counts"])
            else:
                _remove_file(path)
        self._started.add(key)
        return JournalTarget(path, {"key": key, "digest": digest, "counts": counts._asdict()}), counts

    def remove(self, key: RolloutKey) -> None:
        _remove_file(self._get_path(key))

    def _get_path(self, key: RolloutKey) -> Path:
        return self._path / f"{hashlib.sha256(encode(key)).hexdigest()[:32]}.journal"

    def _compute_digest(self, key: RolloutKey) -> str:
        row = hashlib.sha256(encode(self._source.get_row(key.environment, key.task_id))).hexdigest()
        files = self._source.info[key.environment].task_digests.get(key.task_id)
        return f"{self._setup_digests[key.environment]}.{row[:32]}.{files}"


@contextlib.contextmanager
def open_journal_directory(
    rollouts_path: Path, source: Source, finished: KeySet, *, is_new_run: bool
) -> Iterator[JournalDirectory | None]:
    """Yield `None` if the rollouts get no journals. The directory is removed once it is empty."""
    if any(info.setup["agent"] in _AGENTS_WITHOUT_JOURNALS for info in source.info.values()):
        yield None
        return
    path = rollouts_path.absolute().with_name(f"{rollouts_path.name}.journals")
    directory, started = None, KeySet()
    try:
        path.mkdir(mode=0o700, exist_ok=True)
        for file in path.iterdir():
            if is_new_run or not (key := _read_header(file).get("key")) or RolloutKey(*key) in finished:
                _remove_file(file)
            else:
                started.add(RolloutKey(*key))
        directory = JournalDirectory(path, source, started)
    except OSError as error:
        log.warning("%s cannot be written (%s), so an interrupted rollout starts again.", path, error.strerror)
    try:
        yield directory
    finally:
        with contextlib.suppress(OSError):
            path.rmdir()


def may_continue(target: JournalTarget, info: EnvironmentInfo) -> bool:
    """Return whether an attempt that was lost with its worker may go on without being a second try.

    Simple Agent has had no model reply unless there is a file. Another agent may call a model that the host cannot see.
    """
    return bool(info.setup["agent"] == "simple") or target.path.exists()


def has_diverged(outcome: Outcome) -> bool:
    return outcome.failure is not None and outcome.failure.get("failure_kind") == DIVERGED


def _remove_file(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _read_header(path: Path) -> dict[str, Any]:
    try:
        return JournalFile.load(path)[1]
    except OSError, DamagedJournalError:
        return {}
