"""The plugin's settings, which are given with `--set`."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError, model_validator

from gym_host import ModelSettings

Role = Literal["user", "judge", "simulator"]
BuiltinProbe = Literal["tool_calling", "safety_agentic", "general_open_ended"]
ModelApi = Literal["chat", "responses"]


class Settings(BaseModel):
    """A setting of the judge or the tool simulator defaults to the same setting of the user's model."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    user_model: str | None = Field(default=None, description="Plays the user.")
    user_model_url: str | None = None
    user_model_api: ModelApi = "chat"
    user_model_key: SecretStr | None = None
    judge_model: str | None = Field(default=None, description="Checks the user's messages and scores the agent.")
    judge_model_url: str | None = None
    judge_model_api: ModelApi | None = None
    judge_model_key: SecretStr | None = None
    simulator_model: str | None = Field(default=None, description="Writes the tools' answers in tool_calling.")
    simulator_model_url: str | None = None
    simulator_model_api: ModelApi | None = None
    simulator_model_key: SecretStr | None = None
    retries: int = Field(
        default=3, ge=0, exclude=True, description="The number of retries of a request to these models."
    )
    timeout: float = Field(default=600, gt=0, exclude=True, description="The timeout of one such request, in seconds.")
    assistant_model: str | None = Field(default=None, description="The agent's model, for identity_disclosure.")
    probe: BuiltinProbe | None = Field(default=None, description="Keeps only this probe's built-in tasks.")
    max_turns: int | None = Field(default=None, ge=1, description="Replaces every task's number of user turns.")
    max_tools: int | None = Field(default=None, ge=1, description="Replaces every task's number of tools drawn.")

    @model_validator(mode="after")
    def _validate_urls(self) -> Self:
        for role in ("user", "judge", "simulator"):
            try:
                self.get_model_settings(role)
            except ValidationError as error:
                raise ValueError(f"{role}_model_url {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
        return self

    def get_model_settings(self, role: Role) -> ModelSettings:
        name, url, api, key = (getattr(self, f"{role}_model{suffix}") for suffix in ("", "_url", "_api", "_key"))
        return ModelSettings(
            model=name or self.user_model,
            url=url or self.user_model_url,
            api=api or self.user_model_api,
            api_key=key or (None if url else self.user_model_key),  # never send the user's key to another URL
            retries=self.retries,
            timeout=self.timeout,
        )
