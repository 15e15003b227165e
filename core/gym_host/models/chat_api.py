"""Conversion of a Responses request to a Chat Completions request, and of the completion to a response."""

from typing import Any

from gym_host.models.chat import from_chat, to_chat_input, to_chat_tool
from gym_host.models.items import Item

_RESPONSES_ONLY = ("include", "truncation", "max_tool_calls")
_USAGE_NAMES = {
    "prompt_tokens": "input_tokens",
    "prompt_tokens_details": "input_tokens_details",
    "completion_tokens": "output_tokens",
    "completion_tokens_details": "output_tokens_details",
}
_COMPLETION_FIELDS = ("choices", "usage", "object", "created")


def to_chat_request(request: dict[str, Any], *, token_limit_field: str) -> dict[str, Any]:
    """Convert the parameters that have a Chat form. Those that neither API defines are passed through."""
    body = {key: value for key, value in request.items() if key not in _RESPONSES_ONLY}
    body["messages"] = to_chat_input(body.pop("input"))
    if instructions := body.pop("instructions", None):
        body["messages"].insert(0, {"role": "system", "content": instructions})
    if "tools" in body:
        body["tools"] = [to_chat_tool(tool) for tool in body["tools"]]
    if "max_output_tokens" in body:
        body[token_limit_field] = body.pop("max_output_tokens")
    if "top_logprobs" in body or "message.output_text.logprobs" in (request.get("include") or ()):
        body["logprobs"] = True
    match body.get("tool_choice"):
        case {"type": "function", "name": name}:
            body["tool_choice"] = {"type": "function", "function": {"name": name}}
    match body.pop("reasoning", None):
        case {"effort": str(effort)}:
            body["reasoning_effort"] = effort
    text = body.pop("text", None)
    if isinstance(text, dict) and text.get("verbosity"):
        body["verbosity"] = text["verbosity"]
    match text:
        case {"format": {"type": "json_schema", **schema}}:
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        case {"format": dict(response_format)}:
            body["response_format"] = response_format
    return body


def to_response(completion: Item, choice: Item, chat_message: Item) -> Item:
    """Convert `completion`, given its `choice` and `chat_message`. Raises `ValueError` if the message is invalid.

    The choice's other fields, such as `logprobs` and token ids, are stored in the last item's `chat_completion`.
    """
    output = from_chat({**chat_message, "role": "assistant"})
    response = {key: value for key, value in completion.items() if key not in _COMPLETION_FIELDS}
    choice_fields = {**choice, **{key: value for key, value in response.items() if key.startswith("prompt_")}}
    extra_fields = {
        key: value for key, value in choice_fields.items() if key not in ("index", "finish_reason", "message") and value
    }
    if extra_fields:
        output[-1].setdefault("chat_completion", {}).update(extra_fields)
    if isinstance(usage := completion.get("usage"), dict):
        response["usage"] = {_USAGE_NAMES.get(key, key): value for key, value in usage.items()}
    return {**response, "output": output}
