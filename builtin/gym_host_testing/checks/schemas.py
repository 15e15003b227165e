"""Valid JSON Schemas that some model servers refuse."""

import re
from collections.abc import Iterator

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from gym_host.models.subschemas import Schema, map_schemas

MAX_TOOL_COUNT = 128

_TOP_LEVEL_KEYWORDS = ("anyOf", "oneOf", "allOf", "enum", "not")
_PARAMETER_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")


def find_refused_constructs(schema: Schema) -> Iterator[str]:
    """Describe each construct of a valid `schema` for which a model server rejects the whole request."""
    yield from (f"has {keyword} at its top level" for keyword in _TOP_LEVEL_KEYWORDS if keyword in schema)
    for name in schema.get("properties", ()):
        if not _PARAMETER_NAME.fullmatch(name):
            yield f"has the parameter {name!r}, which is not 1 to 64 letters, digits, '_', '.' or '-'"
    resolver = Registry().with_resource("", DRAFT202012.create_resource(schema)).resolver()
    for subschema in _list_subschemas(schema):
        types, items = subschema.get("type"), subschema.get("items")
        if "array" in (types if isinstance(types, list) else [types]) and not isinstance(items, dict | bool):
            yield "has an array without one schema as its items"
        if (subschema is schema or "properties" in subschema) and isinstance(subschema.get("required"), list):
            undefined = set(subschema["required"]) - set(subschema.get("properties", ()))
            yield from (f"requires {name!r}, which is not among its properties" for name in sorted(undefined))
        if isinstance(reference := subschema.get("$ref"), str):
            try:
                resolver.lookup(reference)
            except Unresolvable, ValueError:
                yield f"has the $ref {reference!r}, which does not resolve within the schema"


def _list_subschemas(schema: Schema) -> list[Schema]:
    subschemas: list[Schema] = []

    def collect_subschema(subschema: Schema) -> Schema:
        subschemas.append(subschema)
        return dict(subschema)

    map_schemas(schema, collect_subschema)
    return subschemas
