"""Selects the rollouts to export and writes the output file, for every format."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gym_host.errors import ConfigurationError
from gym_host.serialization import compute_digest, encode
from gym_host_eval.rollouts.reader import Rollout, open_rollouts, read_rollouts, wrap_read_errors
from gym_host_eval.rollouts.writer import open_compressor, open_locked, replace_atomically, wrap_write_errors


class RolloutSkippedError(Exception):
    """A rollout is not exported. The message is the reason, phrased to follow a count."""


class Conversion(NamedTuple):
    lines: Iterable[dict[str, Any]]
    """Each line is written before the next is built."""
    notices: set[str]
    """Notices for the user, phrased to follow a count. The set is read after the last line."""


ExportFormat = Callable[[Rollout], Conversion]
"""Converts a graded rollout, or raises `RolloutSkippedError`."""


@dataclass
class ExportCounts:
    """Every field except `lines` counts rollouts."""

    lines: int = 0
    written: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    notices: Counter[str] = field(default_factory=Counter)

    @property
    def reasons(self) -> str:
        return ", ".join(f"{count:,} {reason}" for reason, count in self.skipped.most_common())


def export_files(paths: Sequence[Path], output: Path, convert: ExportFormat, min_reward: float | None) -> ExportCounts:
    """Export the rollouts in `paths`, regardless of their setups. On any error, `output` is unchanged."""
    counts, seen = ExportCounts(), set[str]()
    with _open_export_file(output, paths) as write:
        for rollout in (rollout for path in paths for rollout in read_rollouts(path)):
            try:
                _check_exportable(rollout, seen, min_reward)
                lines, notices = convert(rollout)
            except RolloutSkippedError as reason:
                counts.skipped[str(reason)] += 1
                continue
            for line in lines:
                write(encode(line, nan_as_null=True) + b"\n")
                counts.lines += 1
            counts.written += 1
            counts.notices.update(sorted(notices))
        if not counts.written:
            explanation = f"every rollout is left out ({counts.reasons})" if counts.skipped else "there are no rollouts"
            raise ConfigurationError(f"{output} is not written, since {explanation}.")
    return counts


def _check_exportable(rollout: Rollout, seen: set[str], min_reward: float | None) -> None:
    if "failure" in rollout:
        raise RolloutSkippedError("failed")
    # Each episode's response has a unique id, which a copy retains, even if it is regraded.
    identity = compute_digest([rollout[key] for key in ("environment", "task_id", "rollout_index", "response")])
    if identity in seen:
        raise RolloutSkippedError("repeated")
    seen.add(identity)
    if rollout.get("mask_sample"):
        raise RolloutSkippedError("masked")
    if min_reward is not None and rollout["reward"] < min_reward:
        raise RolloutSkippedError("below --min-reward")


@contextmanager
def _open_export_file(path: Path, sources: Sequence[Path]) -> Iterator[Callable[[bytes], object]]:
    """Yield a function that writes to a temporary file, which replaces `path` if the block succeeds."""
    with wrap_write_errors(path), ExitStack() as lock:
        _check_replaceable(path, sources)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path) as file:
            with open_compressor(file, path.suffix) as stream:
                yield stream.write
            lock.enter_context(open_locked(path))  # not earlier, since it creates the file if it is missing
            _check_replaceable(path, sources)  # an eval may have written it meanwhile


def _check_replaceable(path: Path, sources: Sequence[Path]) -> None:
    if not path.exists():
        return
    if not path.is_file():
        raise ConfigurationError(f"{path} is not a regular file; give -o a file's name.")
    if any(source.exists() and path.samefile(source) for source in sources):
        raise ConfigurationError(f"-o would overwrite {path}, a file to export; give another name.")
    with wrap_read_errors(path), open_rollouts(path) as file:
        if any(map(_may_be_rollout, file)):
            raise ConfigurationError(f"{path} holds rollouts, which would be lost; give another -o FILE.")


def _may_be_rollout(line: bytes) -> bool:
    """Return whether `line` may be a rollout, including a damaged one or one of a later version."""
    if b'"format_version"' not in line:
        return False
    with suppress(ValueError, RecursionError):
        if isinstance(row := json.loads(line), dict):
            return "format_version" in row  # in an earlier export, it may be the name of a tool's argument
    return True
