"""Conversion between Inspect's messages, tools and configuration, and those of the Responses API."""

import base64
import json
from collections.abc import Hashable, Iterable
from typing import Any

from inspect_ai.model import (
    ChatMessage,
    ChatMessageAssistant,
    ChatMessageTool,
    Content,
    ContentImage,
    ContentReasoning,
    ContentText,
    GenerateConfig,
    ModelOutput,
    StopReason,
)
from inspect_ai.tool import ToolCall, ToolInfo
from inspect_ai.util._json import json_schema_dump
from pydantic_core import from_json

from gym_host import Image, ToolResult, Turn
from gym_host_inspect.errors import UnsupportedTaskError

type Item = dict[str, Any]

_STOP_REASONS: dict[str | None, StopReason] = {
    "max_output_tokens": "max_tokens",
    "context_length_exceeded": "model_length",
    "content_filter": "content_filter",
}
_SAMPLING_NAMES = {
    **{name: name for name in ("temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")},
    "max_tokens": "max_output_tokens",
    "stop_seqs": "stop",
    "logit_bias": "logit_bias",
}


def to_items(messages: Iterable[ChatMessage]) -> list[Item]:
    items: list[Item] = []
    for message in messages:
        if message.role == "tool":
            output = _to_content(_get_tool_content(message))
            items.append({"type": "function_call_output", "call_id": message.tool_call_id, "output": output})
        elif message.role != "assistant":
            items.append({"type": "message", "role": message.role, "content": _to_content(message.content)})
        else:
            if message.text or not message.tool_calls:
                items.append({"type": "message", "role": "assistant", "content": message.text})
            items += [
                {
                    "type": "function_call",
                    "call_id": call.id,
                    "name": call.function,
                    "arguments": json.dumps(call.arguments),
                }
                for call in message.tool_calls or ()
            ]
    return items


def to_tool_result(message: ChatMessageTool) -> ToolResult:
    output: Any = _to_content(_get_tool_content(message))
    if not isinstance(output, str):
        output = [part["text"] if "text" in part else _decode_image(part["image_url"]) for part in output]
    return ToolResult(output, is_error=message.error is not None)


def to_function_tool(tool: ToolInfo) -> Item:
    parameters = json_schema_dump(tool.parameters)
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": parameters,
        "strict": False,
    }


def to_sampling(config: GenerateConfig) -> Item:
    """Return the Responses parameters for the fields of `config` that are set."""
    sampling = {name: value for field, name in _SAMPLING_NAMES.items() if (value := getattr(config, field)) is not None}
    if config.reasoning_effort:
        sampling["reasoning"] = {"effort": config.reasoning_effort}
    if config.parallel_tool_calls is not None:
        sampling["parallel_tool_calls"] = config.parallel_tool_calls
    if schema := config.response_schema:
        text_format = {
            "name": schema.name,
            "schema": json_schema_dump(schema.json_schema),
            "strict": bool(schema.strict),
        }
        sampling["text"] = {"format": {"type": "json_schema", **text_format}}
    return sampling


def to_tool_call(item: Item) -> ToolCall:
    """Convert a `function_call` item. If its arguments are not a JSON object, Inspect does not run the call."""
    try:
        arguments = from_json(item["arguments"] or "{}", allow_inf_nan=False)
    except ValueError, TypeError:
        arguments = None
    if isinstance(arguments, dict):
        return ToolCall(item["call_id"], item["name"], arguments)
    return ToolCall(item["call_id"], item["name"], {}, parse_error="The arguments must be one valid JSON object.")


def to_model_output(items: list[Item], calls: list[ToolCall], stop_reason: str | None = None) -> ModelOutput:
    """Return the output of one model call, with the text and reasoning of `items` and with `calls`."""
    turn = Turn("", items, [], stopped=False)
    content: str | list[Content] = turn.answer
    if reasoning := "\n".join(filter(None, (message.get("reasoning_content") for message in turn.messages))):
        content = [ContentReasoning(reasoning=reasoning), ContentText(text=turn.answer)]
    message = ChatMessageAssistant(content=content, tool_calls=calls or None, source="generate")
    return ModelOutput.from_message(message, _STOP_REASONS.get(stop_reason, "tool_calls" if calls else "stop"))


def get_fingerprint(message: ChatMessage) -> Hashable:
    """Return a value that differs if a solver has rewritten `message`.

    The text beside tool calls is omitted, since `react` appends the submitted answer to it.
    """
    if message.role == "assistant":
        return "assistant", tuple(call.id for call in message.tool_calls or ()) or message.text.strip()
    parts = [] if isinstance(message.content, str) else message.content
    return message.role, message.text, tuple(part.image for part in parts if isinstance(part, ContentImage))


def _get_tool_content(message: ChatMessageTool) -> str | list[Content]:
    """An error has the form that Inspect's providers for OpenAI-compatible servers give it."""
    return f"Error: {message.error.message}" if message.error else message.content


def _to_content(content: str | list[Content]) -> str | list[Item]:
    if isinstance(content, str):
        return content
    parts: list[Item] = []
    for part in content:
        if isinstance(part, ContentText):
            parts.append({"type": "input_text", "text": part.text})
        elif isinstance(part, ContentImage):
            parts.append({"type": "input_image", "image_url": part.image, "detail": part.detail})
        else:
            raise UnsupportedTaskError(f"sends {part.type} content, and an episode has only text and images")
    return parts if any("image_url" in part for part in parts) else "\n".join(part["text"] for part in parts)


def _decode_image(data_uri: str) -> Image:
    header, _, data = data_uri.partition(";base64,")
    return Image(base64.b64decode(data), header.removeprefix("data:"))
