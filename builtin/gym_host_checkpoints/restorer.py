"""Runs `run()` again over recorded events. Forks, checkpoints, journals and `replay` all restore through this."""

import base64
import copy
import json
import random
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, Self

from gym_host.concurrency.timeouts import TimeLimit
from gym_host.episodes.caller import CallerPlayer, get_size_without_arguments
from gym_host.episodes.cleanup import Cleanup
from gym_host.episodes.conversation import Conversation
from gym_host.episodes.history import Event, StatefulToolset
from gym_host.episodes.lifecycle import RunningEpisode
from gym_host.errors import EpisodeError, count_common_prefix, describe
from gym_host.models.items import Item
from gym_host.models.usage_context import Playback, get_usage
from gym_host.serialization import encode, encode_text
from gym_host.tools.records import ToolResponse
from gym_host.tools.runner import ToolRunner
from gym_host.tools.specs import EpisodeToolset
from gym_host_checkpoints.events import build_recorded_response, describe_response, get_refusal_reason

DIVERGED = "replay_diverged"

type DifferenceKind = Literal["input", "output"]
type CallSender = Callable[[str, bytes], Awaitable[ToolResponse]]

ORDERED_TYPES = frozenset({"input", "output", "results", "call", "stop", "end", "snapshot", "access"})
_COMPARED_CALL_FIELDS = ("status", "is_error", "output", "has_images")
_EXCERPT_LENGTH = 120


