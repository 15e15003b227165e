"""The task model, which is one of usersim's episode rows."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, Json, ValidationError, field_validator, model_validator
from usersim.engine.config import ConversationSimulatorConfig
from usersim.engine.core.probes import known_probes

from gym_host import Task
from gym_host_user_sim.definitions import to_chat_tools
from gym_host_user_sim.settings import Settings

_PROBES = known_probes()
_PLACEHOLDER_PERSONA = {"first_name": "Example", "last_name": "User", "age": 40}
_HOST_FIELDS = {"task_id", "prompt", "messages", "responses_create_params"}
_COUNT_FIELDS = ("max_turns", "max_tools", "max_query_attempts")

JsonObject = dict[str, Any] | Json[dict[str, Any]]
"""An object, or its JSON text, which is how tables store it."""


class UserSimTask(Task):
    """Extra fields, such as `theme`, `tools` and `action_request_id`, are passed to the probe unchanged."""

    probe_type: str
    persona: JsonObject = Field(default_factory=_PLACEHOLDER_PERSONA.copy)
    usersim_config: JsonObject = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _unwrap_row(cls, row: Any) -> Any:
        """NeMo Gym keeps the row under `resolved_row`."""
        if not isinstance(row, Mapping):
            return row
        fields = dict(row)
        for wrapper in ("task_data", "resolved_row"):
            if isinstance(fields.get(wrapper), Mapping):
                fields = {**fields.pop(wrapper), **fields}
        return {key: value for key, value in fields.items() if value is not None or key not in cls.model_fields}

    @field_validator("probe_type")
    @classmethod
    def _validate_probe_type(cls, name: str) -> str:
        if name not in _PROBES:
            raise ValueError(f"usersim has no probe {name!r}; choose from {', '.join(_PROBES)}")
        return name

    @field_validator("usersim_config")
    @classmethod
    def _validate_config(cls, config_fields: dict[str, Any]) -> dict[str, Any]:
        try:
            config = _build_config(config_fields)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ValueError(": ".join([*map(str, problem["loc"]), problem["msg"]])) from None
        for name in _COUNT_FIELDS:
            if getattr(config, name) < 1:
                raise ValueError(f"{name} must be 1 or more")
        return config_fields

    @model_validator(mode="after")
    def _validate_task(self) -> Self:
        if self.probe_type == "tool_calling":
            self._get_tools()
        if self.opening_input() and not self.get_first_message().strip():
            raise ValueError("the task's opening input needs a user message with text")
        return self

    def get_first_message(self) -> str:
        """Return the user's first message, or `""` if the task has none."""
        user_contents = [item.get("content") for item in self.opening_input() if item.get("role") == "user"]
        match user_contents:
            case [*_, str(text)]:
                return text
            case [*_, list(parts)]:
                return "".join(part["text"] for part in parts if type(part) is dict and type(part.get("text")) is str)
        return ""

    def build_row(self, settings: Settings) -> dict[str, Any]:
        """Build the input row for usersim's runtime."""
        config = _build_config(self.usersim_config)
        config.max_assistant_attempts = 1  # the host cannot undo an agent's turn to retry it
        config.max_tools = settings.max_tools or config.max_tools
        if self.probe_type != "safety_agentic":  # which has one user turn, and counts model calls with max_turns
            config.max_turns = settings.max_turns or config.max_turns
        row = self.model_dump(exclude=_HOST_FIELDS)
        if self.probe_type == "tool_calling":
            config.tools_column = config.tools_column or "tools"
            row[config.tools_column] = self._get_tools()
        return {
            **row,
            "usersim_config": config.model_dump(),
            "conversation_language": row.get("conversation_language") or "English",  # usersim resets it by locale
            # This id seeds the choice of tools. usersim's default would change with the models' names.
            "trajectory_id": row.get("trajectory_id") or self.task_id,
        }

    def _get_tools(self) -> list[dict[str, Any]]:
        column = self.usersim_config.get("tools_column") or "tools"
        try:
            return to_chat_tools((self.model_extra or {}).get(column, []))
        except ValueError as error:
            raise ValueError(f"{column}: {error}") from None


def _build_config(config_fields: dict[str, Any]) -> ConversationSimulatorConfig:
    return ConversationSimulatorConfig(**{"name": "conversation_messages", **config_fields})
