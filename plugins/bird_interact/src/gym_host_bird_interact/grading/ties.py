"""Alternative results of gold SQL whose ORDER BY has ties.

The database determines the ties, so collations, NULLs and sort keys outside the output need no special handling. A
query is run with its columns as extra sort keys, once ascending and once descending. Only tied rows differ in position
between the runs, so a tie ends wherever both runs have returned the same multiset of rows.
"""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, combinations, groupby, islice, pairwise, product

from gym_host_bird_interact.databases.base import Result, Row
from gym_host_bird_interact.databases.states import State
from gym_host_bird_interact.grading import exact
from gym_host_bird_interact.grading.gold import GoldError, GoldRunner
from gym_host_bird_interact.sql.limits import Query, find_sorted_queries, has_order_by
from gym_host_bird_interact.sql.outputs import find_sort_columns, get_column_expressions
from gym_host_bird_interact.sql.statements import split_statements
from gym_host_bird_interact.sql.tokens import Dialect

_MAX_VARIANTS = 64
_INITIAL_EXTRA_ROWS = 64
_GROWTH_FACTOR = 16


@dataclass(frozen=True)
class _Ranking:
    """A query's rows without its limit, and the ties from which the limit selects at least one row."""

    sql: str
    result: Result
    ties: list[exact.Tie]


class TieResolver:
    """Resolves the ties in the last statement of the gold scripts."""

    def __init__(self, gold: GoldRunner, state: State, scripts: Sequence[str], dialect: Dialect, max_rows: int) -> None:
        self._gold = gold
        self._state = state
        self._dialect = dialect
        self._max_rows = max_rows
        *before, self._last_statement = split_statements(scripts[-1], dialect) or [""]
        self._preceding_scripts = [*scripts[:-1], *(["\n;\n".join(before)] if before else [])]

    async def matches(self, submitted: Result, gold: Result, decimals: Sequence[int], ordered: bool) -> bool:
        """Return whether `submitted` matches `gold`, or the gold SQL's result under another tie-breaking order."""
        if submitted.rows is None or gold.rows is None or len(submitted.columns) != len(gold.columns):
            return False
        if await self._matches_statement(self._last_statement, submitted, gold, decimals, ordered):
            return True
        async for *_, statement in self.iter_variants():
            with suppress(GoldError):
                if await self._matches_statement(statement, submitted, await self._run(statement), decimals, ordered):
                    return True
        return False

    async def iter_variants(self) -> AsyncIterator[list[str]]:
        """Yield the gold scripts with other selections among the rows that tie at a subquery's limit."""
        pending, count = [(self._last_statement, 0)], 0
        while pending and count < _MAX_VARIANTS:
            statement, resolved_end = pending.pop()
            sorted_queries = find_sorted_queries(statement, self._dialect)
            takes_inner_order = any(not query.is_sorted for query in sorted_queries)
            inner = (query for query in sorted_queries if not query.is_statement and (query.tail or takes_inner_order))
            if query := next((query for query in inner if query.end > resolved_end), None):
                for text in reversed(await self._list_alternatives(statement, query)):
                    changed = statement[: query.start] + text
                    pending.append((changed + statement[query.end :], len(changed)))
            elif statement != self._last_statement:
                count += 1
                yield [*self._preceding_scripts, statement]

    async def _matches_statement(
        self, statement: str, submitted: Result, gold: Result, decimals: Sequence[int], ordered: bool
    ) -> bool:
        if len(submitted.rows or ()) != len(gold.rows or ()):
            return False
        keys = find_sort_columns(statement, gold.columns, self._dialect) if ordered else []
        order = range(len(gold.columns)) if keys is None else keys
        if await exact.run_comparison(partial(exact.results_match, submitted, gold, decimals, order), submitted, gold):
            return True
        query = next((query for query in find_sorted_queries(statement, self._dialect) if query.is_statement), None)
        if query is None or not (query.tail or ordered):
            return False
        try:
            ranking = await self._rank(query, gold)
        except GoldError:
            return False
        compare = partial(exact.matches_with_ties, submitted, ranking.result, ranking.ties, decimals, ordered)
        return await exact.run_comparison(compare, submitted, ranking.result)

    async def _list_alternatives(self, statement: str, query: Query) -> list[str]:
        """Return SQL alternatives for the subquery `query`."""
        original_sql = statement[query.start : query.end]
        with suppress(GoldError):
            if query.tail:
                ranking = await self._rank(query, await self._run(query.wrap_in_outer_ctes(original_sql)))
                return await exact.run_comparison(partial(_build_selection_queries, ranking), ranking.result) or [
                    original_sql
                ]
        # Fall back for a query that cannot run alone, such as a correlated subquery.
        both_directions = [f"{query.add_sort_keys(term)} {query.tail}" for term in ("1", "1 DESC")]
        return both_directions if query.is_sorted else [original_sql]

    async def _rank(self, query: Query, limited: Result) -> _Ranking:
        """Find the ties of `query`, whose own result is `limited`. Raises `GoldError` if they cannot be determined."""
        if not query.is_sorted and self._may_inherit_order(query):
            raise GoldError
        start = await self._evaluate_offset(query)
        stop = start + len(limited.rows or ())
        terms = self._build_sort_terms(query, limited)
        ascending_sql, descending_sql = (
            query.add_sort_keys(", ".join(term + direction for term in terms)) for direction in ("", " DESC")
        )
        size = stop + _INITIAL_EXTRA_ROWS
        while True:
            size = min(size, self._max_rows)
            ascending, descending = [
                await self._run(query.wrap_in_outer_ctes(f"{sql} LIMIT {size}"))
                for sql in (ascending_sql, descending_sql)
            ]
            boundaries = await exact.run_comparison(
                partial(_find_tie_boundaries, ascending.rows or [], descending.rows or []), ascending
            )
            if boundaries[-1] >= stop:
                ties = (
                    exact.Tie(range(low, high), min(high, stop) - max(low, start)) for low, high in pairwise(boundaries)
                )
                rows = (ascending.rows or [])[: next(boundary for boundary in boundaries if boundary >= stop)]
                return _Ranking(
                    ascending_sql, replace(ascending, rows=rows), [tie for tie in ties if tie.selected_count > 0]
                )
            if len(ascending.rows or ()) < size or size == self._max_rows:
                raise GoldError
            size *= _GROWTH_FACTOR

    def _may_inherit_order(self, query: Query) -> bool:
        """Without ORDER BY all rows tie, unless they come from a sorted subquery or view."""
        sources = (query.body, *query.outer_ctes, *self._preceding_scripts, *(step.sql for step in self._state.steps))
        return any(has_order_by(sql, self._dialect) for sql in sources)

    def _build_sort_terms(self, query: Query, limited: Result) -> list[str]:
        collation = " COLLATE BINARY" if self._dialect == "SQLite" else ""
        terms = [
            f"{index + 1}{collation}"
            for index in range(len(limited.columns))
            if index not in limited.unsortable_columns
        ]
        if limited.unsortable_columns and (
            expressions := get_column_expressions(query.body, limited.columns, self._dialect)
        ):
            terms += [f"({expressions[index]})::text" for index in sorted(limited.unsortable_columns)]
        return terms

    async def _evaluate_offset(self, query: Query) -> int:
        if query.offset.isdecimal():
            return int(query.offset)
        result = await self._run(query.wrap_in_outer_ctes(f"{query.own_ctes} SELECT CAST(({query.offset}) AS bigint)"))
        return max([0, *(int(value or 0) for (value,) in result.rows or ())])

    async def _run(self, statement: str) -> Result:
        return (await self._gold.run(self._state, [*self._preceding_scripts, statement])).result


