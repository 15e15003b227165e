"""The settings of `openenv_remote`."""

import os
import re
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, SecretStr, field_validator

_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")


def _split_names(value: Any) -> Any:
    if isinstance(value, str) and not value.lstrip().startswith("["):
        return [name.strip() for name in value.split(",") if name.strip()]
    return value


NameList = Annotated[list[str], BeforeValidator(_split_names)]


class RemoteSettings(BaseModel):
    url: str
    api_key: SecretStr = Field(
        default_factory=lambda: SecretStr(os.environ.get("OPENENV_API_KEY", "")), validate_default=True, exclude=True
    )
    headers: dict[str, SecretStr] = Field(default={}, exclude=True)

    seed: int = Field(default=0, ge=0)
    size: int = Field(default=10, ge=1, exclude=True)
    reset: dict[str, Any] = {}

    prompt: str | None = None
    show: NameList = []
    hide: NameList = []
    reply_field: str | None = None

    reward: Literal["last", "sum"] = "last"
    unfinished_reward: FiniteFloat | None = None
    lowest_reward: FiniteFloat = 0
    max_steps: int = Field(default=100, ge=1)

    sessions: int | None = Field(default=None, ge=1, exclude=True)
    wait: FiniteFloat = Field(default=600, ge=0, exclude=True)
    timeout: FiniteFloat = Field(default=120, gt=0, exclude=True)

    @field_validator("url")
    @classmethod
    def _normalize_url(cls, url: str) -> str:
        """Return the HTTP base URL. Error messages omit `url`, which may contain a password."""
        url = url.strip()
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            is_valid_url = parts.scheme in _SCHEMES and parts.hostname and parts.port != 0 and " " not in parts.netloc
        except ValueError:
            is_valid_url = False
        if not is_valid_url:
            raise ValueError("must be an address such as http://127.0.0.1:8000")
        if "@" in parts.netloc or parts.query:
            raise ValueError("cannot hold a login or a query; send credentials with api_key or headers")
        if parts.hostname == "huggingface.co":
            raise ValueError("is a Space's page; give the address of its server, https://OWNER-NAME.hf.space")
        path = parts.path.rstrip("/")
        if parts.scheme.startswith("ws"):
            path = path.removesuffix("/ws")
        return f"{_SCHEMES[parts.scheme]}://{parts.netloc}{path}"

    @field_validator("api_key")
    @classmethod
    def _validate_header_value(cls, value: SecretStr) -> SecretStr:
        text = value.get_secret_value().strip()
        if not _HEADER_VALUE.fullmatch(text):
            raise ValueError("has a line break or another character that a header cannot hold")
        return SecretStr(text)

    @field_validator("headers")
    @classmethod
    def _validate_headers(cls, headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
        if not all(map(_HEADER_NAME.fullmatch, headers)):
            raise ValueError("has a name that no header may have")
        return {name: cls._validate_header_value(value) for name, value in headers.items()}
