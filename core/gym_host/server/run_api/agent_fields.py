"""Rejecting a `/run` request that tries to choose the model or its sampling, which the host would otherwise ignore."""

from types import UnionType
from typing import Any

from gym_host.agents.options import AgentOptions
from gym_host.errors import HostError
from gym_host.runtime.catalog import LoadedEnvironment

_PARAMETERS: dict[str, type | UnionType] = {
    "model": str,
    "model_url": str,
    "model_api": str,
    "sampling": dict,
    "sampling_params": dict,
    "temperature": int | float,
    "top_p": int | float,
    "max_tokens": int,
    "max_output_tokens": int,
    "max_completion_tokens": int,
    "reasoning_effort": str,
}
"""The type with which each key of a flat row is a parameter of the model."""
_TYPED_REQUEST_KEYS = frozenset({*_PARAMETERS, *AgentOptions.model_fields, "responses_create_params"})
_MAX_TEMPERATURE = 2


def check_typed_request(body: dict[str, Any], options: AgentOptions) -> None:
    """Raise `HostError` for a top-level agent option that differs from the host's."""
    for key in sorted(_TYPED_REQUEST_KEYS.intersection(body)):
        if _differs_from_host(key, body[key], options):
            raise HostError(422, _describe_refusal(key, "task.task_input.responses_create_params"))


def check_flat_row(row: dict[str, Any], loaded: LoadedEnvironment, options: AgentOptions) -> None:
    """Like `check_typed_request`, unless the key is a column of the dataset."""
    for key in sorted(_PARAMETERS.keys() & row.keys()):
        if _differs_from_host(key, row[key], options) and not _is_dataset_column(key, row, loaded):
            advice = f"If {key!r} is a field of the task, send it inside 'task_data'."
            raise HostError(422, f"{_describe_refusal(key, 'responses_create_params')} {advice}")


def _differs_from_host(key: str, value: Any, options: AgentOptions) -> bool:
    return value not in (None, {}) and value != getattr(options, key, None)


def _is_dataset_column(key: str, row: dict[str, Any], loaded: LoadedEnvironment) -> bool:
    if not isinstance(row[key], _PARAMETERS[key]) or (key == "temperature" and not 0 <= row[key] <= _MAX_TEMPERATURE):
        return True
    if row.keys() <= {*_PARAMETERS, "task_id", "environment", "taskset", "task_source"} and "task_id" in row:
        return False  # only an id and parameters, so not a row of a dataset
    is_from_collector = "_ng_task_index" in row  # NeMo Gym posts a dataset's rows with all their columns
    own_task = loaded.tasks.get(str(row.get("task_id"))) or next(iter(loaded.tasks.values()), None)
    return is_from_collector or key in loaded.task_type.model_fields or hasattr(own_task, key)


def _describe_refusal(key: str, parameters_path: str) -> str:
    return (
        f"/run does not take {key!r} at the top level. The agent and its model are set when the host starts, as with "
        f"--model; sampling parameters go in {parameters_path}."
    )
