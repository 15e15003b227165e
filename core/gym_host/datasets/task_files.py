"""Reading tasks from a file or a list. Each error names the location of its row."""

import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from gym_host.datasets.cells import Cells, convert_cells, get_declared_fields
from gym_host.datasets.file_content import SUPPORTED_FORMATS, get_format_suffix, is_parquet, open_task_file, read_lines
from gym_host.datasets.json_rows import read_json_rows
from gym_host.datasets.parquet_files import find_parquet_files, is_pattern
from gym_host.datasets.parquet_rows import read_parquet_rows
from gym_host.datasets.rejected_nulls import remove_rejected_nulls
from gym_host.datasets.table_rows import read_table_rows
from gym_host.datasets.task_file_options import DEFAULT_FILE_OPTIONS, TaskFileOptions
from gym_host.episodes.tasks import Task, compute_content_id, flatten_task_data, get_explicit_id
from gym_host.errors import ConfigurationError, describe_invalid
from gym_host.mappings import convert_mappings
from gym_host.paths import expand_path

LocatedRows = Iterable[tuple[str, Any]]

_HASH = re.compile("[0-9a-f]{16}")
_JSON_START = re.compile(r'[\[\s]*(\{\s*(["}]|$)|\]?$)')
_DOWNLOAD_PLACEHOLDER = re.compile(r"(?i)<(!doctype|html|\?xml)|version https://git-lfs")
"""Text that would otherwise read as a table of one column."""
_PLAIN_HEADER = re.compile(r'sep=.|,?"?[^\W\d][\w "]*([,;|\t][\w "]*)+')


def read_file_rows(
    path: Path, task_type: type[Task] = Task, options: TaskFileOptions = DEFAULT_FILE_OPTIONS
) -> Iterator[tuple[str, Any]]:
    """Yield `(location, row)` for each row of a file, or of a directory of Parquet files."""
    if not os.path.isdir(path) and not is_pattern(path):  # noqa: PTH112, since Path.is_dir may raise
        yield from _read_single_file(path, task_type, options)
        return
    for file, partition in find_parquet_files(path):
        for location, row in _read_single_file(file, task_type, options):
            yield location, type(row)({**partition, **row}) if isinstance(row, dict) else row


def _read_single_file(path: Path, task_type: type[Task], options: TaskFileOptions) -> Iterator[tuple[str, Any]]:
    with open_task_file(path) as stream:
        if is_parquet(stream):
            _reject_options(options, f"{path} is Parquet")
            yield from read_parquet_rows(stream if stream.seekable() else io.BytesIO(stream.read()), path)
            return
        lines = dropwhile(lambda line: not line[1].strip(), read_lines(stream, path))
        if (first := next(lines, None)) is None:
            return
        lines_from_start, first_line, fields = chain([first], lines), first[1].strip(), get_declared_fields(task_type)
        if _DOWNLOAD_PLACEHOLDER.match(first_line):
            raise ConfigurationError(
                f"{path}, line {first[0]} starts a web page, XML or a Git LFS pointer; "
                f"give the data itself, as {SUPPORTED_FORMATS}."
            )
        if _JSON_START.match(first_line) is None if options.columns else _is_table(first_line, path):
            _reject_options(options, f"{path} is a table", supported="columns")
            yield from read_table_rows(lines_from_start, path, fields, options.columns)
        else:
            _reject_options(options, f"{path} is JSON", supported="rows_key")
            yield from read_json_rows(lines_from_start, path, fields, options.rows_key)


def _is_table(first_line: str, path: Path) -> bool:
    """Detect the format from `first_line`. The suffix of `path` decides only for ambiguous or malformed content."""
    suffix = get_format_suffix(path)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _PLAIN_HEADER.fullmatch(first_line) is not None
    if suffix in (".csv", ".tsv"):
        return _JSON_START.match(first_line) is None
    return not first_line.startswith(("{", "["))


def enumerate_list_rows(rows: Iterable[Any], source: str) -> Iterator[tuple[str, Any]]:
    return ((f"task {number} of {source}", convert_mappings(row)) for number, row in enumerate(rows, start=1))


