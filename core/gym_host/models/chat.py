"""Lossless conversion between Chat Completions messages and Responses items.

A Chat message's unknown fields, including token ids, are stored on its last item and restored from it. Those of
a tool call are stored in the item's `chat_tool_call`. Assistant content with non-text parts, such as `thinking`,
is stored unchanged in `chat_content`.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gym_host.mappings import convert_mappings
from gym_host.models.items import Item, extract_text, function_call, function_output, message, new_id

Input = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""Text, one item or Chat message, or a list of them."""

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MESSAGE_FIELDS = frozenset({"role", "content", "tool_calls", "tool_call_id", "annotations"})
_ITEM_FIELDS = frozenset(
    {"type", "id", "status", "role", "content", "call_id", "arguments", "output", "summary"}
    | {"encrypted_content", "chat_tool_call", "chat_completion", "chat_content"}
)


def to_items(value: Input, role: str) -> list[Item]:
    """Convert text (as a message of `role`), items or Chat messages to items. Raises `ValueError` for other input."""
    if isinstance(value, str):
        return [message(role, value)]
    if isinstance(value, list):  # checked first, since isinstance is slow for abstract classes
        pass
    elif isinstance(value, Mapping):
        value = [value]
    elif not isinstance(value, Sequence):
        raise ValueError(f"expected text, a message or a list of them, not {type(value).__name__}")
    items: list[Item] = []
    for index, entry in enumerate(value):
        try:
            if type(entry) is not dict and not isinstance(entry := convert_mappings(entry), dict):
                raise ValueError("must be an object")
            items += [normalize_item(dict(entry))] if "type" in entry else from_chat(entry)
        except ValueError as error:
            raise ValueError(f"item {index} {error}") from None
    return items


def normalize_item(item: Item) -> Item:
    """Return `item` with the fields that the host requires. Items of unknown types are returned unchanged."""
    item_type = item.get("type")
    if item_type == "function_call":
        if "name" not in item:
            raise ValueError("is a function call with no name")
        if not isinstance(item["name"], str):  # a model may generate any JSON value
            item["name"] = ""
        if not isinstance(arguments := item.get("arguments"), str):
            item["arguments"] = "{}" if arguments is None else json.dumps(arguments)
        if not item.get("call_id"):
            item["call_id"] = new_id("call")
    elif item_type == "message" and item.get("role") == "assistant" and isinstance(item.get("content"), str):
        normalized = message("assistant", item["content"])
        return {**normalized, **item, "content": normalized["content"]}
    return item


def from_chat(chat: Mapping[str, Any]) -> list[Item]:
    """Convert one Chat message to items."""
    role, content = chat.get("role"), chat.get("content")
    if role not in _ROLES:
        raise ValueError(f"needs a type, or a role out of {', '.join(_ROLES)}")
    if not isinstance(content, str | list) and not (content is None and role in ("assistant", "tool")):
        raise ValueError("needs text or a list of parts as its content")
    extra = {key: value for key, value in chat.items() if key not in _MESSAGE_FIELDS and value is not None}
    if role == "tool":
        output = (
            [_to_input_part(part) for part in content or ()] if _has_non_text_parts(content) else extract_text(content)
        )
        return [function_output(chat.get("tool_call_id") or "", output)]
    if role != "assistant":
        parts = [_to_input_part(part) for part in content] if isinstance(content, list) else content
        return [{"type": "message", "role": role, "content": parts, **extra}]
    calls = chat.get("tool_calls") or []
    if not isinstance(calls, list):
        raise ValueError("needs a list as its tool_calls")
    text = extract_text(content)
    items = [message(role, text)] if text or not calls else []
    if _has_non_text_parts(content):
        items = [{**message(role, text), "chat_content": content}]
    if items and chat.get("annotations"):
        items[0]["chat_completion"] = {"annotations": chat["annotations"]}
    items += [_to_call_item(call) for call in calls]
    items[-1] = {**extra, **items[-1]}
    return items


def to_chat(items: Iterable[Item]) -> list[Item]:
    """Convert items to Chat messages. Item types without a Chat form are omitted."""
    messages: list[Item] = []
    assistant: Item | None = None  # the message that this model call's items merge into
    for item in items:
        item_type, role = item.get("type", "message"), item.get("role")
        if item_type == "function_call_output":
            assistant = None
            output = _to_chat_content(item.get("output"))
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
        elif item_type == "message" and role != "assistant":
            assistant = None
            content = item.get("content")
            parts = [_to_chat_part(part) for part in content] if isinstance(content, list) else content
            messages.append({**_get_extra_fields(item), "role": role, "content": parts})
        elif item_type in ("message", "function_call", "reasoning"):
            if assistant is None or (item_type != "function_call" and assistant["content"]):
                assistant = {"role": "assistant", "content": ""}
                messages.append(assistant)
            _merge_item(assistant, item_type, item)
    return messages


