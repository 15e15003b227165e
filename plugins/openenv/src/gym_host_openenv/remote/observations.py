"""Selection of the observation fields that the agent sees, and their rendering as text and images."""

import base64
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeGuard

from gym_host import ConfigurationError, Image
from gym_host_openenv.remote.client import Json

ContentPart = str | Image

_TRAINER_FIELDS = ("metadata", "info", "reward", "done")
_ANSWER_FIELD_PATTERN = re.compile(
    r"(\w*_)?(answers?|solutions?|ground_truth|metadata)|(secret|hidden|gold|expected|correct)(_\w*)?", re.IGNORECASE
)
_DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,")
_IMAGE_BASE64_PREFIXES = {"iVBORw0KGg": "image/png", "/9j/": "image/jpeg", "R0lGOD": "image/gif", "UklGR": "image/webp"}
_NUMERIC_TEXT = re.compile(r"[\d\s\[\],.e+-]*")
_MAX_NUMERIC_TEXT_LENGTH = 10_000


class ObservationRenderer:
    """Renders one episode's observations. `show` and `hide` are dotted field paths."""

    def __init__(self, show: Sequence[str], hide: Sequence[str], *, repeats_history: bool = True) -> None:
        self._show = show
        self._hide = hide
        self._repeats_history = repeats_history
        self._last_prompt: object = None
        self._last_history = ""

    def check_names(self, field_names: set[str]) -> None:
        """Reject unknown names in `show` and `hide`. A typo in `hide` would leak an answer."""
        field_names = {*field_names, *_TRAINER_FIELDS}
        for setting, paths in (("show", self._show), ("hide", self._hide)):
            for path in paths:
                if path.partition(".")[0] not in field_names:
                    names = ", ".join(sorted(field_names))
                    raise ConfigurationError(f"{setting} names {path!r}, but the observation's fields are {names}.")

    def select_fields(self, result: Json) -> Json:
        """Return the fields of a reset or step `result` that the agent may see."""
        fields_by_name = merge_fields(result)
        if self._show:
            selected_fields = {path: get_field(fields_by_name, path) for path in self._show}
            return _drop_empty({path: self._remove_hidden(value, path) for path, value in selected_fields.items()})
        shown = _drop_empty(
            self._remove_hidden({key: fields_by_name[key] for key in fields_by_name if key not in _TRAINER_FIELDS}, "")
        )
        if (
            shown
            or fields_by_name["done"]
            or "metadata" in self._hide
            or not isinstance(fields_by_name["metadata"], dict)
        ):
            return shown
        return _drop_empty(
            self._remove_hidden(fields_by_name["metadata"], "metadata")
        )  # where servers with tools put their task

    def render_fields(self, fields: Json) -> list[ContentPart]:
        """Render the new text of `prompt` and `messages`, and one line for each other field."""
        fields, images = dict(fields), list[Image]()
        lines = self._pop_new_text(fields, images)
        for name, value in fields.items():
            text = render_text(value, images)
            if name not in self._show and len(text) > _MAX_NUMERIC_TEXT_LENGTH and _NUMERIC_TEXT.fullmatch(text):
                text = "[too many numbers to show]"
            if len(fields) == 1 and not lines and isinstance(value, str):
                lines.append(text)
            else:
                lines.append(f"{name}:\n{text}" if "\n" in text else f"{name}: {text}")
        return [*filter(None, ["\n".join(lines)]), *images]

    def render_other_fields(self, fields: Json) -> list[ContentPart]:
        """Render the fields other than `messages`, for an agent that receives `messages` directly."""
        self.render_fields({"messages": fields["messages"]})
        other_fields = {name: value for name, value in fields.items() if name != "messages"}
        if isinstance(prompt := other_fields.get("prompt"), str):
            texts = " ".join(render_content(item["content"], []) for item in fields["messages"])
            if _is_substring(prompt, texts):
                self._last_prompt = other_fields.pop("prompt")
        return self.render_fields(other_fields)

    def _pop_new_text(self, fields: Json, images: list[Image]) -> list[str]:
        """Pop `prompt` and `messages` from `fields`, and return their new text. Games resend their whole history."""
        history = new_text = ""
        if is_conversation(messages := fields.get("messages")):
            del fields["messages"]
            texts = [render_content(item["content"], images) for item in messages if item.get("role") != "assistant"]
            history = "\n".join(texts).strip()
            new_text = history.removeprefix(f"{self._last_history}\n").strip() if self._last_history else history
            self._last_history = history if self._repeats_history else ""
        lines = [new_text] if new_text else []
        if isinstance(prompt := fields.get("prompt"), str):
            del fields["prompt"]
            is_new = prompt != self._last_prompt and not _is_substring(prompt, history)
            if is_new or not history:
                lines.insert(0, prompt)
            self._last_prompt = prompt
        return lines

    def _remove_hidden(self, value: Any, path: str) -> Any:
        if isinstance(value, list):
            return [self._remove_hidden(item, path) for item in value]
        if not isinstance(value, dict):
            return value
        paths = {key: f"{path}.{key}" if path else key for key in value}
        return {
            key: self._remove_hidden(value[key], child_path)
            for key, child_path in paths.items()
            if child_path not in self._hide and not _ANSWER_FIELD_PATTERN.fullmatch(key)
        }


