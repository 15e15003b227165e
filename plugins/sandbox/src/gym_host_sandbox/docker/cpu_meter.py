"""Estimates how long a container has waited for CPUs that other processes held.

The engine may be remote, so PID 1 takes the samples. While threads are runnable, the container is entitled to one core
for each, up to its limit. The delay is the time by which its CPU usage falls short of that. An agent that is root
can forge the samples, so the load of this machine bounds the delay on a local engine.
"""

import contextlib
import math
import time
from collections.abc import Iterator

from gym_host_sandbox.docker.init_process import InitProcess
from gym_host_sandbox.machine_load import compute_max_delay_fraction

_MAX_COUNTED_THREADS = 64
_MAX_START_DELAY = 120
_MIN_BALANCE = -1.0


class CpuMeter:
    def __init__(self, init: InitProcess, cpus: float | None, is_local: bool) -> None:
        self._init = init
        self._is_local = is_local
        self._cores = cpus or _MAX_COUNTED_THREADS
        self._delay = 0.0
        self._balance = 0.0
        """Usage that fell between samples. It offsets later delay, so that sampling errors cancel out."""
        self._sample_time = time.monotonic()
        self._usage: float | None = None
        self._command_count = 0
        self._start_times: list[float] = []

    @contextlib.contextmanager
    def track_command(self) -> Iterator[None]:
        if not self._command_count:
            self._sample_time, self._usage, self._balance = time.monotonic(), None, 0.0
        self._command_count += 1
        try:
            yield
        finally:
            self._command_count -= 1

    @contextlib.contextmanager
    def track_start(self) -> Iterator[None]:
        """Count the time in which the engine starts a command as delay."""
        self._start_times.append(start_time := time.monotonic())
        try:
            yield
        finally:
            self._add_start_delay()
            self._start_times.remove(start_time)

    async def measure(self) -> float | None:
        """Return the total delay in seconds, or `None` if the container cannot read its CPU usage."""
        reply = await self._init.request(f"sample_cpu {math.ceil(self._cores)}")
        try:
            count, nanoseconds, mask = (reply or "").split()
            runnable_count, usage, core_count = int(count), int(nanoseconds) / 1e9, int(mask, 16).bit_count()
        except ValueError, OverflowError:
            return None
        self._cores = min(self._cores, max(core_count, 1))
        self._add_start_delay()
        now = time.monotonic()
        used_seconds = 0 if self._usage is None else max(usage - self._usage, 0)
        self._balance += (now - self._sample_time) * (runnable_count > 0)
        self._balance -= used_seconds / min(max(runnable_count, 1), self._cores)
        max_delay = (now - self._sample_time) * (compute_max_delay_fraction(0) if self._is_local else 1)
        self._delay += min(max(self._balance, 0), max_delay)
        self._sample_time, self._usage, self._balance = now, usage, min(max(self._balance, _MIN_BALANCE), 0)
        return self._delay

    def _add_start_delay(self) -> None:
        if self._start_times:
            end_time = min(time.monotonic(), self._start_times[-1] + _MAX_START_DELAY)
            self._delay += max(end_time - self._sample_time, 0)
            self._sample_time = max(end_time, self._sample_time)
