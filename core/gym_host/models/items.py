"""Conversation items in the shape of the Responses API. They stay plain dicts, so unknown fields survive."""

import json
import os
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Item = dict[str, Any]

_SERVICE_TIERS = ("auto", "default", "flex", "scale", "priority")
_INCOMPLETE_REASONS = ("max_output_tokens", "content_filter")


def new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"


def message(role: str, text: str) -> Item:
    if role != "assistant":
        return {"type": "message", "role": role, "content": text}
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": new_id("msg"), "role": role, "status": "completed", "content": content}


def function_call(name: str, arguments: str, call_id: str | None = None) -> Item:
    return {
        "type": "function_call",
        "call_id": call_id or new_id("call"),
        "name": name,
        "arguments": arguments,
    }


def function_output(call_id: str, output: str | list[Item]) -> Item:
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def extract_text(content: Any) -> str:
    """Return the text of a message's `content`, which is a string or a list of parts."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    texts = (part.get("text") for part in content if isinstance(part, dict))
    return "".join(text for text in texts if isinstance(text, str))


def extract_item_text(item: Item) -> str:
    """Return the text of a message, a call or an output. Unlike the item's ids, it is the same in each run."""
    return extract_text(item.get("content") or item.get("output") or item.get("arguments"))


def get_last_message(items: Sequence[Item], role: str = "assistant") -> Item | None:
    for item in reversed(items):
        if item.get("role") == role and item.get("type", "message") == "message":
            return item
    return None


def get_last_text(items: Sequence[Item], role: str = "assistant") -> str:
    """Return the text of the last message of `role`, or an empty string."""
    item = get_last_message(items, role)
    return extract_text(item.get("content")) if item else ""


def pair_calls(items: Iterable[Item]) -> tuple[list[tuple[Item, Item]], list[Item]]:
    """Return the (function call, output) pairs, and the calls without an output.

    Some models give every call the same id, so an output is matched to the earliest pending call with its id.
    """
    pairs = []
    pending: dict[int, Item] = {}
    indexes_by_id: dict[str, deque[int]] = {}
    for index, item in enumerate(items):
        item_type = item.get("type")
        if item_type == "function_call":
            pending[index] = item
            indexes_by_id.setdefault(repr(item.get("call_id")), deque()).append(index)  # an id may be any JSON value
        elif item_type == "function_call_output" and (indexes := indexes_by_id.get(repr(item.get("call_id")))):
            pairs.append((pending.pop(indexes.popleft()), item))
    return pairs, list(pending.values())


def get_incomplete_reason(response: Item) -> str | None:
    """Return the reason why `response` is incomplete, or `None` if it is complete."""
    match response.get("incomplete_details"):
        case {"reason": str(reason)}:
            return reason
    return None


def get_runnable_calls(items: Iterable[Item]) -> tuple[list[Item], str | None]:
    """Return the pending calls before the first truncated or nameless one, and the `stop_reason` for that call."""
    _, calls = pair_calls(items)
    for index, call in enumerate(calls):
        if call.get("status") == "incomplete":
            return calls[:index], "max_output_tokens"
        if not call["name"]:
            return calls[:index], "malformed_function_call"
    return calls, None


def add_usage(total: Item | None, usage: Any) -> Item | None:
    """Add one response's token usage to a total. Missing and null counts are zero."""
    if not isinstance(usage, dict):
        return total
    if total is None:
        total = {
            "input_tokens": 0,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": 0,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": 0,
        }
    _add_counts(total, usage)
    return total


def _add_counts(total: Item, counts: Item) -> None:
    for key, value in counts.items():
        current = total.get(key)
        if isinstance(value, dict):
            if isinstance(total.setdefault(key, {}), dict):
                _add_counts(total[key], value)
        elif type(value) in (int, float) and type(current) in (int, float):
            total[key] = current + value
        elif current is None and value is not None:
            total[key] = value


def build_response_object(output: list[Item], tools: list[Item], fields: Mapping[str, Any]) -> Item:
    """Build a Responses object with `output`. `fields` are those of the model's last response."""
    return {
        "id": fields.get("id") or new_id("resp"),
        "created_at": int(time.time()),
        "model": "unknown",
        "status": "completed",
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        **_normalize_fields(fields),
        "object": "response",
        "tools": tools,
        "output": output,
    }


def _normalize_fields(fields: Mapping[str, Any]) -> Item:
    """Convert or rename server-specific values in standard Responses fields, since strict clients reject them."""
    normalized = dict(fields)
    if isinstance(metadata := fields.get("metadata"), dict):
        normalized["metadata"] = {
            key: value if type(value) is str else json.dumps(value) for key, value in metadata.items()
        }
    elif metadata is not None:
        normalized["server_metadata"] = normalized.pop("metadata")
    if fields.get("service_tier", "auto") not in _SERVICE_TIERS:
        normalized["server_service_tier"] = normalized.pop("service_tier")
    if "incomplete_details" in fields and get_incomplete_reason(normalized) not in _INCOMPLETE_REASONS:
        normalized["server_incomplete_details"] = normalized.pop("incomplete_details")
    return normalized
