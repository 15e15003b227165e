"""Converts the host's Responses items and tools to the forms that chat templates and verl's tool parsers read."""

import json
import warnings
from contextlib import suppress
from typing import Any

from verl.tools import schemas

from gym_host_verl.client import Json


def append_items(messages: list[Json], items: list[Json]) -> None:
    """Append `items` to `messages` in Chat form. An image or a file becomes a placeholder."""
    for item in items:
        item_type = item.get("type", "message")
        if item_type == "message":
            role = "system" if item["role"] == "developer" else item["role"]
            text = _get_text(item["content"])
            if role == "system" and [message["role"] for message in messages] == ["system"]:
                messages[0]["content"] += f"\n\n{text}"  # Many templates accept only one system message.
            else:
                messages.append({"role": role, "content": text})
        elif item_type == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            function = {"name": item["name"], "arguments": _parse_arguments(item["arguments"])}
            call = {"id": item["call_id"], "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif item_type == "function_call_output":
            call_id = item["call_id"]
            calls = (call for message in reversed(messages) for call in message.get("tool_calls", ()))
            name = next((call["function"]["name"] for call in calls if call["id"] == call_id), "")
            messages.append(
                {"role": "tool", "tool_call_id": call_id, "name": name, "content": _get_text(item["output"])}
            )


def has_only_text(items: list[Json]) -> bool:
    return all("text" in part for item in items if isinstance(item.get("content"), list) for part in item["content"])


def to_chat_tools(tools: list[Json]) -> list[Json]:
    keys = ("name", "description", "parameters")
    functions = ({key: tool[key] for key in keys if tool.get(key)} for tool in tools if tool["type"] == "function")
    return [{"type": "function", "function": function} for function in functions]


def to_parser_schema(chat_tool: Json) -> Any:
    """Return the schema by which XML parsers convert arguments. verl requires a `type` for each property."""
    function = chat_tool["function"]
    parameters = function.get("parameters", {})
    properties = {name: {"type": _get_type(schema)} for name, schema in parameters.get("properties", {}).items()}
    parameters = {"type": "object", "properties": properties, "required": parameters.get("required", [])}
    return schemas.OpenAIFunctionToolSchema(
        type="function", function={"name": function["name"], "description": "", "parameters": parameters}
    )


def _get_type(schema: Any) -> str:
    """Return the first type other than `null` that `schema` allows."""
    match schema:
        case {"type": "array"}:  # verl parses only an `object` as JSON, and a Python literal has no `true` or `null`
            return "object"
        case {"type": str(name)}:
            return name
        case {"type": list(names)}:
            return _get_type({"type": next((name for name in names if name != "null"), "null")})
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return _get_type({"type": [_get_type(option) for option in options]})
    return "object"


def _parse_arguments(text: str) -> Json:
    """Chat templates require an object."""
    with suppress(ValueError):
        if isinstance(arguments := json.loads(text), dict):
            return arguments
    return {}


def _get_text(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    if not all("text" in part for part in content):
        warnings.warn("gym-host-verl renders only text, so the model does not see images or files.", stacklevel=1)
    return "\n".join(part.get("text", "[not shown]") for part in content)
