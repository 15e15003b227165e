"""Tasks, task ids and episode ids."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from gym_host.mappings import convert_mappings
from gym_host.models.chat import Input, to_items
from gym_host.models.items import Item
from gym_host.tools.padding import strip_nulls, strip_parameter_padding

_ID_FIELDS = ("task_id", "problem_id", "instance_id", "id")
_OPENING_FIELDS = ("prompt", "messages", "responses_create_params")
# Parameters that the host or the agent sets. A row's values for them are ignored.
NOT_SAMPLING = frozenset({"input", "tools", "model", "stream", "background", "previous_response_id"})
_IDENTIFYING_PARAMETERS = ("input", "instructions", "tools")


class EpisodeId(BaseModel):
    """The caller's label for an episode. It grants no access, and callers may reuse it."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    rollout_id: str = Field(min_length=1, max_length=1000)
    attempt: int = Field(default=0, ge=0)


class TaskId(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    taskset: str
    task_id: str


class Task(BaseModel):
    """One row of a dataset. Subclass it to declare the fields that your environment needs."""

    model_config = ConfigDict(extra="allow")

    task_id: str = ""
    prompt: str | list[dict[str, Any]] | None = None
    messages: list[dict[str, Any]] | None = None
    responses_create_params: dict[str, Any] | None = None

    def opening_input(self) -> list[Item]:
        """Return the default input of `agent.respond()`. It is empty if the task has no prompt."""
        for opening in (self.prompt, self.messages, (self.responses_create_params or {}).get("input")):
            if opening is not None:
                return to_task_items(opening)
        return []

    @model_validator(mode="before")
    @classmethod
    def _flatten_and_identify(cls, row: Any) -> Any:
        if not isinstance(row, Mapping):
            return row
        fields = flatten_task_data(row, cls)
        fields["task_id"] = get_explicit_id(fields) or compute_content_id(fields)
        return fields

    @field_validator(*_OPENING_FIELDS)
    @classmethod
    def _check_opening(cls, value: Any, info: ValidationInfo) -> Any:
        opening = value.get("input") if value is not None and info.field_name == "responses_create_params" else value
        if opening is not None and not isinstance(opening, str):
            to_task_items(opening)
        return value


def to_task_items(content: Input) -> list[Item]:
    """Convert a task's text or messages to items without null padding. The task is not modified."""
    return to_items(strip_nulls(convert_mappings(content)), "user")


def to_task_row(task: Task) -> dict[str, Any]:
    """Return the task as a row of a task file."""
    row = task.model_dump(mode="json", by_alias=True)
    return {key: value for key, value in row.items() if value is not None or key not in _OPENING_FIELDS}


def get_sampling_parameters(parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the Responses parameters that are sent to the model, without null padding."""
    return {
        key: strip_parameter_padding(convert_mappings(value), key)
        for key, value in (parameters or {}).items()
        if key not in NOT_SAMPLING and value is not None
    }


def flatten_task_data(row: Mapping[str, Any], task_type: type[Task]) -> dict[str, Any]:
    """Return a copy of `row` with the fields of its `task_data` at the top level."""
    fields = dict(row)
    if isinstance(fields.get("task_data"), Mapping) and "task_data" not in task_type.model_fields:
        return {**fields.pop("task_data"), **fields}
    return fields


def get_explicit_id(row: Mapping[str, Any]) -> str | None:
    for field in _ID_FIELDS:
        value = row.get(field)
        if field == "task_id" and isinstance(value, Mapping):  # the TaskId of a typed request
            value = value.get("task_id")
        if value is not None and value != "":
            return str(value).encode(errors="backslashreplace").decode()  # a file's name may have a lone surrogate
    return None


def compute_content_id(row: Mapping[str, Any]) -> str:
    """Return the id of a row that has none. Rollouts files store these ids, so the hash must never change."""
    content = {key: value for key, value in row.items() if not key.startswith("_ng_") and key != "task_id"}
    if isinstance(parameters := content.get("responses_create_params"), Mapping):
        identifying = {key: parameters[key] for key in _IDENTIFYING_PARAMETERS if parameters.get(key) is not None}
        content["responses_create_params"] = identifying
    if not content.get("responses_create_params"):
        content.pop("responses_create_params", None)
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=_to_jsonable).encode()).hexdigest()[:16]


def _to_jsonable(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump()
    if isinstance(value, Mapping):
        return dict(value)
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else str(value)
