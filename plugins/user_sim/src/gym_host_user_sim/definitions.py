"""Conversion of a task's tool definitions to the format that both usersim and model APIs accept."""

import json
from typing import Any

from gym_host import TaskToolset, ToolSpec

Definitions = list[dict[str, Any]] | str


def to_chat_tools(definitions: Definitions) -> list[dict[str, Any]]:
    """Convert `definitions` to Chat Completions tools. Raises `ValueError` unless they are a list of tools.

    Each definition is parsed separately, so that duplicate names are kept: usersim samples tools by index.
    """
    parsed = json.loads(definitions) if isinstance(definitions, str) else definitions
    if not isinstance(parsed, list) or not parsed:
        raise ValueError("must be a list of one or more tool definitions")
    tools = []
    for index, definition in enumerate(parsed):
        try:
            [spec] = TaskToolset([definition], lambda name, arguments: None).specs()
        except ValueError as error:
            raise ValueError(str(error).replace("definition 0", f"definition {index}", 1)) from None
        tools.append(_to_chat_tool(spec))
    return tools


def _to_chat_tool(spec: ToolSpec) -> dict[str, Any]:
    function = {"name": spec.name, "description": spec.description, "parameters": _normalize_schema(spec.parameters)}
    return {"type": "function", "function": {**function, "strict": True} if spec.strict else function}


def _normalize_schema(schema: Any) -> Any:
    """Fix the type `float` and the arrays without `items` in usersim's catalogue, which model APIs reject.

    `ModelClient` renames types only in its own requests, and an external agent gets these schemas as they are served.
    """
    if not isinstance(schema, dict):
        return schema
    normalized = dict(schema)
    if schema.get("type") == "float":
        normalized["type"] = "number"
    if schema.get("type") == "array":
        normalized["items"] = _normalize_schema(schema.get("items", {}))
    if isinstance(schema.get("properties"), dict):
        normalized["properties"] = {
            name: _normalize_schema(property_schema) for name, property_schema in schema["properties"].items()
        }
    return normalized
