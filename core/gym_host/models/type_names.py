"""Conversion of Python and Java type names in datasets to JSON Schema's, since model APIs reject any other."""

import re

from gym_host.models.items import Item
from gym_host.models.subschemas import Schema, map_schemas

_ALIASES = {
    "object": "dict map hashmap hashtable",
    "array": "list tuple set arraylist queue stack",
    "string": "str char",
    "integer": "int long short byte bigint",
    "number": "float double decimal",
    "boolean": "bool",
    "null": "none",
}
_STANDARD_NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in (name, *aliases.split())}
_NAME = re.compile(r"(\w+)(?:\[.+\]|<.+>)?(?:, optional)?")


def normalize_tool_types(tool: Item) -> Item:
    """Return `tool` with `object` for `dict`, `number` for `float` and so on. `any` and unknown types are removed."""
    schema = tool.get("parameters")
    return {**tool, "parameters": map_schemas(schema, _normalize_type)} if isinstance(schema, dict) else tool


def _normalize_type(schema: Schema) -> Schema:
    result = dict(schema)
    declared = schema.get("type")
    if declared is None or (isinstance(declared, str) and declared in _ALIASES):
        return result
    names = list(dict.fromkeys(map(_get_standard_name, declared if isinstance(declared, list) else [declared])))
    if None in names:
        del result["type"]
    elif names != declared:
        result["type"] = names if isinstance(declared, list) else names[0]
        if "array" in names:
            result.setdefault("items", {})  # OpenAI rejects an array schema without `items`
    return result


def _get_standard_name(name: object) -> str | None:
    match = _NAME.fullmatch(str(name))
    return _STANDARD_NAMES.get(match[1].lower()) if match else None
