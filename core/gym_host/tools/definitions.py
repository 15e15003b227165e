"""Reading tool definitions in the shapes that datasets use."""

import json
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from gym_host.mappings import convert_mappings
from gym_host.tools.padding import strip_schema_padding
from gym_host.tools.specs import ToolSpec

log = logging.getLogger(__name__)

Definitions = Iterable[Mapping[str, Any] | ToolSpec] | str

_WRAPPERS = ("tool", "function")
_SCHEMA_KEYS = ("parameters", "inputSchema", "input_schema")


def read_definitions(definitions: Definitions) -> list[ToolSpec]:
    """Read Responses, Chat, MCP or Anthropic definitions, or a JSON list of them.

    Null padding is dropped, and of two with one name the first is kept. Raises `ValueError`, naming the definition.
    """
    items = json.loads(definitions) if isinstance(definitions, str) else definitions
    if isinstance(items, Mapping | str) or not isinstance(items, Iterable):
        raise ValueError("tool definitions must be a list")
    specs: dict[str, ToolSpec] = {}
    for index, definition in enumerate(items):
        try:
            spec = definition if isinstance(definition, ToolSpec) else _read_definition(convert_mappings(definition))
        except ValueError as error:
            raise ValueError(f"tool definition {index} {error}") from None
        if specs.setdefault(spec.name, spec) is not spec:
            log.warning("tool %r is defined twice; the first definition is served", spec.name)
    return list(specs.values())


def _read_definition(definition: Any) -> ToolSpec:
    if not isinstance(definition, Mapping):
        raise ValueError("must be an object")
    for wrapper in _WRAPPERS:
        if isinstance(definition.get(wrapper), Mapping):
            definition = definition[wrapper]
    name = definition.get("name")
    if not isinstance(name, str):
        raise ValueError("has no name; only function tools can be served")
    schema: Any = next((definition[key] for key in _SCHEMA_KEYS if definition.get(key) is not None), {})
    if not isinstance(schema, Mapping):
        raise ValueError(f"({name}) needs a JSON Schema object as its parameters")
    # Arguments are always an object, and model APIs and MCP clients insist that the schema says so.
    parameters = strip_schema_padding({**schema, "type": "object"})
    parameters.setdefault("properties", {})
    return ToolSpec(name, str(definition.get("description") or ""), parameters, bool(definition.get("strict")))
