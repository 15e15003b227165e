"""Diagnosing why a worker exited and which episode caused it, from its recorded activity and its stack dumps."""

__lazy_modules__ = ["psutil"]

import asyncio
import contextlib
import re
import signal
from dataclasses import dataclass

import psutil

from gym_host.concurrency.activity import ActivityEntry
from gym_host.concurrency.stacks import find_plugin_line

_STACK = re.compile(r"^(?:(Current thread|Thread) 0x(\w+).*|Stack) \(most recent call first\):\n(?:  .*\n)*", re.M)
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_SAMPLE_SECONDS = 0.3


@dataclass(frozen=True, slots=True)
class WorkerExit:
    status: int
    description: str
    """Such as "ended with signal 11 (Segmentation fault) at /srv/quiz.py, line 12"."""
    culprit: ActivityEntry | None
    """If `None`, any open episode may be the cause, since a plugin's own threads and tasks are not tracked."""
    stacks: str
    may_be_external: bool
    """Whether a signal ended it that another process or the kernel's OOM killer may have sent. It has no `culprit`."""
    active_keys: frozenset[bytes]
    """The episodes whose code was executing: the one on the event loop, or else those in threads."""

    def __str__(self) -> str:
        return f"{self.description}, in {self.culprit.label}" if self.culprit else self.description


def diagnose_exit(
    status: int, stall: tuple[float, int] | None, stacks: str, running: dict[int, ActivityEntry], loop_thread: int
) -> WorkerExit:
    """If the worker was killed for a stall, `stall` has the timeout in seconds and the ident of the stalled thread."""
    matches = list(_STACK.finditer(stacks))
    by_thread = {int(match[2], 16) if match[2] else loop_thread: match[0] for match in reversed(matches)}
    may_be_external = stall is None and status < 0 and not matches  # faulthandler dumps a stack for every fault
    if stall is not None:
        how, thread = f"was stuck for {stall[0]:g} s (--stall-timeout)", stall[1]
    else:
        how = (
            f"ended with signal {-status} ({signal.strsignal(-status)})"
            if status < 0
            else f"ended with status {status}"
        )
        thread = next((int(match[2], 16) for match in matches if match[1] == "Current thread"), 0)
        if thread and thread == loop_thread and thread not in running and not _find_plugin_line(by_thread[thread]):
            thread = 0  # a signal to the whole process is delivered to this thread, whichever sent it
        if not thread and not may_be_external and len({entry.key for entry in running.values()}) == 1:
            thread = next(iter(running))
    stack = by_thread.get(thread, "")
    if line := _find_plugin_line(stack):
        how += f" at {line}"
    active = [running[loop_thread]] if loop_thread in running else running.values()
    active_keys = frozenset(entry.key for entry in active)
    return WorkerExit(status, how, running.get(thread), (stack or stacks).rstrip(), may_be_external, active_keys)


def _find_plugin_line(stack: str) -> str | None:
    return find_plugin_line((file, int(line_number)) for file, line_number in _FRAME.findall(stack))


async def find_busiest_thread(pid: int, running: dict[int, ActivityEntry]) -> int:
    """Return the ident of the thread in `running` that holds the GIL, or 0 unless exactly one is using the CPU."""
    with contextlib.suppress(psutil.Error):
        before = {thread.id: thread.user_time + thread.system_time for thread in psutil.Process(pid).threads()}
        await asyncio.sleep(_SAMPLE_SECONDS)
        cpu_seconds = {
            thread.id: thread.user_time + thread.system_time - before.get(thread.id, 0)
            for thread in psutil.Process(pid).threads()
        }
        min_cpu_seconds = max(
            _SAMPLE_SECONDS / 20, max(cpu_seconds.values()) / 3
        )  # waiting for the GIL uses some CPU too
        busy = [ident for ident, entry in running.items() if cpu_seconds.get(entry.native_id, 0) > min_cpu_seconds]
        return busy[0] if len(busy) == 1 else 0
    return 0
