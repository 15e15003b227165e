"""Conversion of a table's string cells to the fields that a task class declares."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from pydantic import AliasChoices, ConfigDict, PydanticUserError, TypeAdapter
from pydantic.fields import FieldInfo

from gym_host.episodes.tasks import Task
from gym_host.serialization import decode

_INVALID: Any = object()
_AMBIGUOUS_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.000")
_DATA_CELL = re.compile(r"[+-]?[\d.,]+|.* .*[.?!]|(#|//) .*", re.DOTALL)


class Cells(dict[str, Any]):
    """A row of a CSV or TSV file. Its values stay strings until `--map` has been applied."""


class VerbatimText(str):
    """A value in `Cells` that a `--map` template rendered. It is never parsed as JSON."""

    __slots__ = ()


def restore_cells(row: Mapping[str, Any]) -> Cells:
    """Return the cells of a row that a client read without the task class, which converted only `Task`'s fields."""
    return Cells(
        (name, VerbatimText(value) if name in Task.model_fields and isinstance(value, str) else value)
        for name, value in row.items()
    )


def normalize_name(name: str) -> str:
    """Normalize case and separators, so that `Initial Count` equals `initial_count`."""
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


@lru_cache(maxsize=64)
def get_declared_fields(task_type: type[Task]) -> Mapping[str, FieldInfo]:
    """Return the fields of `task_type`, keyed by every name and alias that validation accepts."""
    fields = {}
    for name, field in task_type.model_fields.items():
        alias = field.validation_alias
        aliases = alias.choices if isinstance(alias, AliasChoices) else [alias or name]
        by_name = [name] if task_type.model_config.get("validate_by_name") else []
        fields.update({key: field for key in (*aliases, *by_name) if isinstance(key, str)})
    return fields


def convert_cells(cells: Cells, task_type: type[Task]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the row for `task_type` to validate, and an error hint for each field that may be invalid.

    A string stays unchanged if Pydantic can coerce it, or if only a custom validator may be able to parse it.
    """
    row: dict[str, Any] = {}
    declared, hints = get_declared_fields(task_type), {}
    names = _match_field_names(tuple(cells), task_type)
    for name, text in zip(names, cells.values(), strict=True):
        if isinstance(text, VerbatimText):
            row[name] = str(text)
        elif not isinstance(text, str):
            row[name] = text
        elif (field := declared.get(name)) is None:
            nested = _parse_json(text) if name == "task_data" else None
            row[name] = nested if isinstance(nested, dict) else text
        elif text.strip() or (text and _validate_as(field, text) == text):
            row[name] = _convert_cell(name, text, field)
            if row[name] is text and _validate_as(field, text) is _INVALID:
                is_nested = _validate_as(field, []) is not _INVALID or text.lstrip().startswith(("[", "{"))
                hints[name] = f"the cell has {text[:40]!r}" + ", which is not JSON" * is_nested
        elif field.is_required():
            if empty_values := [empty for empty in (None, "") if _validate_as(field, empty) is not _INVALID]:
                row[name] = empty_values[0]
            hints[name] = "the cell is empty"
    return row, hints


@lru_cache(maxsize=64)
def _match_field_names(columns: tuple[str, ...], task_type: type[Task]) -> list[str]:
    """Return `columns`, each replaced by the declared field whose normalized name it matches, if any."""
    declared = get_declared_fields(task_type)
    unmatched_fields = {normalize_name(name): name for name in declared if name not in columns}
    names = [
        column if column in declared else unmatched_fields.get(normalize_name(column), column) for column in columns
    ]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"several columns can be the field {name}; choose one with --map {name}=COLUMN")
    if not declared.keys() & names and (data := next(filter(_DATA_CELL.fullmatch, names), None)):
        raise ValueError(
            f"the file seems to have no header, since {data[:40]!r} is in its first row; give --columns A,B,C"
        )
    return names


def _convert_cell(name: str, text: str, field: FieldInfo) -> Any:
    validated = _validate_as(field, text)
    if validated is _INVALID:
        if _validate_as(field, text.strip()) is not _INVALID:
            return text.strip()
        return text if (value := _parse_json(text)) is _INVALID else value
    if isinstance(validated, float) and not math.isfinite(validated):
        raise ValueError(f"{name}: {text!r} is not a finite number; leave the cell empty if there is no value")
    if type(validated) is int and _AMBIGUOUS_THOUSANDS.fullmatch(text.strip()):
        raise ValueError(f"{name}: {text!r} can be {validated} or {validated}000; write it without the point")
    if not text.startswith(("[", "{")) or _validate_as(field, object()) is not _INVALID:
        return text
    # The field accepts a string, and may also accept a list or an object.
    value = _parse_json(text)
    if value is _INVALID or not value or _validate_as(field, value) is _INVALID:
        return text
    return value if name != "prompt" or (isinstance(value, list) and "role" in value[0]) else text


def _parse_json(text: str) -> Any:
    try:
        return decode(text.encode())
    except ValueError:
        return _INVALID


def _validate_as(field: FieldInfo, value: Any) -> Any:
    """Return `value` validated against the annotation of `field` only, or `_INVALID`."""
    try:
        return _get_type_adapter(field).validate_python(value)
    except ValueError:
        return _INVALID


@lru_cache(maxsize=1024)
def _get_type_adapter(field: FieldInfo) -> TypeAdapter[Any]:
    annotation: Any = field.annotation
    try:
        return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
    except PydanticUserError:  # a model has its own config
        return TypeAdapter(annotation)
