"""Tools as methods, since TRL makes a tool's schema from a method's type hints and its Google-style docstring."""

import json
import keyword
import re
from collections.abc import Awaitable, Callable
from inspect import Parameter, Signature
from typing import Any, Literal

from gym_host.errors import ConfigurationError
from gym_host.models.items import Item

_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict, "null": None}
_TYPE_HINT_KEYWORDS = frozenset({"type", "enum", "title", "description"})
_DOCSTRING_SECTIONS = re.compile(r"(Args|Returns|Raises|\((?i:choices)):")


def build_tool_method(tool: Item) -> Callable[..., Awaitable[Any]]:
    """Return a method that passes its keyword arguments to `self._call`. The episode validates them."""
    name, root = tool["name"], tool.get("parameters") or {}
    if name in ("reset", "get_reward") or name.startswith("_"):
        raise ConfigurationError(
            f"TRL cannot serve the tool {name!r}: it keeps reset, get_reward and names that start with '_'; rename it."
        )
    schema = _resolve_reference(root, root)
    properties = {key: _resolve_reference(value, root) for key, value in schema.get("properties", {}).items()}
    keys = _map_identifiers_to_keys(list(properties))

    async def method(self: Any, /, **arguments: Any) -> Any:
        return await self._call(
            name, {keys.get(identifier, identifier): value for identifier, value in arguments.items()}
        )

    hints = {identifier: _build_type_hint(properties[key], root) for identifier, key in keys.items()}
    required = schema.get("required", ())
    parameters = [
        Parameter(
            item, Parameter.KEYWORD_ONLY, annotation=hint, default=Parameter.empty if keys[item] in required else None
        )
        for item, hint in hints.items()
    ]
    lines = [f"    {identifier}: {_describe_parameter(key, properties[key], root)}" for identifier, key in keys.items()]
    method.__name__ = method.__qualname__ = name
    method.__annotations__ = hints
    method.__signature__ = Signature([Parameter("self", Parameter.POSITIONAL_ONLY), *parameters])  # type: ignore[attr-defined]
    method.__doc__ = "\n".join(
        [
            _escape_docstring_sections(tool.get("description", "").strip() or name),
            "",
            *(["Args:", *lines] if lines else []),
        ]
    )
    return method


def _map_identifiers_to_keys(keys: list[str]) -> dict[str, str]:
    """Map parameter names to `keys`. An invalid name such as `from` or `user-id` becomes `from_` or `user_id`."""
    keys_by_identifier: dict[str, str] = {}
    for key in keys:
        name = key if key.isidentifier() else re.sub(r"\W|^(?=\d)|^$", "_", key, flags=re.ASCII)
        while keyword.iskeyword(name) or name == "self" or name in keys_by_identifier or (name != key and name in keys):
            name += "_"
        keys_by_identifier[name] = key
    return keys_by_identifier


def _resolve_reference(schema: Any, root: Item) -> Item:
    """Return `schema` merged over the target of its `$ref`."""
    if not isinstance(schema, dict):
        return {}
    match str(schema.get("$ref")).split("/"):
        case ["#", "$defs" | "definitions" as table, name] if isinstance(target := root.get(table, {}).get(name), dict):
            return {**target, **{key: value for key, value in schema.items() if key != "$ref"}}
    return schema


def _build_type_hint(schema: Item, root: Item) -> Any:
    options = schema.get("enum")
    if options and not any(isinstance(option, dict | list) for option in options):
        return Literal[tuple(options)]
    type_names = schema.get("type") or [_resolve_reference(item, root).get("type") for item in schema.get("anyOf", ())]
    type_names = type_names if isinstance(type_names, list) else [type_names]
    if not all(isinstance(type_name, str) and type_name in _TYPES for type_name in type_names) or set(type_names) <= {
        "null"
    }:
        return Any
    hint: Any = next(_TYPES[type_name] for type_name in type_names if type_name != "null")
    for type_name in type_names:
        hint |= _TYPES[type_name]
    return hint


def _describe_parameter(key: str, schema: Item, root: Item) -> str:
    """Return a one-line description. Keywords that a type hint cannot express are appended as JSON Schema."""
    description = (
        str(schema.get("description") or "").strip() or str(schema.get("title") or "").strip() or key or "unnamed"
    )
    if extra_keywords := {name: value for name, value in schema.items() if name not in _TYPE_HINT_KEYWORDS}:
        if '"$ref"' in json.dumps(extra_keywords):
            extra_keywords |= {table: root[table] for table in ("$defs", "definitions") if table in root}
        description += f" (JSON Schema: {json.dumps(extra_keywords, ensure_ascii=False)})"
    return _escape_docstring_sections(" ".join(description.split()))


def _escape_docstring_sections(text: str) -> str:
    """Replace the colon of each section header that the docstring parser would recognize."""
    return _DOCSTRING_SECTIONS.sub(r"\1 -", text)
