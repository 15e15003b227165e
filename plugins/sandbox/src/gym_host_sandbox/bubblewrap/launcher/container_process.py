"""One container's bubblewrap process, with its limits."""

import contextlib
import os
import re
import resource
import signal
import subprocess
from pathlib import Path
from typing import BinaryIO

from . import seccomp
from .cgroups import create_cgroup
from .constants import BWRAP_PATH
from .memory import Budget, MemoryMonitor


class ContainerProcess:
    def __init__(self, budget: Budget, is_verifier: bool) -> None:
        # The kernel charges files in a tmpfs to the writer's cgroup, so `MemoryMonitor` enforces `memory` itself.
        self._cgroup = create_cgroup(budget.memory + budget.disk, budget.cpus)
        self._is_verifier = is_verifier
        self._process: subprocess.Popen[bytes] | None = None
        self._init_pid: int | None = None
        self.memory = MemoryMonitor(budget, self._cgroup)

    def start(self, arguments: list[str], input_path: str, output_path: str, limits: dict[str, int]) -> int | None:
        """Return the PID of the container's PID 1, if any. `limits` are set from here, as an agent may replace bash."""
        with contextlib.ExitStack() as stack:
            info_reader, info_writer, block_reader, _block_writer, filter_reader, filter_writer = (
                stack.enter_context(pipe_end) for _ in range(3) for pipe_end in _open_pipe()
            )
            with filter_writer:
                filter_writer.write(seccomp.compile_filter())
            fds = {"--info-fd": info_writer, "--block-fd": block_reader, "--seccomp": filter_reader}
            with self._cgroup.capture_children():
                self._process = subprocess.Popen(
                    [
                        BWRAP_PATH,
                        *(word for flag, file in fds.items() for word in (flag, str(file.fileno()))),
                        *arguments,
                    ],
                    stdin=stack.enter_context(Path(input_path).open("r+b", 0)),  # read-write, so opening does not block
                    stdout=stack.enter_context(Path(output_path).open("r+b", 0)),
                    stderr=subprocess.STDOUT,
                    pass_fds=[file.fileno() for file in fds.values()],
                    env={},
                )
            info_writer.close()
            if (match := re.search(rb'"child-pid": (\d+)', info_reader.read())) is None:
                return None
            pid = self._init_pid = int(match[1])
            try:
                self._apply_limits(pid, limits)
            except OSError:
                has_exited = not os.path.exists(f"/proc/{pid}/ns/mnt")  # noqa: PTH110
                self.stop()  # before `_block_writer` is closed, which would let it run
                if not has_exited:
                    raise
            return pid

    def stop(self) -> bool:
        """Kill all its processes, and wait until they have exited. Return whether the machine's OOM killer took one."""
        if self._process is not None:
            if self._init_pid is not None and self._process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._init_pid, signal.SIGKILL)
            self._process.wait()
        is_starved = self.is_starved()
        self._cgroup.remove()
        self.memory.close()
        return is_starved

    def is_starved(self) -> bool:
        """Without a cgroup any OOM kill counts, which would fail every open episode if it applied to agents."""
        try:
            return (self._is_verifier or self._cgroup.has_memory_controller) and self._cgroup.was_killed_by_machine()
        except OSError:
            return False

    def _apply_limits(self, pid: int, limits: dict[str, int]) -> None:
        for name, value in limits.items():
            resource.prlimit(pid, getattr(resource, name), (value, value))
        Path(f"/proc/{pid}/oom_score_adj").write_bytes(b"1000")
        self._cgroup.add_process(pid)
        self.memory.watch(pid)


def _open_pipe() -> tuple[BinaryIO, BinaryIO]:
    read_fd, write_fd = os.pipe()
    return os.fdopen(read_fd, "rb", 0), os.fdopen(write_fd, "wb", 0)
