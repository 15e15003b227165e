"""Conversion of the host's messages, tools, results and failures to OpenEnv's formats."""

import base64
from typing import Any

from pydantic_core import to_json

from gym_host import Failure, Image, Result, ToolResult
from gym_host_openenv.wire import Json, ProtocolError, serialize_reply

_ERROR_TYPES = {404: "tool_not_found", 413: "invalid_args", 422: "invalid_args", 504: "timeout"}
_SUCCESSFUL_CALL_TEMPLATE = (
    b'{"type":"observation","data":{"observation":{"tool_name":"%b","result":{"content":[{"type":"text","text":%b}],'
    b'"structured_content":%b,"data":%b,"is_error":false},"error":null},"reward":null,"done":false}}'
)
_EXCLUDED_FROM_METADATA = {
    "reward",
    "responses_create_params",
    "response",
    "tool_calls",
    "turns",
    "ng_agent_observations",
}


def serialize_step_result(observation: Json, metadata: Json | None = None, result: Result | None = None) -> str:
    """Serialize the reply to a reset or a step. If `result` is given, the reply has `done` set."""
    reward = None
    if result is not None:
        metadata = {**(metadata or {}), **result.model_dump(exclude=_EXCLUDED_FROM_METADATA)}
        reward = None if result.mask_sample else result.reward
    payload = {"observation": observation, "reward": reward, "done": result is not None}
    if metadata:
        payload["metadata"] = observation["metadata"] = metadata
    return serialize_reply("observation", payload)


def serialize_successful_call(name: str, output: Any) -> str:
    """A fast path of `serialize_step_result` for a successful call that ends nothing. It takes half the time."""
    try:
        data = to_json(output)
    except ValueError:  # it has images
        return serialize_step_result(make_tool_observation(name, ToolResult(output)))
    text = data if type(output) is str else to_json(data.decode())
    structured = data if type(output) is dict else b'{"result":%b}' % data
    return (
        _SUCCESSFUL_CALL_TEMPLATE % (name.encode(), text, structured, data)
    ).decode()  # no tool's name needs escaping


def make_agent_input(messages: list[Json]) -> Json:
    """Return the agent's next input, both as Chat messages and as one string."""
    texts = (_extract_text(message.get("content")) for message in messages)
    return {"prompt": "\n\n".join(filter(None, texts)), "messages": messages}


def _extract_text(content: str | list[Json] | None) -> str:
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if part.get("type") == "text")
    return content or ""


def format_tools(tools: list[Json], schema_key: str) -> list[Json]:
    return [
        {"name": tool["name"], "description": tool.get("description") or "", schema_key: tool.get("parameters") or {}}
        for tool in tools
        if tool.get("type") == "function"
    ]


def make_tool_observation(name: str, result: ToolResult) -> Json:
    if not result.is_error:
        return {"tool_name": name, "result": format_tool_result(result), "error": None}
    error = {"error_type": get_error_type(result), "message": result.text}
    return {"tool_name": name, "result": format_tool_result(result) if result.status == 200 else None, "error": error}


def get_error_type(result: ToolResult) -> str:
    return _ERROR_TYPES.get(result.status, "execution_error")


def format_tool_result(result: ToolResult) -> Json:
    """Format `result` as an MCP result. Images are also in `data`, the only field that `MCPToolClient` returns."""
    output, structured = result.output, None
    parts = output if isinstance(output, list) else (output,)
    if Image in map(type, parts):
        content = output = [_make_content_block(part) for part in parts]
    else:
        content = [{"type": "text", "text": result.text}]
        structured = output if isinstance(output, dict) else {"result": output}
    return {"content": content, "structured_content": structured, "data": output, "is_error": result.is_error}


def _make_content_block(part: Any) -> Json:
    if isinstance(part, Image):
        return {"type": "image", "data": base64.b64encode(part.data).decode(), "mimeType": part.media_type}
    return {"type": "text", "text": part}


def make_failure_error(failure: Failure) -> ProtocolError:
    """Convert `failure` to an error. Its message has the retry advice, since OpenEnv's clients show nothing else."""
    advice = "Another attempt may succeed." if failure.is_retryable else "Another attempt would fail too."
    if failure.is_fatal:
        advice = "The host's configuration must be corrected first."
    message = f"The episode failed, and has no reward: {failure.failure_reason.rstrip('.')}. {advice}"
    return ProtocolError("EXECUTION_ERROR", message, failure=failure.model_dump(exclude_none=True))
