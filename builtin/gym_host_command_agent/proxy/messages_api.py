"""The proxy's adapter for Anthropic's Messages API."""

from collections.abc import Iterator
from itertools import groupby

from gym_host.models.items import Item, extract_text, function_call, function_output, get_incomplete_reason, message
from gym_host.serialization import decode, encode, is_object
from gym_host_command_agent.proxy.calls import (
    Api,
    HistoryReader,
    ModelCall,
    ProxyError,
    Stream,
    build_reasoning_item,
    encode_event,
    get_field,
    get_object_list,
    get_stop_sequence,
    get_token_counts,
    merge_system_messages,
    prepend_reasoning,
)

_PARAMETERS = {
    "max_tokens": "max_output_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "stop_sequences": "stop",
}
"""The Responses name of each forwarded parameter. Others, such as `thinking`, apply only to Anthropic's servers."""
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {
    "max_output_tokens": "max_tokens",
    "context_length_exceeded": "model_context_window_exceeded",
    "content_filter": "refusal",
}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
_BILLING_PREFIX = "x-anthropic-billing-header:"
"""The prefix of Claude Code's first system block, which is not meant for the model and can differ between calls."""
_TOOL_ERROR_NOTE = {"type": "text", "text": "Error: the tool call failed."}
"""Neither Chat nor Responses has a field for `is_error`."""
_DELTAS = {
    "text": [("text", "text_delta")],
    "thinking": [("thinking", "thinking_delta"), ("signature", "signature_delta")],
}


def _parse_request(body: Item, history: HistoryReader) -> ModelCall:
    system = [block for block in _get_blocks(body, "system") if not extract_text([block]).startswith(_BILLING_PREFIX)]
    items = [{"type": "message", "role": "system", "content": system}]
    items += history.read(get_object_list(body, "messages"), _message_to_items)
    # A tool with no schema, such as web search, is one that Anthropic's servers run.
    tools = [_convert_tool(tool) for tool in get_object_list(body, "tools") if "input_schema" in tool]
    return ModelCall(merge_system_messages(items), tools, _convert_parameters(body))


def _get_blocks(parent: Item, name: str) -> list[Item]:
    return (
        [{"type": "text", "text": parent[name]}] if isinstance(parent.get(name), str) else get_object_list(parent, name)
    )


def _message_to_items(request_message: Item) -> Iterator[Item]:
    if (role := request_message.get("role")) not in ("user", "assistant", "system"):
        raise ValueError("its role must be user or assistant")
    blocks = _get_blocks(request_message, "content")
    for is_content, group in groupby(blocks, lambda block: block.get("type") in ("text", "image", "document")):
        if not is_content:
            yield from filter(None, map(_block_to_item, group))
        elif role == "assistant":
            yield message(role, extract_text(list(group)))
        else:
            yield {"type": "message", "role": role, "content": _convert_content(list(group))}


def _block_to_item(block: Item) -> Item | None:
    match block.get("type"):
        case "tool_use":
            arguments = encode(get_field(block, "input", dict, {})).decode()
            return function_call(get_field(block, "name", str), arguments, get_field(block, "id", str))
        case "tool_result":
            error_note = [_TOOL_ERROR_NOTE] if block.get("is_error") else []
            return function_output(
                get_field(block, "tool_use_id", str), _convert_content(error_note + _get_blocks(block, "content"))
            )
        case "thinking":
            signature, text = get_field(block, "signature", str, ""), get_field(block, "thinking", str, "")
            original_item = decode(signature.encode()) if is_object(signature) else {}
            return {**original_item, "type": "reasoning"} if original_item else build_reasoning_item(text)
        case "redacted_thinking":
            return None
    raise ValueError(f"a content block of type {block.get('type')!r:.50} is not supported")


def _convert_content(blocks: list[Item]) -> str | list[Item]:
    """Convert `blocks` to plain text if possible, since many chat templates render a list of parts as empty."""
    parts = list(map(_block_to_part, blocks))
    return parts if any("text" not in part for part in parts) else "\n\n".join(part["text"] for part in parts)