def merge_fields(result: Json) -> Json:
    top_level_fields = {
        "metadata": result.get("metadata"),
        "reward": result.get("reward"),
        "done": result.get("done") is True,
    }
    return {
        **top_level_fields,
        **result["observation"],
        "reward": top_level_fields["reward"],
        "done": top_level_fields["done"],
    }


def get_field(fields: Any, path: str) -> Any:
    for name in path.split("."):
        fields = fields.get(name) if isinstance(fields, dict) else None
    return fields


def is_conversation(messages: Any) -> TypeGuard[list[Json]]:
    return isinstance(messages, list) and all(isinstance(item, dict) and "content" in item for item in messages)


def render_tool_output(result: Any) -> list[ContentPart]:
    """Render the `result` of a `call_tool` step, in MCP's format or a server-specific one."""
    images: list[Image] = []
    match result:
        case {"content": [_, *_] as parts}:
            text = render_content(parts, images)
        case {"content": [], "is_error": _}:
            data = result.get("data") if result.get("data") is not None else result.get("structured_content")
            text = "" if data is None else render_text(data, images)
        case _:
            text = "" if result is None else render_text(result, images)
    return [*filter(None, [text]), *images]


def render_content(content: Any, images: list[Image]) -> str:
    """Return the text of a message or an MCP result, and append its images to `images`."""
    if not isinstance(content, list):
        return "" if content is None else render_text(content, images)
    texts = []
    for part in content:
        match part:
            case {"text": str(text)} | {"resource": {"text": str(text)}}:
                texts.append(text)
            case {"type": "image", "data": data} | {"image_url": {"url": data} | data} | {"resource": {"blob": data}}:
                image = _decode_image(data)
                images += [image] if image else []
                texts += [] if image else ["[a file that cannot be shown]"]
            case {"type": "audio"}:
                texts.append("[audio, not shown]")
            case _:
                texts.append(render_text(part, images))
    return "\n".join(texts)


def render_text(value: Any, images: list[Image]) -> str:
    """Render a non-string as JSON. Base64 images are appended to `images` and replaced by numbered placeholders."""
    value = _extract_images(value, images)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _extract_images(value: Any, images: list[Image]) -> Any:
    if isinstance(value, list):
        return [_extract_images(item, images) for item in value]
    if isinstance(value, dict):
        return {key: _extract_images(item, images) for key, item in value.items()}
    if (image := _decode_image(value)) is None:
        return value
    images.append(image)
    return f"[image {len(images)}]"


def _decode_image(value: object) -> Image | None:
    if isinstance(value, str):
        text = value[prefix.end() :] if (prefix := _DATA_URL.match(value)) else value
        for start, media_type in _IMAGE_BASE64_PREFIXES.items():
            if text.startswith(start):
                with suppress(ValueError):
                    data = base64.b64decode("".join(text.splitlines()), validate=True)
                    if len(data) > 32 and (start != "UklGR" or data[8:12] == b"WEBP"):  # WAV starts as WebP does
                        return Image(data, media_type)
    return None


def _is_substring(part: str, text: str) -> bool:
    return " ".join(part.split()) in " ".join(text.split())


def _drop_empty(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}
