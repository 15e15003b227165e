"""The parent's handle on a worker process: starting it, detecting stalls, and diagnosing its exit."""

import asyncio
import contextlib
import logging
import os
import pickle
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from time import monotonic
from typing import BinaryIO

from gym_host.concurrency import activity
from gym_host.episodes.pool import get_shutdown_timeout
from gym_host.limits import Limits
from gym_host.workers.channel import Channel
from gym_host.workers.exit_status import WorkerExit, diagnose_exit, find_busiest_thread

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_UNRESPONSIVE_SECONDS = 1
_WARNING_SECONDS = 30
_FINAL_MESSAGES_TIMEOUT = 1


def _open_anonymous_file(size: int) -> BinaryIO:
    """In shared memory if that has space, or else in `TMPDIR`. conda's Python has no `os.memfd_create`."""
    try:
        return _allocate_file(size, "/dev/shm")
    except OSError:
        return _allocate_file(size, None)


def _allocate_file(size: int, directory: str | None) -> BinaryIO:
    """Write `size` bytes, since mapping a sparse file raises SIGBUS once its file system is full."""
    with contextlib.ExitStack() as on_error:
        file = on_error.enter_context(tempfile.TemporaryFile(dir=directory))
        file.write(bytes(size))
        file.flush()
        on_error.pop_all()
    return file


def _remove_temporary_files(prefix: str) -> None:
    with contextlib.suppress(OSError):
        for path in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)


class WorkerProcess:
    """The worker calls the public methods through its channel. A subclass adds those that its kind of worker needs."""

    def __init__(self, slot: int, limits: Limits, on_change: Callable[[], None]) -> None:
        self.slot = slot
        self.is_responsive = True
        self.startup_error: str | None = None
        """Why the worker failed to start."""
        self.notify_change = on_change
        self.channel: Channel
        self.process: asyncio.subprocess.Process
        self._limits = limits
        self._stack = contextlib.ExitStack()
        self._temporary_prefix = f"gym-host-{os.urandom(6).hex()}-"

    def on_startup_error(self, reason: str) -> None:
        self.startup_error = reason

    async def start(
        self, work: Callable[[Channel], Awaitable[int]], descriptors: Sequence[int] = (), stdout: int | None = None
    ) -> None:
        """Start a process that runs the pickled `work` and exits with its return value. Raises `OSError`."""
        with contextlib.ExitStack() as stack:
            parent_socket, child_socket = socket.socketpair()
            self.channel = stack.enter_context(contextlib.closing(await Channel.open(parent_socket)))
            activity_file, self._stacks_file = (
                stack.enter_context(_open_anonymous_file(size)) for size in (activity.SIZE, 0)
            )
            self._activity = stack.enter_context(contextlib.closing(activity.Activity(activity_file.fileno())))
            with child_socket:
                child_descriptors = (child_socket.fileno(), activity_file.fileno(), self._stacks_file.fileno())
                # A new session keeps Ctrl-C from the worker, and lets the parent signal its descendants.
                self.process = await asyncio.create_subprocess_exec(
                    *(
                        sys.executable,
                        "-P",
                        "-m",
                        "gym_host.workers.worker",
                        *map(str, (self.slot, *child_descriptors)),
                    ),
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=stdout,
                    pass_fds=(*child_descriptors, *descriptors),
                    start_new_session=True,
                )
            pickled = pickle.dumps(work)  # separately, since unpickling may need this process's sys.path
            self.channel.notify(
                "begin", pickled, sys.path, os.getpid(), get_shutdown_timeout(self._limits), self._temporary_prefix
            )
            self._stack = stack.pop_all()

    async def watch(self) -> WorkerExit:
        """Serve the worker's calls until it exits. Kill it if its event loop is blocked for `--stall-timeout`."""
        listen_task, exit_task = (
            asyncio.create_task(self.channel.listen(self)),
            asyncio.create_task(self.process.wait()),
        )
        with self._stack:
            try:
                stuck_thread = await self._wait_for_stall(exit_task)
                running = self._activity.running()
                if not exit_task.done():
                    for signal_number in (signal.SIGUSR1, signal.SIGUSR2):
                        with contextlib.suppress(ProcessLookupError):
                            self.process.send_signal(signal_number)
                        await asyncio.sleep(_POLL_SECONDS)
                    self.signal_group(signal.SIGKILL)
                status = await asyncio.shield(exit_task)
                self.signal_group(signal.SIGTERM)
                await asyncio.wait([listen_task], timeout=_FINAL_MESSAGES_TIMEOUT)
            finally:
                listen_task.cancel()
                if not exit_task.done():
                    self.signal_group(signal.SIGKILL)
                    await exit_task
            await asyncio.to_thread(_remove_temporary_files, self._temporary_prefix)
            self._stacks_file.seek(0)
            stacks = self._stacks_file.read().decode(errors="replace")
            stall = None if stuck_thread is None else (self._limits.stall_timeout, stuck_thread)
            return diagnose_exit(status, stall, stacks, running, self._activity.loop_thread)

    def signal_group(self, signal_number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal_number)

    async def _wait_for_stall(self, exit_task: asyncio.Task[int]) -> int | None:
        """Return the ident of the thread that stalls the worker, 0 if it is unknown, or `None` if the worker exits."""
        timeout, counters = self._limits.stall_timeout, self._activity.counters
        last_counts, stalled_for, last_poll = [0, 0], [0.0, 0.0], monotonic()
        while not (await asyncio.wait([exit_task], timeout=_POLL_SECONDS))[0]:
            # A long gap means that this process was suspended, and perhaps the worker with it.
            elapsed, last_poll, previously_stalled_for = min(monotonic() - last_poll, 1), monotonic(), stalled_for[0]
            for index, count in enumerate(counters):
                last_counts[index], stalled_for[index] = (
                    count,
                    stalled_for[index] + elapsed if count and count == last_counts[index] else 0,
                )
            if (is_responsive := stalled_for[0] < min(_UNRESPONSIVE_SECONDS, timeout / 2)) != self.is_responsive:
                self.is_responsive = is_responsive
                self.notify_change()
            if previously_stalled_for < _WARNING_SECONDS <= stalled_for[0]:
                running = ", ".join(entry.label for entry in self._activity.running().values()) or "no episode"
                text = (
                    "worker %d does not respond, and will be replaced after %g s (--stall-timeout). It is running %s."
                )
                log.warning(text, self.slot, timeout, running)
            if stalled_for[0] >= timeout:
                if stalled_for[1] < stalled_for[0] / 2:  # other threads run, so the event loop's thread is blocked
                    return self._activity.loop_thread
                return await find_busiest_thread(self.process.pid, self._activity.running())
        return None
