"""Measurement of CPU delay: the time that a process spends runnable but not scheduled.

Linux reports it per process. On other platforms only the time for which the event loop was blocked is detected.
"""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from time import monotonic

from gym_host_bird_interact.databases.time_accounting import report_progress

POLL_INTERVAL_SECONDS = 0.1


def parse_cpu_delay(schedstat: str | None) -> float:
    """Return the run-queue wait time in seconds from the contents of `/proc/PID/schedstat`."""
    return int(schedstat.split()[1]) / 1e9 if schedstat else 0


async def read_cpu_delay(process: int | str) -> float:
    try:
        return parse_cpu_delay(Path(f"/proc/{process}/schedstat").read_text())
    except OSError:
        return 0


class DelayMonitor:
    """Reports CPU delay periodically while another process works. A short block costs only one timer."""

    def __init__(self, get_cpu_delay: Callable[[], Awaitable[float]]) -> None:
        """`get_cpu_delay` returns the cumulative CPU delay of the monitored process."""
        self._get_cpu_delay = get_cpu_delay
        self._task: asyncio.Task[None] | None = None

    def __enter__(self) -> None:
        self._reported_at = monotonic()
        self._timer = asyncio.get_running_loop().call_later(POLL_INTERVAL_SECONDS, self._start)

    def __exit__(self, *exception: object) -> None:
        self._timer.cancel()
        if self._task is not None:
            self._task.cancel()
        report_progress(max(0, monotonic() - self._reported_at - POLL_INTERVAL_SECONDS))

    def _start(self) -> None:
        self._task = asyncio.create_task(self._poll())

    async def _poll(self) -> None:
        previous_delays: tuple[float, float] | None = None
        while True:
            # Include the host's own delay, since the other process blocks while its output is not read.
            delays = await self._get_cpu_delay(), await read_cpu_delay("thread-self")
            now = monotonic()
            elapsed, self._reported_at = now - self._reported_at, now
            # The totals cover each process's lifetime, so they are only an upper bound for the first interval.
            if previous_delays is None:
                wait_seconds = min(max(delays), max(0, elapsed - POLL_INTERVAL_SECONDS / 2))
            else:
                wait_seconds = min(max(delays[0] - previous_delays[0], delays[1] - previous_delays[1]), 2 * elapsed)
            # A late poll means that the event loop was blocked.
            report_progress(max(0, wait_seconds, elapsed - 2 * POLL_INTERVAL_SECONDS))
            previous_delays = max(delays[0], previous_delays[0] if previous_delays else 0), delays[1]
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
