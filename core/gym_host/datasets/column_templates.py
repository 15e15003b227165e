"""The templates of `--map`, such as `{body} {question}`. A placeholder is a column's name and is never evaluated."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

_TOKEN = re.compile(r"\{\{|\}\}|\{(?P<column>[^{}]+)\}|(?P<unpaired>[{}])|[^{}]+")


def is_template(text: str) -> bool:
    return "{" in text or "}" in text


def render_template(template: str, get_value: Callable[[str], Any]) -> str:
    """Replace each placeholder with `get_value(column)`: text as it is, null as nothing, anything else as JSON.

    Raises `ValueError` if `template` has an unpaired brace.
    """
    return "".join(_format_value(get_value(text)) if is_column else text for text, is_column in _parse(template))


@lru_cache(maxsize=64)
def _parse(template: str) -> tuple[tuple[str, bool], ...]:
    """Return each part's text, and whether it is a column's name."""
    parts = []
    for token in _TOKEN.finditer(template):
        if token["unpaired"]:
            raise ValueError(
                f"the {token[0]} at character {token.start() + 1} does not enclose a column's name; "
                "write {{ and }} for literal braces"
            )
        literal = token[0][0] if token[0] in ("{{", "}}") else token[0]
        parts.append((token["column"] or literal, bool(token["column"])))
    return tuple(parts)


def _format_value(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
