"""Analysis of the outermost SELECT: which output columns it rounds and which it sorts by."""

from collections.abc import Iterator, Sequence

from gym_host_bird_interact.sql.tokens import Dialect, Token, tokenize

_SELECT_LIST_ENDS = frozenset(
    {"from", "into", "where", "having", "window", "order", "limit", "union", "intersect", "except", ";"}
)
_ORDER_LIST_ENDS = frozenset({"limit", "offset", "fetch", "for", ";"})
_SORT_OPTIONS = frozenset({"asc", "desc", "nulls", "first", "last"})


def get_rounding_decimals(script: str, dialect: Dialect) -> list[int]:
    """Return the number of decimals of each rounded output column."""
    return [decimals for _, _, decimals in _iter_output_roundings(script, dialect)]


def remove_output_rounding(script: str, dialect: Dialect, min_decimals: int = 0) -> str:
    """Remove each ROUND that wraps a whole output column and keeps at least `min_decimals` decimals.

    A ROUND in a filter or a subquery affects the result, and is kept.
    """
    pieces, position = [], 0
    for call, value_end, decimals in _iter_output_roundings(script, dialect):
        if decimals >= min_decimals:
            pieces += [script[position : call[0].start], script[call[1].start : value_end], ")"]
            position = call[-1].end
    return "".join(pieces) + script[position:]


def _iter_output_roundings(script: str, dialect: Dialect) -> Iterator[tuple[list[Token], int, int]]:
    """Yield (tokens, end of the first argument, decimals) for each ROUND that wraps an output column."""
    tokens = _get_last_statement(list(tokenize(script, dialect)))
    for index, token in enumerate(tokens):
        if token.depth == 0 and token.text == "select":
            for column in _split_items(tokens, index + 1, _SELECT_LIST_ENDS):
                if _is_one_round_call(call := _strip_alias(column)):
                    commas = [part for part in call if part.depth == 1 and part.text == ","]
                    if not commas:
                        yield call, call[-1].start, 0
                    elif call[-3] is commas[0] and _is_small_number(call[-2].text):
                        yield call, commas[0].start, int(call[-2].text)


def _is_small_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 5


def find_sort_columns(script: str, columns: Sequence[str], dialect: Dialect) -> list[int] | None:
    """Return the indexes in `columns` of the last statement's sort keys, or None if any key is not a column."""
    tokens = _get_last_statement(list(tokenize(script, dialect)))
    outermost = {token.text: index for index, token in enumerate(tokens) if token.depth == 0}
    if "order" not in outermost or "select" not in outermost:
        return None
    selected = [
        _get_token_texts(_strip_alias(item))
        for item in _split_items(tokens, outermost["select"] + 1, _SELECT_LIST_ENDS)
    ]
    names = [name.lower() for name in columns]
    positions = []
    for item in _split_items(tokens, outermost["order"] + 2, _ORDER_LIST_ENDS):
        key = _get_token_texts([token for token in item if token.depth or token.text not in _SORT_OPTIONS])
        if len(key) == 1 and _is_small_number(key[0]) and 1 <= int(key[0]) <= len(names):
            positions.append(int(key[0]) - 1)
        elif len(key) == 1 and names.count(key[0]) == 1:
            positions.append(names.index(key[0]))
        elif key in selected and len(selected) == len(names):
            positions.append(selected.index(key))
        else:
            return None
    return positions


def get_column_expressions(query: str, columns: Sequence[str], dialect: Dialect) -> list[str] | None:
    """Return an expression usable in ORDER BY for each of `columns`, or None for a compound query."""
    tokens = list(tokenize(query, dialect))
    selects = [index for index, token in enumerate(tokens) if token.depth == 0 and token.text == "select"]
    if len(selects) != 1:
        return None
    items = [_strip_alias(item) for item in _split_items(tokens, selects[0] + 1, _SELECT_LIST_ENDS)]
    if len(items) == len(columns) and all(item and item[-1].text != "*" for item in items):
        return [query[item[0].start : item[-1].end] for item in items]
    return ['"{}"'.format(name.replace('"', '""')) for name in columns]


def _get_last_statement(tokens: list[Token]) -> list[Token]:
    while tokens and tokens[-1].text == ";":
        tokens.pop()
    start = max((index + 1 for index, token in enumerate(tokens) if token.text == ";"), default=0)
    return tokens[start:]


def _split_items(tokens: list[Token], start: int, terminators: frozenset[str]) -> list[list[Token]]:
    """Split at top-level commas, from `start` to the first top-level token in `terminators`."""
    items: list[list[Token]] = [[]]
    for index in range(start, len(tokens)):
        token = tokens[index]
        if token.depth == 0 and (token.text in terminators or token.text == "select"):
            break
        if token.depth == 0 and token.text == ",":
            items.append([])
        elif index > start or token.text not in ("distinct", "all"):
            items[-1].append(token)
    return items


def _strip_alias(column: list[Token]) -> list[Token]:
    if len(column) > 2 and column[-2].text == "as":
        return column[:-2]
    if len(column) > 2 and column[-2].text == ")" and column[-1].kind in ("word", "quoted"):
        return column[:-1]
    return column


def _is_one_round_call(expression: list[Token]) -> bool:
    return [token.text for token in expression if token.depth == 0] == ["round", "(", ")"]


def _get_token_texts(tokens: list[Token]) -> list[str]:
    return [token.text[1:-1].lower() if token.kind == "quoted" else token.text for token in tokens]
