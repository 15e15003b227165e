"""An unprivileged connection that uses libpq directly, to enforce time, row and byte limits while results arrive."""

import asyncio
import fcntl
import sys
import termios
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import psycopg
from psycopg.pq import DiagnosticField, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from gym_host_bird_interact.databases.base import (
    Limits,
    ReadOnlyError,
    Result,
    Row,
    SqlError,
    encode_sql,
)
from gym_host_bird_interact.databases.cpu_delay import DelayMonitor
from gym_host_bird_interact.databases.postgres.usage import UsageMonitor
from gym_host_bird_interact.databases.postgres.values import RowReader

_PERMISSION_SQLSTATES = (b"25006", b"42501")
_RESET_COMMANDS = (b"ROLLBACK", b"DISCARD ALL")
_COPY_STATUSES = (ExecStatus.COPY_IN, ExecStatus.COPY_OUT, ExecStatus.COPY_BOTH)
_CELLS_PER_YIELD = 1000
# Skipping this many rows takes about as long as opening a new connection.
_MAX_SKIPPED_ROWS = 10_000


class ConnectionLostError(SqlError):
    """The server closed the connection. The caller must determine whether the SQL caused it."""

    def __init__(self) -> None:
        super().__init__("The connection to the database was closed.")


class BoundedConnection:
    """Runs untrusted SQL on one connection."""

    def __init__(self, connection: psycopg.AsyncConnection[Any], limits: Limits, monitor: UsageMonitor) -> None:
        self.pid = connection.pgconn.backend_pid
        self.is_synchronized = True
        """False after an interrupted exchange. The backend may still be running, and must be terminated."""
        self._connection = connection  # keep a reference: it closes when garbage-collected
        self._libpq = connection.pgconn
        self._socket = connection.pgconn.socket
        self._limits = limits
        self._monitor = monitor
        self._limit_error: SqlError | None = None
        self._wakeup = asyncio.Event()
        self._received_bytes = 0

    @property
    def is_healthy(self) -> bool:
        """Whether the connection is reusable. A server sends data on an idle connection only before closing it."""
        return self.is_synchronized and not self._count_unread_bytes()

    async def read(self, statement: str, row_limit: int | None) -> Result:
        """Run one statement read-only, roll back and reset the session, all in one round trip.

        The extended protocol rejects multiple statements, so the SQL cannot escape its transaction.
        """
        encoded = encode_sql(statement)
        async with self._exchange():
            self._libpq.enter_pipeline_mode()
            await self._send_batch(b"BEGIN READ ONLY", encoded, *_RESET_COMMANDS)
            await self._expect(ExecStatus.COMMAND_OK, None)
            outcome = await self._collect_results(row_limit, may_stop_early=True)
            if isinstance(outcome, _PartialResult):
                return outcome
            if isinstance(outcome, SqlError):  # the server has skipped the rest of the batch
                await self._expect(
                    *(ExecStatus.PIPELINE_ABORTED, None) * len(_RESET_COMMANDS), ExecStatus.PIPELINE_SYNC
                )
                await self._send_batch(*_RESET_COMMANDS)
            await self._expect(*(ExecStatus.COMMAND_OK, None) * len(_RESET_COMMANDS), ExecStatus.PIPELINE_SYNC)
            self._libpq.exit_pipeline_mode()
            self.is_synchronized = True
        if isinstance(outcome, SqlError):
            raise outcome
        return outcome

    async def run(self, script: str, row_limit: int | None = None, *, transaction: bool = True) -> Result:
        """Run a script in a transaction and commit it, as psycopg2 would."""
        encoded = encode_sql(script)
        async with self._exchange():
            if transaction:
                await self._run_query(b"BEGIN")
            outcome = await self._run_query(encoded, row_limit)
            if self._libpq.transaction_status != TransactionStatus.IDLE:
                end_outcome = await self._run_query(b"ROLLBACK" if isinstance(outcome, SqlError) else b"COMMIT")
                outcome = end_outcome if isinstance(end_outcome, SqlError) else outcome
            self.is_synchronized = True
        if isinstance(outcome, SqlError):
            raise outcome
        return outcome

    def close(self) -> None:
        self.is_synchronized = False
        self._libpq.finish()

    @asynccontextmanager
    async def _exchange(self) -> AsyncIterator[None]:
        if not self.is_synchronized:
            raise ConnectionLostError
        self.is_synchronized = False
        self._received_bytes = 0
        self._limit_error = None
        try:
            async with self._limits.enforce_timeout():
                with DelayMonitor(self._check_usage):
                    yield
        except psycopg.OperationalError:
            raise ConnectionLostError from None

    async def _check_usage(self) -> float:
        """Abort SQL that exceeds the memory or temporary file limit, whatever its settings. Return its CPU delay."""
        usage = await self._monitor.get_usage(self.pid)
        if usage.memory_bytes > self._limits.memory_bytes:
            self._limit_error = self._limits.make_memory_error()
        elif usage.temp_bytes > self._limits.temp_bytes:
            self._limit_error = SqlError(
                f"The SQL needs more than {self._limits.temp_bytes:,} bytes of temporary files."
            )
        if self._limit_error is not None:
            self._wakeup.set()
        return usage.cpu_delay

    async def _send_batch(self, *commands: bytes) -> None:
        for command in commands:
            self._libpq.send_query_params(command, None)
        self._libpq.pipeline_sync()
        await self._flush()

    async def _run_query(self, script: bytes, row_limit: int | None = None) -> Result | SqlError:
        self._libpq.send_query(script)
        await self._flush()
        return await self._collect_results(row_limit, may_stop_early=False)

    async def _collect_results(self, row_limit: int | None, *, may_stop_early: bool) -> Result | SqlError:
        """Receive the results of one command in single-row mode, and return the last result."""
        self._libpq.set_single_row_mode()
        outcome: Result | SqlError = Result()
        reader: RowReader | None = None
        rows: list[Row] = []
        row_count = size = cell_count = 0
        while (result := await self._receive_result()) is not None:
            status = result.status
            if status == ExecStatus.SINGLE_TUPLE:
                reader = reader or RowReader(result)
                row_count += 1
                if row_limit is None or len(rows) < row_limit:
                    cells = [result.get_value(0, index) for index in range(result.nfields)]
                    size += sum(len(cell) if cell else 1 for cell in cells)
                    self._limits.check_result_size(row_count, size)
                    rows.append(reader.convert(cells))
                elif may_stop_early and self._has_skipped_enough(row_count - row_limit):
                    return _PartialResult(reader.columns, rows, size)
                if (cell_count := cell_count + result.nfields + 1) > _CELLS_PER_YIELD:
                    cell_count = 0
                    await asyncio.sleep(0)
            elif status in _COPY_STATUSES:
                raise SqlError("COPY to or from the client is not available.")
            else:
                outcome = self._build_outcome(result, reader, rows, size)
                reader, rows = None, []
        return outcome

    def _has_skipped_enough(self, rows: int) -> bool:
        return rows > _MAX_SKIPPED_ROWS or self._received_bytes > self._limits.result_bytes // 2

    def _build_outcome(
        self, result: PGresult, reader: RowReader | None, rows: list[Row], size: int
    ) -> Result | SqlError:
        if result.status == ExecStatus.TUPLES_OK:
            reader = reader or RowReader(result)
            return Result(reader.columns, rows, size, reader.padded_columns, reader.unsortable_columns)
        if result.status != ExecStatus.FATAL_ERROR:
            return Result()
        if result.error_field(DiagnosticField.SEVERITY_NONLOCALIZED) != b"ERROR":
            raise ConnectionLostError
        message = result.error_message.decode(errors="replace").removeprefix("ERROR:").strip()
        is_permission_error = result.error_field(DiagnosticField.SQLSTATE) in _PERMISSION_SQLSTATES
        return ReadOnlyError(message) if is_permission_error else SqlError(message)

    async def _expect(self, *statuses: ExecStatus | None) -> None:
        for status in statuses:
            result = await self._receive_result()
            if (None if result is None else result.status) != status:
                raise ConnectionLostError

    async def _receive_result(self) -> PGresult | None:
        while self._libpq.is_busy():
            await self._wait_for_socket(writing=False)
            # libpq buffers a whole row of any size, so check the limit on incoming bytes.
            self._received_bytes += self._count_unread_bytes()
            self._limits.check_result_size(0, self._received_bytes)
            self._libpq.consume_input()
        return self._libpq.get_result()

    async def _flush(self) -> None:
        while self._libpq.flush():
            await self._wait_for_socket(writing=True)

    async def _wait_for_socket(self, *, writing: bool) -> None:
        loop = asyncio.get_running_loop()
        if self._limit_error is None:
            self._wakeup.clear()
            (loop.add_writer if writing else loop.add_reader)(self._socket, self._wakeup.set)
            try:
                await self._wakeup.wait()
            finally:
                (loop.remove_writer if writing else loop.remove_reader)(self._socket)
        if self._limit_error is not None:
            raise self._limit_error

    def _count_unread_bytes(self) -> int:
        return int.from_bytes(fcntl.ioctl(self._socket, termios.FIONREAD, bytes(4)), sys.byteorder)


class _PartialResult(Result):
    """The first `row_limit` rows of a result whose remaining rows were not read."""
