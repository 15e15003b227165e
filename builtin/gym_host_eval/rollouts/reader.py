"""Reads a rollouts file, one line at a time. Every later release must still read format version 1."""

import json
import logging
import os
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, BinaryIO

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, ValidationError

from gym_host.datasets.decompression import get_compression, open_decompressed
from gym_host.episodes.outcomes import FORMAT_VERSION
from gym_host.errors import ConfigurationError, describe_invalid
from gym_host.paths import expand_path
from gym_host_eval.rollouts.keys import FailureTracker, get_rollout_key
from gym_host_eval.rollouts.migrations import add_model_error_cause, add_unknown_tool_calls

log = logging.getLogger(__name__)

Rollout = dict[str, Any]

MAX_REPEATS = 1_000_000
_LINE_PREFIX = b'{"format_version"'


class _StrictModel(BaseModel):
    """Validates the fields that readers rely on. The rollout itself stays a plain dict with all its fields."""

    model_config = ConfigDict(strict=True, defer_build=True)


class _Run(_StrictModel):
    setup: dict[str, Any] = Field(default_factory=dict)


class _Rollout(_StrictModel):
    environment: str
    task_id: str
    rollout_index: int = Field(ge=0, lt=MAX_REPEATS)
    task: dict[str, Any]
    run: _Run = Field(default_factory=_Run)


class _Failure(_StrictModel):
    failure_reason: str
    terminal: bool
    failure_kind: str | None = None


class _FailedRollout(_Rollout):
    failure: _Failure


class _Call(_StrictModel):
    name: str
    arguments: dict[str, Any] | str
    output: Any
    is_error: bool
    status: str


class _Turn(_StrictModel):
    input_items: NonNegativeInt
    output_items: NonNegativeInt
    tool_calls: NonNegativeInt


class _Request(_StrictModel):
    input: list[dict[str, Any]]


class _Rewrite(_StrictModel):
    after_items: NonNegativeInt
    new_items: list[dict[str, Any]]
    history: list[NonNegativeInt | Annotated[list[NonNegativeInt], Field(min_length=2, max_length=2)]] | None = None


class _BranchPoint(_StrictModel):
    conversation: NonNegativeInt
    items: NonNegativeInt


class _Conversation(_StrictModel):
    items: list[dict[str, Any]]
    rewrites: list[_Rewrite] = Field(default_factory=list)
    continues: _BranchPoint | None = None


class _Response(_StrictModel):
    output: list[dict[str, Any]]
    unknown_tool_calls: list[NonNegativeInt] = Field(default_factory=list)
    agent_conversations: list[_Conversation] = Field(default_factory=list)


class _Transcript(_StrictModel):
    responses_create_params: _Request
    response: _Response
    tool_calls: list[_Call]
    turns: list[_Turn] = Field(default_factory=list)
    stop_reason: str = "completed"


class _FinishedRollout(_Transcript, _Rollout):
    reward: FiniteFloat
    mask_sample: bool = False


@dataclass(frozen=True, slots=True)
class Line:
    """A non-blank line. `rollout` is `None` if the line is truncated."""

    number: int
    offset: int
    data: bytes
    rollout: Rollout | None


class RolloutReader:
    """Iterates over a file's rollouts, without replaced failures and truncated lines.

    Later iterations omit the lines that a running `eval` has appended since the first, and log no warnings.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._replaced_offsets: set[int] | None = None
        self._end_offset: int | None = None
        self._warn = True

    def __iter__(self) -> Iterator[Rollout]:
        path, end_offset = self._path, 0
        with wrap_read_errors(path):
            if path.exists() and not path.is_file():
                raise ConfigurationError(f"{path} is not a regular file; name a rollouts file.")
        warn, self._warn = self._warn, False
        with open_rollouts(path) as file:
            for line in read_lines(file, path):
                end_offset = line.offset + len(line.data)
                if self._end_offset is not None and end_offset > self._end_offset:
                    return  # an appended line may replace a failure that was already yielded
                if line.rollout is None:
                    if warn:
                        warn_truncated(line, path)
                elif "failure" not in line.rollout or line.offset not in self._get_replaced_offsets(file):
                    yield line.rollout
        if self._end_offset is None:
            self._end_offset = end_offset

    def _get_replaced_offsets(self, file: BinaryIO) -> set[int]:
        if self._replaced_offsets is None:
            self._replaced_offsets, self._end_offset = find_replaced_failures(file, self._path)
        return self._replaced_offsets


def read_rollouts(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Yield each rollout of a file, which may be compressed, as a dict, except failures that a later line replaces.

    A truncated line is skipped with a warning. Raises `ConfigurationError` for an unreadable file or line.
    """
    yield from RolloutReader(expand_path(path))


