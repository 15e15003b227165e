"""The database engine interface, with its limits, results and errors."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from gym_host import ConfigurationError
from gym_host_bird_interact.databases.time_accounting import enforce_active_timeout, report_sql_timeout
from gym_host_bird_interact.sql.tokens import Dialect

Row = tuple[Any, ...]

_MAX_ERROR_LENGTH = 2000


@dataclass(frozen=True)
class Limits:
    """Resource limits for one script."""

    timeout_seconds: float = 60
    rows: int = 200_000
    result_bytes: int = 64 << 20
    memory_bytes: int = 256 << 20
    temp_bytes: int = 256 << 20
    """The maximum size of PostgreSQL's temporary files. SQLite is configured to use memory instead."""
    disk_bytes: int = 1 << 30
    """The maximum growth of a database copy."""

    def enforce_timeout(self) -> AbstractAsyncContextManager[None]:
        return enforce_active_timeout(lambda seconds: seconds > self.timeout_seconds, self._make_timeout_error)

    def _make_timeout_error(self) -> SqlError:
        report_sql_timeout()
        return SqlTimeoutError(self.timeout_seconds)

    def make_memory_error(self) -> SqlError:
        return SqlError(f"The SQL needs more than {self.memory_bytes:,} bytes of memory.")

    def check_result_size(self, rows: int, size: int) -> None:
        """Raise `SqlError` if a result of `rows` rows and `size` bytes exceeds the limits."""
        if rows > self.rows:
            raise SqlError(f"The result has more than {self.rows:,} rows.")
        if size > self.result_bytes:
            raise SqlError(f"The result is larger than {self.result_bytes:,} bytes.")


@dataclass(frozen=True)
class Result:
    """The result of a script's last statement. `rows` is None if the statement has no result set."""

    columns: tuple[str, ...] = ()
    rows: list[Row] | None = None
    size: int = 0
    padded_columns: frozenset[int] = frozenset()
    """Indexes of fixed-width columns, whose trailing spaces are insignificant."""
    unsortable_columns: frozenset[int] = frozenset()
    """Indexes of columns whose type ORDER BY rejects, such as PostgreSQL's `json`."""
    derived: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """A cache of values that grading derives from the rows. It lives as long as the result."""


class SqlError(Exception):
    """An error caused by the SQL. The message is safe to show to the SQL's author."""

    def __init__(self, message: str) -> None:
        super().__init__(message[:_MAX_ERROR_LENGTH])


class SqlTimeoutError(SqlError):
    """The SQL exceeded its timeout."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"The SQL timed out after {seconds:g} seconds.")


class ReadOnlyError(SqlError):
    """The SQL requires privileges that a read-only snapshot does not grant."""


class DiskFullError(ConfigurationError):
    """The file system has no space for a copy, so no task can be graded reliably."""


class DatabaseOutageError(Exception):
    """The database failed for a reason unrelated to the SQL."""


def encode_sql(sql: str) -> bytes:
    """Encode `sql` as UTF-8. NUL characters are rejected because C libraries would truncate the text there."""
    if "\0" in sql:
        raise SqlError("The SQL contains a NUL character.")
    try:
        return sql.encode()
    except UnicodeEncodeError:
        raise SqlError("The SQL is not valid Unicode.") from None


class Snapshot(Protocol):
    """A read-only database. It holds no connection between reads."""

    async def read(self, statement: str, row_limit: int | None = None) -> Result:
        """Run one statement and return at most `row_limit` rows, or all rows if it is None."""

    def discard(self) -> None:
        """Remove the snapshot, in the background."""


class Copy(Protocol):
    """A private, writable database with one connection."""

    dialect: Dialect

    async def run(self, script: str, row_limit: int | None = None) -> Result:
        """Run and commit a script."""

    async def reset_session(self) -> None:
        """Discard temporary objects and session settings."""

    async def drop_shadowing_objects(self, routines: Sequence[str], keep_temporary: bool) -> None:
        """Drop objects that shadow stored tables and built-in functions.

        Routines named in `routines` may stay overloaded. Unless `keep_temporary` is true, all temporary objects are
        dropped.
        """

    async def list_objects(self) -> list[tuple[str, str]]:
        """Return (kind, description) for each stored object.

        The description of a `table` or `view` is a name usable in a FROM clause, and that of `code` is its body.
        Objects with arbitrary names, such as indexes, are described by their definition.
        """

    async def freeze(self) -> Snapshot:
        """Convert the copy to a snapshot, which takes ownership of its storage."""

    def discard(self) -> None:
        """Remove the copy, in the background. After `freeze` this does nothing."""


class Engine(Protocol):
    """A source of copies and snapshots of the benchmark's databases."""

    dialect: Dialect

    async def refresh_generation(self) -> int:
        """Recover from any outage and return the generation number. Snapshots of earlier generations are invalid."""

    async def open_original(self, database: str) -> Snapshot:
        """Return a snapshot of the unmodified database."""

    async def copy(self, database: str) -> Copy:
        """Return a new writable copy of the unmodified database."""
