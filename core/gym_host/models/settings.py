"""The settings of a model client."""

import os
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, SecretStr, model_validator

from gym_host.http_client.pool import HttpAddress

ModelApi = Literal["responses", "chat"]
TokenLimitField = Literal["max_tokens", "max_completion_tokens"]

API_ROUTES: dict[ModelApi, str] = {"responses": "/responses", "chat": "/chat/completions"}
DEFAULT_KEY_VARIABLE = "OPENAI_API_KEY"
_OPENAI_HOST = "api.openai.com"


def get_default_url() -> str:
    return os.environ.get("OPENAI_BASE_URL") or f"https://{_OPENAI_HOST}/v1"


def is_openai_url(url: str | None) -> bool:
    """Return whether `url`, or else the default URL, is OpenAI's, including regional hosts such as `eu.`."""
    return f".{urlsplit(url or get_default_url()).hostname}".endswith(f".{_OPENAI_HOST}")


def get_default_api(url: str | None) -> ModelApi:
    """Return the API whose route `url` ends in, or else Responses for OpenAI and Chat for any other server.

    The Responses APIs of vLLM and llama.cpp report some unfinished generations as completed.
    """
    path = urlsplit(url or get_default_url()).path.rstrip("/")
    default: ModelApi = "responses" if is_openai_url(url) else "chat"
    return next((api for api, route in API_ROUTES.items() if path.endswith(route)), default)


class ModelSettings(BaseModel):
    """Which model to call. `url` and `api_key` default to `OPENAI_BASE_URL` and `OPENAI_API_KEY`."""

    model_config = ConfigDict(extra="forbid", validate_default=True, defer_build=True)

    model: str | None = None
    url: HttpAddress | None = Field(default_factory=get_default_url)
    api: ModelApi = "chat"
    """Defaults to `get_default_api(url)`."""
    api_key: SecretStr | None = Field(default_factory=lambda: SecretStr(os.environ.get(DEFAULT_KEY_VARIABLE, "")))
    timeout: float = Field(default=600, gt=0)
    retries: int = Field(default=3, ge=0)
    token_limit_field: TokenLimitField | None = None
    """The Chat field that carries `max_output_tokens`."""

    @model_validator(mode="before")
    @classmethod
    def _drop_none_values(cls, data: Any) -> Any:
        """Treat `None` as unset, so that a plugin can pass its optional settings through."""
        return {key: value for key, value in data.items() if value is not None} if type(data) is dict else data

    @model_validator(mode="after")
    def _set_default_api(self) -> Self:
        if "api" not in self.model_fields_set:
            vars(self)["api"] = get_default_api(self.url)  # not `self.api =`, which would add it to model_fields_set
        return self
