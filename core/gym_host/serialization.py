"""Strict JSON encoding and decoding. Every accepted value round-trips through a stored record."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel
from pydantic_core import from_json, to_json

MAX_DEPTH = 200
"""The deepest nesting that the parser accepts."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_FINITE = "NaN and infinite numbers are not JSON"
_DIGIT_MASK = bytes.maketrans(b"123456789E", b"000000000e")
_LONG_NUMBER = b"0" * 200


def decode(data: bytes, max_depth: int = MAX_DEPTH) -> Any:
    """Parse JSON. Raises `ValueError`, with a message that a model can act on, for invalid input."""
    try:
        value = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(_describe_parse_error(data, error, max_depth)) from None
    if len(data) > 2 * max_depth and _is_too_deep(value, data, max_depth):
        raise ValueError(f"it is nested deeper than {max_depth} levels")
    if _may_overflow(data):
        encode(value)
    return value


def decode_lenient(data: bytes, max_depth: int = MAX_DEPTH) -> Any:
    """Like `decode`, for text that a model wrote: a lone surrogate becomes U+FFFD."""
    try:
        return decode(data, max_depth)
    except ValueError as error:
        try:
            fixed = encode(json.loads(data.decode("utf-8-sig")))
        except ValueError, RecursionError:
            raise error from None
        return decode(fixed, max_depth)


def decode_trusted(data: bytes) -> Any:
    """Parse what `encode` wrote, which needs no checks."""
    try:
        return from_json(data, cache_strings="keys")  # in half the time of `json`, or less
    except ValueError:  # a record adds nesting to its values, so it can exceed that parser's depth limit
        return json.loads(data)


def is_object(text: str) -> bool:
    """Whether the text is one JSON object."""
    try:
        return type(decode(text.encode())) is dict
    except ValueError:
        return False


def encode(value: Any, *, nan_as_null: bool = False) -> bytes:
    """Write JSON; a lone surrogate becomes U+FFFD. Raises `ValueError` for what JSON cannot hold."""
    if type(value) is not dict and isinstance(value, BaseModel):
        value = value.model_dump(by_alias=True)  # a model's own serialiser would write NaN as null
    mode: Literal["null", "constants"] = "null" if nan_as_null else "constants"
    try:
        data = to_json(value, inf_nan_mode=mode)
    except ValueError as error:
        if "surrogates not allowed" not in str(error):
            raise
        data = to_json(_replace_surrogates(value), inf_nan_mode=mode)
    if data.find(b"NaN") >= 0 or data.find(b"Infinity") >= 0:  # `in` first tries its operand as a number, slowly
        json.loads(data, parse_constant=_reject_constant)
    return data


def encode_text(text: str) -> bytes:
    """UTF-8, with U+FFFD for each lone surrogate."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text).encode()


def compute_digest(value: Any) -> str:
    """Return a short hash of `value` that does not depend on key order."""
    return hashlib.blake2b(json.dumps(value, sort_keys=True, default=str).encode(), digest_size=16).hexdigest()


def _may_overflow(data: bytes) -> bool:
    """A number is infinite only with an exponent of three digits, or with very many digits of its own."""
    masked = data.translate(_DIGIT_MASK, b"+")
    return masked.find(b"0e000") >= 0 or masked.find(_LONG_NUMBER) >= 0


def _is_too_deep(value: Any, data: bytes, max_depth: int) -> bool:
    if max_depth >= MAX_DEPTH and b"[]" not in data and b"{}" not in data:
        return False  # the parser enforces this limit, except for empty containers
    if data.count(b"[") + data.count(b"{") <= max_depth:
        return False
    level = [value]
    for _ in range(max_depth + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if type(item) is dict else item)]
    return True


def _describe_parse_error(data: bytes, error: ValueError, max_depth: int) -> str:
    message = str(error)
    if "recursion limit" in message:
        return f"it is nested deeper than {max_depth} levels"
    if "surrogate" in message or "end of hex escape" in message:
        return f"it holds a lone surrogate, half of a \\uD800-\\uDFFF pair ({message})"
    try:
        from_json(data)
    except ValueError:
        return message
    return f"{_NOT_FINITE} ({message})"


def _reject_constant(name: str) -> None:
    raise ValueError(f"{_NOT_FINITE} (found {name})")


def _replace_surrogates(value: Any) -> Any:
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, BaseModel):
        return _replace_surrogates(value.model_dump(by_alias=True))
    if isinstance(value, Mapping):
        return {_replace_surrogates(key): _replace_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_replace_surrogates(item) for item in value]
    return value
