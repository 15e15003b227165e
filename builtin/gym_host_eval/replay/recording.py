"""Converts a stored rollout to the events of a checkpoint."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from pydantic import ValidationError

from gym_host.episodes.history import Event
from gym_host.episodes.tasks import EpisodeId
from gym_host.models.items import Item
from gym_host.serialization import decode, encode, encode_text
from gym_host_eval.rollouts.migrations import get_turn_sizes

POST_AGENT_STAGES = ("verification", "cleanup")

_CALL_FIELDS = ("name", "status", "is_error", "output", "has_images")


def build_events(rollout: Mapping[str, Any]) -> list[Event]:
    """Return the events of a rollout that has a transcript. They share their items with it."""
    response = rollout["response"]
    items = rollout["responses_create_params"]["input"] + response["output"]
    calls, turns = list(map(_to_call_event, rollout["tool_calls"])), get_turn_sizes(rollout)
    stop_reason = rollout.get("stop_reason", "completed")
    # No call starts between turns or after the last, so those that no turn counts came first.
    call_end = max(len(calls) - sum(turn["tool_calls"] for turn in turns), 0)
    events: list[Event] = []
    start = call_start = 0
    for turn in turns:
        input_end = start + turn["input_items"]
        end, call_end = input_end + turn["output_items"], call_end + turn["tool_calls"]
        events.append({"type": "input", "items": items[start:input_end]})
        events += _iter_turn_events(items[input_end:end], calls[call_start:call_end], turn.get("steps"))
        reason = turn.get("stop_reason", stop_reason)
        is_stopped = turn.get("stopped", stop_reason != "completed" and turn is turns[-1])
        if is_stopped and reason != "ended_by_tool":  # the tool decides that again
            events.append({"type": "stop", "reason": reason})
        start, call_start = end, call_end
    if "failure" not in rollout or rollout["failure"].get("stage") in POST_AGENT_STAGES:
        events.append({"type": "end"})
    unknown = set(response.get("unknown_tool_calls", ()))
    names = [item.get("name", "") for index, item in enumerate(response["output"]) if index in unknown]
    return [
        *events,
        *({"type": "simulated", "items": output} for output in response.get("simulator_outputs") or ()),
        *response.get("role_replies", ()),
        {"type": "totals", "unknown_tools": names, "is_full": False, "role_usage": {}},
    ]


def get_episode_id(rollout: Mapping[str, Any]) -> EpisodeId | None:
    """Return the recorded episode id, since an environment may use it as a random seed."""
    try:
        return EpisodeId.model_validate(rollout.get("run", {}).get("episode_id"))
    except ValidationError:
        return None


def _to_call_event(call: Mapping[str, Any]) -> Event:
    event = {"type": "call", **{field: call[field] for field in _CALL_FIELDS if field in call}}
    if call["status"] == "timed_out":
        event["duration_ms"] = call.get("duration_ms", 0)
    arguments = call["arguments"]
    return {**event, "arguments": arguments if isinstance(arguments, str) else encode(arguments).decode()}


def _iter_turn_events(items: list[Item], calls: list[Event], step_count: int | None) -> Iterator[Event]:
    """Yield each of `calls`, in order, after the output that requested it. One that none did precedes the next step."""
    indexes: dict[tuple[Any, Any], deque[int]] = {}
    for index, call in enumerate(calls):
        indexes.setdefault(_get_call_signature(call), deque()).append(index)
    runs = [(is_result, list(run)) for is_result, run in groupby(items, _is_result)]
    is_one_step = step_count == 1  # such as a turn of an agent that reports no model calls
    next_index = 0
    for run_index, (is_result, run) in enumerate(runs):
        if is_result:
            yield {"type": "results", "items": run}
            continue
        matches: list[int] = []
        for item in run:
            candidates = indexes.get(_get_call_signature(item)) if item.get("type") == "function_call" else None
            while candidates and candidates[0] < next_index:
                candidates.popleft()
            matches += [candidates.popleft()] if candidates else []
        start = min(matches, default=len(calls) if run_index == len(runs) - 1 else next_index)
        end = max(matches, default=start - 1) + 1
        yield from calls[next_index:start]
        yield {"type": "output", "items": run, **({"is_step": False} if is_one_step and run_index else {})}
        yield from calls[start:end]
        next_index = end
    yield from calls[next_index:]


def _is_result(item: Item) -> bool:
    return item.get("type") == "function_call_output"


def _get_call_signature(call: Mapping[str, Any]) -> tuple[str, bytes]:
    """Return the same value for a `function_call` item and for the event of its call."""
    arguments = encode_text(str(call.get("arguments", "")))
    try:
        return str(call.get("name")), encode(decode(arguments.strip() or b"{}"))
    except ValueError:
        return str(call.get("name")), arguments
