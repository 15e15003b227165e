"""The `Agent` interface that an environment uses, independent of the `Player` behind it."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple, Protocol, SupportsFloat

from gym_host.concurrency.context import EpisodeContext, current_episode
from gym_host.concurrency.timeouts import Deadlines
from gym_host.episodes.agent_sandbox import AgentSandbox
from gym_host.episodes.cleanup import Cleanup
from gym_host.episodes.sampling import NO_SAMPLING, Sampling
from gym_host.episodes.step_rewards import StepRewards
from gym_host.episodes.tasks import Task, get_sampling_parameters
from gym_host.errors import ConfigurationError, EpisodeError, describe, unwrap_error
from gym_host.failures import Stage
from gym_host.models.chat import Input, to_chat, to_items
from gym_host.models.items import Item, add_usage, build_response_object, get_last_message, get_last_text
from gym_host.models.thinking import get_last_answer, strip_thinking
from gym_host.tools.records import (
    Arguments,
    ToolCallRecord,
    ToolResponse,
    build_unknown_tool_response,
    encode_arguments,
)
from gym_host.tools.runner import ToolRunner
from gym_host.tools.served import ServedTools, ToolAccess
from gym_host.tools.specs import ToolSpec, to_function_spec
from gym_host.tools.unknown import UnknownTools

_MAX_RESPOND_CALLS_AFTER_STOP = 10_000
_FINAL_STOP_REASONS = ("stopped", "ended_by_tool", "max_steps", "max_calls", "episode_timeout", "verified_early")
"""These end the agent's part in the episode. Any other ends only its conversation."""


@dataclass(frozen=True, slots=True)
class Turn:
    """The agent's output and tool calls in one turn. Once it has `stopped`, it takes no more turns."""

    text: str
    output: list[Item]
    calls: list[ToolCallRecord]
    stopped: bool
    stop_reason: str | None = None
    unknown_tool_calls: list[Item] = field(default_factory=list)
    """The `function_call` items of `output` that were rejected because no tool has their name."""

    @property
    def answer(self) -> str:
        """`text` without the model's thinking."""
        return get_last_answer(self.output) if get_last_message(self.output) else strip_thinking(self.text)

    @property
    def messages(self) -> list[Item]:
        """`output` in Chat form."""
        return to_chat(self.output)


class Agent(Protocol):
    """What `seed_agent()` returns."""

    @property
    def history(self) -> list[Item]:
        """The whole conversation so far, as Responses items. During a turn it ends with the output reported so far."""

    async def respond(
        self,
        input: Input | None = None,
        *,
        timeout: float | None = None,
        new_conversation: bool = False,
        sampling: Mapping[str, Any] | None = None,
    ) -> Turn:
        """Send text or items, by default the task's opening input, and wait for the agent's turn.

        After `timeout` seconds the agent is stopped, and the turn has what it did until then. With
        `new_conversation` the agent does not see the earlier turns, and plays even if a turn's timeout or a limit of
        its model has stopped it. `sampling` has Responses parameters for this turn, which the task's and the
        operator's override.
        """

    def expect_turns(self, count: int) -> None:
        """Declare that the task has `count` turns, so that a one-turn protocol rejects it before the agent starts."""


class Player(Protocol):
    """The source of the agent's turns: an agent that the host runs, or the caller."""

    async def seed(self, conversation: Conversation, cleanup: Cleanup) -> None:
        """Prepare for the first turn."""

    async def play(self, conversation: Conversation, new_input: list[Item]) -> None:
        """Play one turn: add its items to `conversation.items`, and count its steps."""


class _OpenTurn(NamedTuple):
    task: asyncio.Task[Any] | None
    started: float
    timeout: float | None


