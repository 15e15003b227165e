"""The events of a running episode, and their relation to its call records and snapshots."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

from gym_host.episodes.history import Event, StatefulToolset
from gym_host.episodes.lifecycle import RunningEpisode
from gym_host.errors import EpisodeError, describe
from gym_host.runtime.episode_handle import get_caller_player
from gym_host.serialization import encode, encode_text
from gym_host.tools.records import RECORDED, ImageResponse, ToolCallRecord, ToolResponse
from gym_host.tools.typed import get_tool_object

_HTTP_STATUSES = {name: status for status, name in RECORDED.items()}
_NO_TOTALS = {"type": "totals", "unknown_tools": [], "is_full": False, "role_usage": {}}


class EventCursor:
    """Each method returns the events of an episode that it has not returned before."""

    def __init__(self, episode: RunningEpisode) -> None:
        self.call_fields: dict[int, dict[str, Any]] = {}
        """Extra fields for the events of unread calls, by call index."""
        self._episode = episode
        self._entry_count = self._call_count = self._reply_count = self._simulated_count = 0
        self._totals: Event = _NO_TOTALS

    def read_steps(self) -> list[Event]:
        """Return the history's entries and the calls, in the order in which they happened."""
        history = self._episode.history
        calls = history.runner.calls if history.runner else []
        events: list[Event] = []
        for event, call_count in history.entries[self._entry_count :]:
            events += self._read_calls(calls, call_count)
            events.append(event)
        self._entry_count = len(history.entries)
        return events + self._read_calls(calls, len(calls))

    def read_all(self) -> list[Event]:
        """Like `read_steps`, with the model replies and the totals, for an episode that its caller drives."""
        episode, events = self._episode, self.read_steps()
        usage, conversation = episode.context.usage, episode.conversation
        if usage is not None:
            replies = usage.reply_log.replies if usage.reply_log else []
            events += (reply.to_event() for reply in replies[self._reply_count :])
            events += (
                {"type": "simulated", "items": items} for items in usage.simulator_outputs[self._simulated_count :]
            )
            self._reply_count, self._simulated_count = len(replies), len(usage.simulator_outputs)
        totals = {
            "type": "totals",
            "unknown_tools": list(conversation.unknown_tools.names) if conversation else [],
            "is_full": episode.runner is not None and episode.runner.is_full,
            "role_usage": copy.deepcopy(usage.role_usage) if usage else {},
        }
        if conversation is not None and conversation.step_rewards.by_step:
            totals["step_reward"] = (get_caller_player(episode).step_reward, conversation.step_rewards.unreported)
        if totals != self._totals:
            self._totals = totals
            events.append(totals)
        return events

    def _read_calls(self, calls: Sequence[ToolCallRecord], end: int) -> list[Event]:
        start, self._call_count = self._call_count, max(self._call_count, end)
        return [build_call_event(calls[index]) | self.call_fields.pop(index, {}) for index in range(start, end)]


def build_call_event(record: ToolCallRecord) -> Event:
    arguments = record._body.decode(errors="backslashreplace")
    event = {"type": "call", "name": record.name, "arguments": arguments, **describe_response(record._answer)}
    if record._answer.ends is not None:
        event["ends"] = record._answer.ends
    return event


def describe_response(response: ToolResponse) -> dict[str, Any]:
    """Return the fields of a call event that are compared."""
    fields = {
        "status": RECORDED.get(response.status, "refused"),
        "is_error": response.is_error,
        "output": response.value,
    }
    if type(response) is ImageResponse:
        fields["has_images"] = True
    return fields


def build_recorded_response(call: Event) -> ToolResponse:
    output, status = call["output"], _HTTP_STATUSES[call["status"]]
    body = encode_text(output) if isinstance(output, str) else encode(output)
    response_class = ImageResponse if call.get("has_images") else ToolResponse
    return response_class(status, body, isinstance(output, str), call["is_error"], call.get("ends"))


def drop_superseded_snapshots(events: Sequence[Event]) -> list[Event]:
    """Drop each snapshot that a later one replaces before other code can have seen its state."""
    kept: list[Event] = []
    replaced_tools: set[str] = set()
    for event in reversed(events):
        if event["type"] == "snapshot":
            if event["tool"] in replaced_tools:
                continue
            replaced_tools.add(event["tool"])
        elif event["type"] in ("input", "access"):
            replaced_tools.clear()
        kept.append(event)
    return kept[::-1]


async def take_snapshots(episode: RunningEpisode, toolsets: Iterable[StatefulToolset]) -> list[Event]:
    """Call this while the episode's calls are paused. Raises `EpisodeError` if a toolset's `snapshot()` fails."""
    try:
        return [await episode.take_snapshot(stateful) for stateful in toolsets]
    except Exception as error:
        raise EpisodeError(f"the snapshot() of a toolset failed: {describe(error)}", terminal=True) from error


def get_refusal_reason(episode: RunningEpisode) -> str | None:
    """Return why `episode` cannot be restored, if that is known without trying."""
    subject, conversation = f"the environment {episode.environment.name!r}", episode.conversation
    if not episode.environment.restorable:
        return f"{subject} declares restorable=False"
    if episode.history.snapshot_error is not None:
        return f"the snapshot() of a toolset failed: {episode.history.snapshot_error}"
    if episode.runner is None:
        return f"the tools of {subject} are on another server" if conversation and conversation.tool_accesses else None
    for name, toolset in episode.runner._toolsets.items():
        if not getattr(get_tool_object(toolset), "restorable", True):
            return f"the toolset that serves the tool {name!r} declares restorable=False"
    return None
