"""Estimates the time that a container's processes lose to the machine's other processes."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from gym_host_sandbox.machine_load import compute_max_delay_fraction

_STATE, _CPU_TICKS, _THREAD_COUNT = 0, slice(11, 15), 17
"""Indices into the fields of /proc/PID/stat that follow the name. The ticks include those of reaped children."""


class CpuDelayMeter:
    """Samples `proc_directory`, the container's own /proc. `cpus` is the container's CPU limit, if it has one.

    An interval that ends with runnable threads is compared with the CPU time that they would have used on an idle
    machine. Threads that sleep lose nothing.
    """

    def __init__(self, proc_directory: Path, cpus: float | None = None) -> None:
        self._directory = proc_directory
        self._cpus = cpus
        self._previous_sample: tuple[float, float] | None = None
        self._delay = 0.0

    def measure(self) -> float | None:
        """Return the total delay in seconds since the first call, or `None` if the processes cannot be read."""
        try:
            cpu_seconds, runnable_count = self._read_usage()
            max_delay_fraction = compute_max_delay_fraction(runnable_count)
        except OSError:
            return None
        now = time.monotonic()
        if self._previous_sample is not None and runnable_count:
            elapsed, used = now - self._previous_sample[0], cpu_seconds - self._previous_sample[1]
            parallelism = min(runnable_count, os.process_cpu_count() or 1, self._cpus or runnable_count)
            # A process can hide CPU time by ignoring SIGCHLD, so it is charged at least its fair share.
            self._delay += max(0, min(elapsed - used / parallelism, elapsed * max_delay_fraction))
        self._previous_sample = now, cpu_seconds
        return self._delay

    def _read_usage(self) -> tuple[float, int]:
        """Return the CPU seconds of all processes, and the number of runnable threads."""
        ticks = runnable_count = 0
        for directory, fields in _iter_stat_fields(str(self._directory)):
            ticks += sum(map(int, fields[_CPU_TICKS]))
            if fields[_THREAD_COUNT] == b"1":
                runnable_count += fields[_STATE] == b"R"
                continue
            with contextlib.suppress(OSError):
                runnable_count += sum(thread[_STATE] == b"R" for _, thread in _iter_stat_fields(f"{directory}/task"))
        return ticks / os.sysconf("SC_CLK_TCK"), runnable_count


def count_threads(proc_directory: Path) -> int:
    return sum(int(fields[_THREAD_COUNT]) for _, fields in _iter_stat_fields(str(proc_directory)))


def _iter_stat_fields(directory: str) -> Iterator[tuple[str, list[bytes]]]:
    """Yield the directory and the fields of each task. Paths are strings, since `pathlib` would double the cost."""
    for name in filter(str.isdigit, os.listdir(directory)):  # noqa: PTH208
        with contextlib.suppress(OSError), open(f"{directory}/{name}/stat", "rb", buffering=0) as file:  # noqa: PTH123
            yield f"{directory}/{name}", file.read(4096).rpartition(b")")[2].split()
