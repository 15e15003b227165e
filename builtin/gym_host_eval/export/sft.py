"""The `sft` format: a rollout as `messages` and `tools`, with no field that the Chat API does not define."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby, takewhile
from typing import Any

from gym_host.models.chat import to_chat_input, to_chat_tool
from gym_host.models.items import Item, extract_text, function_output, message, pair_calls
from gym_host.models.thinking import is_thinking
from gym_host.serialization import decode, is_object
from gym_host_eval.export.files import Conversion, RolloutSkippedError
from gym_host_eval.export.segments import Segment, is_assistant_item, split_conversation
from gym_host_eval.rollouts.migrations import get_turn_sizes
from gym_host_eval.rollouts.reader import Rollout

_TRUNCATING_STOP_REASONS = ("max_output_tokens", "content_filter", "malformed_function_call")
_MESSAGE_BOUNDARY_STOP_REASONS = ("completed", "stopped", "ended_by_tool", "max_steps", "max_calls", "verified_early")
"""The `stop_reason`s that cannot interrupt a message. After any other, a last message counts as truncated."""
_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")
_ROLES = ("system", "developer", "user", "assistant")
_TOOL_FIELDS = ("name", "description", "parameters", "strict")
_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")

_NO_CHAT_FORM = "with content that has no Chat form"
_TRUNCATED_MESSAGE = "cut off in a message"
_SEVERAL_CONVERSATIONS = "had several conversations, such as a subagent's, which have a line each"
_REWRITTEN = (
    "had an agent that changed its history, as by a summary; each change starts a line, "
    "in which the earlier answers have weight 0"
)
_CALLS_REMOVED = "had malformed or unanswered calls, which were removed"
_TOOLS_REMOVED = "had tools other than functions, which were removed"
_REASONING_REMOVED = "had reasoning, which was removed; --keep-reasoning keeps it"
_OBJECT_ARGUMENTS = "had calls, whose arguments are objects, as chat templates take them; OpenAI needs --arguments text"
_IMAGES = "had images, written as image_url parts, which OpenAI takes and SFTTrainer does not load"
_TEXT_ARGUMENTS = (
    "had calls, whose arguments are JSON text, as OpenAI and Qwen3 take them; "
    "most other chat templates need --arguments object"
)


def _split_at_new_conversations(rollout: Rollout) -> Iterator[tuple[list[Item], list[Item]]]:
    """Yield each conversation's opening input and later items."""
    initial_input = rollout["responses_create_params"]["input"]
    items, start, output_start, offset = initial_input + rollout["response"]["output"], 0, len(initial_input), 0
    for turn in rollout.get("turns", ()):
        if turn.get("stop_reason") in _TRUNCATING_STOP_REASONS:
            raise RolloutSkippedError(_TRUNCATED_MESSAGE)
        if turn.get("new_conversation"):
            yield items[start:output_start], items[output_start:offset]
            start, output_start = offset, offset + turn["input_items"]
        offset += turn["input_items"] + turn["output_items"]
    yield items[start:output_start], items[output_start:]


