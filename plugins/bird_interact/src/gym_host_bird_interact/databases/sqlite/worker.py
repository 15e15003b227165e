"""The worker process that runs SQL on SQLite and can be killed. It imports only the standard library.

An authorizer denies access to files and settings. Sorts and temporary tables stay in memory, so the memory limit covers
them as well as wide rows.
"""

import marshal
import os
import resource
import sqlite3
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Any

_MAX_COLUMNS = 512
_BATCH_BYTES = 1 << 16
_MIN_CELL_BYTES = 8
_INTERPRETER_BYTES = 64 << 20
_PARENT_POLL_INTERVAL_SECONDS = 0.25
_INTROSPECTION_PRAGMAS = frozenset(
    {"table_info", "table_xinfo", "table_list", "index_list", "index_info", "index_xinfo", "foreign_key_list"}
)
_FORBIDDEN_FUNCTIONS = frozenset({"load_extension", "fts3_tokenizer"})


class Database:
    """Request handlers. Rows are streamed, and `_handle_request` builds the final response."""

    def __init__(self, max_rows: int, result_bytes: int, memory_bytes: int, disk_bytes: int) -> None:
        self._max_rows = max_rows
        self._result_bytes = result_bytes
        self._disk_bytes = disk_bytes
        self._connection = sqlite3.connect(":memory:")
        self._connection.execute(f"PRAGMA hard_heap_limit = {memory_bytes}")

    def open(self, uri: str) -> None:
        # Disable the statement cache, since the authorizer runs only when a statement is prepared.
        connection = self._connection = sqlite3.connect(uri, uri=True, isolation_level=None, cached_statements=0)
        connection.text_factory = lambda data: data.decode(errors="replace")
        connection.execute("PRAGMA temp_store = MEMORY")
        connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)

    def read(self, uri: str, statement: str, row_limit: int | None) -> tuple[str, ...] | None:
        """Run `statement` on a new connection, which opens in microseconds and has no state from other episodes."""
        self.open(uri)
        with closing(self._connection):
            self._connection.execute("PRAGMA query_only = ON")
            return self._execute([statement], row_limit)

    def copy(self, source_uri: str, uri: str) -> None:
        self.open(uri)
        connection = self._connection
        connection.execute("PRAGMA synchronous = OFF")
        with closing(sqlite3.connect(source_uri, uri=True)) as source:
            source.backup(connection)
        connection.execute("PRAGMA journal_mode = DELETE")  # immutable snapshot readers ignore a WAL
        (pages,) = connection.execute("PRAGMA page_count").fetchone()
        (page_size,) = connection.execute("PRAGMA page_size").fetchone()
        connection.execute(f"PRAGMA max_page_count = {pages + self._disk_bytes // page_size}")

    def run(self, statements: list[str], row_limit: int | None, begin: bool) -> tuple[str, ...] | None:
        if begin:
            self._connection.execute("BEGIN")
        try:
            columns = self._execute(statements, row_limit)
            self._connection.commit()
        finally:
            self._connection.rollback()
        return columns

    def close(self) -> None:
        self._connection.close()

    def _execute(self, statements: list[str], row_limit: int | None) -> tuple[str, ...] | None:
        """Run untrusted statements and send their rows. Return the column names of the last statement."""
        connection, columns = self._connection, None
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, max(self._result_bytes // 64, 1 << 17))
        connection.setlimit(sqlite3.SQLITE_LIMIT_COLUMN, _MAX_COLUMNS)
        connection.set_authorizer(_authorize)
        try:
            for statement in statements:
                if columns is not None:
                    _send("next")
                with closing(connection.execute(statement)) as cursor:
                    columns = tuple(column[0] for column in cursor.description or ()) or None
                    self._send_rows(islice(cursor, row_limit))
        finally:
            connection.set_authorizer(None)
        return columns

    def _send_rows(self, rows: Iterator[tuple[Any, ...]]) -> None:
        batch, size, sent_size = [], 0, 0
        for row_count, row in enumerate(rows, 1):
            size += sum(
                max(len(cell), _MIN_CELL_BYTES) if isinstance(cell, str | bytes) else _MIN_CELL_BYTES for cell in row
            )
            if row_count > self._max_rows or size > self._result_bytes:
                raise OverflowError(row_count, size)
            batch.append(row)
            if size - sent_size > _BATCH_BYTES:
                _send("rows", batch, size)
                batch, sent_size = [], size
        if batch:
            _send("rows", batch, size)


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    is_denied = (
        action in (sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_DETACH)
        or (action == sqlite3.SQLITE_PRAGMA and (first or "").lower() not in _INTROSPECTION_PRAGMAS)
        or (action == sqlite3.SQLITE_FUNCTION and (second or "").lower() in _FORBIDDEN_FUNCTIONS)
    )
    return sqlite3.SQLITE_DENY if is_denied else sqlite3.SQLITE_OK


def _send(*message: Any) -> None:
    data = marshal.dumps(message)
    sys.stdout.buffer.write(len(data).to_bytes(8))
    sys.stdout.buffer.write(data)
    if message[0] != "rows":
        sys.stdout.buffer.flush()


def _handle_request(database: Database, name: str, *arguments: Any) -> tuple[Any, ...]:
    try:
        return "done", getattr(database, name)(*arguments)
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", None)
        # SQLITE_NOMEM is the only result that Python raises without its code. While rows are fetched, Python 3.15
        # replaces that MemoryError with an InternalError.
        if code is None and isinstance(error, sqlite3.InternalError):
            return ("memory",)
        return "error", str(error), code
    except UnicodeDecodeError as error:  # SQLite's message is not UTF-8, as when it quotes a blob
        return "error", error.object.decode(errors="replace"), None
    except OverflowError as error:
        return "too_large", *error.args
    except MemoryError:
        return ("memory",)


def _exit_if_orphaned(parent_pid: int) -> None:
    """Exit when the parent dies. SQLite releases the GIL, so this thread runs during any SQL function call."""
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_INTERVAL_SECONDS)
    os._exit(1)


def main(parent_pid: int, max_rows: int, result_bytes: int, memory_bytes: int, disk_bytes: int) -> None:
    threading.stack_size(1 << 18)
    threading.Thread(target=_exit_if_orphaned, args=[parent_pid], daemon=True).start()
    for limit, value in ((resource.RLIMIT_DATA, memory_bytes + _INTERPRETER_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # a lower hard limit is already set
            resource.setrlimit(limit, (value, value))
    database = Database(max_rows, result_bytes, memory_bytes, disk_bytes)
    with suppress(BrokenPipeError):
        _send("done", None)
        while size := int.from_bytes(sys.stdin.buffer.read(8)):
            request = marshal.loads(sys.stdin.buffer.read(size))
            response = _handle_request(database, *request)
            if request != ("close",):
                _send(*response)
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
