"""Runs one script in a container, with bounded output and a timeout that counts only the sandbox's own time."""

import asyncio
import math
import time
from dataclasses import dataclass

from gym_host import waiting
from gym_host_sandbox.backend import KILLED_EXIT_CODE, Command, Container
from gym_host_sandbox.output import OutputBuffer

_SAMPLE_INTERVAL_FRACTION = 0.1
"""Of the time that a command has run, so that polling a long one costs little."""
_MIN_SAMPLE_INTERVAL = 0.05
_MAX_SAMPLE_INTERVAL = 0.5


@dataclass(frozen=True, slots=True)
class Request:
    script: bytes
    input: bytes
    timeout: float | None
    stdout_limit: int
    stderr_limit: int
    user: str | None = None
    is_file_operation: bool = False


@dataclass(frozen=True, slots=True)
class ProcessResult:
    exit_code: int
    stdout: bytes = b""
    stderr: bytes = b""
    timed_out: bool = False
    is_stdout_complete: bool = True
    is_stderr_complete: bool = True


async def execute_request(container: Container, request: Request) -> ProcessResult:
    stdout, stderr = OutputBuffer(request.stdout_limit), OutputBuffer(request.stderr_limit)
    command = Command(request.script, request.input, stdout, stderr, request.user, request.is_file_operation)
    task = asyncio.create_task(container.execute(command), eager_start=True)
    try:
        await _wait_for_exit(container, task, math.inf if request.timeout is None else request.timeout)
    finally:
        if task.cancel():
            await asyncio.wait([task])
    timed_out = task.cancelled()
    exit_code = KILLED_EXIT_CODE if timed_out else task.result()
    return ProcessResult(
        exit_code, stdout.content, stderr.content, timed_out, not stdout.dropped_bytes, not stderr.dropped_bytes
    )


async def _wait_for_exit(container: Container, task: asyncio.Task[int], timeout: float) -> None:
    """Return when `task` is done, or when the container has had `timeout` seconds of its own."""
    started_at = sampled_at = time.monotonic()
    remaining, previous_total, delay = timeout, None, 0.0
    while remaining > 0:
        interval = min((sampled_at - started_at) * _SAMPLE_INTERVAL_FRACTION, _MAX_SAMPLE_INTERVAL, remaining)
        interval = max(interval, _MIN_SAMPLE_INTERVAL)
        if delay > 0:
            with waiting():  # excludes the previous interval's delay from the turn's and the tool call's time limits
                await asyncio.wait([task], timeout=min(delay, interval))
        await asyncio.wait([task], timeout=sampled_at + interval - time.monotonic())
        if task.done():
            return
        # While the event loop is blocked nothing reads the command's output, so that time is not counted.
        lateness = time.monotonic() - sampled_at - interval
        total = await container.get_cpu_delay()
        elapsed = time.monotonic() - sampled_at
        delay = 0 if total is None or previous_total is None else min(total - previous_total, elapsed)
        remaining -= elapsed - max(delay, lateness)
        sampled_at, previous_total = sampled_at + elapsed, total
