"""`--map`: filling a task's fields from the columns of its row."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from gym_host.datasets.cells import Cells, VerbatimText, normalize_name
from gym_host.datasets.column_templates import is_template, render_template
from gym_host.datasets.fields import MISSING, get_path_value, iter_field_names
from gym_host.datasets.task_files import LocatedRows
from gym_host.episodes.tasks import Task, compute_content_id, flatten_task_data
from gym_host.errors import ConfigurationError, find_closest_name
from gym_host.mappings import convert_mappings

_MAX_LISTED_COLUMNS = 30


def apply_column_map(rows: LocatedRows, columns: Mapping[str, str]) -> LocatedRows:
    """Apply `columns`, which maps each field to a column or a template. Values are read from the original row."""
    for field, column in columns.items():
        if not all(isinstance(name, str) and name.strip() for name in (field, column)):
            raise ConfigurationError(f"--map {field}={column} needs two names; write --map FIELD=COLUMN.")
    return _iter_mapped_rows(rows, columns) if columns else rows


def _iter_mapped_rows(rows: LocatedRows, columns: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    for location, source_row in rows:
        row = convert_mappings(_get_input_fields(source_row)) if isinstance(source_row, BaseModel) else source_row
        if isinstance(row, dict):  # any other type is rejected when the task is built
            mapped_fields = {field: _get_field_value(row, field, source, location) for field, source in columns.items()}
            if (
                "messages" in mapped_fields
                and "prompt" not in mapped_fields
                and flatten_task_data(row, Task).get("prompt")
            ):
                raise ConfigurationError(
                    f"{location} has a prompt, which would be sent in place of --map messages={columns['messages']}; "
                    f"write --map prompt={columns['messages']}, or add --map prompt=prompt to send the row's prompt."
                )
            row = (Cells if isinstance(row, Cells) else dict)({**row, **mapped_fields})
        yield location, row


def _get_input_fields(model: BaseModel) -> dict[str, Any]:
    """Return the row from which `model` was built, without a `task_id` that is only its content hash."""
    declared = type(model).model_fields
    row = {
        (declared[name].alias or name) if name in declared else name: value
        for name, value in model
        if value is not None or name in model.model_fields_set
    }
    if isinstance(model, Task):
        unset = {declared[name].alias or name for name in declared.keys() - model.model_fields_set}
        if model.task_id == compute_content_id({name: value for name, value in row.items() if name not in unset}):
            del row["task_id"]
    return row


def _get_field_value(row: dict[str, Any], field: str, source: str, location: str) -> Any:
    """A column named `source` takes precedence over a template, so column names may contain braces."""
    columns, flag = {**row, **flatten_task_data(row, Task)}, f"--map {field}={source}"

    def get_column(name: str, hint: str = "") -> Any:
        if (value := _find_column(columns, name)) is MISSING:
            raise _build_missing_column_error(columns, name, f"{location} has no column {name!r} for {flag}", hint)
        return value

    if is_template(source) and _find_column(columns, source) is MISSING:
        try:
            value = render_template(source, lambda name: get_column(name, " Write {{ and }} for literal braces."))
        except ValueError as error:
            raise ConfigurationError(
                f"{flag} is neither a column of {location} nor a valid template: {error}."
            ) from None
        value = VerbatimText(value) if isinstance(row, Cells) else value
    else:
        value = get_column(source)
    if field == "task_id" and value in (None, ""):
        raise ConfigurationError(f"{location} has nothing in {source!r} for {flag}; give it an id.")
    return value


def _find_column(columns: dict[str, Any], name: str) -> Any:
    return columns[name] if name in columns else get_path_value(columns, name.strip())


def _build_missing_column_error(columns: dict[str, Any], name: str, summary: str, hint: str) -> ConfigurationError:
    names = list(iter_field_names(columns, name))
    closest_name = next(
        (other for other in names if normalize_name(other) == normalize_name(name)), None
    ) or find_closest_name(name, names)
    column_list = ", ".join(map(repr, names[:_MAX_LISTED_COLUMNS])) + ", ..." * (len(names) > _MAX_LISTED_COLUMNS)
    suggestion = f"; did you mean {closest_name!r}?" if closest_name else "."
    return ConfigurationError(f"{summary}{suggestion} It has {column_list or 'no columns'}.{hint}")
