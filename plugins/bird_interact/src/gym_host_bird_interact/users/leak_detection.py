"""Detection of gold SQL in a reply, ignoring case, whitespace, quotes and table prefixes."""

import re
from collections.abc import Iterator, Sequence

from gym_host_bird_interact.sql.statements import split_clauses, split_statements
from gym_host_bird_interact.sql.tokens import Dialect

_TOKEN = re.compile(r"\w+|[-+*/<>=(),%]")
_PREFIX = re.compile(r'\b[a-z_]\w*+"?\.(?=["a-z_])')
_KEYWORDS = "select from join where group having order limit case when update set insert delete create alter over"
_SQL_KEYWORDS = frozenset(_KEYWORDS.split())
_NGRAM_SIZE = 8


def contains_gold_statement(reply: str, gold: Sequence[str], dialect: Dialect) -> bool:
    """Return whether `reply` contains a whole gold statement of at least two tokens (so not just `END`)."""
    reply_text = f" {' '.join(_tokenize(reply))} "
    statements = (_tokenize(statement) for script in gold for statement in split_statements(script, dialect))
    return any(len(tokens) > 1 and f" {' '.join(tokens)} " in reply_text for tokens in statements)


def leaks_gold_sql(reply: str, gold: Sequence[str], dialect: Dialect) -> bool:
    """Return whether `reply` contains a gold statement, two gold clauses, or a gold n-gram with a keyword.

    A bare formula does not count as SQL.
    """
    reply_ngrams, text = set(_iter_ngrams(reply)), f" {' '.join(_tokenize(reply))} "
    shared = (ngram for script in gold for ngram in _iter_ngrams(script) if ngram in reply_ngrams)
    clauses = {tuple(_tokenize(clause)) for script in gold for clause in split_clauses(script, dialect)}
    return (
        any(not _SQL_KEYWORDS.isdisjoint(ngram) for ngram in shared)
        or sum(len(clause) > 2 and f" {' '.join(clause)} " in text for clause in clauses) > 1
        or contains_gold_statement(reply, gold, dialect)
    )


def _tokenize(text: str) -> list[str]:
    return _TOKEN.findall(_PREFIX.sub("", text.lower()))


def _iter_ngrams(text: str) -> Iterator[tuple[str, ...]]:
    tokens = _tokenize(text)
    return (tuple(tokens[start : start + _NGRAM_SIZE]) for start in range(len(tokens) - _NGRAM_SIZE + 1))
