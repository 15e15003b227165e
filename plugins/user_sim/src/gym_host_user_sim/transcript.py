"""Conversion of an agent's turn to the messages that usersim's judges read.

The text comes from the agent's output. The calls and their outputs come from the host's record, since the output
may lack them (direct HTTP, MCP) or be self-reported by a caller (`/verify`).
"""

import json
from collections import defaultdict, deque
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from gym_host import ToolResult, Turn

Message = dict[str, Any]
"""A Chat Completions message, which is the form that usersim reads."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any
    """A JSON object, or the text that was sent if it was not one."""
    output: str = ""
    recorded: bool = True

    def to_chat_tool_call(self, call_id: str) -> Message:
        text = self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments, ensure_ascii=False)
        return {"id": call_id, "type": "function", "function": {"name": self.name, "arguments": text}}


@dataclass(frozen=True)
class ToolCallStep:
    """Parallel tool calls, and the assistant messages that preceded them."""

    calls: list[ToolCall]
    assistant_messages: list[Message] = field(default_factory=list)

    def to_messages(self, position: int) -> list[Message]:
        """Return the call message and the tool messages.

        `position` is their conversation index, used in the call ids.
        """
        calls = [call.to_chat_tool_call(f"call_{position}_{index}") for index, call in enumerate(self.calls)]
        outputs = [
            {"role": "tool", "content": call.output, "tool_call_id": chat_call["id"]}
            for call, chat_call in zip(self.calls, calls, strict=True)
        ]
        return [{**join_messages(self.assistant_messages), "tool_calls": calls}, *outputs]


def parse_turn(turn: Turn, tool_names: Container[str]) -> tuple[list[ToolCallStep], Message]:
    """Return the turn's steps and its final reply. Each recorded call appears once, in execution order."""
    messages = turn.messages
    unknown_calls = {(call.get("call_id"), call["name"]) for call in turn.unknown_tool_calls}
    recorded_calls = [ToolCall(record.name, record.arguments, ToolResult(record.output).text) for record in turn.calls]
    unmatched: dict[tuple[str, str], deque[int]] = defaultdict(deque)
    for index, call in enumerate(recorded_calls):
        unmatched[_make_match_key(call.name, call.arguments)].append(index)
    emitted_count = 0
    steps: list[ToolCallStep] = []
    assistant_messages: list[Message] = []
    for message in (message for message in messages if message["role"] == "assistant"):
        indexes, rejected_calls = set(), []
        for reported in message.pop("tool_calls", None) or []:
            name, arguments = reported["function"]["name"], _parse_arguments(reported["function"]["arguments"])
            if matching_indexes := unmatched[_make_match_key(name, arguments)]:
                indexes.add(matching_indexes.popleft())
            elif name in tool_names:
                rejected_calls.append(ToolCall(name, arguments, "This call was not run.", recorded=False))
            elif (reported["id"], name) in unknown_calls:  # otherwise it is the agent's own tool
                rejected_calls.append(ToolCall(name, arguments, f"There is no tool named {name!r}.", recorded=False))
        # Parallel calls arrive in any order. Each call that ran before them is a step without text.
        first, end = max(emitted_count, min(indexes, default=0)), max(emitted_count, max(indexes, default=-1) + 1)
        steps += [ToolCallStep([call]) for call in recorded_calls[emitted_count:first]]
        calls, emitted_count = recorded_calls[first:end] + rejected_calls, end
        assistant_messages.append(message)
        if calls:
            steps.append(ToolCallStep(calls, assistant_messages))
            assistant_messages = []
    steps += [ToolCallStep([call]) for call in recorded_calls[emitted_count:]]
    return steps, join_messages(assistant_messages)


def join_messages(messages: list[Message]) -> Message:
    """Join the text of assistant `messages` into one message, without thinking, calls or server-specific fields."""
    texts = (Turn("", [message], [], stopped=False).answer for message in messages)
    return {"role": "assistant", "content": "\n\n".join(filter(None, texts))}


def _make_match_key(name: str, arguments: Any) -> tuple[str, str]:
    """MCP clients put the server's name before a tool's, as in `mcp__episode_mcp__get_order`."""
    return name.rpartition("__")[2], json.dumps(arguments, sort_keys=True)


def _parse_arguments(text: str) -> Any:
    try:
        arguments = json.loads(text)
    except ValueError, RecursionError:
        return text
    return arguments if isinstance(arguments, dict) else text