def to_chat_input(items: Iterable[Item]) -> list[Item]:
    """Convert items to Chat messages that are valid as model input.

    A tool message cannot contain an image, and the tool messages of one step must be consecutive. Their images are
    therefore moved to one user message after them, and replaced with numbered placeholders.
    """
    messages: list[Item] = []
    image_parts: list[Item] = []
    for chat_message in to_chat(items):
        if chat_message["role"] != "tool":
            if image_parts:
                messages.append({"role": "user", "content": image_parts})
                image_parts = []
        elif isinstance(chat_message["content"], list):
            chat_message["content"] = _move_images(chat_message["content"], image_parts)
        messages.append(chat_message)
    return [*messages, {"role": "user", "content": image_parts}] if image_parts else messages


def to_chat_tool(tool: Item) -> Item:
    """Convert a Responses function spec to its Chat form."""
    function = {key: value for key, value in tool.items() if key != "type" and (key != "strict" or value)}
    return {"type": "function", "function": function}


def _move_images(parts: list[Any], image_parts: list[Item]) -> str | list[Any]:
    """Append each image in `parts` to `image_parts`, after its label. Return `parts` with placeholders instead."""
    remaining_parts = []
    for part in parts:
        if isinstance(part, dict) and part.get("type") == "image_url":
            label = f"image {len(image_parts) // 2 + 1}"
            image_parts += [{"type": "text", "text": f"[{label} of the tool results]"}, part]
            remaining_parts.append({"type": "text", "text": f"[{label}: see the next user message]"})
        else:
            remaining_parts.append(part)
    return (
        remaining_parts
        if _has_non_text_parts(remaining_parts)
        else "\n".join(extract_text([part]) for part in remaining_parts)
    )


def _merge_item(assistant: Item, item_type: str, item: Item) -> None:
    extra = _get_extra_fields(item)
    if item_type == "message":
        assistant["content"] = item.get("chat_content") or _to_chat_content(item.get("content"))
    elif item_type == "function_call":
        function = {"name": extra.pop("name"), "arguments": item["arguments"]}
        call = {**item.get("chat_tool_call", {}), "id": item["call_id"], "type": "function"}
        assistant.setdefault("tool_calls", []).append({**call, "function": function})
    elif reasoning := extract_text(item.get("content")) or extract_text(item.get("summary")):
        assistant["reasoning_content"] = reasoning
    assistant.update(extra)


def _has_non_text_parts(content: Any) -> bool:
    """Return whether `content` has a part that is not text."""
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and part.get("type", "text") not in _TEXT_PARTS:
            return True
    return False


def _to_chat_content(content: Any) -> Any:
    match content:  # fast path, since every model call converts its whole history
        case str():
            return content
        case [{"type": "output_text", "text": str(text)}]:
            return text
    return [_to_chat_part(part) for part in content] if _has_non_text_parts(content) else extract_text(content)


def _get_extra_fields(item: Item) -> Item:
    if _ITEM_FIELDS.issuperset(item):
        return {}
    return {key: value for key, value in item.items() if key not in _ITEM_FIELDS}


def _to_call_item(call: Any) -> Item:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise ValueError("has a tool call with no function")
    item = function_call(function.get("name"), function.get("arguments", {}), call.get("id"))  # type: ignore[arg-type]
    if extra := {key: value for key, value in call.items() if key not in ("id", "type", "function", "index")}:
        item["chat_tool_call"] = extra
    return normalize_item(item)


def _to_input_part(part: Any) -> Any:
    match part:
        case {"type": "text"}:
            return {**part, "type": "input_text"}
        case {"type": "image_url", "image_url": {"url": url} as image}:
            return {"type": "input_image", "image_url": url, "detail": image.get("detail", "auto")}
    return part


def _to_chat_part(part: Any) -> Any:
    match part:
        case {"type": "input_text"}:
            return {**part, "type": "text"}
        case {"type": "output_text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": url}:
            return {"type": "image_url", "image_url": {"url": url, "detail": part.get("detail", "auto")}}
    return part
