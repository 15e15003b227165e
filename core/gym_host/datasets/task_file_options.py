"""The options that say how to read a task file whose content does not describe its rows."""

from collections import Counter
from typing import Any

from pydantic import Field, field_validator

from gym_host.limits import Options, metavar


class TaskFileOptions(Options):
    """Reading task files"""

    columns: tuple[str, ...] | None = Field(
        None,
        min_length=1,
        description="The column names of a CSV or TSV file that has no header.",
        json_schema_extra=metavar("A,B,C"),
    )
    rows_key: str | None = Field(
        None,
        min_length=1,
        description="The key under which a JSON object has the array of rows.",
        json_schema_extra=metavar("KEY"),
    )

    @field_validator("columns", mode="before")
    @classmethod
    def _split_columns(cls, columns: Any) -> Any:
        if isinstance(columns, set | frozenset):
            raise ValueError("a set has no order; give a list of names")
        return columns.split(",") if isinstance(columns, str) else columns

    @field_validator("columns")
    @classmethod
    def _check_columns(cls, columns: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if columns is None:
            return None
        names = tuple(name.strip() for name in columns)
        if "" in names:
            raise ValueError(f"column {names.index('') + 1} has no name; name every column, as in question,answer")
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{count} columns are named {name!r}")
        return names


DEFAULT_FILE_OPTIONS = TaskFileOptions.model_construct()
