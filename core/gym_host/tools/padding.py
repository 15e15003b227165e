"""Reading null padding as absent.

Arrow gives every object in a column the members of all the others, as nulls. A null in a list is never padding.
"""

from typing import Any

from gym_host.models.subschemas import SUBSCHEMA_KEYWORDS, Schema, map_schemas

_SCHEMA_KEYS = frozenset({"parameters", "inputSchema", "input_schema", "schema", "guided_json"})
_LITERALS = ("const", "enum")
_CONSTRAINTS = frozenset({"type", "enum", "anyOf", "oneOf", "allOf", "$ref", "properties", "items"})


def strip_nulls(value: Any) -> Any:
    """A copy in which no object has a null member."""
    if isinstance(value, dict):
        return {key: strip_nulls(member) for key, member in value.items() if member is not None}
    return [strip_nulls(item) for item in value] if isinstance(value, list) else value


def strip_parameter_padding(value: Any, name: str = "") -> Any:
    """Like `strip_nulls`, for a parameter of a model request, which may hold JSON Schemas."""
    if isinstance(value, dict):
        if name in _SCHEMA_KEYS:
            return strip_schema_padding(value)
        return {key: strip_parameter_padding(member, key) for key, member in value.items() if member is not None}
    return [strip_parameter_padding(item) for item in value] if isinstance(value, list) else value


def strip_schema_padding(schema: Schema) -> Schema:
    """A copy without padding. A null `default` or `const` stays where the schema asks for null."""
    return map_schemas(schema, _strip_keyword_padding)


def _strip_keyword_padding(schema: Schema) -> Schema:
    keywords: Schema = {}
    for keyword, value in schema.items():
        if value is None:
            if _is_intended_null(schema, keyword):
                keywords[keyword] = None
        elif type(value) is str or keyword in _LITERALS or keyword in SUBSCHEMA_KEYWORDS:
            keywords[keyword] = value
        else:
            keywords[keyword] = strip_nulls(value)
    return keywords


def _is_intended_null(schema: Schema, keyword: str) -> bool:
    if keyword not in ("default", "const"):
        return False
    if schema.get("type") == "null" or (keyword == "default" and _allows_null(schema)):
        return True
    # Without a type, as in {"const": null}, it is padding only if a sibling is padding or a constraint.
    return not any(
        key in _CONSTRAINTS or (value is None and key not in ("default", "const")) for key, value in schema.items()
    )


def _allows_null(schema: Any) -> bool:
    match schema:
        case {"type": "null"} | {"nullable": True}:
            return True
        case {"type": list(types)} if "null" in types:
            return True
        case {"enum": list(values)} if None in values:
            return True
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return any(map(_allows_null, options))
    return False
