"""Builds what the trackers log from the summary and the rollouts file, in both of which secrets are redacted."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from gym_host import ConfigurationError, read_rollouts

DEFAULT_PROJECT = "gym-host"
COLUMNS = (
    *("environment", "task_id", "rollout_index", "reward", "masked", "stop_reason", "failure"),
    *("prompt", "reply", "tool_calls", "input_tokens", "output_tokens", "duration_ms"),
)
_MAX_ROWS = 10_000
_MAX_TEXT_LENGTH = 1000


@dataclass(frozen=True)
class RunRecord:
    id: str
    """Unchanged by a resume, so that the tracker updates its run."""
    name: str
    config: dict[str, Any]
    metrics: dict[str, float]
    rows: list[list[Any]]


def require_library(name: str) -> None:
    """Fail before the evaluation starts, without the cost of importing the library in every worker."""
    if find_spec(name) is None:
        raise ConfigurationError(f"{name} is not installed; install gym-host-tracking[{name}]")


def build_record(summary: Mapping[str, Any]) -> RunRecord:
    setups, path = summary["setup"], summary["rollouts_path"]
    first_setup = next(iter(setups.values()))
    environments = "+".join(setups)
    names = summary["suite"] or {"model": first_setup.get("model") or first_setup["agent"], "benchmark": environments}
    config = {**names, "environment": environments, "rollouts_path": path}
    config["setup"] = first_setup if len(setups) == 1 else setups
    omitted_keys = {"setup", "suite", "pass_threshold", *(["environments"] if len(setups) == 1 else [])}
    values = iter_leaves({key: value for key, value in summary.items() if key not in omitted_keys})
    metrics = {key: value for key, value in values if type(value) in (int, float)}
    rows: list[list[Any]] = []
    start_times = []
    for rollout in read_rollouts(path):
        if "failure" not in rollout:  # a resume may replace a failure
            start_times.append(rollout["run"]["started_at"])
        if len(rows) < _MAX_ROWS:
            rows.append(_build_row(rollout))
    identity = json.dumps([config, min(start_times, default=None)], sort_keys=True)
    run_id = hashlib.sha256(identity.encode()).hexdigest()[:24]
    return RunRecord(run_id, "{benchmark} for {model}".format_map(names), config, metrics, rows)


def iter_leaves(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of nested dicts with its dotted path. An interval becomes `low` and `high`."""
    for key, value in table.items():
        if key == "reward_interval" and isinstance(value, list):
            value = dict(zip(("low", "high"), value, strict=False))
        if isinstance(value, dict):
            yield from iter_leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _build_row(rollout: Mapping[str, Any]) -> list[Any]:
    response, failure = rollout.get("response") or {}, rollout.get("failure")
    usage = response.get("usage") or {}
    input_items = (rollout.get("responses_create_params") or {}).get("input") or str(
        rollout["task"].get("prompt") or ""
    )
    cells = {
        **rollout,
        "masked": bool(rollout.get("mask_sample")),
        "failure": failure and _truncate_text(f"{failure.get('failure_kind', 'unknown')}: {failure['failure_reason']}"),
        "prompt": _get_last_text(input_items, "user"),
        "reply": _get_last_text(response.get("output", []), "assistant"),
        "tool_calls": len(rollout.get("tool_calls") or ()),
        "input_tokens": usage.get("input_tokens"),
        "output_tokens": usage.get("output_tokens"),
        "duration_ms": rollout["run"]["duration_ms"],
    }
    return [cells.get(column) for column in COLUMNS]


def _get_last_text(items: str | list[dict[str, Any]], role: str) -> str:
    content = items
    if not isinstance(items, str):
        content = next((item.get("content") or "" for item in reversed(items) if item.get("role") == role), "")
    return _truncate_text(content if isinstance(content, str) else "".join(part.get("text", "") for part in content))


def _truncate_text(text: str) -> str:
    """Keep both ends, since a reply's answer is usually at its end."""
    half = _MAX_TEXT_LENGTH // 2
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:half]}…{text[1 - half :]}"
