"""The task selection options."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator, model_validator
from pydantic_core import to_jsonable_python

from gym_host.datasets.fields import format_literal
from gym_host.file_arguments import get_argument_path, read_text_argument
from gym_host.limits import Options, metavar

_MAX_COUNT = 2**62


class SelectionOptions(Options):
    """Choosing tasks"""

    task_id: list[str] = Field(
        [],
        description="Only this task, or those that a file lists, one to a line. Repeatable.",
        json_schema_extra=metavar("ID|@FILE"),
    )
    where: list[str] = Field(
        [], description="Only tasks with this value. Repeatable.", json_schema_extra=metavar("[NAME.]FIELD=VALUE")
    )
    limit: int | None = Field(None, ge=1, le=_MAX_COUNT, description="Only the first N tasks of each environment.")
    sample: int | None = Field(None, ge=1, le=_MAX_COUNT, description="N tasks at random, the same ones each time.")
    sample_seed: int = Field(0, description="Another seed gives another sample.")
    shard: tuple[int, int] | None = Field(
        None,
        description="Part I of N, counted from 0. auto reads both from a Slurm array or a Kubernetes indexed Job.",
        json_schema_extra=metavar("I/N|auto"),
    )

    @field_validator("task_id", mode="before")
    @classmethod
    def _read_ids(cls, value: Any) -> list[str]:
        ids = []
        for entry in _to_list(value):
            text = read_text_argument(entry if isinstance(entry, Path) else str(entry))
            ids += [line.strip() for line in text.split("\n") if line.strip()] if get_argument_path(entry) else [text]
        if not ids and value is not None:  # an empty filter result must not select every task
            raise ValueError("it lists no task")
        return ids

    @field_validator("where", mode="before")
    @classmethod
    def _read_conditions(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            return list(_flatten_conditions(value))
        for condition in (conditions := _to_list(value)):
            if not re.match(r"[^=]*[^=!<>\s]\s*=", str(condition)):
                raise ValueError(f"{condition!r} is not FIELD=VALUE, which is the only kind of condition")
        return conditions

    @field_validator("shard", mode="before")
    @classmethod
    def _read_shard(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value.strip() == "auto":
            return _read_scheduler_shard()
        if (parts := re.fullmatch(r"\s*([0-9]{1,18})\s*/\s*([0-9]{1,18})\s*", value)) is None:
            raise ValueError("write I/N, as in 0/4 for the first of four parts, or auto")
        return parts.groups()

    @model_validator(mode="after")
    def _check_shard_and_seed(self) -> Self:
        if self.shard and not 0 <= self.shard[0] < self.shard[1]:
            index, count = self.shard
            hint = f"they are 0/{count} to {count - 1}/{count}" if count > 0 else "N is at least 1"
            raise ValueError(f"there is no --shard {index}/{count}; {hint}")
        if self.sample_seed and self.sample is None:
            raise ValueError("--sample-seed chooses the tasks of --sample N, so give that too")
        return self


def _read_scheduler_shard() -> tuple[int, int]:
    """Return the shard's index and the shard count from the variables of a Slurm array or a Kubernetes indexed Job."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        task_id, count = _read_integer_variable("SLURM_ARRAY_TASK_ID"), _read_integer_variable("SLURM_ARRAY_TASK_COUNT")
        first = _read_integer_variable("SLURM_ARRAY_TASK_MIN", default=0)
        step = _read_integer_variable("SLURM_ARRAY_TASK_STEP", default=1) or 1
        last = first + (count - 1) * step
        if _read_integer_variable("SLURM_ARRAY_TASK_MAX", default=last) != last:
            raise ValueError("auto needs a Slurm array without gaps, such as --array=0-7; otherwise write I/N")
        return (task_id - first) // step, count
    if "JOB_COMPLETION_INDEX" in os.environ:
        if "JOB_COMPLETION_COUNT" not in os.environ:
            raise ValueError("Kubernetes gives a pod only its index; set JOB_COMPLETION_COUNT to the Job's completions")
        return _read_integer_variable("JOB_COMPLETION_INDEX"), _read_integer_variable("JOB_COMPLETION_COUNT")
    raise ValueError("auto needs SLURM_ARRAY_TASK_ID or JOB_COMPLETION_INDEX, and neither is set; write I/N")


def _read_integer_variable(name: str, default: int | None = None) -> int:
    if not (text := os.environ.get(name, "" if default is None else str(default))).isdecimal():
        raise ValueError(f"auto needs a non-negative integer in {name}, which is {repr(text) if text else 'not set'}")
    return int(text)


def _flatten_conditions(table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield `FIELD=VALUE` strings. A nested table extends the path, since TOML parses `where.meta.split` as one."""
    for name, values in table.items():
        field = f"{prefix}{name}"
        if isinstance(values, Mapping) and values:
            yield from _flatten_conditions(values, f"{field}.")
        elif value_list := _to_list([values] if values is None else values):
            yield from (
                f"{field}={format_literal(to_jsonable_python(value, fallback=_unwrap_numpy_scalar))}"
                for value in value_list
            )
        else:
            raise ValueError(f"it lists no value for {field!r}")


def _unwrap_numpy_scalar(value: Any) -> Any:
    """Convert a NumPy scalar to the built-in type."""
    if not hasattr(value, "item"):
        raise ValueError(f"a field can only be compared with a value, not with a {type(value).__name__}")
    return value.item()


def _to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
