"""Snapshots and copies of SQLite files. SQL from an agent or a task never runs in the host process.

A snapshot is a file that any pooled process may read. A copy is a file with a dedicated process.
"""

import sqlite3
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

from gym_host import ConfigurationError
from gym_host_bird_interact.databases.base import (
    Copy,
    DatabaseOutageError,
    Limits,
    Result,
    Snapshot,
    SqlError,
    encode_sql,
)
from gym_host_bird_interact.databases.slots import create_reader_slots
from gym_host_bird_interact.databases.sqlite.processes import ProcessPool, WorkerProcess
from gym_host_bird_interact.databases.sqlite.temporary_directory import create_temporary_directory
from gym_host_bird_interact.sql.statements import get_first_keyword, split_statements
from gym_host_bird_interact.sql.tokens import Dialect

_MAX_READERS = 32
_TRANSACTION_KEYWORDS = frozenset({"begin", "commit", "end", "rollback"})
_OBJECTS = """
    WITH stored AS (
        SELECT type, name, sql, '"' || replace(lower(tbl_name), '"', '""') || '"' AS owner FROM main.sqlite_master
    ),
    tables AS (SELECT * FROM stored WHERE type = 'table' AND name NOT LIKE 'sqlite~_%' ESCAPE '~')
    SELECT type, owner FROM stored WHERE type <> 'index' AND name NOT LIKE 'sqlite~_%' ESCAPE '~'
    UNION ALL SELECT 'column', json_array(owner, lower(c.name), lower(c.type), c."notnull", c.dflt_value, c.pk)
              FROM tables, pragma_table_xinfo(tables.name) AS c
    UNION ALL SELECT 'index', json_array(owner, i."unique", i.partial,
                     (SELECT json_group_array(lower(name)) FROM pragma_index_info(i.name)))
              FROM tables, pragma_index_list(tables.name) AS i
    UNION ALL SELECT 'constraint', json_array(owner, lower(k."from"), lower(k."table"), k.on_delete)
              FROM tables, pragma_foreign_key_list(tables.name) AS k
    UNION ALL SELECT 'code', sql FROM stored WHERE type = 'trigger'
    UNION ALL SELECT 'code', substr(sql, instr(lower(sql), 'check')) FROM tables WHERE sql LIKE '%check%(%'
"""
_TEMPORARY = """
    SELECT type, '"' || replace(name, '"', '""') || '"', lower(name) IN (SELECT lower(name) FROM main.sqlite_master)
    FROM temp.sqlite_master WHERE type <> 'index' AND name NOT LIKE 'sqlite~_%' ESCAPE '~'
"""


@asynccontextmanager
async def open_sqlite(files: Mapping[str, Path], limits: Limits) -> AsyncIterator[SqliteEngine]:
    """Open an engine for `files`. A `.sql` file is run first to build its database."""
    async with create_temporary_directory() as (directory, descriptor):
        pool = ProcessPool(limits, descriptor)
        try:
            yield SqliteEngine(files, directory, pool)
        finally:
            await pool.close()


class SqliteEngine:
    dialect: Dialect = "SQLite"

    def __init__(self, files: Mapping[str, Path], directory: Path, pool: ProcessPool) -> None:
        self._pool = pool
        self._slots = create_reader_slots(_MAX_READERS)
        self._new_paths = (directory / f"{number}.sqlite" for number in count())
        self._uris = {
            name: _validate_database(_build_database(path, next(self._new_paths)) if path.suffix == ".sql" else path)
            for name, path in files.items()
        }

    async def refresh_generation(self) -> int:
        """Return a constant, since there is no server that could restart."""
        return 0

    async def open_original(self, database: str) -> Snapshot:
        """Return a snapshot that reads the dataset's file directly."""
        return _Snapshot(self, self._uris[database])

    async def copy(self, database: str) -> Copy:
        """Return a writable copy of the dataset's file."""
        process, path = await self._pool.acquire(), next(self._new_paths)
        copy = _Copy(self, self._pool, process, path)
        try:
            await process.send_request("copy", self._uris[database], path.as_uri())
        except BaseException as error:
            copy.discard()
            if isinstance(error, SqlError):
                raise DatabaseOutageError(f"Cannot copy the database {database}: {error}") from error
            raise
        return copy

    async def read(self, uri: str, statement: str, row_limit: int | None) -> Result:
        encode_sql(statement)
        return await self._slots.run(partial(self._read, uri, statement, row_limit))

    async def _read(self, uri: str, statement: str, row_limit: int | None) -> Result:
        async with self._slots.hold():
            process = await self._pool.acquire()
            try:
                return await process.run_sql("read", uri, statement, row_limit)
            finally:
                self._pool.release(process)


def _make_read_only_uri(path: Path) -> str:
    """Return a URI that opens `path` without locking it or creating journal files."""
    return f"{path.resolve().as_uri()}?mode=ro&immutable=1"


def _validate_database(path: Path) -> str:
    try:
        with closing(sqlite3.connect(uri := _make_read_only_uri(path), uri=True)) as connection:
            connection.execute("SELECT count(*) FROM sqlite_master").fetchall()
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise ConfigurationError(f"{path} is not a SQLite database ({error}): download it again.") from None
    return uri


def _build_database(script: Path, path: Path) -> Path:
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
        connection.executescript(script.read_text(encoding="utf-8"))
        path.write_bytes(connection.serialize())
    return path


def _remove_database(path: Path) -> None:
    for name in (path.name, f"{path.name}-journal"):
        with suppress(OSError):
            path.with_name(name).unlink()


@dataclass(frozen=True)
class _Snapshot:
    engine: SqliteEngine
    uri: str
    owned_file: Path | None = None

    async def read(self, statement: str, row_limit: int | None = None) -> Result:
        return await self.engine.read(self.uri, statement, row_limit)

    def discard(self) -> None:
        if self.owned_file is not None:
            _remove_database(self.owned_file)


class _Copy:
    dialect: Dialect = "SQLite"

    def __init__(self, engine: SqliteEngine, pool: ProcessPool, process: WorkerProcess, path: Path) -> None:
        self._engine = engine
        self._pool = pool
        self._process = process
        self._path = path
        self._is_frozen = False

    async def run(self, script: str, row_limit: int | None = None) -> Result:
        encode_sql(script)
        statements = split_statements(script, "SQLite")
        begin = not any(get_first_keyword(statement, "SQLite") in _TRANSACTION_KEYWORDS for statement in statements)
        return await self._process.run_sql("run", statements, row_limit, begin)

    async def reset_session(self) -> None:
        await self._drop_temporary(only_shadows=False)

    async def drop_shadowing_objects(self, routines: Sequence[str], keep_temporary: bool) -> None:
        await self._drop_temporary(only_shadows=keep_temporary)

    async def list_objects(self) -> list[tuple[str, str]]:
        return [(kind, name) for kind, name in (await self.run(_OBJECTS)).rows or []]

    async def freeze(self) -> Snapshot:
        self._is_frozen = True
        self._process.disconnect()
        self._pool.release(self._process)
        return _Snapshot(self._engine, _make_read_only_uri(self._path), self._path)

    def discard(self) -> None:
        if not self._is_frozen:
            self._process.disconnect()
            self._pool.release(self._process)
            _remove_database(self._path)

    async def _drop_temporary(self, *, only_shadows: bool) -> None:
        for kind, name, shadows in (await self.run(_TEMPORARY)).rows or []:
            if shadows or not only_shadows:
                await self.run(f"DROP {kind} IF EXISTS temp.{name}")
