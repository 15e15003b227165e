"""`POST /aggregate_metrics`: the summary of `gym-host eval`, in NeMo Gym's layout."""

import asyncio
from collections import defaultdict
from typing import Any

from fastapi import Request, Response
from pydantic import BaseModel, ConfigDict

from gym_host.episodes.environment import get_lowest_reward
from gym_host.errors import EpisodeError, HostError, parse_request
from gym_host.runtime.catalog import Catalog, LoadedEnvironment
from gym_host.server.app import Routes
from gym_host.server.json_io import build_json_response
from gym_host_eval.statistics.summary import Summary, compute_environment_metrics, is_graded
from gym_host_nemo_gym.single_agent_turn import SingleAgentTurn

Row = dict[str, Any]

_COUNTS = ("episodes", "graded", "masked", "failures", "tasks")


class AggregateRequest(BaseModel):
    """Answers of `/verify` or `/run`. They are grouped into tasks by `_ng_task_index`, or else by `task_id`."""

    model_config = ConfigDict(defer_build=True)

    verify_responses: list[Row]


def add_routes(routes: Routes) -> None:
    catalog = routes.runtime.catalog
    sole_environment = catalog.select_environment().environment if len(catalog) == 1 else None

    @routes.post("/aggregate_metrics", AggregateRequest)
    async def aggregate_metrics(request: Request, body: Row) -> Response:
        """Figures over many results. Failed and masked ones are counted, and left out of every mean."""
        rows = parse_request(AggregateRequest, body).verify_responses
        if not isinstance(sole_environment, SingleAgentTurn):
            return build_json_response(await asyncio.to_thread(compute_aggregate, catalog, rows))
        try:  # a proxy for an external Resources Server forwards the request
            return build_json_response(await sole_environment.aggregate_metrics({"verify_responses": rows}))
        except EpisodeError as error:
            raise HostError(422 if error.terminal else 502, f"No metrics came: {error}") from None


def compute_aggregate(catalog: Catalog, rows: list[Row]) -> dict[str, Any]:
    summary = Summary(lowest={loaded.name: get_lowest_reward(loaded.environment) for loaded in catalog})
    graded: defaultdict[LoadedEnvironment, list[Row]] = defaultdict(list)
    labels: dict[Any, Row] = {}
    for row in rows:
        loaded = _find_environment(catalog, row)
        rollout = _to_rollout(row, loaded.name if loaded else "")
        index = row.get("_ng_task_index")
        label = {"task_id": rollout["task_id"], **({"_ng_task_index": index} if type(index) is int else {})}
        task = (rollout["environment"], label.get("_ng_task_index", rollout["task_id"]))
        labels.setdefault(task, label)
        summary.add(rollout, task)
        if loaded is not None and is_graded(rollout):
            graded[loaded].append(rollout)
    report = summary.report(
        {loaded.name: compute_environment_metrics(loaded.environment, rollouts) for loaded, rollouts in graded.items()}
    )
    groups = [
        {**labels[task], "mean/reward": score.mean, "rollouts": score.rollouts, "passes": score.passes}
        for task, score in summary.iter_task_scores()
    ]
    key_metrics = {f"pass@{k}": rate for k, rate in report["pass_at_k"].items()} | report["metrics"]
    if report["mean_reward"] is not None:
        key_metrics = {"mean/reward": report["mean_reward"], **key_metrics}
    return {
        "group_level_metrics": sorted(groups, key=lambda group: group.get("_ng_task_index", 0)),
        "agent_metrics": {
            **{name: report[name] for name in _COUNTS},
            **({"mean_reward_floor": report["mean_reward_floor"]} if rows else {}),
            **{f"pass^{k}": rate for k, rate in report["pass_all_k"].items()},
            **{f"mean/{name}": count / len(rows) for name, count in report["tokens"].items() if count},
            **key_metrics,
        },
        "key_metrics": key_metrics | {name: report[name] for name in ("masked", "failures") if report[name]},
        "environment_metrics": report["metrics"],
    }


def _find_environment(catalog: Catalog, row: Row) -> LoadedEnvironment | None:
    """A result without a known environment is still counted, but is not passed to any `metrics()`."""
    task_id = row.get("task_id")
    try:
        return catalog.select_environment_for_row(
            None, row, task_id.get("taskset") if isinstance(task_id, dict) else None
        )
    except HostError:
        return None


def _to_rollout(row: Row, environment: str) -> Row:
    """Convert `row` to the layout that `metrics()` reads. A flat result has its task's fields at the top level."""
    result, task_id = row.get("result"), row.get("task_id", row.get("_ng_task_index"))
    if isinstance(task_id, dict):
        task_id = task_id.get("task_id")
    rollout = {**row, **result} if isinstance(result, dict) and "reward" not in row else row
    defaults = {"task": rollout, "rollout_index": row.get("_ng_rollout_index", 0)}
    return {**defaults, **rollout, "environment": environment, "task_id": "" if task_id is None else str(task_id)}
