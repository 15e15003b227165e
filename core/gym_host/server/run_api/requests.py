"""The two forms of `/run`: a typed request, and a flat dataset row. The response has the form of the request."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict

from gym_host.agents.options import AgentOptions
from gym_host.datasets.cells import restore_cells
from gym_host.episodes.outcomes import Outcome
from gym_host.episodes.tasks import EpisodeId, Task, TaskId
from gym_host.errors import parse_request
from gym_host.runtime.catalog import Catalog, LoadedEnvironment
from gym_host.runtime.rows import parse_row_episode_id, parse_row_rollout_index, parse_row_task
from gym_host.server.run_api.agent_fields import check_flat_row, check_typed_request

# Fields that a row from an earlier run may have, and that a new failure must not keep.
_RESULT_FIELDS = ("reward", "mask_sample", "response", "tool_calls", "turns", "stop_reason")


class TypedTask(BaseModel):
    task_id: TaskId
    task_input: dict[str, Any] | None = None


class TypedRunRequest(BaseModel):
    """With no `task_input`, the host's own task of that id is run. A flat dataset row is accepted too."""

    model_config = ConfigDict(extra="ignore")

    episode_id: EpisodeId
    task: TypedTask
    environment: str | None = None
    table_row: bool = False


@dataclass(slots=True)
class RunRequest:
    loaded: LoadedEnvironment
    task: Task
    episode_id: EpisodeId | None
    task_id: TaskId | None
    """`None` for a flat row."""
    body: dict[str, Any]

    @property
    def rollout_index(self) -> int:
        return parse_row_rollout_index(self.body)

    def build_response(self, outcome: Outcome) -> dict[str, Any]:
        if self.task_id is not None:
            response = {"episode_id": self.episode_id, "task_id": self.task_id, **outcome.to_response_fields()}
            if outcome.failure and self.body.get("failure_details") is True:  # NeMo Gym rejects extra fields
                response["failure"] = {**outcome.failure, "cause": outcome.cause, "partial": outcome.partial}
            return response
        row = {key: value for key, value in self.body.items() if key not in _RESULT_FIELDS and "_ng_failure" not in key}
        if outcome.failure is None:
            return {**row, **(outcome.result or {})}
        return {
            **row,
            "_ng_failure_class": "environment_server_failed",
            "_ng_failure_terminal": outcome.failure["terminal"],
            "_ng_failure_message": outcome.failure["failure_reason"],
            "_ng_failure_stage": outcome.failure["stage"],
        }


def read_run_request(body: dict[str, Any], catalog: Catalog, options: AgentOptions) -> RunRequest:
    """Raises `HostError` if the body is neither form, has agent options other than `options`, or an invalid task."""
    task = body.get("task")
    if isinstance(task, dict) and ("task_input" in task or ("episode_id" in body and "task_id" in task)):
        typed = parse_request(TypedRunRequest, body)
        check_typed_request(body, options)
        task_id, row = typed.task.task_id, typed.task.task_input
        if typed.table_row and row is not None:
            row = restore_cells(row)
        loaded = catalog.select_environment_for_row(typed.environment, row, task_id.taskset)
        return RunRequest(loaded, loaded.get_task(task_id.task_id, row), typed.episode_id, task_id, body)
    loaded = catalog.select_environment_for_row(None, body)
    check_flat_row(body, loaded, options)
    return RunRequest(loaded, parse_row_task(loaded, body), parse_row_episode_id(body), None, body)
