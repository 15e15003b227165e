"""The threads of the whole machine, which all sandboxes share with each other and with the host."""

import functools
from pathlib import Path

_RESERVED_FRACTION = 0.25
_SHARE_OF_FREE_THREADS = 0.125


def count_machine_threads() -> tuple[int, int]:
    """Return the number of runnable threads, this one included, and the number of all threads."""
    runnable_count, total_count = Path("/proc/loadavg").read_bytes().split()[3].split(b"/")
    return int(runnable_count), int(total_count)


def compute_max_delay_fraction(own_runnable_count: int) -> float:
    """Return the largest fraction of its time that a local container can now be losing to the other threads."""
    competitor_count = max(0, count_machine_threads()[0] - own_runnable_count - 1)
    return 1 - 1 / (1 + 2 * competitor_count)


def compute_thread_allowance() -> float | None:
    """Return how many threads one sandbox may keep, or `None` while the machine is far from its limit.

    The allowance is a share of the free threads. So the largest sandboxes exceed it first, and any number of sandboxes
    within it leave some threads free, without coordination between workers.
    """
    try:
        limit = _read_thread_limit()
        free_count = limit - count_machine_threads()[1]
    except OSError:
        return None
    return free_count * _SHARE_OF_FREE_THREADS if free_count < limit * _RESERVED_FRACTION else None


@functools.cache
def _read_thread_limit() -> int:
    return min(int(Path("/proc/sys/kernel", name).read_bytes()) for name in ("pid_max", "threads-max"))
