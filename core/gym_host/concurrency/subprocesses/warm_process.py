"""The host's handle on a warm process. Its methods block, and enforce limits without an event loop."""

import math
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe

import psutil

from gym_host.concurrency.context import OwnTimeoutError
from gym_host.concurrency.subprocesses.usage import TreeUsage, get_own_time

_MIN_CHECK_SECONDS = 0.002
_CHECK_SECONDS = 0.05
_LOAD_TIMEOUT = 600
_PROGRAM = (
    "import sys; channel, lifeline, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "import gym_host.public_api; "  # now, so that no call's limits include it
    "from gym_host.concurrency.subprocesses.child import main; main(int(channel), int(lifeline))"
)


class WarmProcess:
    """The process has its own session, so Ctrl-C does not reach it. Its stdout goes to the host's stderr."""

    def __init__(self) -> None:
        self._channel, channel = Pipe()
        with channel:
            lifeline, self._lifeline = Pipe(duplex=False)
            with lifeline:
                fds = (channel.fileno(), lifeline.fileno())
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-u", "-c", _PROGRAM, *map(str, (*fds, *sys.path))],
                    stdin=subprocess.DEVNULL,
                    stdout=2,
                    pass_fds=fds,
                    start_new_session=True,
                )
        self._psutil_process = psutil.Process(self._process.pid)
        self._poller = select.poll()
        self._poller.register(self._channel, select.POLLIN)

    @property
    def is_alive(self) -> bool:
        """Whether the process can accept a call. Valid only while it is idle."""
        return not self._poller.poll(0)

    def run(
        self, name: str, request: bytes, timeout: float | None, memory: int | None, on_start: Callable[[], object]
    ) -> bytes:
        """Return the pickled outcome. After an exception, the process must be closed."""
        pid = self._process.pid
        try:
            self._channel.send_bytes(request)
            if (started := self._receive(get_own_time(pid), _LOAD_TIMEOUT)) is None:
                raise TimeoutError(f"the module of {name} was not imported within {_LOAD_TIMEOUT} s")
            on_start()
            start, limit, usage = float(started), timeout or math.inf, TreeUsage(pid)
            ended = self._receive(start, limit, memory, usage if timeout else None)
            if ended == b"":
                raise MemoryError(f"{name} ran out of memory" + (f": its limit is {memory} bytes" if memory else ""))
            if ended is None or usage.subtract_waits(float(ended) - start) > limit:
                raise OwnTimeoutError(f"{name} passed its time limit of {timeout:g} s")
            if (reply := self._receive(float(ended), _LOAD_TIMEOUT)) is None:
                raise TimeoutError(f"the result of {name} was not pickled within {_LOAD_TIMEOUT} s")
        except TimeoutError:
            raise
        except EOFError, OSError:
            raise RuntimeError(f"the process that ran {name} {self._describe_exit()}") from None
        return reply

    def kill(self) -> None:
        """Kill the process and its descendants, including those that have left its process group."""
        with suppress(psutil.Error):
            for child in self._psutil_process.children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self.disconnect()

    def disconnect(self) -> None:
        self._channel.close()
        self._lifeline.close()

    def _receive(
        self, start: float, timeout: float, memory: int | None = None, usage: TreeUsage | None = None
    ) -> bytes | None:
        """Return the next message, `None` after `timeout` seconds from `start`, or `b""` above `memory` bytes."""
        pid, wait, min_resident = self._process.pid, _MIN_CHECK_SECONDS, math.inf
        while not self._poller.poll(wait * 1000):
            elapsed = get_own_time(pid) - start
            if usage is not None:
                usage.sample()
                elapsed = usage.subtract_waits(elapsed)
            remaining, exited = timeout - elapsed, self._process.poll() is not None
            resident = self._get_resident_bytes() if memory else 0
            min_resident = min(min_resident, resident)
            if self._poller.poll(0):  # the message arrived while this thread waited for the GIL
                break
            if exited:  # one of its children keeps the channel open
                raise EOFError
            if remaining <= 0:
                return None
            if memory and resident - min_resident > memory:  # shared memory, or a system where the kernel sets no limit
                return b""
            wait = min(max(remaining, _MIN_CHECK_SECONDS), _CHECK_SECONDS)
        return self._channel.recv_bytes()

    def _get_resident_bytes(self) -> int:
        try:
            return self._psutil_process.memory_info().rss
        except psutil.Error:
            return 0

    def _describe_exit(self) -> str:
        try:
            status = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return "closed its connection to the host"
        if status >= 0:
            return f"exited with status {status}"
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}"