@dataclass(frozen=True, slots=True)
class SftFormat:
    object_arguments: bool = True
    keep_reasoning: bool = False

    def __call__(self, rollout: Rollout) -> Conversion:
        if rollout.get("stop_reason") in _TRUNCATING_STOP_REASONS:
            raise RolloutSkippedError(_TRUNCATED_MESSAGE)
        if conversations := rollout["response"].get("agent_conversations"):
            return self._convert_conversations(conversations)
        if any(turn.get("tools_changed") for turn in rollout.get("turns", ())):  # only the last turn's are stored
            raise RolloutSkippedError("whose tools changed between turns")
        request, output = rollout["responses_create_params"], rollout["response"]["output"]
        if _is_truncated(output, rollout.get("stop_reason", "completed")):
            raise RolloutSkippedError(_TRUNCATED_MESSAGE)
        _check_chat_compatible(request["input"] + output)
        _check_calls(rollout, request["input"] + output)
        lines, notices = [], set[str]()
        for initial_input, items in _split_at_new_conversations(rollout):
            line, line_notices = self._build_line({**request, "input": initial_input}, items)
            lines.append(line)
            notices |= line_notices
        return Conversion(lines, notices)

    def _convert_conversations(self, conversations: list[Item]) -> Conversion:
        """Convert an agent program's conversations: one line for each, and another after each history rewrite."""
        notices, reasons = set[str](), list[RolloutSkippedError]()
        lines = self._iter_conversation_lines(conversations, notices, reasons)
        if (first_line := next(lines, None)) is None:
            raise reasons[0]
        return Conversion(chain([first_line], lines), notices)

    def _iter_conversation_lines(
        self, conversations: list[Item], notices: set[str], reasons: list[RolloutSkippedError]
    ) -> Iterator[Item]:
        exported = set()
        for index, conversation in enumerate(conversations):
            errors: list[RolloutSkippedError] = []
            try:
                if conversation.get("cut_off"):
                    raise RolloutSkippedError(_TRUNCATED_MESSAGE)
                for segment in split_conversation(conversations, index):
                    try:
                        line, line_notices = self._convert_segment(segment, conversation)
                    except RolloutSkippedError as reason:
                        errors.append(reason)
                        continue
                    exported.add(index)
                    notices.update(line_notices, [_SEVERAL_CONVERSATIONS] if len(exported) > 1 else [])
                    yield line
            except RolloutSkippedError as reason:
                errors.append(reason)
            reasons += errors
            notices.update(f"had conversations {reason}, and those are left out" for reason in errors)

    def _convert_segment(self, segment: Segment, conversation: Item) -> tuple[Item, set[str]]:
        _check_chat_compatible(segment.context + segment.items)
        items = segment.items if conversation.get("model_calls") != 0 else []
        line, notices = self._build_line({"input": segment.context, "tools": conversation.get("tools")}, items)
        if segment.is_rewritten:
            notices.add(_REWRITTEN)
            with suppress(RolloutSkippedError):  # the context holds no answer
                request: Item = {"input": [], "tools": conversation.get("tools")}
                prompt = segment.context + list(takewhile(lambda item: not is_assistant_item(item), items))
                for chat in line["messages"][: len(self._build_line(request, prompt)[0]["messages"])]:
                    chat.update({"weight": 0} if chat["role"] == "assistant" else {})
        return line, notices

    def _build_line(self, request: Item, output: list[Item]) -> tuple[Item, set[str]]:
        initial_input, notices = request["input"], set[str]()
        tools = _convert_tools(request.get("tools"), notices)
        names = [tool["function"]["name"] for tool in tools]
        items = _normalize_calls(initial_input + output, names, notices)
        if instructions := extract_text(request.get("instructions")):
            items.insert(0, message("system", instructions))
        messages = _normalize_messages([self._convert_message(chat, notices) for chat in to_chat_input(items)])
        if not (messages and any(_is_agent_output(item, names) for item in output)):  # the input may contain examples
            raise RolloutSkippedError("in which the agent said nothing")
        if any(isinstance(chat_message["content"], list) for chat_message in messages):
            notices.add(_IMAGES)
        return {"messages": messages, "tools": tools} if tools else {"messages": messages}, notices

    def _convert_message(self, chat: Item, notices: set[str]) -> Item:
        role, content = "system" if chat["role"] == "developer" else chat["role"], chat["content"]
        chat_message = {"role": role, "content": _convert_content(content, role)}
        if role == "tool":
            chat_message["tool_call_id"] = chat["tool_call_id"]
        elif role == "assistant":
            if calls := chat.get("tool_calls"):
                chat_message["tool_calls"] = [self._convert_call(call, notices) for call in calls]
            if (reasoning := _extract_reasoning(chat)) and self.keep_reasoning:
                chat_message["reasoning_content"] = reasoning
            elif reasoning:
                notices.add(_REASONING_REMOVED)
        return chat_message

    def _convert_call(self, call: Item, notices: set[str]) -> Item:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if self.object_arguments:
            arguments = decode(arguments.encode())
            notices.add(_OBJECT_ARGUMENTS)
        else:
            notices.add(_TEXT_ARGUMENTS)
        return {"id": call["id"], "type": "function", "function": {"name": name, "arguments": arguments}}


def _is_truncated(output: list[Item], stop_reason: str) -> bool:
    if any(item.get("status") in ("incomplete", "in_progress") for item in filter(is_assistant_item, output)):
        return True
    return stop_reason not in _MESSAGE_BOUNDARY_STOP_REASONS and bool(output) and is_assistant_item(output[-1])


def _check_chat_compatible(items: list[Item]) -> None:
    for item in items:
        kind = item.get("type", "message")
        if kind not in _ITEM_TYPES or (kind == "message" and item.get("role") not in _ROLES):
            raise RolloutSkippedError(_NO_CHAT_FORM)


def _check_calls(rollout: Rollout, items: list[Item]) -> None:
    """Raises `RolloutSkippedError` if a recorded call is missing from `items`."""
    call_count = min(sum(turn["tool_calls"] for turn in get_turn_sizes(rollout)), len(rollout["tool_calls"]))
    if call_count > sum(item.get("type") == "function_call" for item in items):
        raise RolloutSkippedError("with calls that the transcript lacks")


