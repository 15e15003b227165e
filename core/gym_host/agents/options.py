"""The settings that choose and configure the agent."""

import os
from typing import Self

from pydantic import Field, field_validator, model_validator

from gym_host.declarations import get_option_hooks
from gym_host.episodes.sampling import SamplingOptions
from gym_host.http_client.pool import HttpAddress
from gym_host.limits import Options, metavar
from gym_host.models.settings import DEFAULT_KEY_VARIABLE, ModelApi, TokenLimitField, get_default_api


class _ObservabilityOptions(Options):
    """Agent"""

    observability: bool = Field(False, description="Keep a record of the agent's model and tool calls.")


# The docstring of each base class is a heading of `--help`, which lists the fields in method resolution order.
class AgentOptions(*get_option_hooks().gym_agent_options(), _ObservabilityOptions, SamplingOptions):  # type: ignore[misc]
    """Agent"""

    agent: str = Field("simple", description="The agent that plays /run and eval: simple, reference, remote, command.")
    model: str | None = Field(None, description="The model's name. The key comes from OPENAI_API_KEY.")
    model_url: HttpAddress | None = Field(
        None, description="An OpenAI-compatible address, such as http://127.0.0.1:8080/v1."
    )
    model_key_variable: str = Field(
        DEFAULT_KEY_VARIABLE,
        description="The variable that holds the model's key. An empty name sends no key.",
        json_schema_extra=metavar("NAME"),
    )
    model_api: ModelApi = Field("chat", description="Which API the model speaks. For OpenAI's own address, responses.")
    model_timeout: float = Field(600, gt=0, description="Seconds for one model call.")
    model_retries: int = Field(3, ge=0, description="Retries of a model call that met an outage.")
    model_token_limit_field: TokenLimitField | None = Field(
        None,
        description="max_tokens or max_completion_tokens, for Chat. Default: the first, but for OpenAI's own address.",
        json_schema_extra=metavar("FIELD"),
    )
    token_ids: bool = Field(False, description="Record the model's token ids and log-probabilities.")
    max_steps: int = Field(100, ge=1, description="Model calls per episode.")

    @field_validator("model_key_variable")
    @classmethod
    def _check_key_variable(cls, name: str) -> str:
        if name not in ("", DEFAULT_KEY_VARIABLE) and name not in os.environ:
            raise ValueError("it must name a variable that is set")  # not shown, since it may be the key itself
        return name

    def get_model_key(self) -> str:
        return os.environ.get(self.model_key_variable, "")

    @model_validator(mode="after")
    def _set_default_api(self) -> Self:
        """The default stays out of `model_fields_set`, so that a resume can take the API from its file."""
        if "model_api" not in self.model_fields_set:
            object.__setattr__(self, "model_api", get_default_api(self.model_url))
        return self
