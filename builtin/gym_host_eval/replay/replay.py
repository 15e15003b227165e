"""Replay: a rollout's recorded calls and answers, played to a fresh environment with no agent."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gym_host.episodes.outcomes import Outcome, build_failure_outcome
from gym_host.episodes.tasks import to_task_row
from gym_host.errors import EpisodeError, HostError
from gym_host.runtime.runtime import Runtime
from gym_host.serialization import encode
from gym_host_eval.redaction.secrets import REDACTED, Secrets, is_redacted_form
from gym_host_eval.replay.recording import get_episode_id
from gym_host_eval.replay.replayer import Difference, Replayer
from gym_host_eval.replay.saved_work import SavedWorkReplayer, describe_missing_processes
from gym_host_eval.rollouts.provenance import get_recorded_sampling
from gym_host_eval.rollouts.reader import Rollout
from gym_host_eval.rollouts.runs import get_setup

_REWARD_TOLERANCE = 1e-9


@dataclass(frozen=True, slots=True)
class Replay:
    outcome: Outcome
    differences: list[Difference]
    task: dict[str, Any]
    """The row of the task that was played."""
    is_outdated: bool
    """Whether the environment's own task of that id has changed since."""
    divergence: str | None
    """Why the outcome is not that of the recorded conversation, if it is not."""


async def replay_rollout(runtime: Runtime, rollout: Rollout, secrets: Secrets, path: Path | None = None) -> Replay:
    """Replay a rollout of the file `path` that has a transcript. Raises `HostError` without its environment."""
    loaded = runtime.catalog.select_environment(rollout["environment"])
    has_saved_work = rollout["response"].get("ran_in_sandbox")
    player = (
        SavedWorkReplayer(rollout, runtime.http, secrets, path)
        if has_saved_work
        else Replayer(rollout, runtime.http, secrets)
    )
    task_id, row = rollout["task_id"], rollout["task"]
    served_task = loaded.tasks.get(task_id)
    is_outdated = (
        served_task is not None
        and loaded.has_own_tasks
        and not (loaded.is_same_task(task_id, row) or is_redacted_form(row, to_task_row(served_task)))
    )
    try:
        # The recorded task, unless `--tasks` gives another of its id. The served one may hold more than its row.
        task = loaded.get_task(task_id, row) if served_task is None or is_outdated else served_task
    except HostError as error:
        outcome = build_failure_outcome(EpisodeError(error.message, kind="invalid_task", terminal=True), "seed")
    else:
        episode = await runtime.pool.start(
            loaded.environment,
            task,
            lambda _: player,
            episode_id=get_episode_id(rollout),
            rollout_index=None,
            sampling=get_recorded_sampling(get_setup(rollout)),
            journal=player,
        )
        outcome, row = await episode.wait(), to_task_row(task)
    outcome = secrets.redact_outcome(outcome)
    differences = [*player.differences, *_compare_outcome(rollout, outcome, player)]
    divergence = _describe_divergence(rollout, row, outcome, differences)
    if divergence and has_saved_work:  # the reward of incomplete work is not reported
        differences = [*player.differences, Difference("failure", "reward", rollout.get("reward"), divergence)]
    return Replay(outcome, differences, {**secrets.redact(row), "task_id": task_id}, is_outdated, divergence)


def _describe_divergence(
    rollout: Rollout, row: dict[str, Any], outcome: Outcome, differences: list[Difference]
) -> str | None:
    if reason := describe_missing_processes(rollout, outcome):
        return reason
    if first := next(
        (difference for difference in differences if difference.kind in ("input", "output", "turns")), None
    ):
        return f"the replayed conversation differs from the recorded one: {first.place}"
    if outcome.failure is not None and outcome.failure.get("failure_kind") == "replay_diverged":
        return str(outcome.failure["failure_reason"])
    contents = [item.get("content") for item in rollout["response"]["output"]]
    if differences and REDACTED.encode() in encode(
        [row, contents, [call["arguments"] for call in rollout["tool_calls"]]]
    ):
        return f"the replay had {REDACTED} where the episode had a credential; if that is in the task, give --tasks"
    return None


def _compare_outcome(rollout: Rollout, outcome: Outcome, player: Replayer) -> list[Difference]:
    reward = None if "failure" in rollout else rollout["reward"]
    if outcome.result is None:
        return [Difference("failure", "reward", reward, (outcome.failure or {})["failure_reason"])]
    found = []
    if player.turn_count != player.recorded_turn_count:
        found.append(Difference("turns", "number of turns", player.recorded_turn_count, player.turn_count))
    if reward is None or abs(outcome.result["reward"] - reward) > _REWARD_TOLERANCE:
        found.append(Difference("reward", "reward", reward, outcome.result["reward"]))
    if outcome.result["mask_sample"] != (masked := rollout.get("mask_sample", False)):
        found.append(Difference("reward", "mask_sample", masked, outcome.result["mask_sample"]))
    return found
