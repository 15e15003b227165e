"""A tokenizer that follows the lexical rules of PostgreSQL and of SQLite.

It accepts any text in linear time: an unterminated literal or comment extends to the end of the text.
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

Dialect = Literal["PostgreSQL", "SQLite"]

_LETTER = r"A-Za-z_\x80-\U0010ffff"
_SHARED = rf"""
    | (?P<word> [{_LETTER}][{_LETTER}0-9$]* )
    | (?P<number> (?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)? )
    | (?P<symbol> . )
"""
_PATTERNS: dict[Dialect, re.Pattern[str]] = {
    "PostgreSQL": re.compile(
        rf"""
          (?P<blank> [ \t\n\r\f\v]+ | --[^\n\r]* )
        | (?P<nesting_comment> /\* )
        | (?P<string> [eE]'(?>[^'\\]|\\.|'')*+'?
                    | '(?>[^']|'')*+'?
                    | (?P<tag>\$(?:[{_LETTER}][{_LETTER}0-9]*+)?\$) .*? (?:(?P=tag)|\Z) )
        | (?P<quoted> "(?>[^"]|"")*+"? )
        {_SHARED}""",
        re.VERBOSE | re.DOTALL,
    ),
    "SQLite": re.compile(
        rf"""
          (?P<blank> [ \t\n\r\f]+ | --[^\n]* | /\*.*?(?:\*/|\Z) )
        | (?P<string> '(?>[^']|'')*+'? )
        | (?P<quoted> "(?>[^"]|"")*+"? | `(?>[^`]|``)*+`? | \[[^\]]*+\]? )
        {_SHARED}""",
        re.VERBOSE | re.DOTALL,
    ),
}
_COMMENT_DELIMITER = re.compile(r"/\*|\*/")


class Token(NamedTuple):
    """One token and its offsets in the text."""

    kind: str
    """`word`, `quoted`, `string`, `number` or `symbol`."""
    text: str
    """The source text, lowercased if `kind` is `word`."""
    start: int
    end: int
    depth: int
    """The number of enclosing brackets. A bracket has the depth of the text outside it."""


def tokenize(sql: str, dialect: Dialect) -> Iterator[Token]:
    """Yield the tokens of `sql`, without white space and comments."""
    pattern = _PATTERNS[dialect]
    position = depth = 0
    while match := pattern.match(sql, position):
        kind, text, position = match.lastgroup or "", match.group(), match.end()
        if kind == "nesting_comment":
            position = _find_comment_end(sql, position)
        elif kind != "blank":
            depth = max(0, depth - (text in (")", "]")))
            yield Token(kind, text.lower() if kind == "word" else text, match.start(), position, depth)
            depth += text in ("(", "[")


def _find_comment_end(sql: str, position: int) -> int:
    depth = 1
    for delimiter in _COMMENT_DELIMITER.finditer(sql, position):
        depth += 1 if delimiter.group() == "/*" else -1
        if depth == 0:
            return delimiter.end()
    return len(sql)
