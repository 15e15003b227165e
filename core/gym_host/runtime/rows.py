"""A flat dataset row as a request. In that wire format, keys that start with `_ng_` are the collector's labels."""

from typing import Any

from gym_host.episodes.tasks import EpisodeId, Task
from gym_host.errors import parse_request
from gym_host.runtime.catalog import LoadedEnvironment


def parse_row_task(loaded: LoadedEnvironment, row: dict[str, Any]) -> Task:
    """Return the row's task. A row with only a `task_id` refers to the host's task of that id."""
    task_keys = {key for key in row if not key.startswith("_ng_")} - {"environment", "taskset", "task_source"}
    if task_keys == {"task_id"} and str(row["task_id"]) in loaded.tasks:
        return loaded.get_task(str(row["task_id"]))
    return loaded.get_task(None, row)


def parse_row_rollout_index(row: dict[str, Any]) -> int:
    index = row.get("_ng_rollout_index")
    return index if type(index) is int else 0


def parse_row_episode_id(row: dict[str, Any]) -> EpisodeId | None:
    rollout_id = row.get("_ng_rollout_id")
    if rollout_id is None and "_ng_task_index" in row:
        rollout_id = f"{row['_ng_task_index']}-{row.get('_ng_rollout_index', 0)}"
    if rollout_id is None:
        return None
    return parse_request(EpisodeId, {"rollout_id": rollout_id, "attempt": row.get("_ng_attempt_index") or 0})