def _convert_tools(declared_tools: Any, notices: set[str]) -> list[Item]:
    tools = []
    for tool in declared_tools if isinstance(declared_tools, list) else ():
        match tool:
            case {"type": "function", "name": str()}:
                tools.append(to_chat_tool({key: tool[key] for key in _TOOL_FIELDS if tool.get(key) is not None}))
            case _:
                notices.add(_TOOLS_REMOVED)
    return tools


def _normalize_calls(items: list[Item], names: list[str], notices: set[str]) -> list[Item]:
    """Return the items with each step's results after its calls, in their order. A call that never ran is removed.

    A well-formed call that ends the conversation needs no result. Ids are regenerated, since some models repeat theirs,
    and have the nine letters and digits that Mistral's templates require.
    """
    results = {id(call): result for call, result in pair_calls(items)[0]}
    steps = [list(step) for _, step in groupby(items, is_assistant_item)]
    valid: list[Item] = []
    count = 0
    for step in steps:
        pending_outputs = []
        for item in step:
            if item.get("type") not in ("function_call", "function_call_output"):
                valid.append(item)
            elif item["type"] == "function_call_output":
                continue
            elif _is_well_formed(item, names) and (id(item) in results or step is steps[-1]):
                count += 1
                call_id = f"call{count:05}"
                valid.append({**item, "call_id": call_id, "arguments": item["arguments"].strip() or "{}"})
                pending_outputs.append(function_output(call_id, results.get(id(item), {}).get("output", "")))
            else:
                notices.add(_CALLS_REMOVED)
        valid += pending_outputs
    return valid


def _is_well_formed(call: Item, names: list[str]) -> bool:
    match call:
        case {"name": str(name), "arguments": str(arguments)}:
            return bool(name in names or _TOOL_NAME.fullmatch(name)) and is_object(arguments.strip() or "{}")
    return False


def _is_agent_output(item: Item, names: list[str]) -> bool:
    if item.get("type") == "function_call":
        return _is_well_formed(item, names)
    return item.get("role") == "assistant" and bool(extract_text(item.get("content")).strip())


def _convert_content(content: Any, role: str) -> str | list[Item]:
    """Return text, unless a user message has images. Many chat templates ignore a list of parts."""
    if not isinstance(content, list):
        return extract_text(content)
    parts: list[Item] = []
    for part in content:
        match part:
            case _ if is_thinking(part):
                pass
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "image_url", "image_url": {"url": str(url)} as image} if role == "user":
                parts.append({"type": "image_url", "image_url": {"url": url, "detail": image.get("detail") or "auto"}})
            case _:
                raise RolloutSkippedError(_NO_CHAT_FORM)
    if any(part["type"] == "image_url" for part in parts):
        return parts
    return ("" if role == "assistant" else "\n").join(part["text"] for part in parts)


def _extract_reasoning(chat: Item) -> str:
    """Return the reasoning, which servers put in one of two fields or in the content parts."""
    parts = filter(is_thinking, chat["content"]) if isinstance(chat["content"], list) else ()
    in_parts = "".join(extract_text(part.get("thinking")) or extract_text([part]) for part in parts)
    return extract_text(chat.get("reasoning_content")) or extract_text(chat.get("reasoning")) or in_parts


def _normalize_messages(messages: list[Item]) -> list[Item]:
    """Merge leading system messages and consecutive assistant messages, and end with an assistant message."""
    normalized: list[Item] = []
    for chat_message in messages:
        role, previous_role = chat_message["role"], normalized[-1]["role"] if normalized else None
        if role == previous_role and (role == "assistant" or (role == "system" and len(normalized) == 1)):
            _merge_message(normalized[-1], chat_message)
        elif (
            role != "assistant" or _has_assistant_output(chat_message) or previous_role == "user"
        ):  # separates two user turns
            normalized.append(chat_message)
    while normalized and not _has_assistant_output(normalized[-1]):
        normalized.pop()
    return normalized


def _has_assistant_output(chat_message: Item) -> bool:
    return chat_message["role"] == "assistant" and bool(chat_message["content"].strip() or "tool_calls" in chat_message)


def _merge_message(first: Item, second: Item) -> None:
    for key in ("content", "reasoning_content"):
        if second.get(key):
            first[key] = "\n\n".join(filter(None, (first.get(key), second[key])))
    if "tool_calls" in second:
        first.setdefault("tool_calls", []).extend(second["tool_calls"])
