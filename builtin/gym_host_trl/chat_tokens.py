"""Conversion between messages and token ids by the model's chat template. Sampled tokens are never re-encoded."""

import copy
import json
from collections.abc import Callable, Collection
from contextlib import suppress
from importlib import import_module
from typing import Any

from gym_host.errors import ConfigurationError, describe
from gym_host.models.items import Item, extract_text, new_id
from gym_host.serialization import encode_text


class ChatTokens:
    """`stop_ids` end a message of the model. `options` are the trainer's `chat_template_kwargs`."""

    def __init__(
        self, processor: Any, stop_ids: Collection[int], options: dict[str, Any], warn: Callable[[str], None]
    ) -> None:
        # A copy, since TRL would use a parser on the trainer's own to read a whole episode as one message.
        self._tokenizer = copy.copy(getattr(processor, "tokenizer", processor))
        self._tokenizer.chat_template = processor.chat_template
        if not self._has_parser:
            with suppress(ValueError):  # TRL does not know the template, which matters only if there are tools
                import_module("trl.chat_template_utils").add_response_schema(self._tokenizer)
        self._stop_ids = stop_ids
        self._options = options
        self._warn = warn

    @property
    def _has_parser(self) -> bool:
        return getattr(self._tokenizer, "response_template", None) is not None

    def require_tool_parser(self) -> None:
        if not self._has_parser:
            raise ConfigurationError(
                "the task has tools, and TRL cannot read calls in this model's chat template; "
                "set the tokenizer's response_template, or use a model that TRL knows."
            )

    def encode_prompt(self, initial_messages: list[Item], tools: list[Item]) -> list[int]:
        if tools:
            self.require_tool_parser()
        _reject_media(initial_messages)
        return self._encode(self._render(initial_messages, tools, add_generation_prompt=True))

    def encode_continuation(
        self, initial_messages: list[Item], tools: list[Item], last_token_id: int, new_messages: list[Item]
    ) -> list[int]:
        """Return the ids between `last_token_id` and the model's next message: `new_messages` with their delimiters.

        Templates rewrite earlier messages, so a placeholder replaces the model's message, and only the text
        after it is tokenized.
        """
        if all(message["role"] != "tool" for message in new_messages):  # a tool's images follow it in a user message
            _reject_media(new_messages)
        marker = new_id("mark")
        placeholder: Item = {"role": "assistant", "content": marker}
        if new_messages and new_messages[0]["role"] == "tool":  # some templates frame an output by its call
            function = {"name": new_messages[0]["name"], "arguments": {"mark": marker}}
            call = {"id": new_messages[0]["tool_call_id"], "type": "function", "function": function}
            placeholder = {"role": "assistant", "content": "", "tool_calls": [call]}
        texts = [
            self._render([*initial_messages, placeholder], tools, add_generation_prompt=False).rstrip(),
            self._render([*initial_messages, placeholder, *new_messages], tools, add_generation_prompt=True),
        ]
        closing_ids, all_ids = (self._encode(text.partition(marker)[2]) for text in texts)
        # The model stops at the first stop token, which a few templates write only as the start of the next message.
        stops = (index + 1 for index, token in enumerate(all_ids[: len(closing_ids) + 1]) if token in self._stop_ids)
        end = next(stops, len(closing_ids))
        if not 0 < end <= len(all_ids) or all_ids[: end - 1] != closing_ids[: end - 1]:
            raise ConfigurationError(
                "this model's chat template does not let a message be appended to the model's own; use another."
            )
        return all_ids[end if last_token_id in self._stop_ids else end - 1 :]

    def parse_message(self, ids: list[int], prefix: list[int], tools: list[Item]) -> Item | None:
        """Parse `ids` into a Chat message. Returns `None` if they contain a malformed tool call."""
        if not self._has_parser:
            return {"role": "assistant", "content": self.decode_text(ids)}
        try:
            parsed = self._tokenizer.parse_response(ids, prefix=prefix, tools=tools or None)
            calls = [_build_tool_call(call.get("function", call)) for call in parsed.get("tool_calls") or ()]
        except ValueError, TypeError, LookupError, AttributeError, RecursionError:
            return None if tools else {"role": "assistant", "content": self.decode_text(ids)}
        content = (parsed.get("content") or "").removesuffix(self._tokenizer.decode(self._get_stop_suffix(ids)))
        extra = {"reasoning_content": parsed.get("reasoning_content") or parsed.get("thinking"), "tool_calls": calls}
        return {"role": "assistant", "content": content, **{key: value for key, value in extra.items() if value}}

    def decode_text(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids[: len(ids) - len(self._get_stop_suffix(ids))], skip_special_tokens=True))

    def _get_stop_suffix(self, ids: list[int]) -> list[int]:
        return [token for token in ids[-1:] if token in self._stop_ids]

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(encode_text(text).decode(), add_special_tokens=False))

    def _render(self, messages: list[Item], tools: list[Item], *, add_generation_prompt: bool) -> str:
        normalized = [self._normalize_message(message) for message in messages]
        options = {
            **self._options,
            "tools": tools or None,
            "add_generation_prompt": add_generation_prompt,
            "tokenize": False,
        }
        try:
            return str(self._tokenizer.apply_chat_template(normalized, **options))
        except Exception as error:  # a template may raise anything
            roles = ", ".join(message["role"] for message in normalized)
            raise ConfigurationError(
                f"the model's chat template refuses an episode's messages ({roles}): {describe(error)}"
            ) from error

    def _normalize_message(self, message: Item) -> Item:
        """Return `message` in a form that all templates accept. Some silently drop part lists or developer messages."""
        normalized = {**message, "role": "system" if message["role"] == "developer" else message["role"]}
        if isinstance(message.get("content"), list):
            normalized["content"] = "\n".join(map(self._render_part, message["content"]))
        if message.get("tool_calls"):
            normalized["tool_calls"] = [
                {**call, "function": _parse_arguments(call["function"])} for call in message["tool_calls"]
            ]
        return normalized

    def _render_part(self, part: Any) -> str:
        if _is_text(part):
            return extract_text([part])
        self._warn("The model does not see a tool's images or files, since TRL takes only ids from rollout_func.")
        return "[not shown]"


def _is_text(part: Any) -> bool:
    return not isinstance(part, dict) or "text" in part


def _reject_media(messages: list[Item]) -> None:
    """A model that cannot see its task would be trained on a reward that it had no way to earn."""
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    if not all(_is_text(part) for content in contents for part in content):
        raise ConfigurationError(
            "a task's input has an image or a file, but TRL takes only token ids from rollout_func; "
            "leave such tasks out of train_dataset."
        )


def _build_tool_call(function: Item) -> Item:
    name, arguments = function["name"], function.get("arguments")
    if not (isinstance(name, str) and name):
        raise ValueError("a call has no name")
    text = arguments if isinstance(arguments, str) else json.dumps({} if arguments is None else arguments)
    return {"id": new_id("call"), "type": "function", "function": {"name": name, "arguments": text}}


def _parse_arguments(function: Item) -> Item:
    with suppress(ValueError, TypeError):
        return {**function, "arguments": json.loads(function["arguments"])}
    return function
