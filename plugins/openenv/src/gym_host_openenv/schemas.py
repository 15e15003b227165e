"""The request and response models, which `/schema` publishes."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, ValidationError, model_validator

from gym_host_openenv.wire import HOST_SCHEMA_KEY, Json, ProtocolError


class Reset(BaseModel):
    """The keywords of a reset. Without any of the first three, it opens the next task."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    task_id: str | None = None
    seed: StrictInt | None = None
    task: Json | None = None
    episode_id: str | None = None


class Action(BaseModel):
    """The agent's turn as `message`, or a `type` that lists or calls the episode's tools."""

    model_config = ConfigDict(extra="forbid", json_schema_extra={HOST_SCHEMA_KEY: True})

    message: str | None = Field(None, description="What the agent says. It ends the agent's turn.")
    stop: StrictBool = Field(False, description="With a message: the agent takes no more turns, and is graded.")
    type: Literal["list_tools", "call_tool"] | None = None
    tool_name: str | None = Field(None, description="The tool of a call_tool.")
    arguments: Any = Field(None, description="The arguments of a call_tool: an object, or its JSON text.")
    metadata: Json | None = Field(None, description="Ignored.")

    @model_validator(mode="after")
    def _validate_action_kind(self) -> Action:
        if (self.message is None) == (self.type is None) or (self.tool_name is None) == (self.type == "call_tool"):
            raise ValueError("it is none of the actions")
        if self.stop and self.message is None:
            raise ValueError("stop goes with a message")
        return self


class Observation(BaseModel):
    """New input for the agent, the list of tools, or the outcome of a call."""

    prompt: str = Field("", description="The text of `messages`.")
    messages: list[Json] = Field([], description="The Chat messages that are new to the agent.")
    tools: list[Json] = []
    tool_name: str = ""
    result: Json | None = None
    error: Json | None = None
    metadata: Json = Field({}, description="The task's id after a reset, and the grade's fields when done.")


class State(BaseModel):
    """Where the socket's episode stands."""

    episode_id: str | None = None
    step_count: int = 0
    task_id: str | None = None


_ACTION_FORMATS = (
    '{"message": TEXT}, {"type": "list_tools"} or {"type": "call_tool", "tool_name": NAME, "arguments": {...}}'
)


def parse_reset(data: Any) -> Reset:
    try:
        return Reset.model_validate({} if data is None else data)
    except ValidationError as error:
        raise _make_validation_error("reset", error, f"It takes {', '.join(Reset.model_fields)}.") from None


def parse_action(data: Any) -> Action:
    try:
        return Action.model_validate(data)
    except ValidationError as error:
        raise _make_validation_error("action", error, f"Send {_ACTION_FORMATS}.") from None


def _make_validation_error(subject: str, error: ValidationError, advice: str) -> ProtocolError:
    problem = error.errors(include_url=False, include_input=False)[0]
    location = "".join(f"{str(part)[:100]}: " for part in problem["loc"])
    detail = "it must be a JSON object" if problem["type"] == "model_type" else problem["msg"]
    detail = detail.removeprefix("Value error, ")
    return ProtocolError("VALIDATION_ERROR", f"The {subject} is wrong: {location}{detail}. {advice}")
