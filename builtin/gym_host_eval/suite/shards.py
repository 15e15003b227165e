"""The files of a suite's shards: seeding them from the merged files, their status, and merging them back."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel

from gym_host.datasets.selection import is_in_shard
from gym_host_eval.rollouts.attachments import copy_attachments, get_attachment_directories, remove_directories
from gym_host_eval.rollouts.keys import RolloutKey, get_rollout_key
from gym_host_eval.rollouts.reader import Line, read_lines
from gym_host_eval.rollouts.writer import open_locked, replace_atomically, wrap_write_errors
from gym_host_eval.suite.layout import RunName, find_shard_directories, get_shard_directory


class ShardStatus(BaseModel):
    """What a shard's process reports to the process that submitted it."""

    fraction: float = 0
    is_finished: bool = False
    errors: list[tuple[RunName, str]] = []


def get_status_path(directory: Path, shard: tuple[int, int]) -> Path:
    return get_shard_directory(directory, shard) / "status.json"


def seed_shard(directory: Path, name: RunName, shard: tuple[int, int]) -> Path:
    """Return the shard's rollouts file. A new one gets the shard's lines of the merged file, so that it resumes."""
    merged_path, path = name.get_path(directory), name.get_path(get_shard_directory(directory, shard))
    if merged_path.exists():
        with open_locked(path), wrap_write_errors(path):
            if not path.stat().st_size:
                with merged_path.open("rb") as merged, replace_atomically(path) as file:
                    for line in read_lines(merged, merged_path):
                        if line.rollout and is_in_shard(line.rollout["task_id"], shard):
                            file.write(line.data)
    return path


def merge_shards(directory: Path, name: RunName) -> None:
    """Move the run's rollouts from all shards into its file. Raises `ConfigurationError` if one is being written."""
    candidates = (name.get_path(shard_directory) for shard_directory in find_shard_directories(directory))
    if not (shard_paths := [path for path in candidates if path.exists()]):
        return
    merged_path = name.get_path(directory)
    with ExitStack() as stack, wrap_write_errors(merged_path):
        files = {path: stack.enter_context(open_locked(path)) for path in (merged_path, *shard_paths)}
        selected = _select_lines(files)
        source_directories, kept_directories = set[Path](), set[Path]()
        with replace_atomically(merged_path) as merged:
            for path, line in _iter_lines(files):
                source_directories |= get_attachment_directories(path, line.rollout or {})
                if line.rollout and (path, line.offset) in selected:
                    copy_attachments(path, merged_path, line.rollout)
                    kept_directories |= get_attachment_directories(merged_path, line.rollout)
                # A damaged line is kept for `eval` to set aside, unless it is an interrupted write.
                if (path, line.offset) in selected or (line.rollout is None and line.data.endswith(b"\n")):
                    merged.write(line.data.removesuffix(b"\n") + b"\n")
        for path in shard_paths:
            path.unlink()
        remove_directories(source_directories - kept_directories)


def _select_lines(files: Mapping[Path, BinaryIO]) -> set[tuple[Path, int]]:
    """Return the path and the offset of each rollout's first finished line, or else of its last failure."""
    finished: dict[RolloutKey, tuple[Path, int]] = {}
    failures: dict[RolloutKey, tuple[Path, int]] = {}
    for path, line in _iter_lines(files):
        if line.rollout is None:
            continue
        if "failure" in line.rollout:
            failures[get_rollout_key(line.rollout)] = path, line.offset
        else:
            finished.setdefault(get_rollout_key(line.rollout), (path, line.offset))
    return {*(failures | finished).values()}


def _iter_lines(files: Mapping[Path, BinaryIO]) -> Iterator[tuple[Path, Line]]:
    for path, file in files.items():
        file.seek(0)
        yield from ((path, line) for line in read_lines(file, path))
