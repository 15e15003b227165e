"""OpenEnv's JSON and its errors."""

import json
from typing import Any, Literal

from pydantic_core import from_json, to_json

Json = dict[str, Any]
ErrorCode = Literal[
    "INVALID_JSON", "UNKNOWN_TYPE", "VALIDATION_ERROR", "EXECUTION_ERROR", "CAPACITY_REACHED", "SESSION_ERROR"
]
HOST_SCHEMA_KEY = "x-gym-host"
"""The key in the action schema by which `openenv_remote` detects a gym-host server."""


class ProtocolError(Exception):
    """An error reply. `fields` are sent next to its message and code."""

    def __init__(self, code: ErrorCode, message: str, **fields: Any) -> None:
        super().__init__(message)
        self.code = code
        self.data = {"message": message, "code": code, **fields}


def parse_json(text: str | bytes) -> Any:
    """Parse JSON, accepting NaN and lone surrogates.

    A model may write them, and the host validates and records them.
    """
    try:
        return from_json(text)
    except ValueError:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ProtocolError("INVALID_JSON", f"The message is not valid JSON: {error}.") from None


def dump_json(value: Any) -> bytes:
    try:
        return to_json(value)
    except ValueError:  # a lone surrogate, or deep nesting
        try:
            return json.dumps(value).encode()
        except RecursionError:
            raise ProtocolError("INVALID_JSON", "The message is nested too deeply.") from None


def serialize_reply(kind: str, data: Json) -> str:
    return dump_json({"type": kind, "data": data}).decode()
