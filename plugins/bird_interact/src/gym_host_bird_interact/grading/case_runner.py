"""Execution of a task's test code in subprocesses, which are killed on timeout.

The code comes from the operator's files and is trusted. The subprocesses are not a sandbox.
"""

import asyncio
import os
import pickle
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from gym_host_bird_interact.databases.base import Row
from gym_host_bird_interact.databases.cpu_delay import DelayMonitor, read_cpu_delay
from gym_host_bird_interact.databases.time_accounting import enforce_active_timeout, track_wait
from gym_host_bird_interact.grading.case_calls import CaseCallHandler

Outcome = Literal["passed", "failed", "missing", "broken"]
"""`missing`: the source defines no `test_case`. `broken`: it fails to load, or imports a missing module."""

_WORKER_SCRIPT = Path(__file__).with_name("case_process.py")
_MAX_IDLE_PROCESSES = 4


class ProcessDiedError(OSError):
    def __init__(self) -> None:
        super().__init__("the process that runs test code died")


class CaseRunner:
    """Starts processes on demand, and keeps up to `_MAX_IDLE_PROCESSES` for reuse."""

    def __init__(self, seconds: float) -> None:
        self._timeout = seconds
        self._idle: list[asyncio.subprocess.Process] = []

    async def run(self, source: str, submitted_rows: list[Row] | None, handler: CaseCallHandler) -> Outcome:
        with track_wait():
            process = await self._acquire_process()
        arguments = ([handler.submission], list(handler.gold_scripts), handler.gold_state.database)
        is_reusable = False
        try:
            async with enforce_active_timeout(lambda seconds: seconds > self._timeout, TimeoutError):
                request = await _exchange(process, (source, arguments, submitted_rows, self._timeout))
                while isinstance(request, tuple):
                    request = await _exchange(process, await handler.handle_call(*request))
            is_reusable = len(self._idle) < _MAX_IDLE_PROCESSES
        except TimeoutError:
            return "failed"
        except RecursionError:  # a value is nested too deeply to pickle
            return "failed"
        except asyncio.IncompleteReadError, ConnectionError:
            raise ProcessDiedError from None
        finally:
            if is_reusable:
                self._idle.append(process)
            else:
                await _kill_process(process)
        outcome: Outcome = request
        return outcome

    async def close(self) -> None:
        while self._idle:
            await _kill_process(self._idle.pop())

    async def _acquire_process(self) -> asyncio.subprocess.Process:
        while self._idle:
            if (process := self._idle.pop()).returncode is None:
                return process
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-I", _WORKER_SCRIPT, str(os.getpid()), stdin=pipe, stdout=pipe, start_new_session=True
        )
        try:
            await _receive(process)
        except BaseException as error:
            await _kill_process(process)
            if isinstance(error, asyncio.IncompleteReadError):  # a host error, which must not fail the submission
                raise OSError("the process that runs test code did not start") from None
            raise
        return process


async def _exchange(process: asyncio.subprocess.Process, message: object) -> Any:
    assert process.stdin is not None
    process.stdin.write(pickle.dumps(message))
    with DelayMonitor(partial(read_cpu_delay, process.pid)):
        await process.stdin.drain()
        return await _receive(process)


async def _receive(process: asyncio.subprocess.Process) -> Any:
    assert process.stdout is not None
    size = int.from_bytes(await process.stdout.readexactly(8))
    return pickle.loads(await process.stdout.readexactly(size))


async def _kill_process(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.communicate()
