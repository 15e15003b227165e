"""Recursive rewriting of a JSON Schema. A property that is named like a keyword is not treated as one."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

_MAPPING_KEYWORDS = frozenset(
    {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
)
SUBSCHEMA_KEYWORDS = _MAPPING_KEYWORDS | {
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "contentSchema"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
}
"""The keywords whose values contain subschemas."""


def map_schemas(schema: Schema, rewrite: Callable[[Schema], Schema]) -> Schema:
    """Apply `rewrite`, which returns a new dict, to `schema` and its subschemas. Null subschemas are dropped."""
    result = rewrite(schema)
    for keyword in SUBSCHEMA_KEYWORDS.intersection(result):
        value = result[keyword]
        if keyword in _MAPPING_KEYWORDS and isinstance(value, dict):
            result[keyword] = {
                name: _map_value(subschema, rewrite) for name, subschema in value.items() if subschema is not None
            }
        else:
            result[keyword] = _map_value(value, rewrite)
    return result


def _map_value(value: Any, rewrite: Callable[[Schema], Schema]) -> Any:
    if isinstance(value, dict):
        return map_schemas(value, rewrite)
    return [_map_value(item, rewrite) for item in value] if isinstance(value, list) else value
