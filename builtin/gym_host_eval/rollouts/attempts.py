"""How a failed attempt, as a line of a rollouts file, counts in `mean_reward_floor` and `lost_attempts`."""

from collections.abc import Mapping
from typing import Any

from gym_host.failures import read_failure
from gym_host_eval.rollouts.migrations import count_lost_attempts, has_agent_begun

DEFAULT_RETRIES = 2
OUTAGE_POLL_SECONDS = 2


def is_counted_in_floor(rollout: Mapping[str, Any]) -> bool:
    """Return whether `mean_reward_floor` counts this failed rollout, which may lack any field."""
    stored = value if isinstance(value := rollout.get("failure"), dict) else {}
    failure = read_failure(stored)
    # NeMo Gym's form omits `cause`, and the kind alone does not show that the agent did not provoke the error.
    is_unverified = failure.is_fatal and "cause" not in stored
    return failure.counts_in_floor or is_unverified or count_lost_attempts(rollout) > 0


def is_lost_attempt(rollout: Mapping[str, Any]) -> bool:
    """Return whether this failed attempt stays in the floor after a retry, since the agent may have provoked it."""
    return has_agent_begun(rollout) and read_failure(rollout["failure"]).counts_in_floor


def has_agent_acted(rollout: Mapping[str, Any]) -> bool:
    """Return whether the agent may have produced output or called a tool before this attempt failed."""
    if "response" not in rollout:
        return bool(rollout["run"]["agent_began"])
    response = rollout["response"]
    has_model_calls = any(conversation.get("model_calls") for conversation in response.get("agent_conversations") or ())
    return bool(response["output"] or rollout["tool_calls"] or response.get("usage") or has_model_calls)


def is_excusable(rollout: Mapping[str, Any]) -> bool:
    """Return whether this failed attempt can be excluded from `lost_attempts` if its error affects all episodes.

    A program behind the model proxy writes its own requests, so it can provoke the same error in every attempt.
    """
    is_proxied = "agent_conversations" in rollout.get("response", {})
    return not (is_proxied and has_agent_acted(rollout) and is_lost_attempt(rollout))
