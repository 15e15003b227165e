"""The tool calls in an agent program's model conversations, such as the commands that it ran in its own shell."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_EXIT_CODE_PATTERNS = (
    re.compile(r'\A(?:\{\s*"returncode": *|<returncode>)(-?\d{1,10})'),  # mini-swe-agent
    # Codex and Claude Code
    re.compile(r"\A(?:(?:Chunk ID|Wall time): .*\n)*(?:Process exited with code|Exit code:?) (-?\d{1,10})"),
    re.compile(r"\[exit code (-?\d{1,10})\]\Z"),  # the `bash` tool of a sandbox
)
_ERROR_PREFIX = "Error: the tool call failed."
"""The model proxy writes it before a tool result that Claude Code marks with `is_error`."""


class AgentCall(NamedTuple):
    conversation: int
    item: int
    """The index in the conversation's `items`."""
    name: str
    error: str | None
    """A label for a call that failed, such as `exit code 1`."""
    is_recorded: bool
    """Whether it reached one of the episode's tools, so that the rollout's `tool_calls` has it too."""


def list_agent_calls(rollout: Mapping[str, Any]) -> list[AgentCall]:
    response = rollout.get("response")
    if not isinstance(response, dict) or not response.get("agent_conversations"):
        return []
    records: defaultdict[str, deque[dict[str, Any]]] = defaultdict(deque)
    for _, record in _enumerate_objects(rollout.get("tool_calls")):
        records[_get_signature(record)].append(record)
    calls: list[AgentCall] = []
    for conversation_index, conversation in _enumerate_objects(response["agent_conversations"]):
        pending: dict[str, int] = {}
        for index, item in _enumerate_objects(conversation.get("items")):
            if item.get("type") == "function_call":
                candidates = records[_get_signature(item)]
                is_recorded = bool(candidates)
                error = "error" if is_recorded and candidates.popleft().get("is_error") else None
                pending[str(item.get("call_id"))] = len(calls)
                calls.append(AgentCall(conversation_index, index, str(item.get("name")), error, is_recorded))
            elif item.get("type") == "function_call_output" and (call_id := str(item.get("call_id"))) in pending:
                call = calls[call_index := pending.pop(call_id)]
                calls[call_index] = call._replace(error=call.error or _describe_error(item.get("output")))
    return calls


def strip_mcp_prefix(name: str) -> str:
    return name.rpartition("__")[2]


def _enumerate_objects(values: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    return (entry for entry in enumerate(values if isinstance(values, list) else ()) if isinstance(entry[1], dict))


def _get_signature(call: Mapping[str, Any]) -> str:
    """Return the tool's name, without the prefix that an MCP client adds, and the normalized arguments."""
    name, arguments = strip_mcp_prefix(str(call.get("name"))), call.get("arguments")
    try:
        return json.dumps([name, json.loads(arguments) if isinstance(arguments, str) else arguments], sort_keys=True)
    except ValueError, RecursionError:
        return f"{name} {arguments}"


def _describe_error(output: Any) -> str | None:
    parts = (str(part.get("text", "")) for _, part in _enumerate_objects(output))
    text = output if isinstance(output, str) else "".join(parts)
    for pattern in _EXIT_CODE_PATTERNS:
        if match := pattern.search(text.removeprefix(_ERROR_PREFIX).lstrip()):
            return f"exit code {match[1]}" if int(match[1]) else None
    return "error" if text.startswith(_ERROR_PREFIX) else None
