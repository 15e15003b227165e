"""Meaningless tool calls: some that fail schema validation, and some that pass it and reach the tool."""

import math
from typing import Any

from gym_host.episodes.environment import ReferenceTurn
from gym_host.models.items import Item
from gym_host_testing.checks.trials import Play

JUNK = "qzxjunk"

_JUNK_NUMBER = -987_653
_MIN_INTEGER_RANGE = 8
"""A smaller integer range is treated as an `enum`."""
_MAX_DEPTH = 6


def build_junk_play(word: str = JUNK, only: str | None = None, high: bool = False) -> Play:
    """Calls every tool, or `only` one, in the first turn. Its text arguments and its answers are `word`.

    A number that has two bounds is in the lower part of its range, or with `high` in the upper.
    """

    async def play(turn: ReferenceTurn, tools: list[Item]) -> str:
        for tool in tools if turn.index == 0 else []:
            if only in (None, tool.get("name")) and "name" in tool:
                for arguments in build_junk_arguments(tool.get("parameters") or {}, word, high):
                    await turn.call(tool["name"], arguments)
        return word

    return play


def build_junk_arguments(schema: dict[str, Any], word: str, high: bool = False) -> list[dict[str, Any]]:
    """Arguments of the right types first, since the first call that runs may end the turn."""
    typed_arguments = _generate_value(schema, schema, word, high, _MAX_DEPTH)
    if not isinstance(typed_arguments, dict) or not typed_arguments:
        return [{}]
    return [typed_arguments, {name: {word: None} for name in typed_arguments}, {}]


def _generate_value(schema: Any, root: dict[str, Any], word: str, high: bool, depth: int) -> Any:
    """Return a value of the schema's type. It is never an `enum` member or a boolean, which may be correct."""
    if not isinstance(schema, dict) or depth == 0:
        return word
    if isinstance(reference := schema.get("$ref"), str):
        return _generate_value(_resolve_reference(root, reference), root, word, high, depth - 1)
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(choices := schema.get(keyword), list) and choices and "properties" not in schema:
            return _generate_value(choices[0], root, word, high, depth - 1)
    type_names = schema.get("type", "object" if "properties" in schema else "string")
    match type_names[0] if isinstance(type_names, list) and type_names else type_names, schema.get("properties"):
        case "object", dict() as properties:
            required = schema.get("required")
            return {
                name: _generate_value(subschema, root, word, high, depth - 1)
                for name, subschema in properties.items()
                if (isinstance(required, list) and name in required) or not _is_choice(subschema)
            }
        case "object", _:
            return {}
        case "array", _:
            return [_generate_value(schema.get("items"), root, word, high, depth - 1)]
        case "integer" | "number", _:
            return _generate_number(schema, high)
    return word


def _generate_number(schema: dict[str, Any], high: bool) -> float:
    minimum, maximum = (schema.get(key, schema.get(f"exclusive{key.title()}")) for key in ("minimum", "maximum"))
    if isinstance(minimum, int | float) and isinstance(maximum, int | float) and math.isfinite(maximum - minimum):
        number: float = minimum + (maximum - minimum) * (0.87 if high else 0.13)
        if schema.get("type") == "number":
            return number
        if maximum - minimum >= _MIN_INTEGER_RANGE:
            return round(number)
    return _JUNK_NUMBER if minimum is None else -_JUNK_NUMBER


def _is_choice(schema: Any) -> bool:
    return isinstance(schema, dict) and ("enum" in schema or schema.get("type") == "boolean")


def _resolve_reference(root: Any, reference: str) -> Any:
    for key in reference.split("/")[1:] if reference.startswith("#") else [None]:
        root = root.get(key) if isinstance(root, dict) else None
    return root