def _find_tie_boundaries(ascending: list[Row], descending: list[Row]) -> list[int]:
    """Return each prefix length at which both lists contain the same multiset of rows."""
    boundaries = [0]
    difference: Counter[str] = Counter()
    for position, rows in enumerate(zip(ascending, descending, strict=False), 1):
        for row, delta in zip(map(exact.make_row_key, rows), (1, -1), strict=True):
            difference[row] += delta
            if not difference[row]:
                del difference[row]
        if not difference:
            boundaries.append(position)
    return boundaries


def _build_selection_queries(ranking: _Ranking) -> list[str]:
    """Return one query per possible selection of tied rows, or an empty list if the selection is unique."""
    if all(tie.selected_count == len(tie.positions) for tie in ranking.ties):
        return []
    combinations_by_tie = (
        islice(combinations(_list_candidates(ranking, tie), tie.selected_count), _MAX_VARIANTS) for tie in ranking.ties
    )
    return [
        " UNION ALL ".join(
            f"SELECT * FROM ({ranking.sql} LIMIT {count} OFFSET {start}) AS tied"
            for start, count in _iter_consecutive_runs(list(chain(*chosen)))
        )
        for chosen in islice(product(*combinations_by_tie), _MAX_VARIANTS)
    ]


def _list_candidates(ranking: _Ranking, tie: exact.Tie) -> list[int]:
    """Return the tie's positions, keeping at most `selected_count` duplicates of each row."""
    rows, copies = ranking.result.rows or [], defaultdict(list)
    for position in tie.positions:
        copies[exact.make_row_key(rows[position])].append(position)
    return sorted(position for positions in copies.values() for position in positions[: tie.selected_count])


def _iter_consecutive_runs(positions: list[int]) -> Iterator[tuple[int, int]]:
    """Yield (start, length) for each run of consecutive positions."""
    for _, run in groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
        members = [position for _, position in run]
        yield members[0], len(members)