class Restorer:
    """A `Journal` that plays `events` in place of the agent, and then hands the episode to its own player.

    It calls no model, and fails the episode at the first input or tool output that differs from the record. It takes
    ownership of `events`. A fork's prefix carries no loss, so with `is_fork` the result records where the prefix ends.
    `max_steps` limits the recorded and the later steps together.
    """

    episode: RunningEpisode

    def __init__(
        self, events: Sequence[Event], random_seed: int | None, *, is_fork: bool = False, max_steps: int | None = None
    ) -> None:
        self.is_restored = not events
        self.step_count = self.turn_count = self.call_count = 0
        self._events = deque(event for event in events if event["type"] in ORDERED_TYPES)
        self._replies = {event["key"]: event for event in events if event["type"] == "reply"}
        self._simulator_outputs: deque[Any] | None = deque(
            event["items"] for event in events if event["type"] == "simulated"
        )
        self._totals = next((event for event in reversed(events) if event["type"] == "totals"), {})
        self._random_seed = random_seed
        self._is_fork = is_fork
        self._max_steps = max_steps
        self._has_ended = False
        self._skipped_call_ids: set[int] = set()
        self._pending_input: list[Item] = []
        """The items since the agent's last output."""

    def attach(self, episode: RunningEpisode) -> Self:
        self.episode = episode
        if self._random_seed is not None:
            episode.random_seed = self._random_seed
        if not self.is_restored:
            get_usage(episode.context).recorded_events = self._events
            self._attach_replies()
        return self

    def create_runner(self, toolsets: Sequence[tuple[str, EpisodeToolset]]) -> ToolRunner:
        pool = self.episode.pool
        return ToolRunner(toolsets, pool.limits, pool.call_deadlines, self.episode)

    def check_completed(self) -> None:
        if not (self.is_restored or self._has_ended):
            raise self.build_divergence_error("run() returned, but the record continues")

    async def seed(self, conversation: Conversation, cleanup: Cleanup) -> None:
        if not self.is_restored:
            self._check_restorable()
            self._skipped_call_ids = self._find_skipped_calls()
        self._add_unknown_tools(conversation)
        await self.episode.player.seed(conversation, cleanup)

    async def play(self, conversation: Conversation, new_input: list[Item]) -> None:
        if self.is_restored:
            return await self.episode.player.play(conversation, new_input)
        initial_step_count = self.step_count
        await self._play_recorded_turn(conversation, new_input)
        if self._events or self._has_ended:
            return None
        self._finish_restoring()
        player, is_turn_start = self.episode.player, self.step_count == initial_step_count
        if self._max_steps is not None:
            steps_left = max(self._max_steps - self.step_count, 0)
            if conversation.steps_left is None or steps_left < conversation.steps_left:
                conversation.steps_left = steps_left
        if not isinstance(player, CallerPlayer):
            return await player.play(conversation, new_input if is_turn_start else self._pending_input)
        player.input, player.is_new_conversation = (
            self._pending_input,
            is_turn_start and conversation.is_new_conversation,
        )
        rewards = conversation.step_rewards
        player.step_reward, rewards.unreported = self._totals.get("step_reward") or (rewards.pop_unreported(), 0.0)
        return await player.continue_turn(conversation)

    def build_divergence_error(self, reason: str) -> EpisodeError:
        """Fail the episode, so that its environment cannot catch the error and continue from a wrong state."""
        error = EpisodeError(f"{DIVERGED} at step {self.step_count}: {reason}", kind=DIVERGED, terminal=True)
        self.episode.abort(error)
        return error

    def _attach_replies(self) -> None:
        usage = get_usage(self.episode.context)
        usage.playback = Playback(self._simulator_outputs, self._get_next_input, self.build_divergence_error)
        reply_log = usage.get_reply_log()
        reply_log.recorded, reply_log.on_unrecorded = self._replies, self._reject_model_call

    def _reject_model_call(self) -> None:
        if not self._has_ended:  # a grader's calls are not part of a checkpoint
            raise self.build_divergence_error("the environment sends a model a request that is not in the record")

    def _check_restorable(self) -> None:
        if reason := get_refusal_reason(self.episode):
            raise EpisodeError(f"the episode cannot be restored: {reason}", kind="not_restorable", terminal=True)

    def _add_unknown_tools(self, conversation: Conversation) -> None:
        for name in self._totals.get("unknown_tools", ()):  # these calls are not made again
            conversation.unknown_tools.add(name)

    def _finish_restoring(self) -> None:
        self.is_restored = True
        usage = get_usage(self.episode.context)
        reply_log = usage.get_reply_log()
        usage.playback, reply_log.recorded, reply_log.on_unrecorded = None, {}, None
        usage.role_usage = self._totals.get("role_usage") or usage.role_usage
        if self._is_fork:
            usage.forked_at_step = self.step_count
        if self.episode.runner is not None and self._totals.get("is_full"):
            self.episode.runner.is_full = True

    def _drop_repeated_calls(self, count: int) -> None:
        """Drop the first `count` calls, which the environment made before the first turn and has now made again."""
        events, others = self._events, []
        while events and self.call_count < count:
            if (event := events.popleft())["type"] == "call":
                self.call_count += 1
            else:
                others.append(event)
        events.extendleft(reversed(others))

    async def _play_recorded_turn(self, conversation: Conversation, new_input: list[Item]) -> None:
        if not self.turn_count and conversation.runner is not None:
            self._drop_repeated_calls(len(conversation.runner.calls))
        await self._begin_turn(new_input)
        self._pending_input = [*(() if conversation.is_new_conversation else self._pending_input), *new_input]
        while self._events and self._events[0]["type"] != "input":
            await self._play_event(conversation, self._events.popleft())

    async def _begin_turn(self, new_input: list[Item]) -> None:
        self.turn_count += 1
        await self._restore_toolsets()
        if not self._events or self._events[0]["type"] != "input":
            raise self.build_divergence_error(f"run() starts turn {self.turn_count}, which is not in the record here")
        self._compare_input(f"input of turn {self.turn_count}", self._events.popleft()["items"], new_input)
        self.episode.history.begin_turn(new_input)

    async def _play_event(self, conversation: Conversation, event: Event) -> None:
        match event["type"]:
            case "call":
                await self._play_call(event, conversation.call)
                return
            case "snapshot" | "access":
                await self._restore_toolset(event)
                return
            case "output":
                self._play_output(conversation, event)
            case "results":
                conversation.items += event["items"]
                self._pending_input += event["items"]
            case "stop":
                conversation.stop(event["reason"])
            case "end":
                self._has_ended = True
                self._replies.clear()  # otherwise a checkpoint could supply the verdict of its judge
                if self._is_fork:
                    get_usage(self.episode.context).forked_at_step = self.step_count
        self.episode.history.add(event)

    def _play_output(self, conversation: Conversation, event: Event) -> None:
        items, self._pending_input = event["items"], []
        conversation.items += items
        conversation.in_progress = conversation.in_progress or items
        conversation.step_rewards.pop_unreported()
        calls = [item for item in items if item.get("type") == "function_call"]
        conversation.count_bytes(get_size_without_arguments(items, calls))
        if event.get("is_step", True):
            self.step_count += 1
            self._count_step(conversation)

    def _count_step(self, conversation: Conversation) -> None:
        conversation.count_steps(1)

    async def _play_call(self, call: Event, send: CallSender) -> ToolResponse:
        body = encode_text(call["arguments"])
        location = self._label_next_call(call)
        if id(call) in self._skipped_call_ids and self.episode.runner is not None:
            return self.episode.runner.add_recorded_call(call["name"], body, build_recorded_response(call))
        response = await send(call["name"], body)
        self._compare_response(location, call, response)
        return response

    def _label_next_call(self, call: Event) -> str:
        self.call_count += 1
        return f"call {self.call_count} ({call['name']})"

    def _compare_response(self, location: str, call: Event, response: ToolResponse) -> None:
        replayed = describe_response(response)
        if replayed["status"] == call["status"] != "ran":
            return  # the text of a refusal may change between host versions
        recorded = {field: call[field] for field in _COMPARED_CALL_FIELDS if field in call}
        if encode(recorded) == encode(replayed):
            return
        if {**recorded, "output": None} == {**replayed, "output": None}:
            self._compare("output", location, recorded["output"], replayed["output"])
        else:
            self._compare("output", location, recorded, replayed)

    def _compare_input(self, location: str, recorded: list[Item], replayed: list[Item]) -> None:
        if recorded != replayed:
            self._compare("input", location, _remove_ids(recorded), _remove_ids(replayed))

    def _compare(self, kind: DifferenceKind, location: str, recorded: Any, replayed: Any) -> None:
        if (before := to_canonical_json(recorded)) != (after := to_canonical_json(replayed)):
            common_length = count_common_prefix(before, after)
            start = max(common_length - _EXCERPT_LENGTH // 3, 0)
            before, after = (text[start : start + _EXCERPT_LENGTH] for text in (before, after))
            raise self.build_divergence_error(f"{location} was recorded as {before} and is now {after}")

    def _get_next_input(self) -> list[Item] | None:
        return next((event["items"] for event in self._events if event["type"] == "input"), None)

    def _find_skipped_calls(self) -> set[int]:
        """Return the ids of the calls whose effect a snapshot restores before any other code uses that state."""
        owners = {name: stateful for stateful in self.episode.history.stateful for name in stateful.tool_names}
        skipped_ids: set[int] = set()
        covered: set[StatefulToolset | None] = set()
        for event in reversed(self._events) if owners else ():
            if event["type"] == "snapshot" and event["tool"] in owners:
                covered.add(owners[event["tool"]])
            elif event["type"] == "access":
                covered.discard(owners.get(event["tool"]))
            elif event["type"] == "call" and owners.get(event["name"]) in covered:
                skipped_ids.add(id(event))
        return skipped_ids

    async def _restore_toolsets(self) -> None:
        while self._events and self._events[0]["type"] in ("snapshot", "access"):
            await self._restore_toolset(self._events.popleft())

    async def _restore_toolset(self, event: Event) -> None:
        history, name = self.episode.history, event["tool"]
        stateful = next((stateful for stateful in history.stateful if name in stateful.tool_names), None)
        if stateful is None:
            raise self.build_divergence_error(f"the record has a snapshot for {name!r}, whose toolset has no restore()")
        if event["type"] == "snapshot":
            try:
                state = base64.b64decode(event["data"]) if "data" in event else copy.deepcopy(event.get("state"))
                with TimeLimit(self.episode.pool.limits.tool_timeout):
                    await stateful.obj.restore(state)
                self._restore_call_effects(event)
            except (ValueError, LookupError, TypeError, OverflowError) as error:
                raise self.build_divergence_error(
                    f"the snapshot for {name!r} is rejected: {describe(error)}"
                ) from error
        history.add(event)

    def _restore_call_effects(self, snapshot: Event) -> None:
        """Skipped calls may have drawn from `episode.random`, or added rewards."""
        if "random_state" in snapshot:
            words, gauss_next = snapshot["random_state"]
            self.episode.random.setstate((random.Random.VERSION, tuple(words), gauss_next))
        if "step_rewards" in snapshot and self.episode.conversation is not None:
            self.episode.conversation.step_rewards.by_step = dict(snapshot["step_rewards"])


def to_canonical_json(value: Any) -> str:
    """Equal JSON values have the same text, unlike in Python, where `True == 1`."""
    return json.dumps(json.loads(encode(value), parse_float=_parse_number), sort_keys=True, ensure_ascii=False)


def _parse_number(text: str) -> float | int:
    """A checkpoint that has passed through JavaScript has `1` in place of `1.0`."""
    return int(number) if (number := float(text)).is_integer() else number


def _remove_ids(items: list[Item]) -> list[Item]:
    """Return `items` without the ids that the host generates anew in each run."""
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in items]
