"""The time and memory that count towards the limits of a process."""

import os
from contextlib import suppress
from pathlib import Path
from time import monotonic


def get_own_time(pid: int) -> float:
    """Return monotonic time minus the run-queue wait of `pid`. Only Linux reports that wait."""
    try:
        return monotonic() - int(_read_proc_fields(pid, "schedstat")[1]) / 1e9
    except OSError:
        return monotonic()


class TreeUsage:
    """Samples how long the other threads and the descendants of a process wait for a processor. Linux only.

    `get_own_time` covers only the main thread. The first sample is the baseline.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._baseline: dict[int, tuple[float, float]] | None = None
        self._baseline_cpu_seconds = 0.0
        self._threads: dict[int, tuple[float, float]] = {}
        """By thread id, the seconds of running and of waiting since the baseline. Exited threads stay."""
        self._cpu_seconds = 0.0
        """Since the baseline, including threads and processes that exited between two samples."""
        self._processor_count = 1

    def sample(self) -> None:
        threads, cpu_seconds = _read_tree(self._pid)
        if self._baseline is None:
            self._baseline, self._baseline_cpu_seconds = threads, cpu_seconds
            return
        with suppress(OSError, AttributeError):
            self._processor_count = len(os.sched_getaffinity(self._pid))
        self._cpu_seconds = max(self._cpu_seconds, cpu_seconds - self._baseline_cpu_seconds)
        for thread_id, (running, waiting) in threads.items():
            running_before, waiting_before = self._baseline.get(thread_id, (0, 0))
            self._threads[thread_id] = (running - running_before, waiting - waiting_before)

    def subtract_waits(self, seconds: float) -> float:
        """Return the part of `seconds`, measured with `get_own_time`, that the call would take on an idle machine."""
        run_times = [running for running, _ in self._threads.values()]
        if not (sampled_seconds := sum(run_times)):
            return seconds
        all_waits = sum(waiting for _, waiting in self._threads.values())
        # Threads that exited between two samples are assumed to have waited in the same proportion.
        waits = all_waits * max(self._cpu_seconds / sampled_seconds, 1) - self._threads.get(self._pid, (0, 0))[1]
        # The call's threads also wait for each other, so its CPU time is a lower bound.
        minimum = max(self._cpu_seconds / self._processor_count, *run_times)
        return min(seconds, max(seconds - waits, minimum))


def _read_tree(root_pid: int) -> tuple[dict[int, tuple[float, float]], float]:
    """Return each thread's seconds of running and of waiting, and the CPU seconds of the whole process tree."""
    threads, cpu_seconds, pids = {}, 0.0, [root_pid]
    for pid in pids:
        with suppress(OSError, ValueError):  # it has exited
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            cpu_seconds += sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")  # utime, stime, cutime, cstime
            for thread in Path(f"/proc/{pid}/task").iterdir():
                with suppress(OSError, ValueError):
                    running, waiting, _ = map(int, _read_proc_fields(pid, f"task/{thread.name}/schedstat"))
                    threads[int(thread.name)] = (running / 1e9, waiting / 1e9)
                    pids += map(int, (thread / "children").read_bytes().split())
    return threads, cpu_seconds


def get_data_bytes(pid: int) -> int | None:
    """Return the size that `RLIMIT_DATA` counts, plus the stack. `None` except on Linux."""
    try:
        return int(_read_proc_fields(pid, "statm")[5]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return None


def _read_proc_fields(pid: int, name: str) -> list[bytes]:
    file = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
    try:
        return os.read(file, 256).split()
    finally:
        os.close(file)
