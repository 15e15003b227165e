"""The proxy's adapter for OpenAI's Chat Completions API."""

import time
from collections.abc import Iterator

from gym_host.models.chat import from_chat, to_chat
from gym_host.models.items import Item, get_incomplete_reason
from gym_host.serialization import encode
from gym_host_command_agent.proxy.calls import (
    Api,
    HistoryReader,
    ModelCall,
    ProxyError,
    Stream,
    build_openai_error,
    check_single_completion,
    get_field,
    get_object_list,
    get_stop_sequence,
    get_token_counts,
)

_NON_PARAMETER_FIELDS = frozenset(
    {"model", "messages", "tools", "stream", "stream_options", "n", "instructions", "input"}
)
_FINISH_REASONS = {
    "max_output_tokens": "length",
    "context_length_exceeded": "length",
    "content_filter": "content_filter",
}


def _parse_request(body: Item, history: HistoryReader) -> ModelCall:
    check_single_completion(body)
    if body.get("functions"):
        raise ValueError("functions is not supported; send tools")
    tools = [{**get_field(tool, "function", dict), "type": "function"} for tool in get_object_list(body, "tools")]
    return ModelCall(history.read(get_object_list(body, "messages"), from_chat), tools, _convert_parameters(body))


def _convert_parameters(body: Item) -> Item:
    """Return the parameters of `body` under their Responses names. Those without one are passed through."""
    parameters = {
        name: value for name, value in body.items() if name not in _NON_PARAMETER_FIELDS and value is not None
    }
    for name in ("max_tokens", "max_completion_tokens"):
        if name in parameters:
            parameters["max_output_tokens"] = parameters.pop(name)
    if effort := parameters.pop("reasoning_effort", None):
        parameters["reasoning"] = {"effort": effort}
    if not parameters.get("logprobs"):
        parameters.pop("logprobs", None)
    match parameters.get("tool_choice"):
        case {"type": "function", "function": {"name": name}}:
            parameters["tool_choice"] = {"type": "function", "name": name}
    response_format = parameters.pop("response_format", None)
    match response_format:
        case {"type": "json_schema", "json_schema": dict(schema)}:
            response_format = {"type": "json_schema", **schema}
    text = {"format": response_format, "verbosity": parameters.pop("verbosity", None)}
    if any(text.values()):
        parameters["text"] = {name: value for name, value in text.items() if value}
    return parameters


def _build_answer(response: Item, call: ModelCall) -> Item:
    output, reply = response["output"], dict[str, object](role="assistant", content=None)
    for part in to_chat(output):  # a Responses server may send several messages
        if part["role"] == "assistant":
            joined = {name: _join_values(reply.get(name), part.get(name)) for name in ("content", "tool_calls")}
            reply = {**reply, **part, **{name: value for name, value in joined.items() if value or name == "content"}}
    if not reply["content"]:
        reply["content"] = None if "tool_calls" in reply else ""
    default_reason = "tool_calls" if "tool_calls" in reply else "stop"
    choice = {
        "index": 0,
        "message": reply,
        "finish_reason": _FINISH_REASONS.get(get_incomplete_reason(response) or "", default_reason),
    }
    if "logprobs" in call.parameters and output:
        choice["logprobs"] = output[-1].get("chat_completion", {}).get("logprobs")
    if stop_sequence := get_stop_sequence(response, call):
        choice["stop_reason"] = stop_sequence
    prompt, cached, completion, reasoning = get_token_counts(response)
    return {
        "id": response["id"],
        "object": "chat.completion",
        "created": int(time.time()),
        "model": response["model"],
        "choices": [choice],
        "usage": {
            "prompt_tokens": prompt,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens": completion,
            "completion_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + completion,
        },
    }


def _join_values(first: object, second: object) -> object:
    match first, second:
        case str(), str() if first and second:
            return f"{first}\n\n{second}"
        case list(), list():
            return [*first, *second]
    return second or first


def _iter_events(answer: Item, stream: Stream) -> Iterator[bytes]:
    common_fields = {**{name: answer[name] for name in ("id", "created", "model")}, "object": "chat.completion.chunk"}
    (choice,) = answer["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
    chunks = [
        {"choices": [{"index": 0, "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    match stream.body:
        case {"stream_options": {"include_usage": True}}:
            chunks.append({"choices": [], "usage": answer["usage"]})
    yield from (b"data: %b\n\n" % encode({**common_fields, **chunk}) for chunk in chunks)
    yield b"data: [DONE]\n\n"


def _encode_keep_alive(stream: Stream) -> bytes:
    return b": keep-alive\n\n"


def _encode_error(proxy_error: ProxyError, stream: Stream) -> bytes:
    return b"data: %b\n\n" % encode(build_openai_error(proxy_error))


CHAT = Api("chat", _parse_request, _build_answer, _iter_events, build_openai_error, _encode_keep_alive, _encode_error)
