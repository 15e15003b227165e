"""The comparison of `exact` grading: duplicate rows count, and values are normalized before comparison."""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from datetime import datetime, time
from decimal import MAX_EMAX, MAX_PREC, ROUND_HALF_UP, Context, Decimal
from itertools import groupby, islice
from typing import Any, NamedTuple

from gym_host_bird_interact.databases.base import Result, Row

DEFAULT_DECIMALS = 2

_UNBOUNDED_CONTEXT = Context(prec=MAX_PREC, Emax=MAX_EMAX, rounding=ROUND_HALF_UP)
# Rounding to this many extra digits first keeps floating-point error from deciding a round-half case.
_GUARD_DECIMALS = 7
_THREAD_THRESHOLD_BYTES = 20_000


class Tie(NamedTuple):
    """A group of rows with equal sort keys, and how many of them a limit selects."""

    positions: range
    selected_count: int


async def run_comparison[T](compare: Callable[[], T], *results: Result) -> T:
    """Run `compare`, in a thread if `results` are large."""
    if sum(result.size for result in results) > _THREAD_THRESHOLD_BYTES:
        return await asyncio.to_thread(compare)
    return compare()


def get_column_decimals(gold: Result, requested_decimals: Sequence[int], rounding_decimals: Sequence[int]) -> list[int]:
    """Return each column's precision: the fewest decimals requested, unless the gold SQL rounds it to more."""
    min_decimals = min(requested_decimals, default=DEFAULT_DECIMALS)
    choices = sorted(
        {min_decimals, *(decimals for decimals in (*requested_decimals, *rounding_decimals) if decimals > min_decimals)}
    )
    column_decimals = []
    for column in range(len(gold.columns)):
        numbers = [Decimal(str(row[column])) for row in gold.rows or () if isinstance(row[column], float | Decimal)]
        used_decimals = max(
            (
                -int(number.normalize(_UNBOUNDED_CONTEXT).as_tuple().exponent)
                for number in numbers
                if number.is_finite()
            ),
            default=None,
        )
        if used_decimals is None:  # no fractional type in this column, so nothing was rounded
            column_decimals.append(max(min_decimals, DEFAULT_DECIMALS))
        else:
            column_decimals.append(next((decimals for decimals in choices if decimals >= used_decimals), min_decimals))
    return column_decimals


def results_match(submitted: Result, gold: Result, decimals: Sequence[int], order: Sequence[int] = ()) -> bool:
    """Return whether the rows are equal as multisets, and in gold order except for ties in the `order` columns."""
    if submitted.rows is None or gold.rows is None:
        return False
    if len(submitted.columns) != len(gold.columns) or len(submitted.rows) != len(gold.rows):
        return False
    try:
        actual, expected = _normalize_rows(submitted, decimals), _normalize_gold_rows(gold, decimals)
    except RecursionError:
        return False
    start = 0
    for _, tied in groupby(gold.rows, lambda row: [_make_sort_key(row[column]) for column in order]):
        end = start + sum(1 for _ in tied)
        if Counter(actual[start:end]) != Counter(expected[start:end]):
            return False
        start = end
    return True


def matches_with_ties(
    submitted: Result, ranked: Result, ties: Sequence[Tie], decimals: Sequence[int], ordered: bool
) -> bool:
    """Return whether `submitted` has `selected_count` rows from each tie of `ranked`, in sequence if `ordered`."""
    try:
        actual, expected = _normalize_rows(submitted, decimals), _normalize_gold_rows(ranked, decimals)
    except RecursionError:
        return False
    if len(actual) != sum(tie.selected_count for tie in ties):
        return False
    pools = [(Counter(expected[position] for position in tie.positions), tie.selected_count) for tie in ties]
    if ordered:
        rows = iter(actual)
        return all(Counter(islice(rows, selected_count)) <= pool for pool, selected_count in pools)
    remaining, partial_ties = Counter(actual), []
    for pool, selected_count in pools:
        if selected_count == pool.total():
            remaining.subtract(pool)
        else:
            partial_ties.append((pool, selected_count))
    # Only the first and the last tie can be partial, and the same row may occur in both.
    return (
        min(remaining.values(), default=0) >= 0
        and remaining <= sum((pool for pool, _ in partial_ties), Counter())
        and all((remaining & pool).total() >= selected_count for pool, selected_count in partial_ties)
    )


def make_row_key(row: Row) -> str:
    """Return a key for `row` that is stable across runs of a query."""
    return repr([_make_sort_key(value) for value in row])


def compute_digest(result: Result, decimals: int) -> bytes:
    """Return a hash of the multiset of normalized rows."""
    rows = sorted(
        json.dumps(row, default=_encode_json_value) for row in _normalize_rows(result, [decimals] * len(result.columns))
    )
    return hashlib.sha256("\n".join(rows).encode()).digest()


def _encode_json_value(value: object) -> object:
    return int(value) if isinstance(value, Decimal) and value == int(value) else [repr(value)]


def _make_sort_key(value: Any) -> Any:
    """Round a float to 12 significant digits, to ignore floating-point error."""
    return f"{value:.12g}" if isinstance(value, float) else value


def _normalize_gold_rows(gold: Result, decimals: Sequence[int]) -> list[tuple[Hashable, ...]]:
    """Normalize the rows, and cache them in `gold.derived` for the most recent `decimals`."""
    cached: tuple[list[int], list[tuple[Hashable, ...]]] | None = gold.derived.get("meanings")
    if cached is None or cached[0] != list(decimals):
        cached = gold.derived["meanings"] = list(decimals), _normalize_rows(gold, decimals)
    return cached[1]


def _normalize_rows(result: Result, decimals: Sequence[int]) -> list[tuple[Hashable, ...]]:
    quanta = [(Decimal(1).scaleb(-count - _GUARD_DECIMALS), Decimal(1).scaleb(-count)) for count in decimals]
    return [
        tuple(
            value.rstrip(" ") if value and column in result.padded_columns else _normalize_value(value, quanta[column])
            for column, value in enumerate(row)
        )
        for row in result.rows or []
    ]


def _normalize_value(value: Any, quanta: tuple[Decimal, Decimal]) -> Hashable:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float | Decimal):
        number = Decimal(str(value))
        if not number.is_finite():
            return ("number", str(number))
        return _UNBOUNDED_CONTEXT.quantize(_UNBOUNDED_CONTEXT.quantize(number, quanta[0]), quanta[1])
    if isinstance(value, datetime):
        return value.date() if value.time() == time.min else value
    if isinstance(value, list):
        return ("list", *(_normalize_value(item, quanta) for item in value))
    if isinstance(value, dict):
        return ("object", *((key, _normalize_value(value[key], quanta)) for key in sorted(value)))
    return value if isinstance(value, Hashable) else repr(value)
