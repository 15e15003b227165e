"""The lifecycle of one episode, which every protocol shares."""

import asyncio
import functools
import json
import logging
import os
import random
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from time import monotonic
from typing import Any, Protocol

from gym_host.concurrency import activity
from gym_host.concurrency.context import EpisodeContext, current_episode
from gym_host.concurrency.scheduler import Scheduler
from gym_host.concurrency.timeouts import Deadlines
from gym_host.concurrency.waiting import Signal
from gym_host.episodes.agent_sandbox import AgentSandbox
from gym_host.episodes.attachments import serialize_attachments
from gym_host.episodes.cleanup import Cleanup, run_cleanups
from gym_host.episodes.conversation import Agent, Conversation, Player
from gym_host.episodes.environment import AnyEnvironment, EpisodeRequest, Tools
from gym_host.episodes.history import Event, History, StatefulToolset, TrackedToolset
from gym_host.episodes.large_json import STREAMING_MIN_BYTES, LazyList, snapshot_items
from gym_host.episodes.metrics import MetricCounts
from gym_host.episodes.outcomes import Outcome, build_failure_outcome, serialize_grade
from gym_host.episodes.sampling import Sampling
from gym_host.episodes.tasks import EpisodeId, Task, TaskId
from gym_host.errors import ConfigurationError, EpisodeError, describe, is_interrupt, unwrap_error
from gym_host.failures import Stage
from gym_host.limits import Limits
from gym_host.models.roles import Roles
from gym_host.models.usage_context import get_usage
from gym_host.serialization import encode
from gym_host.tools.records import ToolCallRecord
from gym_host.tools.runner import ToolRunner
from gym_host.tools.served import ServedTools, ToolAccess
from gym_host.tools.specs import EpisodeToolset
from gym_host.tools.typed import ToolSources, TypedToolset, as_toolsets

log = logging.getLogger(__name__)


class Extensions(Protocol):
    """What the enabled plugins add to every episode."""

    adds_tools: bool

    def get_owner(self, environment: AnyEnvironment) -> str: ...

    def toolsets(self, task: Task, environment: AnyEnvironment) -> list[tuple[str, EpisodeToolset]]: ...

    async def finished(self, episode: RunningEpisode, outcome: Outcome) -> None: ...


class Pool(Protocol):
    """The part of `EpisodePool` that an episode uses."""

    limits: Limits
    extensions: Extensions
    metrics: MetricCounts
    roles: Roles
    scheduler: Scheduler
    call_deadlines: Deadlines[ToolRunner]
    idle_deadlines: Deadlines[RunningEpisode]
    cancel_deadlines: Deadlines[RunningEpisode]

    def issue_token(self, episode: str, runner: ToolRunner) -> str: ...

    def get_tool_accesses(self, episode: RunningEpisode) -> list[ToolAccess]: ...

    def revoke_access(self, episode: RunningEpisode, token: str | None) -> None: ...

    def release(self, episode: RunningEpisode) -> None: ...


class Journal(Protocol):
    """Restores an episode or stores its progress, in place of its player and its tool runner."""

    def attach(self, episode: RunningEpisode) -> Player:
        """Return the player of the conversation, which wraps `episode.player`. Called before `run()` starts."""

    def create_runner(self, toolsets: Sequence[tuple[str, EpisodeToolset]]) -> ToolRunner: ...

    def check_completed(self) -> None:
        """Raise `EpisodeError` if `run()` has returned before the end of the record that was being restored."""


type CallSerializer = Callable[[ToolCallRecord], dict[str, Any]]
type EndCallback = Callable[[RunningEpisode, Outcome], None]


def format_episode_label(episode_id: EpisodeId, environment: str) -> str:
    return f"rollout {episode_id.rollout_id!r} of {environment}"


def generate_random_seed() -> int:
    """Return 48 bits, which every JSON parser reads exactly."""
    return int.from_bytes(os.urandom(6))


