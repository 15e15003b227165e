"""A suite's output directory: `MODEL/BENCHMARK.jsonl`, with a manifest and unmerged shards under `.gym-host`."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from pydantic import BaseModel, ValidationError

from gym_host.datasets.decompression import COMPRESSION_SUFFIXES
from gym_host.errors import ConfigurationError
from gym_host_eval.rollouts.writer import wrap_write_errors

log = logging.getLogger(__name__)

_MANIFEST = ".gym-host/suite.json"
_SHARDS = ".gym-host/shards"
_SUFFIX = ".jsonl"
_RESERVED_CHARACTER = re.compile(r"^\.|[/\\%\x00-\x1f]")


class RunName(NamedTuple):
    model: str
    benchmark: str

    def __str__(self) -> str:
        return f"{self.benchmark} for {self.model}"

    def get_path(self, directory: Path) -> Path:
        return directory / encode_name(self.model) / f"{encode_name(self.benchmark)}{_SUFFIX}"


class RunRecord(BaseModel):
    """What a report needs to know of a run, and cannot read from its rollouts file."""

    name: RunName
    planned: int | None = None
    """The number of rollouts that the run requests. `None` until it has started."""
    summary_options: dict[str, Any] = {}


class _Manifest(BaseModel):
    runs: list[RunRecord] = []


def encode_name(name: str) -> str:
    """Return `name` as one path component that is not hidden, so that `org/model` becomes `org%2Fmodel`."""
    return _RESERVED_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", name)


def get_stem(path: Path) -> str:
    """Return the file's name without its compression suffix and `.jsonl`."""
    return (path.stem if path.suffix in COMPRESSION_SUFFIXES else path.name).removesuffix(_SUFFIX)


def get_run_name(path: Path) -> RunName:
    """Return the inverse of `RunName.get_path`."""
    return RunName(unquote(path.resolve().parent.name), unquote(get_stem(path)))


def get_shard_directory(directory: Path, shard: tuple[int, int]) -> Path:
    return directory / _SHARDS / "{}-of-{}".format(*shard)


def find_shard_directories(directory: Path) -> list[Path]:
    return sorted((directory / _SHARDS).glob("*-of-*/"))


def read_manifest(directory: Path) -> dict[RunName, RunRecord]:
    """Return the runs in the order of their suite files. The result is empty if `directory` has no manifest."""
    return {record.name: record for record in read_state(directory / _MANIFEST, _Manifest).runs}


def write_manifest(directory: Path, records: Mapping[RunName, RunRecord]) -> None:
    write_state(directory / _MANIFEST, _Manifest(runs=[*records.values()]))


def read_state[T: BaseModel](path: Path, model: type[T]) -> T:
    """Return the file's content, or the defaults of `model` if it is missing or damaged."""
    try:
        return model.model_validate_json(path.read_bytes())
    except OSError, ValidationError:
        return model()


def write_state(path: Path, state: BaseModel) -> None:
    """Replace the file atomically, since another process may be reading it."""
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{os.getpid()}")
        temporary_path.write_text(state.model_dump_json(), encoding="utf-8")
        temporary_path.replace(path)


def find_rollouts_files(directory: Path, pattern: str) -> list[Path]:
    """Return the visible, non-empty rollouts files, compressed or not, whose path without suffixes is `pattern`."""
    paths = (path for suffix in ("", *COMPRESSION_SUFFIXES) for path in directory.glob(f"{pattern}{_SUFFIX}{suffix}"))
    visible = (path for path in paths if not any(part.startswith(".") for part in path.relative_to(directory).parts))
    return sorted(path for path in visible if path.is_file() and path.stat().st_size)


def find_runs(directory: Path) -> dict[RunName, Path]:
    """Return the rollouts files of a suite's directory, or of one model's directory in it."""
    if has_shards := any(find_rollouts_files(shard, "*/*") for shard in find_shard_directories(directory)):
        log.warning("%s has shards that are not merged; run its suite command without --shard.", directory)
    runs: dict[RunName, Path] = {}
    for path in find_rollouts_files(directory, "*/*") or find_rollouts_files(directory, "*"):
        if (first := runs.setdefault(name := get_run_name(path), path)) is not path:
            raise ConfigurationError(f"{first} and {path} both hold {name}; remove one.")
    if not runs:
        contents = "only unmerged shards" if has_shards else f"no MODEL/BENCHMARK{_SUFFIX} with rollouts"
        raise ConfigurationError(f"{directory} has {contents}; name the -o directory of a gym-host suite that has run.")
    return runs
