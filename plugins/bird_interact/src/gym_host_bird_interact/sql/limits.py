"""Location of the queries in a statement that sort or limit their rows, and of their clauses."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from gym_host_bird_interact.sql.tokens import Dialect, Token, tokenize

_QUERY_KEYWORDS = frozenset({"select", "with", "values", "table"})
_WRITE_KEYWORDS = frozenset({"insert", "update", "delete", "replace", "merge"})
_TAIL_KEYWORDS: dict[Dialect, frozenset[str]] = {
    "SQLite": frozenset({"limit"}),
    "PostgreSQL": frozenset({"limit", "offset", "fetch", "for"}),
}


@dataclass(frozen=True)
class Query:
    """A query or subquery."""

    start: int
    end: int
    body: str
    """The text before `tail`, including any ORDER BY clause."""
    tail: str
    """The LIMIT, OFFSET, FETCH and FOR clauses."""
    is_sorted: bool
    offset: str
    """The SQL expression for the number of skipped rows."""
    own_ctes: str
    outer_ctes: tuple[str, ...]
    """The enclosing WITH clauses, outermost first."""
    is_statement: bool

    def add_sort_keys(self, terms: str) -> str:
        """Return the body with `terms` appended to its sort keys."""
        return f"{self.body}{', ' if self.is_sorted else ' ORDER BY '}{terms}"

    def wrap_in_outer_ctes(self, sql: str) -> str:
        """Return a standalone statement that runs `sql` in the scope of `outer_ctes`."""
        for ctes in reversed(self.outer_ctes):
            sql = f"{ctes} SELECT * FROM ({sql}) AS scoped"
        return sql


def find_sorted_queries(statement: str, dialect: Dialect) -> list[Query]:
    """Return the queries with ORDER BY or a limit, each after its subqueries and the CTEs in its scope."""
    return list(_iter_queries(statement, list(tokenize(statement, dialect)), (), dialect))


def has_order_by(script: str, dialect: Dialect) -> bool:
    return ("order", "by") in pairwise(token.text for token in tokenize(script, dialect))


def _iter_queries(text: str, tokens: list[Token], outer_ctes: tuple[str, ...], dialect: Dialect) -> Iterator[Query]:
    """Yield the queries in `tokens`, which span a statement or the contents of one pair of brackets."""
    if not tokens:
        return
    level = [token for token in tokens if token.depth == tokens[0].depth]
    first = level[0]
    if first.text == "create":
        level = level[next((index + 1 for index, token in enumerate(level) if token.text == "as"), 0) :] or level
    ctes, main = "", level
    opening = 0
    for index, token in enumerate(tokens):
        if token.depth == first.depth and token.text in ("(", "["):
            opening = index
        elif token.depth == first.depth and token.text in (")", "]") and token in level:
            if tokens[opening - 1].text != "exists":
                scope = (*outer_ctes, ctes) if ctes else outer_ctes
                yield from _iter_queries(text, tokens[opening + 1 : index], scope, dialect)
            if main[0].text == "with" and tokens[opening - 1].text in ("as", "materialized"):
                ctes = text[level[0].start : token.end]
                rest = level[level.index(token) + 1 :]
                main = rest if rest and rest[0].text != "," else main
    if main[0].text in _WRITE_KEYWORDS:  # only the source query of an INSERT
        level = main[next((index for index, token in enumerate(main) if token.text == "select"), len(main)) :]
        ctes, outer_ctes = "", (*outer_ctes, ctes) if ctes else outer_ctes
    if level and (level[0].text in _QUERY_KEYWORDS or level[0].text == "("):
        is_statement = level[0] is first and first.depth == 0
        if query := _parse_query(text, tokens, level, dialect, ctes, outer_ctes, is_statement):
            yield query


def _parse_query(
    text: str,
    tokens: list[Token],
    level: list[Token],
    dialect: Dialect,
    ctes: str,
    outer_ctes: tuple[str, ...],
    is_statement: bool,
) -> Query | None:
    keywords = [token for previous, token in pairwise(level) if previous.text not in (".", "as")]
    is_sorted = any(token.text == "order" for token in keywords)
    start, end = level[0].start, tokens[-1].end
    tail_start = next((token.start for token in keywords if token.text in _TAIL_KEYWORDS[dialect]), end)
    if not is_sorted and tail_start == end:
        return None
    body_end = max(token.end for token in tokens if token.end <= tail_start)
    offset = _parse_offset(text, [token for token in level if token.start >= tail_start])
    return Query(
        start, end, text[start:body_end], text[tail_start:end], is_sorted, offset, ctes, outer_ctes, is_statement
    )


def _parse_offset(text: str, tail: list[Token]) -> str:
    words = [token.text for token in tail]
    if "offset" in words:
        start = words.index("offset") + 1
    elif words[:1] == ["limit"] and "," in words and "for" not in words:  # SQLite's LIMIT offset, count
        start = 1
    else:
        return "0"
    terminators = ("limit", "fetch", "for", "row", "rows", ",")
    stop = next((index for index in range(start, len(words)) if words[index] in terminators), len(words))
    return text[tail[start].start : tail[stop - 1].end] if start < stop else "0"