class RunningEpisode:
    """Runs the environment's `run()` in a separate asyncio task, then the cleanups, and stores the outcome."""

    def __init__(
        self,
        pool: Pool,
        environment: AnyEnvironment,
        task: Task,
        player: Callable[[RunningEpisode], Player],
        *,
        episode_id: EpisodeId | None,
        taskset: str | None,
        base_url: str | None,
        rollout_index: int | None,
        sampling: Sampling,
        is_preview: bool,
        serialize_call: CallSerializer,
        on_end: EndCallback | None,
        journal: Journal | None,
    ) -> None:
        self.id = os.urandom(12).hex()
        self.pool = pool
        self.environment = environment
        self.task = task
        self.episode_id = episode_id or EpisodeId(rollout_id=self.id)
        self.task_id = TaskId(taskset=taskset or environment.name, task_id=task.task_id)
        self.rollout_index = rollout_index
        self.label = format_episode_label(self.episode_id, environment.name)
        self.context = EpisodeContext(self.label, pool.scheduler, outage_timeout=pool.limits.outage_timeout)
        self.context.max_attachment_bytes = pool.limits.max_attachment_bytes
        self.started = monotonic()
        self.cleanup = Cleanup()
        self.cleanup_errors: dict[str, str] | None = None
        self.runner: ToolRunner | None = None
        self.conversation: Conversation | None = None
        self.outcome: Outcome | None = None
        self.changed = Signal()
        """Fires when the episode starts to wait for its caller, and when it has ended."""
        self.is_preview = is_preview
        self._sampling = sampling
        self._serialize_call = serialize_call
        self._on_end = on_end
        self.player = player(self)
        self.base_url = base_url
        self._toolset_sandbox: AgentSandbox | None = None
        """The first `agent_sandbox` of a served toolset. The agent gets it unless the environment passes `sandbox`."""
        self._token: str | None = None
        self._aborted: tuple[Exception, Stage] | None = None
        self._error: BaseException | None = None
        self._in_run = False
        self.history = History()
        self.journal = journal
        self._journal_player = None if journal is None else journal.attach(self)
        self._task = asyncio.create_task(activity.track_coroutine(self._run_lifecycle(), self.context))

    @property
    def token(self) -> str | None:
        """The episode token, issued on first access. `None` unless tools are being served."""
        if self._token is None and self.runner is not None and self._in_run:
            self._token = self.pool.issue_token(self.id, self.runner)
        return self._token

    @functools.cached_property
    def random_seed(self) -> int:
        return generate_random_seed()

    @functools.cached_property
    def random(self) -> random.Random:
        get_usage(self.context).random_seed = self.random_seed
        return random.Random(self.random_seed)

    async def take_snapshot(self, toolset: StatefulToolset) -> Event:
        """Return a `snapshot` event. It includes the state of the episode that the toolset's calls may have changed."""
        event = await toolset.take_snapshot(self.pool.limits.tool_timeout)
        if "random" in vars(self):
            event["random_state"] = self.random.getstate()[1:]
        if self.conversation is not None and (rewards := self.conversation.step_rewards.by_step):
            event["step_rewards"] = list(rewards.items())
        return event

    async def wait(self) -> Outcome:
        """Return the outcome after the cleanups have run. Cancelling this call leaves the episode running."""
        while self.outcome is None:
            await self.changed.wait()
        return self.outcome

    def abort(self, error: Exception) -> None:
        """End the episode as a failure, unless `run()` has already returned."""
        if self._aborted is None:
            self._aborted = (error, self._stage)
            if self.conversation is not None:
                self.conversation.failure = error
            self.cancel_run()

    def stop_agent_on_timeout(self) -> bool:
        """Stop the agent so that `run()` can grade, if the agent used up `episode_timeout`. Return whether it did.

        If the agent has not acted, its model may be hanging, so the timeout cannot be attributed to the agent.
        """
        conversation, limit = self.conversation, self.pool.limits.episode_timeout
        if conversation is None or self._aborted is not None or not conversation.has_acted:
            return False
        agent_seconds = conversation.agent_seconds - self.context.get_outage_wait()
        if agent_seconds < limit / 2 or self.context.has_excessive_outages(limit):
            return False
        conversation.stop_on_timeout()
        return True

    def call_recorded(self, record: ToolCallRecord) -> None:
        self.pool.idle_deadlines.renew(self)
        self.pool.metrics.record_call(self.environment.name, record)
        if self.history.stateful and self.runner is not None:
            self.history.record_accesses(len(self.runner.calls) - 1)

    @property
    def roles(self) -> Roles:
        return self.pool.roles

    @property
    def calls(self) -> list[ToolCallRecord]:
        return list(self.runner.calls) if self.runner else []

    async def serve_tools(self, tools: ToolSources | None, cleanup: Cleanup) -> ServedTools:
        if self.runner is not None:
            raise ConfigurationError("serve_tools() is called once per episode, before seed_agent().")
        toolsets = self.pool.extensions.toolsets(self.task, self.environment)
        plugin_toolset_count = len(toolsets)
        if tools is not None:
            environment_owner = self.pool.extensions.get_owner(self.environment)
            toolsets[:0] = ((environment_owner, toolset) for toolset in as_toolsets(tools))
        for owner, served in toolsets:
            toolset = served.obj if isinstance(served, TypedToolset) else served
            await self._enter_toolset(toolset, owner, cleanup)
            if self._toolset_sandbox is None:
                self._toolset_sandbox = getattr(toolset, "agent_sandbox", None)
        for index, (_, served) in enumerate(toolsets):
            self.history.track_toolset(served, is_environment_owned=index < len(toolsets) - plugin_toolset_count)
        if len(toolsets) > 1 and any(stateful.is_shared_with_run for stateful in self.history.stateful):
            toolsets = [(owner, TrackedToolset(served, self.history, self.take_snapshot)) for owner, served in toolsets]
        self.runner = self.history.runner = (
            ToolRunner(toolsets, self.pool.limits, self.pool.call_deadlines, self)
            if self.journal is None
            else self.journal.create_runner(toolsets)
        )
        return ServedTools(self.runner, functools.partial(self.pool.get_tool_accesses, self))

    async def seed_agent(
        self,
        tools: Tools,
        cleanup: Cleanup,
        max_steps: int | None,
        instructions: str | None,
        sandbox: AgentSandbox | None,
    ) -> Agent:
        if self.conversation is not None:
            raise ConfigurationError("seed_agent() is called once per episode; keep the agent that it returns.")
        if tools is None and self.runner is None and self.pool.extensions.adds_tools:
            tools = await self.serve_tools(None, cleanup)
        if not isinstance(tools, ServedTools | list | tuple | None):
            raise ConfigurationError("seed_agent() takes what serve_tools() returned, a list of tool accesses or None.")
        sandbox = self._toolset_sandbox if sandbox is None else sandbox
        if sandbox is not None and not isinstance(sandbox, AgentSandbox):
            raise ConfigurationError(f"an agent's sandbox must be an AgentSandbox, not {type(sandbox).__name__}.")
        agent_tools = list(tools) if isinstance(tools, list | tuple) else tools
        player = self._journal_player or self.player
        self.conversation = Conversation(self.task, player, agent_tools, max_steps, instructions, self._sampling)
        self.conversation.sandbox = sandbox
        await player.seed(self.conversation, cleanup)
        return self.conversation

    @property
    def _stage(self) -> Stage:
        return self.conversation.stage if self.conversation else "seed"

    def cancel_run(self) -> None:
        if self._in_run:
            self._task.cancel()
            # Repeat after `cleanup_timeout`, in case run() suppresses the cancellation.
            self.pool.cancel_deadlines.start(self)

    async def _enter_toolset(self, toolset: object, owner: str, cleanup: Cleanup) -> None:
        if hasattr(toolset, "__aenter__") and isinstance(toolset, AbstractAsyncContextManager):
            await toolset.__aenter__()
            cleanup.register_cleanup(f"toolset of {owner}", functools.partial(self._exit_toolset, toolset))

    async def _exit_toolset(self, toolset: AbstractAsyncContextManager[Any]) -> None:
        """Pass the episode's error to `__aexit__`, so that a transaction can roll back. It cannot be suppressed."""
        error = self._error
        details = (None, None, None) if error is None else (type(error), error, error.__traceback__)
        try:
            await toolset.__aexit__(*details)
        except BaseException as raised:
            if raised is not error:
                raise

    async def _run_lifecycle(self) -> None:
        current_episode.set(self.context)
        grade: dict[str, Any] = {}
        try:
            grade = await self._run_environment()
        except BaseException as error:
            if is_interrupt(error):
                raise
            self._error = self._resolve_error(error)
        stage = self._aborted[1] if self._aborted else self._stage
        while self._task.uncancel():  # the cancellations were for run(), and must not interrupt the cleanups
            pass
        self.pool.revoke_access(self, self._token)
        if self.runner is not None:
            await self.runner.close()
        self.cleanup_errors = await run_cleanups(self.cleanup, self.pool.limits.cleanup_timeout, self.label)
        outcome = (
            self._build_result_outcome(grade)
            if self._error is None
            else self._build_failure_outcome(self._error, stage)
        )
        try:
            await self.pool.extensions.finished(self, outcome)
        finally:
            self.outcome = outcome
            self.pool.release(self)
            on_end, self._on_end = self._on_end, None  # the callback may refer to this episode
            if on_end is not None:
                on_end(self, outcome)
            self.changed.fire()

    async def _run_environment(self) -> dict[str, Any]:
        self._raise_if_failed()
        self._in_run = True
        try:
            request = EpisodeRequest(self.episode_id, self.task_id, self.task.model_copy(deep=True), self)
            grade = await self.environment.run(request, self.cleanup)
            if self.runner is not None:
                await self.runner.drain_calls()
        finally:
            self._in_run = False
            if self._aborted is not None:
                await _consume_cancellation()
        self._raise_if_failed()
        if self.journal is not None:
            self.journal.check_completed()
        return serialize_grade(grade)

    def _raise_if_failed(self) -> None:
        if self._aborted is not None:
            raise self._aborted[0]
        if self.conversation is not None and self.conversation.failure is not None:
            raise self.conversation.failure

    def _resolve_error(self, error: BaseException) -> BaseException:
        """Log and return the error that failed the episode. `error`, which `run()` raised, may be a consequence."""
        if self._aborted is not None:
            return self._aborted[0]
        if self.conversation is not None and self.conversation.failure is not None:
            error = self.conversation.failure
        elif isinstance(error, asyncio.CancelledError):
            error = EpisodeError("the episode was cancelled", kind="cancelled")
        elif self.context.was_starved(error):
            error = EpisodeError(f"another episode held the event loop: {describe(error)}", kind="starved")
        error = unwrap_error(error)
        expected = isinstance(error, EpisodeError | ConfigurationError) and error.__cause__ is None
        log.warning(
            "%s failed: %s",
            self.label,
            describe(error),
            exc_info=None if expected else error,
            extra={"is_in_result": expected},
        )
        return error

    def _build_failure_outcome(self, error: BaseException, stage: Stage) -> Outcome:
        conversation = self.conversation
        unsent = isinstance(error, EpisodeError) and error._unsent
        if conversation is None or stage == "seed" or (unsent and not conversation.has_acted):
            return build_failure_outcome(error, stage)
        try:
            partial, streamed_size = self._build_record(conversation)
            if not streamed_size:
                encode(partial)  # raises if it is not JSON
        except Exception:
            return build_failure_outcome(error, stage, {})
        if stage == "agent":
            del partial["stop_reason"]
        return replace(build_failure_outcome(error, stage, partial), streamed_size=streamed_size)

    def _build_result_outcome(self, grade: dict[str, Any]) -> Outcome:
        try:
            record, streamed_size = self._build_record(
                self.conversation or Conversation(self.task, self.player, None, None)
            )
            return Outcome.from_result({**grade, **record}, streamed_size)
        except Exception as error:
            reason = f"the conversation cannot be stored: {describe(error)}"
            return build_failure_outcome(
                EpisodeError(reason, kind="invalid_transcript", terminal=True), "verification", {}
            )

    def _build_record(self, conversation: Conversation) -> tuple[dict[str, Any], int]:
        """Return the transcript with the calls, and its `Outcome.streamed_size`."""
        transcript = conversation.build_transcript() | serialize_attachments(self.context)
        if self.context.usage is not None:
            transcript["response"] |= self.context.usage.to_response_fields(conversation.last_turn_ended_at)
        calls = self.runner.calls if self.runner else []
        size = (self.runner or conversation).recorded_bytes
        if size < STREAMING_MIN_BYTES:
            return {**transcript, "tool_calls": list(map(self._serialize_call, calls))}, 0
        output, transcript["response"]["output"] = snapshot_items(transcript["response"]["output"]), []
        transcript = json.loads(encode(transcript))
        transcript["response"]["output"] = output
        return {**transcript, "tool_calls": LazyList(calls, self._serialize_call)}, size + output.size


async def _consume_cancellation() -> None:
    """Consume a cancellation that was still pending when `run()` returned."""
    try:
        await asyncio.sleep(0)
    except asyncio.CancelledError:
        return
