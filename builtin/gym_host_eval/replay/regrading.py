"""Replays a whole file in order, and writes it again with the new grades."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from gym_host.datasets.decompression import open_decompressed
from gym_host.episodes.attachments import ATTACHED_FILES
from gym_host.episodes.outcomes import build_failure_outcome, build_rollout
from gym_host.errors import ConfigurationError, EpisodeError
from gym_host.http_client.retries import Retries
from gym_host.runtime.runtime import Runtime
from gym_host_eval.redaction.secrets import remove_token_ids
from gym_host_eval.replay.recording import POST_AGENT_STAGES
from gym_host_eval.replay.replay import Replay, replay_rollout
from gym_host_eval.rollouts.provenance import collect_secrets
from gym_host_eval.rollouts.reader import Rollout, has_transcript, read_lines
from gym_host_eval.rollouts.sequences import has_secret_in_token_ids
from gym_host_eval.rollouts.writer import open_compressor, open_locked, replace_atomically, wrap_write_errors

_RETRIES = 2
_TRANSCRIPT_FIELDS = (
    "responses_create_params",
    "response",
    "tool_calls",
    "turns",
    "stop_reason",
    "ng_agent_observations",
    ATTACHED_FILES,
)


async def replay_all(
    runtime: Runtime, rollouts: Iterable[Rollout], concurrency: int, path: Path
) -> AsyncGenerator[tuple[Rollout, Replay | None]]:
    """Yield each rollout with its replay, which is `None` for a failure whose agent had not finished."""
    secrets = collect_secrets(runtime)

    async def replay_with_retries(rollout: Rollout) -> tuple[Rollout, Replay | None]:
        if "failure" in rollout and not (
            rollout["failure"].get("stage") in POST_AGENT_STAGES and has_transcript(rollout)
        ):
            return rollout, None
        retries = Retries(_RETRIES)
        while is_retryable_failure(replay := await replay_rollout(runtime, rollout, secrets, path)):
            if not await retries.wait():
                break
        return rollout, replay

    running: deque[asyncio.Task[tuple[Rollout, Replay | None]]] = deque()
    try:
        for rollout in rollouts:
            running.append(asyncio.create_task(replay_with_retries(rollout)))
            if len(running) >= concurrency:
                yield await running.popleft()
        while running:
            yield await running.popleft()
    finally:
        for task in running:
            task.cancel()


def is_retryable_failure(replay: Replay | None) -> bool:
    """Return whether `replay` failed for a transient reason, such as a judge's outage."""
    if replay is None or replay.divergence or (failure := replay.outcome.get_failure()) is None:
        return False
    return failure.is_retryable


def get_ungraded_reason(replay: Replay) -> str | None:
    return replay.divergence or (replay.outcome.failure or {}).get("failure_reason")


def apply_regrade(
    rollout: Rollout, replay: Replay | None, setup: Mapping[str, Any], lowest_reward: float, task_digest: str | None
) -> Rollout:
    """Return `rollout` with the replay's grade and `setup`, and with the recorded transcript that the agent saw.

    A replay that diverged from that transcript yields a failure instead of a grade.
    """
    if has_secret_in_token_ids(rollout):
        rollout = remove_token_ids(rollout)
    if replay is None:
        return rollout
    outcome = replay.outcome
    if replay.divergence:
        outcome = build_failure_outcome(
            EpisodeError(replay.divergence, kind="replay_diverged", terminal=True), "verification"
        )
    line = build_rollout(rollout["environment"], replay.task, rollout["rollout_index"], outcome)
    line.pop(ATTACHED_FILES, None)  # the recorded files belong to the recorded transcript
    line.update({key: rollout[key] for key in _TRANSCRIPT_FIELDS if key in rollout})
    run = {key: value for key, value in rollout.get("run", {}).items() if key not in ("agent_began", "lowest_reward")}
    run.update(setup={**run.get("setup", {}), **setup}, regraded_from=rollout.get("reward"))
    if task_digest:
        run["task_digest"] = task_digest
    if lowest_reward:
        run["lowest_reward"] = lowest_reward
    if outcome.result is None:
        run["agent_began"] = True
    return {**line, "run": run}


@contextmanager
def open_regraded_file(path: Path, source: Path) -> Iterator[BinaryIO]:
    """Yield the file for regraded lines. It may replace only an earlier regraded file."""
    if path.exists() and path.samefile(source):
        raise ConfigurationError(f"-o would overwrite {source}, the file to replay; give another name.")
    is_new = not path.exists()
    with open_locked(path), open_decompressed(path) as existing_file:
        for line in read_lines(existing_file, path):
            rollout = line.rollout or {}
            if "failure" not in rollout and "regraded_from" not in rollout.get("run", {}):
                raise ConfigurationError(f"{path} holds rollouts that replay did not write; give another -o FILE.")
        try:
            with (
                wrap_write_errors(path),
                replace_atomically(path) as file,
                open_compressor(file, path.suffix) as stream,
            ):
                yield stream
        except BaseException:
            if is_new:
                path.unlink()
            raise
