"""A `probe` task and its rules. They keep the row's nulls, so that a recorded row stays the same task."""

__lazy_modules__ = ["gym_host.tools.schemas"]

import json
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from gym_host.episodes.tasks import Task, to_task_items
from gym_host.models.subschemas import Schema
from gym_host.tools.definitions import read_definitions
from gym_host.tools.names import to_served_name
from gym_host.tools.padding import strip_nulls
from gym_host.tools.schemas import check_arguments
from gym_host.tools.specs import ToolArgumentsError


class CallRule(BaseModel):
    """Matches the calls of `name` whose arguments include these. A null argument asks for nothing."""

    model_config = ConfigDict(extra="forbid")  # a misspelt "arguments" would match every call

    name: str
    arguments: dict[str, Any] | None = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _parse_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @field_validator("arguments", mode="before")
    @classmethod
    def _parse_arguments(cls, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value

    @property
    def tool(self) -> str:
        """The served tool name. Rules match on it, since `gym-host tasks` prints tools under their served names."""
        return to_served_name(self.name)

    def matches(self, tool: str, arguments: Any) -> bool:
        return tool == self.tool and _matches_subset(arguments, self.arguments or {})

    def build_example_arguments(self, schema: Schema) -> Any:
        """Return arguments that match the rule, keeping only the nulls that `schema` requires."""
        arguments = _strip_optional_nulls(self.arguments or {}, schema)
        try:
            check_arguments(schema, arguments)
        except ToolArgumentsError:  # they may be required behind a $ref or an anyOf
            return self.arguments
        return arguments

    def is_padded(self, schema: Schema) -> bool:
        """Return whether the rule has null padding: a null field, or a null argument that is not in `schema`."""
        if any(value is None for field, value in self if field != "output"):
            return True
        return any(
            value is None and key not in _get_properties(schema) for key, value in (self.arguments or {}).items()
        )


class ToolResponse(CallRule):
    output: Any
    is_error: bool | None = False


class ProbeTask(Task):
    tools: list[dict[str, Any]] | str | None = None
    tool_responses: list[ToolResponse] = Field(default_factory=list)
    expected_calls: list[CallRule] = Field(default_factory=list)
    forbidden_calls: list[CallRule] = Field(default_factory=list)
    expected_answer: str | None = Field(default=None, coerce_numbers_to_str=True)
    user_turns: list[str | dict[str, Any] | list[dict[str, Any]]] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _replace_null_lists(cls, row: Any) -> Any:
        """Tables with one schema for all rows write null for a list that a row lacks."""
        list_fields = ("tool_responses", "expected_calls", "forbidden_calls", "user_turns")
        return {**row, **{key: [] for key in list_fields if row.get(key, ()) is None}} if isinstance(row, dict) else row

    @model_validator(mode="after")
    def _check_tools_and_turns(self) -> ProbeTask:
        field = "tools"
        try:
            read_definitions(self.get_definitions())
            field = "user_turns"
            for turn in self.user_turns:
                to_task_items(turn)
        except ValueError as error:
            raise ValueError(f"{field}: {error}") from None
        return self

    @property
    def expected_rewards(self) -> dict[str, float]:
        """For `gym-host check`: where a task only forbids calls, doing nothing is right."""
        defaults = {} if self.expected_calls or self.expected_answer else {"nothing": 1.0, "junk": 1.0}
        return {**defaults, **strip_nulls((self.model_extra or {}).get("expected_rewards") or {})}

    def get_definitions(self) -> Any:
        return self.tools if self.tools is not None else (self.responses_create_params or {}).get("tools") or []

    def get_schemas(self) -> dict[str, Schema]:
        """Return the parameter schema of each tool, by served name."""
        return {to_served_name(spec.name): spec.parameters for spec in read_definitions(self.get_definitions())}

    def get_output(self, response: ToolResponse) -> Any:
        """Return the output of `response`. Its nulls may be data, so they are stripped only if the rules are padded."""
        unpadded = strip_nulls(response.output)
        if unpadded == response.output:
            return unpadded
        schemas = self.get_schemas()
        rules = (*self.tool_responses, *self.expected_calls, *self.forbidden_calls)
        return unpadded if any(rule.is_padded(schemas.get(rule.tool, {})) for rule in rules) else response.output


def _matches_subset(actual: Any, expected: Any) -> bool:
    """JSON equality, except that an object may have further members, and that its null members are not compared."""
    if isinstance(expected, dict):
        return isinstance(actual, dict) and all(
            key in actual and _matches_subset(actual[key], value)
            for key, value in expected.items()
            if value is not None
        )
    if isinstance(expected, list):
        return (
            isinstance(actual, list)
            and len(actual) == len(expected)
            and all(map(_matches_subset, actual, expected, strict=True))
        )
    return bool(actual == expected) and isinstance(actual, bool) == isinstance(expected, bool)


def _strip_optional_nulls(value: Any, schema: Any) -> Any:
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [_strip_optional_nulls(item, schema.get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    required = names if isinstance(names := schema.get("required"), list) else []
    return {
        key: _strip_optional_nulls(member, _get_properties(schema).get(key))
        for key, member in value.items()
        if member is not None or key in required
    }


def _get_properties(schema: Schema) -> dict[str, Any]:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}