def read_source_rows(
    source: str | os.PathLike[str] | Iterable[Any],
    task_type: type[Task],
    options: TaskFileOptions = DEFAULT_FILE_OPTIONS,
    list_name: str = "the list",
) -> LocatedRows:
    """Return the rows of `source`, which comes from `--tasks`, `tasks=` or `tasks()`."""
    if isinstance(source, str | os.PathLike):
        return read_file_rows(expand_path(source), task_type, options)
    _reject_options(options, f"the tasks come from {list_name}, not from a file")
    return enumerate_list_rows(source, list_name)


def _reject_options(options: TaskFileOptions, reason: str, *, supported: str = "") -> None:
    """Raise `ConfigurationError` if an option other than `supported` is set."""
    for name, flag, file_type in (("columns", "--columns", "a CSV or TSV"), ("rows_key", "--rows-key", "a JSON")):
        if name != supported and getattr(options, name) is not None:
            raise ConfigurationError(f"{flag} is for {file_type} file, but {reason}; leave it out.")


def to_task(row: Any, task_type: type[Task]) -> Task:
    """Convert `row` to `task_type`. Raises `ValueError`, naming the field, if `row` is invalid."""
    if isinstance(row, task_type):
        return row
    if isinstance(row, Cells):
        return _build_task_from_cells(row, task_type)
    if not isinstance(row, dict | BaseModel):
        raise ValueError("a task must be a JSON object")
    fields = row.model_dump(by_alias=True) if isinstance(row, BaseModel) else row
    try:
        return task_type.model_validate(fields)
    except ValidationError as error:
        if (unpadded := remove_rejected_nulls(fields, error)) is None:
            raise ValueError(describe_invalid(error)) from None
    return _build_task_with_row_id(fields, unpadded, task_type)


def _build_task_from_cells(cells: Cells, task_type: type[Task]) -> Task:
    fields, hints = convert_cells(cells, task_type)
    try:
        return _build_task_with_row_id(cells, fields, task_type)
    except ValueError as error:
        rejected_fields = [name for name in hints if re.search(rf"(^|; ){re.escape(name)}[:.]", str(error))]
        raise ValueError(
            "".join([str(error), *(f" (for {name}, {hints[name]})" for name in rejected_fields)])
        ) from None


def _build_task_with_row_id(row: dict[str, Any], fields: dict[str, Any], task_type: type[Task]) -> Task:
    """Build a task from `fields`. A generated id is the hash of `row`, so it is the same for every task class."""
    task = to_task(fields, task_type)
    if not _HASH.fullmatch(task.task_id) or task.task_id != compute_content_id(flatten_task_data(fields, task_type)):
        return task
    return task.model_copy(update={"task_id": compute_content_id(flatten_task_data(row, task_type))})


def iter_tasks_with_ids(rows: LocatedRows, task_type: type[Task]) -> Iterator[tuple[str, Task]]:
    """Yield `(task_id, task)` pairs. Duplicates of a generated id get the suffixes `-2`, `-3` and so on."""
    locations: dict[str, str] = {}
    content_hashes: dict[str, int] = {}
    """A hash of each row that came as a `Task`, and whose id looks like a hash."""
    duplicate_counts: Counter[str] = Counter()
    for location, row in rows:
        try:
            task = to_task(row, task_type)
        except ValueError as error:
            raise ConfigurationError(f"{location}: {error}.") from None
        content_hash = hash(repr(dict(row))) if isinstance(row, Task) and _HASH.fullmatch(task.task_id) else None
        equals_first = (
            content_hash is not None and content_hashes.setdefault(task.task_id, content_hash) == content_hash
        )
        if task.task_id in locations and _has_generated_id(row, task, equals_first):
            duplicate_counts[task.task_id] += 1
            task = task.model_copy(update={"task_id": f"{task.task_id}-{duplicate_counts[task.task_id] + 1}"})
        if task.task_id in locations:
            raise ConfigurationError(
                f"{location}: task_id {task.task_id!r} is also that of {locations[task.task_id]}; "
                "give each task an id of its own."
            )
        locations[task.task_id] = location
        yield task.task_id, task


def _has_generated_id(row: dict[str, Any] | BaseModel, task: Task, equals_first: bool) -> bool:
    """Return whether a duplicate id is a content hash, and not set by `row` or by the task class."""
    fields = dict(row)
    if isinstance(row, Task) and equals_first:
        del fields["task_id"]  # generated when the task was built
    return get_explicit_id(flatten_task_data(fields, type(task))) is None and _HASH.fullmatch(task.task_id) is not None
