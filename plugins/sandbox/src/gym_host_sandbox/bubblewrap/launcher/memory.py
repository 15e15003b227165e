"""Limits the memory that a container's processes use together, by measuring it and killing the largest."""

import contextlib
import os
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from . import linux
from .cgroups import Cgroup

_MAX_GROWTH_PER_SECOND = 4 << 30
_MIN_CHECK_INTERVAL = 0.02
_MAX_CHECK_INTERVAL = 1
_MAX_DUTY_CYCLE = 0.05
_RESIDENT_SIZES = re.compile(rb"^Rss(?:Anon|Shmem):\s+(\d+)", re.MULTILINE)
_PROPORTIONAL_SIZES = re.compile(rb"^Pss_(?:Anon|Shmem):\s+(\d+)", re.MULTILINE)
_BLOCK_BYTES = 512

Usage = tuple[int, int]
"""The bytes of private and of shared memory."""


@dataclass(frozen=True, slots=True)
class Budget:
    memory: int
    disk: int
    cpus: float | None
    stores: list[str]
    """Each tmpfs that has files of the container."""


class MemoryMonitor:
    def __init__(self, budget: Budget, cgroup: Cgroup) -> None:
        self._budget = budget
        self._cgroup = cgroup
        self._proc_directory: Path | None = None
        self._segment_table: BinaryIO | None = None
        self._next_check_at = time.monotonic() + self._get_interval(0)

    def watch(self, init_pid: int) -> None:
        self._proc_directory = Path(f"/proc/{init_pid}/root/proc")
        if not self._cgroup.has_memory_controller:
            with contextlib.suppress(OSError):  # the kernel has no System V IPC
                self._segment_table = _open_segment_table(init_pid)

    def close(self) -> None:
        if self._segment_table is not None:
            self._segment_table.close()
        self._proc_directory = self._segment_table = None

    def enforce_limit(self) -> float:
        """Check the usage if that is due. Return the seconds until the next check."""
        if time.monotonic() >= self._next_check_at:
            usage, cpu_start = 0, time.thread_time()
            with contextlib.suppress(OSError):  # the container is starting or has exited
                usage = self._reduce_usage()
            pause = min((time.thread_time() - cpu_start) / _MAX_DUTY_CYCLE, _MAX_CHECK_INTERVAL)
            self._next_check_at = time.monotonic() + max(self._get_interval(usage), pause)
        return max(0, self._next_check_at - time.monotonic())

    def _get_interval(self, usage: int) -> float:
        """Return the least time in which the container could reach its limit."""
        seconds = (self._budget.memory - usage) / _MAX_GROWTH_PER_SECOND
        return min(max(seconds, _MIN_CHECK_INTERVAL), _MAX_CHECK_INTERVAL)

    def _reduce_usage(self) -> int:
        """Return the usage before any process was killed. The cheaper measurements are upper bounds."""
        if counted := self._cgroup.read_memory():
            usage, object_bytes = self._sum_usage([counted]), 0
        else:
            processes = self._read_processes("status", _RESIDENT_SIZES)
            object_bytes = _measure_memfds(processes) + self._measure_segments()
            usage = self._sum_usage([*processes.values()], object_bytes)
        if usage <= self._budget.memory:
            return usage
        processes = self._read_processes("smaps_rollup", _PROPORTIONAL_SIZES)
        # A cgroup also counts shared memory that no process maps. Its count of private memory includes that of a
        # process that is already exiting, so it would kill a second one.
        usage = self._sum_usage([*processes.values()], object_bytes)
        if counted and usage <= self._budget.memory:
            usage = self._sum_usage([(sum(private for private, _ in processes.values()), counted[1])])
        excess = usage - self._budget.memory
        # PID 1 is last. Killing it frees the System V segments, which outlive their processes.
        for directory, sizes in sorted(processes.items(), key=lambda item: (item[0].name == "1", -sum(item[1]))):
            if excess > 0:
                with contextlib.suppress(OSError):
                    linux.kill_process(str(directory))
                excess -= sum(sizes)
        return usage

    def _sum_usage(self, usages: list[Usage], object_bytes: int = 0) -> int:
        """Files are shared memory too, but count towards `disk`. `object_bytes` may overlap the mappings."""
        stores = map(os.statvfs, self._budget.stores)
        file_bytes = sum((store.f_blocks - store.f_bfree) * store.f_frsize for store in stores)
        shared_bytes = max(object_bytes, sum(shared for _, shared in usages) - file_bytes)
        return sum(private for private, _ in usages) + shared_bytes

    def _measure_segments(self) -> int:
        """Return the resident bytes of the container's System V shared memory."""
        if self._segment_table is None:
            return 0
        self._segment_table.seek(0)
        header, *rows = map(bytes.split, self._segment_table.read().splitlines())
        return sum(int(row[header.index(b"rss")]) for row in rows)

    def _read_processes(self, file_name: str, pattern: re.Pattern[bytes]) -> dict[Path, Usage]:
        # Until bubblewrap has changed the root, this path leads to the launcher's /proc, with every sandbox in it.
        if self._proc_directory is None or self._proc_directory.stat().st_dev == Path("/proc").stat().st_dev:
            return {}
        processes = {}
        for directory in self._proc_directory.glob("[0-9]*"):
            with contextlib.suppress(OSError, ValueError):
                private, shared = pattern.findall((directory / file_name).read_bytes())
                processes[directory] = int(private) << 10, int(shared) << 10
        return processes


def _measure_memfds(process_directories: Iterable[Path]) -> int:
    """Return the bytes of the memfds that the processes have open, whether or not they are mapped."""
    sizes = {}
    for directory in process_directories:
        for path in directory.glob("fd/*"):
            with contextlib.suppress(OSError):
                if str(path.readlink()).startswith("/memfd:"):
                    info = path.stat()
                    sizes[info.st_ino] = info.st_blocks * _BLOCK_BYTES
    return sum(sizes.values())


def _open_segment_table(pid: int) -> BinaryIO:
    """Open the table of the System V segments of `pid`. It lists those of the IPC namespace in which it was opened."""
    with Path(f"/proc/{pid}/ns/ipc").open("rb") as namespace:
        os.setns(namespace, os.CLONE_NEWIPC)
    try:
        return Path("/proc/sysvipc/shm").open("rb", buffering=0)
    finally:
        os.unshare(os.CLONE_NEWIPC)  # staying would keep the segments, and an ordinary user's thread cannot return