def find_replaced_failures(file: BinaryIO, path: Path, ignored_offsets: Container[int] = ()) -> tuple[set[int], int]:
    """Return the offsets of the replaced failures, and the end offset. The position of `file` is preserved."""
    failures, replaced_offsets, end_offset = FailureTracker[int](), set(), 0
    with ExitStack() as stack:
        if file.seekable():  # `eval` may have renamed another file to `path`
            stack.callback(file.seek, file.tell())
            file.seek(0)
        else:
            file = stack.enter_context(open_rollouts(path))
        for line in read_lines(file, path):
            end_offset = line.offset + len(line.data)
            if line.rollout is not None and line.offset not in ignored_offsets:
                offset = line.offset if "failure" in line.rollout else None
                if (replaced := failures.add_line(get_rollout_key(line.rollout), offset)) is not None:
                    replaced_offsets.add(replaced)
    return replaced_offsets, end_offset


def warn_truncated(line: Line, path: Path) -> None:
    log.warning("%s, line %d is truncated or damaged, so it is skipped.", path, line.number)


def has_transcript(rollout: Rollout) -> bool:
    """Return whether `rollout` has a complete transcript, which a failure may lack."""
    try:
        _Transcript.model_validate(rollout)
    except ValidationError:
        return False
    return True


@contextmanager
def open_rollouts(path: Path) -> Iterator[BinaryIO]:
    """Open the file for reading. A compressed one is decompressed as it is read, regardless of its suffix."""
    with ExitStack() as stack:
        with wrap_read_errors(path):
            file = stack.enter_context(open_decompressed(path))
        yield file


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to a `ConfigurationError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise ConfigurationError(f"cannot read {path}: {error.strerror or error}.") from None


def read_lines(file: BinaryIO, path: Path) -> Iterator[Line]:
    """Yield the remaining lines. Raises `ConfigurationError` at one that is neither a rollout nor truncated."""
    with wrap_read_errors(path):
        try:
            yield from _parse_lines(file, path)
        except ConfigurationError:
            if not file.seekable() and path.is_file():
                deque(
                    file, maxlen=0
                )  # corrupt data can decompress to a bad line, and only the final checksum detects it
            raise


def _parse_lines(file: BinaryIO, path: Path) -> Iterator[Line]:
    offset, has_rollout = 0, False
    for number, data in enumerate(file, start=1):
        if number == 1 and get_compression(data):  # `open_rollouts` decompresses, so this is a file to write
            raise ConfigurationError(
                f"{path} is compressed, so it cannot be used here; unpack it, or name another file."
            )
        try:
            if (rollout := parse_rollout(data)) is not None:
                has_rollout = True
                yield Line(number, offset, data, rollout)
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            if not _is_truncated(data, error, has_rollout):
                raise ConfigurationError(f"{path}, line {number} {_describe_decode_error(error)}.") from None
            yield Line(number, offset, data, None)
        except ValueError as error:
            raise ConfigurationError(f"{path}, line {number} is not a rollout: {error}.") from None
        offset += len(data)


def parse_rollout(data: bytes) -> Rollout | None:
    """Return the rollout in the line `data`, or `None` if it is blank. Raises `ValueError`."""
    if not (text := data.decode("utf-8-sig").strip()):
        return None
    try:
        rollout = _decode(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(rollout, dict) or "format_version" not in rollout:
        raise ValueError("it has no format_version; name a file that gym-host eval wrote")
    if (version := rollout["format_version"]) != FORMAT_VERSION:
        advice = "upgrade it" if isinstance(version, int) else "it must be a number"
        raise ValueError(f"its format_version is {version!r:.20}, and this gym-host reads {FORMAT_VERSION}; {advice}")
    if rollout.get("failure") is None:
        rollout.pop("failure", None)
    try:
        (_FailedRollout if "failure" in rollout else _FinishedRollout).model_validate(rollout)
    except ValidationError as error:
        raise ValueError(describe_invalid(error)) from None
    if "failure" in rollout:
        add_model_error_cause(rollout["failure"])
    add_unknown_tool_calls(rollout.get("response"))
    return rollout


def _is_truncated(data: bytes, error: ValueError, has_rollout: bool) -> bool:
    if isinstance(error, UnicodeDecodeError) and data[error.end :].strip(b"\0\r\n"):
        return False  # truncation can split only the last character
    if isinstance(error, json.JSONDecodeError) and error.msg == "Extra data":
        return False
    text = data.strip(b"\0\r\n")  # after a power failure, a file can end in NUL bytes
    if has_rollout:
        return text[:1] in (b"", b"{")
    return text.startswith(_LINE_PREFIX) or _LINE_PREFIX.startswith(data)


def _describe_decode_error(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return (
            f"is not valid JSON: {error.msg} (column {error.colno}); a rollouts file has one JSON object on each line"
        )
    return "is not UTF-8; save the file as UTF-8"


def _reject_constant(name: str) -> None:
    raise ValueError(f"it holds {name}, which is not JSON")


_decode: Callable[[str], Any] = json.JSONDecoder(parse_constant=_reject_constant).decode
