"""The rows of JSON Lines, which is read line by line, and of a JSON array, which is read whole."""

import logging
import shlex
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from gym_host.datasets.fields import MISSING, get_path_value, iter_field_names
from gym_host.datasets.file_content import Lines, get_format_suffix
from gym_host.episodes.tasks import get_explicit_id
from gym_host.errors import ConfigurationError
from gym_host.serialization import decode

log = logging.getLogger(__name__)

_MAX_LISTED_KEYS = 30


def read_json_rows(
    lines: Lines, path: Path, fields: Collection[str], rows_key: str | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield `(location, row)` pairs. `lines` starts with a non-blank line. `fields` are the task class's."""
    number, first_line = next(lines)
    start = first_line.strip()
    if rows_key or start.startswith("[") or (start.startswith("{") and start.endswith(("{", "[", ","))):
        text = "".join(chain(["\n" * (number - 1), first_line], (line for _, line in lines)))
        yield from _read_keyed_rows(text, path, rows_key) if rows_key else _read_document_rows(text, path, fields)
        return
    rows = (
        _parse_line(line, f"{path}, line {line_number}")
        for line_number, line in chain([(number, first_line)], lines)
        if line.strip()
    )
    location, row = next(rows)
    if problem := _detect_row_container(row, fields):
        if (second_row := next(rows, None)) is not None:
            rows = (entry for entry in chain([second_row], rows))
        elif get_format_suffix(path) == ".json":
            raise ConfigurationError(f"{path} {problem}.")
        else:  # it is valid JSON Lines, so a single task may be intended
            log.warning("%s is read as one task, but it %s.", path, problem)
    yield location, row
    yield from rows


def _parse_line(line: str, location: str) -> tuple[str, Any]:
    try:
        return location, decode(line.strip().encode())
    except ValueError as error:
        reason = str(error).replace("line 1 column", "column")
        if reason == "expected value at column 1":  # a comment, a title or a Markdown fence
            reason = f"it starts with {line.strip()[:20]!r}"
        raise ConfigurationError(
            f"{location} is not valid JSON: {reason}; write one JSON object on each line."
        ) from None


def _read_document_rows(text: str, path: Path, fields: Collection[str]) -> Iterator[tuple[str, Any]]:
    try:
        value = decode(text.encode())
    except ValueError as error:
        raise ConfigurationError(
            f"{path} is not valid JSON: {error}; write one array of objects, or one whole object on each line."
        ) from None
    if isinstance(value, list):
        yield from ((f"{path}, item {number}", row) for number, row in enumerate(value, start=1))
    elif problem := _detect_row_container(value, fields):
        raise ConfigurationError(f"{path} {problem}.")
    else:
        yield str(path), value


def _read_keyed_rows(text: str, path: Path, rows_key: str) -> Iterator[tuple[str, Any]]:
    try:
        document = decode(text.encode())
    except ValueError as error:
        raise ConfigurationError(f"{path} is not one JSON object, which --rows-key needs: {error}.") from None
    if not isinstance(document, dict):
        raise ConfigurationError(f"{path} is not one JSON object, which --rows-key needs; leave that out.")
    if (rows := get_path_value(document, rows_key)) is MISSING:
        keys = ", ".join(map(repr, islice(iter_field_names(document, rows_key), _MAX_LISTED_KEYS)))
        raise ConfigurationError(f"{path} has no key {rows_key!r} for --rows-key. It has {keys or 'no keys'}.")
    if not isinstance(rows, list):
        raise ConfigurationError(f"in {path}, the value of --rows-key {rows_key!r} is not an array of rows.")
    yield from ((f"{path}, item {number} of {rows_key!r}", row) for number, row in enumerate(rows, start=1))


def _detect_row_container(row: Any, fields: Collection[str]) -> str | None:
    """Return an error message if `row` appears to be a container of tasks instead of a task."""
    if not isinstance(row, dict) or not row:
        return None
    if all(isinstance(value, dict) and "0" in value for value in row.values()):
        return 'is one object of columns; write an array of rows, as with to_json(orient="records")'
    if "task_data" in row or get_explicit_id(row) or any(name in fields for name in row):
        return None
    for key, value in row.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            return f"is one object with its rows under {key!r}; give --rows-key {shlex.quote(key)}"
    if len(row) > 1 and all(isinstance(value, dict) for value in row.values()):
        return "is one object with a row under each key; write an array of the rows, with each key as task_id"
    return None
