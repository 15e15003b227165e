"""The proxy's adapter for OpenAI's Responses API."""

from collections.abc import Iterator
from typing import Any

from gym_host.models.chat import from_chat, normalize_item
from gym_host.models.items import Item, build_response_object, get_incomplete_reason, message, new_id
from gym_host_command_agent.proxy.calls import (
    Api,
    HistoryReader,
    ModelCall,
    ProxyError,
    Stream,
    build_openai_error,
    check_single_completion,
    encode_event,
    get_field,
    get_object_list,
    get_token_counts,
    prepend_reasoning,
)
from gym_host_command_agent.proxy.responses_tools import add_tools, get_function_name, to_client_call, to_plain_item

_NON_PARAMETER_FIELDS = frozenset(
    {"model", "input", "instructions", "tools", "stream", "stream_options", "previous_response_id", "background"}
    | {"client_metadata", "messages", "n"}
)
_FIELDS = {
    "message": ("type", "id", "role", "status", "content", "phase"),
    "function_call": ("type", "id", "status", "call_id", "name", "arguments"),
}
"""The fields that the API defines for each item type. Clients echo or reject any other."""
_STREAMED_FIELDS = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}


def _parse_request(body: Item, history: HistoryReader) -> ModelCall:
    check_single_completion(body)
    for name in ("background", "conversation", "prompt"):
        if body.get(name):
            raise ValueError(f"{name} is not supported; send the conversation as input")
    parameters = {
        name: value for name, value in body.items() if name not in _NON_PARAMETER_FIELDS and value is not None
    }
    request_input = body.get("input")
    input_items = [] if isinstance(request_input, str) else get_object_list(body, "input")
    items = (
        [message("user", request_input)]
        if isinstance(request_input, str)
        else history.read(input_items, _convert_input_item)
    )
    previous = get_field(body, "previous_response_id", str, "") or None
    call = ModelCall(items, [], parameters, get_field(body, "instructions", str, ""), previous)
    add_tools(call, body, input_items)
    match parameters.get("tool_choice"):
        case {"type": "custom" | "function"}:
            parameters["tool_choice"] = {"type": "function", "name": get_function_name(body["tool_choice"])}
    return call


def _convert_input_item(item: Item) -> list[Item]:
    if "type" not in item:
        return from_chat(item)
    plain_item = to_plain_item(item)
    return [] if plain_item is None else [normalize_item(dict(plain_item))]


def _build_answer(response: Item, call: ModelCall) -> Item:
    output = [_to_client_item(item, call) for item in prepend_reasoning(response["output"])]
    prompt, cached, completion, reasoning = get_token_counts(response)
    usage = {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached},
        "output_tokens": completion,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": prompt + completion,
    }
    fields = {"id": response["id"], "model": response["model"], "usage": usage}
    if reason := get_incomplete_reason(response):
        standard_reason = reason if reason == "content_filter" else "max_output_tokens"
        fields |= {"status": "incomplete", "incomplete_details": {"reason": standard_reason}}
    return build_response_object(output, [], fields)


def _to_client_item(item: Item, call: ModelCall) -> Item:
    kind = str(item.get("type"))
    if kind in _FIELDS:
        item = {"status": "completed", **{name: item[name] for name in _FIELDS[kind] if item.get(name) is not None}}
    if kind == "function_call" and (client_tool := call.client_tools.get(item["name"])):
        item = to_client_call(item, client_tool)
    return {**item, "id": item.get("id") or new_id({"reasoning": "rs", "message": "msg"}.get(kind, "fc"))}


def _iter_events(answer: Item, stream: Stream) -> Iterator[bytes]:
    if stream.response_id is None:
        initial_response: Item = {
            **answer,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "incomplete_details": None,
        }
        yield _encode_numbered_event(stream, "response.created", response=initial_response)
        yield _encode_numbered_event(stream, "response.in_progress", response=initial_response)
    for index, item in enumerate(answer["output"]):
        yield from (
            _encode_numbered_event(stream, kind, output_index=index, **fields)
            for kind, fields in _iter_item_events(item)
        )
    yield _encode_numbered_event(stream, f"response.{answer['status']}", response=answer)


def _encode_keep_alive(stream: Stream) -> bytes:
    """Codex resets its idle timeout only for an event, not for a comment."""
    kind = "response.in_progress" if stream.response_id else "response.created"
    stream.response_id = stream.response_id or new_id("resp")
    return _encode_numbered_event(stream, kind, response=_build_empty_response(stream, status="in_progress"))


def _encode_error(proxy_error: ProxyError, stream: Stream) -> bytes:
    """OpenAI's SDK raises for the first event, and Codex reads the second."""
    error = {"code": proxy_error.code, "message": proxy_error.text}
    response = _build_empty_response(stream, status="failed", error=error)
    first_event = _encode_numbered_event(stream, "error", **error, param=None, **build_openai_error(proxy_error))
    return first_event + _encode_numbered_event(stream, "response.failed", response=response)


def _build_empty_response(stream: Stream, **fields: Any) -> Item:
    return build_response_object([], [], {"id": stream.response_id, "model": str(stream.body.get("model")), **fields})


def _encode_numbered_event(stream: Stream, kind: str, **fields: Any) -> bytes:
    stream.event_count += 1
    return encode_event(kind, sequence_number=stream.event_count - 1, **fields)


def _iter_item_events(item: Item) -> Iterator[tuple[str, dict[str, Any]]]:
    kind, item_fields = item.get("type"), {"item_id": item["id"]}
    if kind == "message":
        yield "response.output_item.added", {"item": {**item, "status": "in_progress", "content": []}}
        for index, part in enumerate(item.get("content") or ()):
            part_fields, is_text = {**item_fields, "content_index": index}, part.get("type") == "output_text"
            yield "response.content_part.added", {**part_fields, "part": {**part, "text": ""} if is_text else part}
            if is_text:
                yield "response.output_text.delta", {**part_fields, "delta": part.get("text") or "", "logprobs": []}
                yield "response.output_text.done", {**part_fields, "text": part.get("text") or "", "logprobs": []}
            yield "response.content_part.done", {**part_fields, "part": part}
    elif kind in _STREAMED_FIELDS:
        name, prefix = _STREAMED_FIELDS[kind]
        yield "response.output_item.added", {"item": {**item, "status": "in_progress", name: ""}}
        yield f"{prefix}.delta", {**item_fields, "delta": item[name]}
        yield f"{prefix}.done", {**item_fields, "name": item["name"], name: item[name]}
    else:
        yield "response.output_item.added", {"item": item}
    yield "response.output_item.done", {"item": item}


RESPONSES = Api(
    "responses", _parse_request, _build_answer, _iter_events, build_openai_error, _encode_keep_alive, _encode_error
)
