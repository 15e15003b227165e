"""A cgroup for each container, where the host has one to give: an equal share of the CPU, and a hard memory limit.

Paths are strings, since `pathlib` would slow every start.
"""

# ruff: noqa: PTH102, PTH106, PTH110, PTH123, PTH208

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

from .constants import CGROUP_DIRECTORY

_PREFIX = "gym-host-"
_OWN_PREFIX = f"{_PREFIX}{os.urandom(6).hex()}-"
_STALE_SECONDS = 60
_CPU_PERIOD = 100_000
_MIN_CPU_QUOTA = 1000
_ids = itertools.count(1)


class Cgroup:
    """The base class is the absence of a memory cgroup. `directories` maps each hierarchy to the new cgroup."""

    def __init__(self, directories: dict[str, str]) -> None:
        self._directories = directories
        self._initial_kill_count = 0 if self.has_memory_controller else _read_counters("/proc/vmstat")["oom_kill"]

    @property
    def has_memory_controller(self) -> bool:
        return False

    def limit_memory(self, limit: int) -> None:
        pass

    def limit_cpu(self, quota: int) -> None:
        _write_value(f"{self._directories['cpu']}/cpu.cfs_quota_us", quota)

    @contextlib.contextmanager
    def capture_children(self) -> Iterator[None]:
        """Move this thread into the v1 cgroups for the block. Moving another process takes milliseconds."""
        with contextlib.ExitStack() as stack:
            for name, directory in self._directories.items():
                if name != "unified":
                    _write_value(f"{directory}/tasks", 0)
                    stack.callback(_write_value, f"{directory}/../tasks", 0)
            yield

    def add_process(self, pid: int) -> None:
        pass

    def read_memory(self) -> tuple[int, int] | None:
        """Return the bytes of private and of shared memory, or `None` if they are not counted."""
        return None

    def was_killed_by_machine(self) -> bool:
        """Without a cgroup the victim is unknown, so any OOM kill counts."""
        return _read_counters("/proc/vmstat")["oom_kill"] > self._initial_kill_count

    def remove(self) -> None:
        for directory in self._directories.values():
            _remove_cgroup(directory)


class CgroupV1(Cgroup):
    @property
    def has_memory_controller(self) -> bool:
        return True

    def limit_memory(self, limit: int) -> None:
        _write_value(self._get_path("limit_in_bytes"), limit)
        with contextlib.suppress(OSError):  # absent without swap accounting
            _write_value(self._get_path("memsw.limit_in_bytes"), limit)
        self._limit = limit

    def read_memory(self) -> tuple[int, int]:
        counters = _read_counters(self._get_path("stat"))
        return counters["rss"], counters["shmem"]

    def was_killed_by_machine(self) -> bool:
        if not _read_counters(self._get_path("oom_control"))["oom_kill"]:
            return False
        return int(Path(self._get_path("max_usage_in_bytes")).read_bytes()) < 0.9 * self._limit

    def _get_path(self, name: str) -> str:
        return f"{self._directories['memory']}/memory.{name}"


class CgroupV2(Cgroup):
    @property
    def has_memory_controller(self) -> bool:
        return True

    def limit_memory(self, limit: int) -> None:
        _write_value(self._get_path("memory.max"), limit)
        with contextlib.suppress(OSError):  # absent without swap accounting
            _write_value(self._get_path("memory.swap.max"), 0)

    def limit_cpu(self, quota: int) -> None:
        _write_value(self._get_path("cpu.max"), f"{quota} {_CPU_PERIOD}")

    def add_process(self, pid: int) -> None:
        _write_value(self._get_path("cgroup.procs"), pid)

    def read_memory(self) -> tuple[int, int]:
        counters = _read_counters(self._get_path("memory.stat"))
        return counters["anon"], counters["shmem"]

    def was_killed_by_machine(self) -> bool:
        events = _read_counters(self._get_path("memory.events"))
        return events["oom_kill"] > 0 and not events["oom"]

    def _get_path(self, name: str) -> str:
        return f"{self._directories['unified']}/{name}"


def create_cgroup(memory_limit: int, cpus: float | None) -> Cgroup:
    name, directories = f"{_OWN_PREFIX}{next(_ids)}", {}
    for hierarchy in _list_hierarchies():
        with contextlib.suppress(OSError):
            os.mkdir(directory := f"{CGROUP_DIRECTORY}/{hierarchy}/{name}")
            directories[hierarchy] = directory
    cgroup = (CgroupV2 if "unified" in directories else CgroupV1 if "memory" in directories else Cgroup)(directories)
    cgroup.limit_memory(memory_limit)
    if cpus is not None:
        try:
            cgroup.limit_cpu(max(round(cpus * _CPU_PERIOD), _MIN_CPU_QUOTA))
        except KeyError, OSError:
            cgroup.remove()
            raise OSError(f"cpus={cpus:g} needs a cgroup with the cpu controller that this user can write to") from None
    return cgroup


def remove_own_cgroups() -> bool:
    """Return whether all are gone. One that still has a process cannot be removed."""
    return all([_remove_cgroup(directory) for directory in _iter_cgroups(_OWN_PREFIX)])  # noqa: C419


def remove_stale_cgroups() -> None:
    """Remove the empty cgroups of launchers that were killed."""
    for directory in _iter_cgroups(_PREFIX):
        with contextlib.suppress(OSError):
            if time.time() - Path(directory).stat().st_mtime > _STALE_SECONDS:
                os.rmdir(directory)


@functools.cache
def _list_hierarchies() -> list[str]:
    return os.listdir(CGROUP_DIRECTORY) if os.path.exists(CGROUP_DIRECTORY) else []


def _iter_cgroups(prefix: str) -> Iterator[str]:
    for hierarchy in _list_hierarchies():
        directory = f"{CGROUP_DIRECTORY}/{hierarchy}"
        yield from (f"{directory}/{name}" for name in os.listdir(directory) if name.startswith(prefix))


def _remove_cgroup(directory: str) -> bool:
    try:
        os.rmdir(directory)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def _write_value(path: str, value: int | str) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)


def _read_counters(path: str) -> dict[str, int]:
    with open(path, "rb", buffering=0) as file:
        words = file.read().decode().split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))
