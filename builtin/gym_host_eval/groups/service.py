"""Plays one task several times at once with the host's agent."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from time import monotonic
from typing import Any, Self

from gym_host.episodes.attachments import get_attachments
from gym_host.episodes.environment import get_lowest_reward
from gym_host.episodes.large_json import JsonDocument
from gym_host.episodes.outcomes import Outcome, build_failure_outcome, build_rollout
from gym_host.episodes.sampling import Sampling
from gym_host.episodes.tasks import EpisodeId, Task, to_task_row
from gym_host.errors import ConfigurationError, EpisodeError, HostError, parse_request
from gym_host.failures import Failure
from gym_host.http_client.retries import Retries
from gym_host.models.items import new_id
from gym_host.models.policy_client import Policy, current_policy
from gym_host.runtime.catalog import LoadedEnvironment
from gym_host.runtime.runtime import Runtime
from gym_host.serialization import encode
from gym_host_checkpoints.service import CheckpointService, SavedEpisode
from gym_host_eval.groups.requests import GroupRequest, reject_routing_parameters, resolve_sampling
from gym_host_eval.rollouts.attempts import DEFAULT_RETRIES, OUTAGE_POLL_SECONDS, has_agent_acted, is_lost_attempt
from gym_host_eval.rollouts.provenance import collect_secrets, describe_setup
from gym_host_eval.rollouts.reader import Rollout
from gym_host_eval.rollouts.sequences import iter_training_sequences

_IN_PROCESS_AGENTS = ("simple", "reference")


@dataclass(frozen=True, slots=True)
class _GroupPlan:
    """What the rollouts of one group share."""

    id: str
    loaded: LoadedEnvironment
    task: Task
    row: dict[str, Any]
    sampling: Sampling
    policy: Policy
    run_fields: dict[str, Any]
    base_url: str | None
    saved: SavedEpisode | None


class GroupService:
    """One worker's groups. Cancelling `run` ends the group's episodes."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._secrets = collect_secrets(runtime)
        self._setups = {loaded: describe_setup(runtime, loaded) for loaded in runtime.catalog}
        self._checkpoints = CheckpointService(runtime)
        self._has_result = False
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        if self._runtime.setup.agent.agent not in _IN_PROCESS_AGENTS:
            from gym_host.server.listener import serve_runtime
            from gym_host.server.options import ServerOptions

            await self._stack.enter_async_context(serve_runtime(self._runtime, ServerOptions(port=0), tools_only=True))
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stack.aclose()

    async def run(self, body: Any, base_url: str | None = None) -> JsonDocument:
        """Return the fields of a `Group`. Raises `HostError` for a rejected request."""
        request = parse_request(GroupRequest, body)
        plan = self._build_plan(request, base_url)
        try:
            async with asyncio.TaskGroup() as tasks:
                running = [tasks.create_task(self._run_rollout(plan, index)) for index in range(request.group_size)]
        except* HostError as errors:
            raise errors.exceptions[0] from None
        attempts = [task.result() for task in running]
        rollouts = [_build_line(plan, index, *attempt) for index, attempt in enumerate(attempts)]
        lines = (outcome.encode_rollout(line) for (outcome, _), line in zip(attempts, rollouts, strict=True))
        encoded_rollouts = b"[%b]" % b",".join(lines)
        has_binary_files = any("base64" in entry for rollout in rollouts for entry in get_attachments(rollout))
        # One search of the group is much faster than one per rollout, but it cannot find a secret in base64.
        if has_binary_files or self._secrets.occur_in(encoded_rollouts):
            row = {**self._secrets.redact(plan.row), "task_id": plan.task.task_id}
            rollouts = [
                {**_build_line(plan, index, self._secrets.redact_outcome(outcome), run), "task": row}
                for index, (outcome, run) in enumerate(attempts)
            ]
            encoded_rollouts = encode(rollouts)
        fields = {
            "id": plan.id,
            "environment": plan.loaded.name,
            "task_id": plan.task.task_id,
            "rewards": [None if "failure" in line or line["mask_sample"] else line["reward"] for line in rollouts],
            "sequences": self._build_sequences(rollouts),
        }
        return JsonDocument(b'%b,"rollouts":%b}' % (encode(fields)[:-1], encoded_rollouts))

    def _build_plan(self, request: GroupRequest, base_url: str | None) -> _GroupPlan:
        runtime = self._runtime
        if request.checkpoint is None:
            loaded = runtime.catalog.select_environment_for_row(request.environment, request.task)
            task, saved = loaded.get_task(request.task_id, request.task), None
        else:
            saved = self._checkpoints.load(request)
            loaded, task = saved.loaded, saved.task
        if task is not loaded.tasks.get(task.task_id):  # the caller wrote it
            reject_routing_parameters(task.responses_create_params)
        try:
            agent, lowest_reward = runtime.agent, get_lowest_reward(loaded.environment)
        except ConfigurationError as error:
            raise HostError(422, f"The host cannot play a group: {error}") from None
        sampling = resolve_sampling(request, agent, runtime.pool.sampling)
        group_id, setup = new_id("group"), dict(self._setups[loaded])
        if saved is not None:
            if agent.name == "command":
                raise HostError(422, "A command agent keeps its own conversation, so it cannot continue a checkpoint.")
            sampling = replace(sampling, system_prompt=saved.header.system_prompt)
            setup["system_prompt"] = self._secrets.redact(sampling.system_prompt)
        if request.model:
            setup["model"] = request.model
        if request.sampling:
            setup["sampling"] = self._secrets.redact(sampling.parameters)
        run_fields = {"setup": setup, "group_id": group_id} | (
            {"lowest_reward": lowest_reward} if lowest_reward else {}
        )
        policy = Policy(request.model, sampling.parameters)
        return _GroupPlan(group_id, loaded, task, to_task_row(task), sampling, policy, run_fields, base_url, saved)

    async def _run_rollout(self, plan: _GroupPlan, index: int) -> tuple[Outcome, dict[str, Any]]:
        """Play until the rollout is graded or has no retry left. Return the last outcome and its `run` fields."""
        current_policy.set(plan.policy)
        retries, attempt, lost_attempts, outage_deadline = Retries(DEFAULT_RETRIES), 0, 0, None
        while True:
            episode_id = EpisodeId(rollout_id=f"{plan.id}-{index}", attempt=attempt)
            if plan.saved is not None:  # the environment may use it as a random seed
                episode_id = plan.saved.header.episode_id or episode_id
            started_at, started = datetime.now(UTC), monotonic()
            outcome = await self._play_episode(plan, index, episode_id)
            run = {
                **plan.run_fields,
                "episode_id": {"rollout_id": episode_id.rollout_id, "attempt": episode_id.attempt},
                "started_at": started_at.isoformat(timespec="milliseconds"),
                "duration_ms": round((monotonic() - started) * 1000, 3),
                "lost_attempts": lost_attempts,
            }
            if (failure := outcome.get_failure()) is None:
                self._has_result = True
                return outcome.materialize() if outcome.streamed_size else outcome, run
            if not self._runtime.pool.admission.accepting:
                raise HostError(503, "The host shut down before the group ended.")
            outcome, run["agent_began"] = self._secrets.redact_outcome(outcome), outcome.partial is not None
            line = _build_line(plan, index, outcome, run)
            if not (self._may_retry(failure) and await retries.wait()):
                outage_deadline = outage_deadline or monotonic() + self._runtime.setup.limits.outage_timeout
                if not (failure.is_unreachable and self._has_result and monotonic() < outage_deadline):
                    # As in `eval`, an error such as a 404 is the operator's if the agent cannot have provoked it.
                    is_fatal = failure.may_be_fatal and not has_agent_acted(line)
                    return replace(outcome, cause="operator") if is_fatal else outcome, run
                await asyncio.sleep(min(OUTAGE_POLL_SECONDS, outage_deadline - monotonic()))
            attempt += 1
            lost_attempts += is_lost_attempt(line)

    def _may_retry(self, failure: Failure) -> bool:
        if failure.is_fatal:  # a server may briefly reject a key that has worked
            return self._has_result and failure.may_be_transient_auth_error
        return failure.is_retryable

    async def _play_episode(self, plan: _GroupPlan, index: int, episode_id: EpisodeId) -> Outcome:
        try:
            episode = await self._runtime.start_run(
                plan.loaded,
                plan.task,
                episode_id=episode_id,
                base_url=plan.base_url,
                rollout_index=index,
                sampling=plan.sampling,
                journal=plan.saved.create_agent_restorer(self._runtime.agent) if plan.saved else None,
            )
        except HostError as error:
            return build_failure_outcome(EpisodeError(error.message, kind="unavailable"), "admission")
        try:
            return await episode.wait()
        except asyncio.CancelledError:
            episode.abort(EpisodeError("the caller left before the group ended", kind="cancelled"))
            await episode.wait()
            raise

    def _build_sequences(self, rollouts: list[Rollout]) -> list[dict[str, Any]] | None:
        if not self._runtime.setup.agent.token_ids:
            return None
        return [sequence for rollout in rollouts for sequence in iter_training_sequences(rollout, is_trusted=True)]


def _build_line(plan: _GroupPlan, index: int, outcome: Outcome, run: dict[str, Any]) -> Rollout:
    return {**build_rollout(plan.loaded.name, plan.row, index, outcome), "run": run}
