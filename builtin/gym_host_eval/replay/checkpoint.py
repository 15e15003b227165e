"""`make_checkpoint()`: a checkpoint from a stored rollout."""

from collections.abc import Mapping
from typing import Any

from gym_host.episodes.history import Event
from gym_host.episodes.lifecycle import generate_random_seed
from gym_host.serialization import encode
from gym_host_checkpoints.format import Header, extract_environment_version, serialize_checkpoint
from gym_host_checkpoints.restorer import ORDERED_TYPES
from gym_host_eval.redaction.secrets import REDACTED
from gym_host_eval.replay.recording import build_events, get_episode_id
from gym_host_eval.rollouts.provenance import get_recorded_sampling

_REQUIRED_FIELDS = ("environment", "task_id", "task", "responses_create_params", "response", "tool_calls")


def make_checkpoint(rollout: Mapping[str, Any], *, step: int) -> dict[str, Any]:
    """Return a checkpoint of `rollout`, a line of a rollouts file, after its first `step` model calls.

    Their tool calls have run. Raises `ValueError` if it has fewer steps, or if its record lacks that state.
    """
    if missing := next((field for field in _REQUIRED_FIELDS if field not in rollout), None):
        raise ValueError(f"make_checkpoint() takes a rollout that has a transcript, but this lacks {missing!r}.")
    response = rollout["response"]
    if response.get("ran_in_sandbox"):
        raise ValueError("the agent's command ran in the sandbox, so its steps are not recorded.")
    events = build_events(rollout)
    prefix = _take_steps([event for event in events if event["type"] in ORDERED_TYPES], step)
    if REDACTED.encode() in encode([event for event in prefix if event["type"] != "input"]):
        raise ValueError(f"a credential in the rollout's first {step} steps is stored as {REDACTED}.")
    setup = rollout.get("run", {}).get("setup", {})
    header = Header(
        environment=rollout["environment"],
        environment_version=extract_environment_version(setup),
        task_id=rollout["task_id"],
        task=None if REDACTED.encode() in encode(rollout["task"]) else rollout["task"],
        episode_id=get_episode_id(rollout),
        random_seed=response["random_seed"] if "random_seed" in response else generate_random_seed(),
        system_prompt=get_recorded_sampling(setup).system_prompt,
    )
    return serialize_checkpoint(header, prefix + [event for event in events if event["type"] not in ORDERED_TYPES])


def _take_steps(events: list[Event], count: int) -> list[Event]:
    starts = [index for index, event in enumerate(events) if event["type"] == "output" and event.get("is_step", True)]
    if type(count) is not int or not 0 <= count <= len(starts):
        raise ValueError(f"step must be from 0 to {len(starts)}, the rollout's number of model calls, not {count!r}.")
    prefix = events[: starts[count]] if count < len(starts) else events
    while prefix and prefix[-1]["type"] == "call":  # a call that no output requested belongs to the next step
        prefix.pop()
    return prefix