class Conversation:
    """The `Agent` of one episode. The public members beyond that protocol are for its `Player`."""

    def __init__(
        self,
        task: Task,
        player: Player,
        tools: ServedTools | list[ToolAccess] | None,
        max_steps: int | None,
        instructions: str | None = None,
        sampling: Sampling = NO_SAMPLING,
    ) -> None:
        if not isinstance(instructions, str | None):
            raise ConfigurationError(f"an agent's instructions must be text, not {type(instructions).__name__}.")
        self._instructions = instructions
        self._sampling = sampling
        self._turn_sampling: Mapping[str, Any] | None = None
        self.task = task
        self.runner: ToolRunner | None = tools._runner if isinstance(tools, ServedTools) else None
        self.unknown_tools = self.runner.unknown_tools if self.runner else UnknownTools()
        self.items: list[Item] = []
        self.in_progress: Sequence[Item] = ()
        """The output so far of the current turn."""
        self.pending_items: Sequence[Item] = ()
        """The output that the player adds to `items` at the end of the current turn."""
        self.responses_in_progress: Sequence[Item] = ()
        self.steps_left = max_steps
        self.step_rewards = StepRewards()
        self.expected_turn_count = 1
        self.stop_reason: str | None = None
        self.stage: Stage = "seed"
        self.sandbox: AgentSandbox | None = None
        self.observations: Any = None
        self.failure: Exception | None = None
        self.last_turn_ended_at = 0.0
        self.turn_bytes = 0
        """The stored size of the caller's turns, excluding the records of their tool calls."""
        self.has_new_tools = False
        """Whether this turn's tools differ from the previous turn's."""
        self._turn_specs: list[ToolSpec] | None = None
        self._tools = tools
        self._player = player
        self._turns: list[tuple[int, int, int, bool]] = []
        self._turn_fields: dict[int, dict[str, Any]] = {}
        """The optional fields of the transcript's `turns`, by index."""
        self._history_start = 0
        self.is_new_conversation = False
        """Whether this turn starts a conversation after an earlier one."""
        self._calls_after_stop = 0
        self._response_fields: Item | None = None
        self._usage: Item | None = None
        self._elapsed_seconds = 0.0
        self._turn: _OpenTurn | None = None
        self._timeout_reason: str | None = None
        """The stop reason of the timeout that has expired, if any."""

    @property
    def history(self) -> list[Item]:
        return [*self.items[self._history_start :], *self.pending_items]

    def expect_turns(self, count: int) -> None:
        self.expected_turn_count = count

    async def respond(
        self,
        input: Input | None = None,
        *,
        timeout: float | None = None,
        new_conversation: bool = False,
        sampling: Mapping[str, Any] | None = None,
    ) -> Turn:
        if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
            raise ConfigurationError(f"respond() takes a timeout of more than 0 seconds, or None, not {timeout!r}.")
        if self.failure is not None:
            raise self.failure
        if self.stage == "agent":
            raise EpisodeError("respond() was called while a turn was in progress", terminal=True)
        self.is_new_conversation = new_conversation and self._start_new_conversation()
        if self._timeout_reason or self.out_of_steps:
            self.stop(self._timeout_reason or "max_steps")
        if self.stop_reason is not None:
            return self._build_stopped_turn()
        self._turn_sampling = sampling
        new_input = self.task.opening_input() if input is None else to_items(input, "user")
        if not self._turns or self.is_new_conversation:
            new_input = self._sampling.apply_prompts(new_input, self.task.responses_create_params, self._instructions)
        records = self.runner.calls if self.runner else []
        start, first_call = len(self.items), len(records)
        self.items += new_input
        self.stage = "agent"
        self.step_rewards.begin_turn()
        try:
            await self._play_turn(new_input, timeout)
        finally:
            first_item = start + len(new_input)  # a session receives its opening input only at /verify
            stopped, self.last_turn_ended_at = self.stop_reason is not None, monotonic()
            self._turns.append((len(new_input), len(self.items) - first_item, len(records) - first_call, stopped))
            self.step_rewards.end_turn(has_acted=len(self.items) > first_item or len(records) > first_call)
            if self.failure is None:
                self.stage = "verification"
        output = self.items[first_item:]
        unknown_calls = [output[index] for index in self.unknown_tools.find_calls(output)]
        return Turn(get_last_text(output), output, records[first_call:], stopped, self.stop_reason, unknown_calls)

    def _start_new_conversation(self) -> bool:
        """Return `False` if there is no earlier conversation, or if the agent takes no more turns."""
        reasons = (self.stop_reason, self._timeout_reason)
        if not self._turns or self.out_of_steps or any(reason in _FINAL_STOP_REASONS for reason in reasons):
            return False
        if self.stop_reason is not None:
            self._turn_fields.setdefault(len(self._turns) - 1, {})["stop_reason"] = self.stop_reason
        self._turn_fields[len(self._turns)] = {"new_conversation": True}
        self._history_start, self.stop_reason, self._timeout_reason = len(self.items), None, None
        return True

    def _build_stopped_turn(self) -> Turn:
        self._calls_after_stop += 1
        if (
            self._calls_after_stop > _MAX_RESPOND_CALLS_AFTER_STOP
        ):  # this path never awaits, so a loop blocks the worker
            reason = "run() keeps calling respond() on an agent that has stopped: leave the loop on turn.stopped"
            raise EpisodeError(reason, kind="environment_error", terminal=True)
        return Turn("", [], [], True, self.stop_reason)

    async def _play_turn(self, new_input: list[Item], timeout: float | None) -> None:
        runner = self.runner
        try:
            if runner is not None:
                runner.begin_turn()
                self.has_new_tools = self._turn_specs is not None and self._turn_specs != runner.specs
                self._turn_specs = runner.specs
                if self.has_new_tools:
                    self._turn_fields.setdefault(len(self._turns), {})["tools_changed"] = True
            turn = self._turn = _OpenTurn(asyncio.current_task(), monotonic(), timeout)
            clock = None if timeout is None else self._start_turn_timeout(timeout)
            try:
                await self._player.play(self, new_input)
            except asyncio.CancelledError:
                if not (self._timeout_reason and turn.task and turn.task.cancelling() == 1):
                    raise
            finally:
                self._turn = None
                if clock is not None:
                    clock.close()
                self._elapsed_seconds += monotonic() - turn.started
                if self._timeout_reason and turn.task:
                    turn.task.uncancel()
                    self.stop(self._timeout_reason)
            if self.failure is not None:
                raise self.failure
            if runner is not None:
                await runner.drain_calls()
                if runner.ended == "episode":
                    self.stop_reason = "ended_by_tool"
                elif runner.is_full and self.stop_reason in (None, "max_steps"):
                    self.stop_reason = "max_calls"
        except Exception as error:
            # Stored, so that an environment that catches it cannot grade an outage as a wrong answer.
            if isinstance(cause := unwrap_error(error), EpisodeError | ConfigurationError):
                self.failure = cause
                raise
            self.failure = EpisodeError(
                f"the agent failed: {describe(error)}",
                kind="agent_error",
                terminal=not isinstance(error, OSError),
            )
            raise self.failure from error
        finally:
            if runner is not None:
                runner.end_turn()

    @property
    def agent_seconds(self) -> float:
        """The total duration of the agent's turns, including its tool calls."""
        return self._elapsed_seconds + (monotonic() - self._turn.started if self._turn else 0)

    @property
    def turn_deadline(self) -> float | None:
        """The earliest `monotonic()` time at which the open turn times out, if it has a timeout."""
        return None if self._turn is None or self._turn.timeout is None else self._turn.started + self._turn.timeout

    @property
    def has_acted(self) -> bool:
        """Whether the agent has produced output or called a tool."""
        if any(outputs for _, outputs, _, _ in self._turns) or self.in_progress:
            return True
        if self._response_fields is not None or self.responses_in_progress:  # the agent may use its own tools
            return True
        return self.runner is not None and (bool(self.runner.calls) or self.runner.busy)

    def _start_turn_timeout(self, seconds: float) -> Deadlines[None]:
        """Start the turn's timeout. On expiry the episode fails if the agent has not acted or outages delayed it."""
        episode = current_episode.get() or EpisodeContext("")
        earlier_outages = episode.outage_seconds

        def expire(_: None) -> None:
            if self.failure is None and (not self.has_acted or episode.has_excessive_outages(seconds, earlier_outages)):
                detail = "and outages took part of it" if self.has_acted else "before the agent said or called anything"
                reason = f"the turn passed its time limit of {seconds:g} s, {detail}"
                self.failure = EpisodeError(reason, kind="turn_timeout")
            self.stop_on_timeout("turn_timeout")

        clock: Deadlines[None] = Deadlines(seconds, expire, lambda _, last: episode.delay(last))
        clock.start(None)
        return clock

    def stop_on_timeout(self, reason: str = "episode_timeout") -> None:
        """Cancel the current turn, and allow no further turn."""
        is_repeated = self._timeout_reason is not None
        if self._timeout_reason != "episode_timeout":  # a new conversation clears a turn's timeout, but not that one
            self._timeout_reason = reason
        if not is_repeated and self._turn is not None and self._turn.task is not None:
            self._turn.task.cancel()
            if self.runner is not None:
                self.runner.stop_on_episode_timeout()

    @property
    def tools(self) -> list[Item]:
        """The model's tools: those that this host serves, or the task's own list if they are served remotely."""
        if self.runner is not None:
            return [
                to_function_spec(spec) for spec in (self.runner.specs if self._turn_specs is None else self._turn_specs)
            ]
        return list((self.task.responses_create_params or {}).get("tools") or []) if self._tools else []

    @property
    def tool_accesses(self) -> list[ToolAccess]:
        return self._tools.tool_accesses if isinstance(self._tools, ServedTools) else list(self._tools or [])

    @property
    def sampling(self) -> dict[str, Any]:
        parameters = self.task.responses_create_params
        if self._turn_sampling:
            parameters = {**self._turn_sampling, **get_sampling_parameters(parameters)}
        return self._sampling.apply_parameters(parameters, self._instructions)

    @property
    def out_of_steps(self) -> bool:
        return self.steps_left is not None and self.steps_left <= 0

    async def call(self, name: str, arguments: Arguments) -> ToolResponse:
        """Call a tool that this host serves."""
        if self.runner is None:
            self.unknown_tools.add(name)
            return build_unknown_tool_response(name, "This host serves no tools.")
        return await self.runner.call(name, encode_arguments(arguments))

    def count_steps(self, steps: int) -> None:
        self.step_rewards.step_count += steps
        if self.steps_left is not None:
            self.steps_left -= steps

    @property
    def latest_step(self) -> int:
        """The index of the step that `add_reward()` credits."""
        if self.stage != "agent":
            return self.step_rewards.get_latest_step(None)
        return self.step_rewards.get_latest_step(len(self.responses_in_progress) if self._turn else 0)

    def get_next_step(self) -> int:
        """Return the index of the model call that the agent has not yet reported, during its turn."""
        return self.step_rewards.step_count + len(self.responses_in_progress)

    def add_reward(self, value: SupportsFloat) -> None:
        try:
            self.step_rewards.add(self.latest_step, value)
        except ValueError as error:
            # Stored, because the agent would get an exception in a tool as that tool's error.
            self.failure = self.failure or EpisodeError(f"invalid grade: {error}", kind="invalid_grade", terminal=True)
            raise self.failure from None

    @property
    def recorded_bytes(self) -> int:
        """The size that `max_record_bytes` limits."""
        return self.runner.recorded_bytes if self.runner else self.turn_bytes

    def count_bytes(self, size: int) -> None:
        self.turn_bytes += size
        if self.runner is not None:
            self.runner.recorded_bytes += size

    def stop(self, reason: str) -> None:
        """Allow no further turn. Only the first `reason` is kept."""
        self.stop_reason = self.stop_reason or reason

    def record_response(self, response: Item) -> None:
        """Store a model response's top-level fields, and add its token usage to the total."""
        self._usage = add_usage(self._usage, response.get("usage"))
        self._response_fields = response

    def build_transcript(self) -> dict[str, Any]:
        """Return the transcript fields of a result."""
        opening = self._turns[0][0] if self._turns else 0
        tools = self.tools
        fields = {key: value for key, value in (self._response_fields or {}).items() if value is not None}
        transcript: dict[str, Any] = {
            "responses_create_params": {**self.sampling, "input": self.items[:opening], "tools": tools},
            "response": build_response_object(self.items[opening:], tools, {**fields, "usage": self._usage}),
            "turns": [
                {"input_items": inputs, "output_items": outputs, "tool_calls": calls, "stopped": stopped}
                | self._turn_fields.get(index, {})
                for index, (inputs, outputs, calls, stopped) in enumerate(self._turns)
            ],
            "stop_reason": self.stop_reason or "completed",
        }
        self.step_rewards.add_to_transcript(transcript)
        output = transcript["response"]["output"]
        if any(item.get("type") == "function_call_output" for item in output):
            transcript["response"]["unknown_tool_calls"] = self.unknown_tools.find_calls(output)
        if self.observations is not None:
            transcript["ng_agent_observations"] = self.observations
        return transcript
