"""The agent's actions: the server's tools, tools derived from its action schema, and replies sent as actions."""

import json
import re
from collections.abc import Iterable
from typing import Any

from gym_host import ConfigurationError
from gym_host_openenv.remote.client import Json
from gym_host_openenv.wire import HOST_SCHEMA_KEY

ACTION_TOOL = "take_action"

# The host's routes, a list that never grows, and the method that TRL calls on the object whose methods are the tools.
_RESERVED_NAMES = frozenset(
    {"aggregate_metrics", "close_session", "docs", "health", "healthz", "livez", "mcp", "metrics", "ng-rollout"}
    | {"readyz", "reverify_mode", "run", "seed_session", "ui", "v1", "verify", "reset"}
)
_MAX_NAME_LENGTH = 64
_TOOL_ACTION_PATTERN = re.compile(r'"(tool_name|list_tools|call_tool)"')
_MAX_INLINED_REFS = 200


class ActionSchema:
    """The parsed action schema of a server."""

    def __init__(self, schema: Json, reply_field: str | None) -> None:
        root = _inline_refs(schema)
        alternatives = root.get("oneOf") or root.get("anyOf")
        is_union = isinstance(alternatives, list) and not _get_fields(root)
        variants = [variant for variant in alternatives or () if isinstance(variant, dict)] if is_union else [root]
        self._definitions: Json = {key: root[key] for key in ("$defs", "definitions") if key in root}
        self.may_have_tools = bool(_TOOL_ACTION_PATTERN.search(json.dumps(schema))) or not any(
            map(_get_fields, variants)
        )
        """If false, `list_tools` is not sent, since a lenient server would treat it as a move."""
        self.is_gym_host = schema.get(HOST_SCHEMA_KEY) is True
        """A gym-host sends only new messages, separates outages from agent errors, and grades on `stop`."""
        self.reply_field = _resolve_reply_field(variants, reply_field)
        """The action field that carries the agent's reply, or `None` if replies are not actions."""
        self._variants = [
            variant
            for variant in variants
            if self.reply_field not in _get_fields(variant) and not _is_tool_call(variant)
        ]

    def to_tool_definitions(self) -> list[Json]:
        """Return a tool for each action variant that is neither a reply nor a tool call."""
        tools = []
        for variant in self._variants:
            fields = _get_fields(variant)
            parameters = {key: value for key, value in variant.items() if key not in ("title", "description")}
            parameters |= {**self._definitions, "properties": fields}
            if isinstance(required := variant.get("required"), list):
                parameters["required"] = [name for name in required if name != "metadata"]
            name = variant.get("title") if len(self._variants) > 1 else None
            description = variant.get("description") or "Take one action in the environment, and see what follows."
            tools.append({"name": str(name or ACTION_TOOL), "description": description, "input_schema": parameters})
        return tools


def make_valid_tool_names(names: Iterable[str]) -> list[str]:
    """Map each of `names` to a unique name that the host accepts. Valid names are unchanged."""
    original_names = list(names)
    sanitized_names = [re.sub(r"[^A-Za-z0-9_-]", "_", name)[:_MAX_NAME_LENGTH] or "tool" for name in original_names]
    unchanged_names = {
        name for name, sanitized in zip(original_names, sanitized_names, strict=True) if name == sanitized
    } - _RESERVED_NAMES
    assigned_names: dict[str, None] = {}
    for name, sanitized in zip(original_names, sanitized_names, strict=True):
        candidate, count = sanitized, 0
        while (
            candidate in _RESERVED_NAMES
            or candidate in assigned_names
            or (candidate in unchanged_names and candidate != name)
        ):
            count += 1
            suffix = "_tool" if count == 1 else f"_tool{count}"
            candidate = sanitized[: _MAX_NAME_LENGTH - len(suffix)] + suffix
        assigned_names[candidate] = None
    return list(assigned_names)


def _get_fields(variant: Json) -> Json:
    """Return the properties of `variant` except `metadata`, which is for the client program."""
    fields = variant.get("properties")
    return {name: field for name, field in fields.items() if name != "metadata"} if isinstance(fields, dict) else {}


def _is_tool_call(variant: Json) -> bool:
    return _TOOL_ACTION_PATTERN.search(json.dumps(_get_fields(variant).get("type"))) is not None


def _resolve_reply_field(variants: list[Json], configured_field: str | None) -> str | None:
    if configured_field is None:
        takes_text = (
            "message" in (fields := _get_fields(variant))
            and '"string"' in json.dumps(fields["message"])
            and (len(fields) == 1 or _is_tool_call(variant))
            for variant in variants
        )
        return "message" if any(takes_text) else None
    field_names = [name for variant in variants for name in _get_fields(variant)]
    if configured_field and field_names and configured_field not in field_names:
        raise ConfigurationError(
            f"reply_field names {configured_field!r}, but the action's fields are {', '.join(field_names)}."
        )
    return configured_field or None


def _inline_refs(schema: Json) -> Json:
    """Inline each local `$ref` in `schema`, since several chat templates and trainers do not resolve them.

    In a recursive schema, only the root's `$ref` is inlined.
    """
    budget = _MAX_INLINED_REFS

    def resolve_ref(node: Json) -> Json | None:
        match str(node.get("$ref")).split("/"):
            case ["#", "$defs" | "definitions" as table, name] if isinstance(schema.get(table), dict):
                return definition if isinstance(definition := schema[table].get(name), dict) else None
        return None

    def inline_node(node: Any) -> Any:
        nonlocal budget
        if isinstance(node, list):
            return [inline_node(item) for item in node]
        if not isinstance(node, dict):
            return node
        if (definition := resolve_ref(node)) is None:
            return {key: inline_node(value) for key, value in node.items()}
        if (budget := budget - 1) < 0:
            raise RecursionError
        return inline_node(definition | {key: value for key, value in node.items() if key != "$ref"})

    try:
        return dict(inline_node({key: value for key, value in schema.items() if key not in ("$defs", "definitions")}))
    except RecursionError:
        definition = resolve_ref(schema)
        return (
            schema
            if definition is None
            else definition | {key: value for key, value in schema.items() if key != "$ref"}
        )
