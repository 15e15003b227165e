"""The pool of worker processes that run SQL on SQLite."""

import asyncio
import marshal
import os
import shutil
import signal
import sqlite3
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from gym_host_bird_interact.databases.base import (
    DatabaseOutageError,
    DiskFullError,
    Limits,
    ReadOnlyError,
    Result,
    Row,
    SqlError,
)
from gym_host_bird_interact.databases.cpu_delay import DelayMonitor, read_cpu_delay
from gym_host_bird_interact.databases.time_accounting import track_wait

_WORKER_SCRIPT = Path(__file__).with_name("worker.py")
_IDLE_TIMEOUT_SECONDS = 30
_MIN_IDLE_PROCESSES = 2


def _get_free_bytes() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free


class WorkerProcess:
    """Handles one request at a time. The process is killed if a request is interrupted."""

    def __init__(self, process: asyncio.subprocess.Process, limits: Limits) -> None:
        assert process.stdin is not None and process.stdout is not None
        self.exceeded_memory = False
        """Whether the process has hit its memory limit. It may not have released that memory, so it is not reused."""
        self._process, self._input, self._output = process, process.stdin, process.stdout
        self._limits = limits
        self._killed = False

    @property
    def is_alive(self) -> bool:
        return not self._killed and self._process.returncode is None

    async def run_sql(self, *request: Any) -> Result:
        """Send a request that runs untrusted SQL, and enforce the timeout."""
        async with self._limits.enforce_timeout():
            with DelayMonitor(partial(read_cpu_delay, self._process.pid)):
                return await self.send_request(*request)

    async def send_request(self, *request: Any) -> Result:
        if self._killed:
            raise SqlError("The connection to the database was closed.")
        if not self.is_alive:
            raise DatabaseOutageError("a SQLite process was killed externally")
        self._send(request)
        return await self.read_response()

    def disconnect(self) -> None:
        """Tell the process to close its copy. This request has no response."""
        if self.is_alive:
            self._send(("close",))

    async def read_response(self) -> Result:
        rows: list[Row] = []
        size = 0
        while True:
            match await self._receive():
                case "rows", batch, size:
                    rows += batch
                case ("next",):
                    rows, size = [], 0
                case "done", columns:
                    return Result() if columns is None else Result(columns, rows, size)
                case "too_large", row_count, size:
                    self._limits.check_result_size(row_count, size)
                case "error", message, sqlite3.SQLITE_CANTOPEN:
                    raise DatabaseOutageError(f"SQLite error: {message}")
                case "error", _, sqlite3.SQLITE_FULL if _get_free_bytes() < self._limits.disk_bytes:
                    # With more free space, the SQL has reached `disk_bytes`, which gives the same error code.
                    advice = "set TMPDIR to a larger directory"
                    raise DiskFullError(f"{tempfile.gettempdir()} has no space for a database copy: {advice}.")
                case "error", message, code:
                    raise (ReadOnlyError if code == sqlite3.SQLITE_READONLY else SqlError)(message)
                case _:
                    self.exceeded_memory = True
                    raise self._limits.make_memory_error()

    def kill(self) -> None:
        if self.is_alive:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGKILL)  # asyncio's kill() may reap it and then log a warning
        self._killed = True

    async def wait(self) -> None:
        await self._process.communicate()
        self._input.close()

    def _send(self, request: tuple[Any, ...]) -> None:
        data = marshal.dumps(request)
        self._input.write(len(data).to_bytes(8) + data)

    async def _receive(self) -> Any:
        try:
            size = int.from_bytes(await self._output.readexactly(8))
            return marshal.loads(await self._output.readexactly(size))
        except asyncio.IncompleteReadError, ConnectionError:
            self._killed = True
            if -await self._process.wait() in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
                raise SqlError("The SQL crashed the database.") from None
            raise DatabaseOutageError("a SQLite process was killed externally") from None
        except BaseException:
            self.kill()
            raise


class ProcessPool:
    """Starts processes on demand, and keeps idle ones for `_IDLE_TIMEOUT_SECONDS`."""

    def __init__(self, limits: Limits, inherited_fd: int) -> None:
        """Each process keeps the file descriptor `inherited_fd` open until it exits."""
        self._limits = limits
        self._inherited_fd = inherited_fd
        self._all: set[WorkerProcess] = set()
        self._idle: dict[WorkerProcess, asyncio.TimerHandle] = {}
        self._exit_tasks: set[asyncio.Task[None]] = set()

    async def acquire(self) -> WorkerProcess:
        while self._idle:
            process, timer = self._idle.popitem()
            timer.cancel()
            if process.is_alive:
                return process
            self.terminate(process)
        with track_wait():
            return await self._start()

    def release(self, process: WorkerProcess) -> None:
        if process.is_alive and not process.exceeded_memory:
            self._idle[process] = asyncio.get_running_loop().call_later(_IDLE_TIMEOUT_SECONDS, self._expire, process)
        else:
            self.terminate(process)

    def terminate(self, process: WorkerProcess) -> None:
        process.kill()
        if process in self._all:
            self._all.remove(process)
            self._exit_tasks.add(exit_task := asyncio.create_task(process.wait()))
            exit_task.add_done_callback(self._exit_tasks.discard)

    async def close(self) -> None:
        while self._idle:
            self._idle.popitem()[1].cancel()
        for process in list(self._all):
            self.terminate(process)
        await asyncio.gather(*self._exit_tasks, return_exceptions=True)

    def _expire(self, process: WorkerProcess) -> None:
        if len(self._idle) > _MIN_IDLE_PROCESSES:
            del self._idle[process]
            self.terminate(process)

    async def _start(self) -> WorkerProcess:
        limits, pipe = self._limits, asyncio.subprocess.PIPE
        arguments = (os.getpid(), limits.rows, limits.result_bytes, limits.memory_bytes, limits.disk_bytes)
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", str(_WORKER_SCRIPT), *map(str, arguments)),
            stdin=pipe,
            stdout=pipe,
            pass_fds=[self._inherited_fd],
            start_new_session=True,
        )
        self._all.add(process := WorkerProcess(child, limits))
        try:
            await process.read_response()
        except BaseException as error:
            self.terminate(process)
            if isinstance(error, Exception):
                raise DatabaseOutageError("the process that runs SQLite did not start") from None
            raise
        return process
