"""The agent's first input."""

import base64
import re
from collections.abc import Iterable

from gym_host import ConfigurationError, Image
from gym_host_openenv.remote.client import Json
from gym_host_openenv.remote.observations import (
    ContentPart,
    ObservationRenderer,
    get_field,
    is_conversation,
    merge_fields,
    render_text,
)

_PLACEHOLDER = re.compile(r"\{(description|observation(?:\.[\w.-]+)?)\}")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_CHAT_KEYS = ("role", "content", "tool_calls", "tool_call_id")
_TOOL_INSTRUCTIONS = "Use the tools to act in this environment. The episode ends when you reply without calling one."
_REPLY_INSTRUCTIONS = "Each of your replies is one action in this environment."


def make_default_opening(
    description: str, has_tools: bool, reset_result: Json, renderer: ObservationRenderer
) -> list[Json]:
    """Use the server's `prompt` or `messages` if it has any. Otherwise, start with its description and instructions."""
    fields = renderer.select_fields(reset_result)
    if is_conversation(messages := fields.get("messages")) and all(map(_is_chat_message, messages)):
        chat = [{key: item[key] for key in _CHAT_KEYS if key in item} for item in messages]
        other_parts = renderer.render_other_fields(fields)
        return [*chat, make_user_message(other_parts)] if other_parts else chat
    parts = renderer.render_fields(fields)
    if "prompt" in fields or "messages" in fields:
        return [make_user_message(parts)]
    return [make_user_message([description, _TOOL_INSTRUCTIONS if has_tools else _REPLY_INSTRUCTIONS, *parts])]


def render_opening_template(
    template: str, description: str, reset_result: Json, renderer: ObservationRenderer
) -> list[Json]:
    """Fill in `template`. The observation is appended if it has no placeholder. Other braces are literal text."""
    parts, fields_by_name = renderer.render_fields(renderer.select_fields(reset_result)), merge_fields(reset_result)
    named_images: list[Image] = []

    def render_placeholder(placeholder: re.Match[str]) -> str:
        name, _, path = placeholder[1].partition(".")
        if not path:
            return description if name == "description" else "".join(item for item in parts if isinstance(item, str))
        parent, _, key = path.rpartition(".")
        container = get_field(fields_by_name, parent) if parent else fields_by_name
        if not isinstance(container, dict) or key not in container:
            raise ConfigurationError(
                f"the prompt has {placeholder[0]}, but the first observation has {', '.join(fields_by_name)}."
            )
        return "" if container[key] is None else render_text(container[key], named_images)

    text, placeholders = _PLACEHOLDER.sub(render_placeholder, template), set(_PLACEHOLDER.findall(template))
    if placeholders <= {"description"}:
        return [make_user_message([text, *parts])]
    images = [item for item in parts if isinstance(item, Image) and "observation" in placeholders]
    return [make_user_message([text, *dict.fromkeys([*images, *named_images])])]


def make_user_message(parts: Iterable[ContentPart]) -> Json:
    """Build a Chat Completions user message from text and image `parts`."""
    parts = list(parts)
    text = "\n\n".join(item for item in parts if item and isinstance(item, str))
    urls = [
        f"data:{item.media_type};base64,{base64.b64encode(item.data).decode()}"
        for item in parts
        if isinstance(item, Image)
    ]
    texts = [{"type": "text", "text": text}] if text else []
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"role": "user", "content": [*texts, *images] if images else text}


def _is_chat_message(message: Json) -> bool:
    content = message["content"]
    has_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    return message.get("role") in _ROLES and (isinstance(content, str) or has_parts or "tool_calls" in message)
