"""Restores a whole rollout for `replay`, which lists every difference instead of stopping at the first."""

import asyncio
import copy
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from gym_host.agents.remote_tools import RemoteTools
from gym_host.episodes.cleanup import Cleanup
from gym_host.episodes.conversation import Conversation
from gym_host.episodes.history import Event
from gym_host.errors import EpisodeError
from gym_host.http_client.pool import HttpPool
from gym_host.models.items import Item, extract_item_text, extract_text, pair_calls
from gym_host.serialization import encode_text
from gym_host.tools.records import ToolResponse
from gym_host.tools.specs import to_output_content
from gym_host_checkpoints.restorer import DIVERGED, CallSender, DifferenceKind, Restorer, to_canonical_json
from gym_host_eval.redaction.secrets import Secrets
from gym_host_eval.replay.recording import build_events
from gym_host_eval.rollouts.migrations import get_turn_sizes, is_legacy_form
from gym_host_eval.rollouts.reader import Rollout


@dataclass(frozen=True, slots=True)
class Difference:
    """`place` describes the location, such as "call 2 (get_weather)"."""

    kind: Literal["input", "output", "turns", "reward", "failure"]
    place: str
    recorded: Any
    replayed: Any


class Replayer(Restorer):
    """Only simulated users and tools are played back: other models are called again, since a judge may be new."""

    def __init__(self, rollout: Rollout, http: HttpPool, secrets: Secrets) -> None:
        response = rollout["response"]
        events = [event for event in build_events(rollout) if event["type"] != "reply"]
        super().__init__(copy.deepcopy(events), response.get("random_seed"))
        self.differences: list[Difference] = []
        self.recorded_turn_count = len(get_turn_sizes(rollout))
        self._recorded_call_count = len(rollout["tool_calls"])
        self._stop_reason: str = rollout.get("stop_reason", "completed")
        self._setup = rollout.get("run", {}).get("setup", {})
        self._http = http
        self._secrets = secrets
        self._remote_tools: RemoteTools | None = None
        # A failed rollout without any must not call the simulator: a new reply would be a new conversation.
        if "simulator_outputs" not in response and "failure" not in rollout:
            self._simulator_outputs = None

    def check_completed(self) -> None:
        """Do nothing: another number of turns is reported as a difference."""

    def build_divergence_error(self, reason: str) -> EpisodeError:
        return EpisodeError(reason, kind=DIVERGED, terminal=True)

    async def seed(self, conversation: Conversation, cleanup: Cleanup) -> None:
        self._add_unknown_tools(conversation)
        if conversation.runner is None and (accesses := conversation.tool_accesses):
            self._remote_tools = RemoteTools(self._http, accesses)

    async def play(self, conversation: Conversation, new_input: list[Item]) -> None:
        if self.turn_count >= self.recorded_turn_count:
            self.turn_count += 1
            conversation.stop("stopped")
            return
        await self._play_recorded_turn(conversation, new_input)
        if self.turn_count == self.recorded_turn_count and self._stop_reason in ("max_steps", "episode_timeout"):
            conversation.steps_left = 0

    async def _begin_turn(self, new_input: list[Item]) -> None:
        await super()._begin_turn(new_input)
        if self._remote_tools is None:
            return
        turn_events = takewhile(lambda event: event["type"] != "input", self._events)
        # Only the transcript records another server's tool calls.
        for call, answer in pair_calls(item for event in turn_events for item in event.get("items", ()))[0]:
            result, output = await self._remote_tools.call(call["name"], call["arguments"]), answer.get("output")
            if isinstance(output, list) and isinstance(parts := to_output_content(result), list):
                self._compare("output", self._label_next_call(call), output, parts)
            else:
                self._compare("output", self._label_next_call(call), extract_text(output), result.text)

    async def _play_call(self, call: Event, send: CallSender) -> ToolResponse:
        """Limit a call that `episode_timeout` or `turn_timeout` interrupted to its recorded duration."""
        is_last = self.call_count + 1 == self._recorded_call_count
        was_interrupted = is_last and self._stop_reason in ("episode_timeout", "turn_timeout")
        if not was_interrupted or call["status"] != "timed_out" or (runner := self.episode.runner) is None:
            return await super()._play_call(call, send)
        timer = asyncio.get_running_loop().call_later(call["duration_ms"] / 1000, runner.stop_on_episode_timeout)
        try:
            return await super()._play_call(call, send)
        finally:
            timer.cancel()

    def _count_step(self, conversation: Conversation) -> None:
        """The recorded stop reason stands for `max_steps`, since not every agent's steps count toward that."""
        conversation.step_rewards.step_count += 1

    def _reject_model_call(self) -> None:
        """Allow it."""

    def _compare_input(self, location: str, recorded: list[Item], replayed: list[Item]) -> None:
        self._compare("input", location, _extract_text(recorded), _extract_text(replayed))

    def _compare(self, kind: DifferenceKind, location: str, recorded: Any, replayed: Any) -> None:
        recorded, replayed = self._secrets.redact([recorded, replayed])
        is_equal = to_canonical_json(recorded) == to_canonical_json(replayed)
        if not is_equal and not is_legacy_form(recorded, replayed, self._setup):
            self.differences.append(Difference(kind, location, recorded, replayed))


def _extract_text(items: list[Item]) -> str:
    return encode_text("\n".join(map(extract_item_text, items))).decode()