def _block_to_part(block: Item) -> Item:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return {"type": "input_text", "text": text}
        case {"type": "image", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            return {"type": "input_image", "image_url": f"data:{kind};base64,{data}", "detail": "auto"}
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return {"type": "input_image", "image_url": url, "detail": "auto"}
        case {"type": "tool_reference", "tool_name": str(name)}:  # from a search; the client then offers that tool
            return {"type": "input_text", "text": f"The tool {name} is loaded."}
    # An error would end the conversation, since the block stays in its history.
    return {"type": "input_text", "text": f"[a block of type {block.get('type')}, which this model cannot read]"}


def _convert_tool(tool: Item) -> Item:
    name, description = get_field(tool, "name", str), get_field(tool, "description", str, "")
    schema, strict = get_field(tool, "input_schema", dict), bool(tool.get("strict"))
    return {"type": "function", "name": name, "description": description, "parameters": schema, "strict": strict}


def _convert_parameters(body: Item) -> Item:
    parameters = {
        responses_name: body[messages_name]
        for messages_name, responses_name in _PARAMETERS.items()
        if body.get(messages_name) not in (None, [])
    }
    choice = get_field(body, "tool_choice", dict, {})
    if choice.get("type") == "tool":
        parameters["tool_choice"] = {"type": "function", "name": get_field(choice, "name", str)}
    elif choice:
        parameters["tool_choice"] = _TOOL_CHOICES.get(get_field(choice, "type", str), "auto")
    if choice.get("disable_parallel_tool_use"):
        parameters["parallel_tool_calls"] = False
    match body:
        case {"output_config": {"format": {"schema": dict(schema)}}} | {"output_format": {"schema": dict(schema)}}:
            parameters["text"] = {"format": {"type": "json_schema", "name": "output", "schema": schema}}
    return parameters


def _build_answer(response: Item, call: ModelCall) -> Item:
    content = list(filter(None, map(_item_to_block, prepend_reasoning(response["output"]))))
    default_reason = "tool_use" if any(block["type"] == "tool_use" for block in content) else "end_turn"
    stop_reason = _STOP_REASONS.get(get_incomplete_reason(response) or "", default_reason)
    stop_sequence = get_stop_sequence(response, call) if stop_reason == "end_turn" else None
    prompt, cached, completion, _ = get_token_counts(response)
    return {
        "id": response["id"],
        "type": "message",
        "role": "assistant",
        "model": response["model"],
        "content": content,
        "stop_reason": "stop_sequence" if stop_sequence else stop_reason,
        "stop_sequence": stop_sequence,
        "usage": {
            "input_tokens": max(prompt - cached, 0),
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": completion,
        },
    }


def _item_to_block(item: Item) -> Item | None:
    match item.get("type"):
        case "message" if text := extract_text(item.get("content")):
            return {"type": "text", "text": text}
        case "function_call":
            arguments = item["arguments"].strip() or "{}"
            tool_input = decode(arguments.encode()) if is_object(arguments) else {"invalid_json": arguments}
            return {"type": "tool_use", "id": item["call_id"], "name": item["name"], "input": tool_input}
        case "reasoning":
            # A Responses server requires its item back, and a client returns the signature unchanged.
            text = extract_text(item.get("content")) or extract_text(item.get("summary"))
            signature = encode(item).decode() if item.get("id") else "unsigned"
            return {"type": "thinking", "thinking": text, "signature": signature}
    return None


def _iter_events(answer: Item, stream: Stream) -> Iterator[bytes]:
    usage = answer["usage"]
    stop_fields = {name: answer[name] for name in ("stop_reason", "stop_sequence")}
    initial_message: Item = {
        **answer,
        **dict.fromkeys(stop_fields),
        "content": [],
        "usage": {**usage, "output_tokens": 0},
    }
    yield encode_event("message_start", message=initial_message)
    for index, block in enumerate(answer["content"]):
        if block["type"] == "tool_use":
            empty: Item = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": encode(block["input"]).decode()}]
        else:
            empty = {name: "" for name, _ in _DELTAS[block["type"]]}
            deltas = [{"type": kind, name: block[name]} for name, kind in _DELTAS[block["type"]]]
        yield encode_event("content_block_start", index=index, content_block={**block, **empty})
        yield from (encode_event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield encode_event("content_block_stop", index=index)
    yield encode_event("message_delta", delta=stop_fields, usage=usage)
    yield encode_event("message_stop")


def _build_error(proxy_error: ProxyError) -> Item:
    kind = _ERROR_TYPES.get(proxy_error.status, "invalid_request_error" if proxy_error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": proxy_error.text}}


def _encode_keep_alive(stream: Stream) -> bytes:
    """`message_start` has to wait for the answer, since it holds the input token count."""
    return encode_event("ping")


def _encode_error(proxy_error: ProxyError, stream: Stream) -> bytes:
    return encode_event("error", error=_build_error(proxy_error)["error"])


MESSAGES = Api("messages", _parse_request, _build_answer, _iter_events, _build_error, _encode_keep_alive, _encode_error)
