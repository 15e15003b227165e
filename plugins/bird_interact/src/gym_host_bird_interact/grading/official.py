"""The comparison of `official` grading, including its quirks: SQL is rewritten as plain text, ignoring quoting."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

from gym_host_bird_interact.databases.base import Row

_ROW_LIMIT = 10_000
_TWO_DECIMALS = Decimal("0.01")
_ROUND_OR_PUNCTUATION = re.compile(r"round\s*\(\s*|[(),]", re.IGNORECASE)


def get_row_limit(script: str) -> int | None:
    """Return how many rows the official service fetches for `script`. It silently drops the rest."""
    return _ROW_LIMIT if script.lstrip().lower().startswith(("select", "with")) else None


def rewrite(script: str) -> str:
    return remove_round(remove_distinct(remove_comments(script)))


def remove_comments(script: str) -> str:
    # Search only up to the last terminator: unterminated comments would otherwise take quadratic time.
    body, terminator, rest = script.rpartition("*/")
    script = re.sub(r"/\*.*?\*/", "", body + terminator, flags=re.DOTALL) + rest
    end = max(script.rfind("\n"), script.rfind("\r")) + 1
    script = re.sub(r"--[^\r\n]*", "", script[:end]) + script[end:]
    return re.sub(r"\n\s*\n", "\n", script).strip()


def remove_distinct(script: str) -> str:
    return " ".join(piece for piece in script.split(" ") if piece.lower() != "distinct")


@dataclass
class _RoundCall:
    start: int
    argument_start: int
    argument_end: int | None = None


def remove_round(script: str) -> str:
    """Replace each ROUND call by its first argument, without adding parentheses."""
    brackets: list[_RoundCall | None] = []
    removed_spans = []
    for match in _ROUND_OR_PUNCTUATION.finditer(script):
        if match.group() not in (",", ")"):
            brackets.append(None if match.group() == "(" else _RoundCall(*match.span()))
        elif brackets and (call := brackets.pop() if match.group() == ")" else brackets[-1]):
            if call.argument_end is None:
                call.argument_end = match.start()
                while call.argument_end > call.argument_start and script[call.argument_end - 1].isspace():
                    call.argument_end -= 1
            if match.group() == ")":
                removed_spans += [(call.start, call.argument_start), (call.argument_end, match.end())]
    pieces, position = [], 0
    for start, end in sorted(removed_spans):
        pieces.append(script[position:start])
        position = max(position, end)
    return "".join(pieces) + script[position:]


def rows_match(submitted: Sequence[Row] | None, gold: Sequence[Row] | None, ordered: bool) -> bool:
    """Compare rows. An empty result never matches, and duplicate rows count once unless `ordered` is true."""
    if not submitted or not gold:
        return False
    try:
        actual, expected = ([tuple(map(_normalize_cell, row)) for row in rows] for rows in (submitted, gold))
        return actual == expected if ordered else set(actual) == set(expected)
    except TypeError, ArithmeticError, RecursionError:  # such as a Decimal inside an array
        return False


def _normalize_cell(value: Any) -> Any:
    if isinstance(value, date):
        return value.strftime("%Y-%m-%d")
    if isinstance(value, dict | list):
        return json.dumps(_round_value(value), sort_keys=True)
    return _round_value(value)


def _round_value(value: Any) -> Any:
    if isinstance(value, Decimal):
        return value.quantize(_TWO_DECIMALS, ROUND_HALF_UP)
    if isinstance(value, float):
        return round(value, 2)
    if isinstance(value, list):
        return [_round_value(item) for item in value]
    if isinstance(value, dict):
        return {key: _round_value(item) for key, item in value.items()}
    return value
