"""Splitting of scripts into statements and clauses, and classification of statements."""

import sqlite3
from itertools import pairwise

from gym_host_bird_interact.sql.tokens import Dialect, tokenize

_COMMAND_KEYWORDS = """
    abort alter analyse analyze attach begin call checkpoint close cluster comment commit copy create deallocate
    declare delete detach discard do drop end execute fetch grant import insert listen load lock merge move notify
    pragma prepare reassign refresh reindex release replace reset revoke rollback savepoint security set start
    truncate unlisten update vacuum
"""
_COMMANDS = frozenset(_COMMAND_KEYWORDS.split())
_CLAUSE_KEYWORDS = frozenset({"select", "from", "join", "where", "group", "having", "order", "limit", "offset"})


def split_statements(script: str, dialect: Dialect) -> list[str]:
    """Split `script` at semicolons, omitting parts that contain only comments.

    A SQLite trigger is not split. A PostgreSQL `BEGIN ATOMIC` body is, which is harmless: multi-statement scripts are
    sent to PostgreSQL unsplit.
    """
    if ";" not in script:
        return [script] if next(tokenize(script, dialect), None) else []
    statements = []
    start: int | None = None
    previous = ""
    in_trigger = False
    for token in tokenize(script, dialect):
        if token.text != ";":
            start = token.start if start is None else start
        elif start is not None and (not in_trigger or previous == "end"):
            in_trigger = dialect == "SQLite" and not _is_complete(script[start : token.end])
            if not in_trigger:
                statements.append(script[start : token.start])
                start = None
        previous = token.text
    return statements if start is None else [*statements, script[start:]]


def _is_complete(statement: str) -> bool:
    return sqlite3.complete_statement(statement.encode(errors="replace").decode().replace("\0", " "))


def get_first_keyword(statement: str, dialect: Dialect) -> str:
    """Return the first token after any opening parentheses, in lower case."""
    return next((token.text for token in tokenize(statement, dialect) if token.text != "("), "")


def get_single_query(script: str, dialect: Dialect) -> str | None:
    """Return the script's statement if it has exactly one and that is not a command, else None.

    This only selects the fast path. The database still rejects a query that writes.
    """
    statements = split_statements(script, dialect)
    if len(statements) == 1 and get_first_keyword(statements[0], dialect) not in _COMMANDS:
        return statements[0]
    return None


def split_clauses(script: str, dialect: Dialect) -> list[str]:
    """Split `script` before each keyword in `_CLAUSE_KEYWORDS`, at any depth."""
    starts = [token.start for token in tokenize(script, dialect) if token.text in _CLAUSE_KEYWORDS]
    clauses = (script[start:end].strip() for start, end in pairwise([0, *starts, len(script)]))
    return [clause for clause in clauses if clause]
