"""A running bubblewrap sandbox, and the commands in it.

Every process inside descends from PID 1, a shell that starts commands at the host's request. A command's script and
input are files, and its streams are FIFOs, in a directory that is read-only inside. The host trusts nothing from inside
except the command's own result, so an agent that tampers with them affects only its own commands.
"""

import asyncio
import contextlib
import itertools
import os
import resource
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from gym_host import ConfigurationError, EpisodeError
from gym_host_sandbox.backend import KILLED_EXIT_CODE, Command
from gym_host_sandbox.bubblewrap.launcher.constants import STORE_DIRECTORY
from gym_host_sandbox.bubblewrap.launcher_client import NamespaceClient, StartError
from gym_host_sandbox.bubblewrap.streams import Stream, make_fifo
from gym_host_sandbox.bubblewrap.system import PATH
from gym_host_sandbox.cpu_delay import CpuDelayMeter, count_threads
from gym_host_sandbox.options import Options
from gym_host_sandbox.output import OutputBuffer

COMMANDS_DIRECTORY = "/.sandbox"

_START_TIMEOUT = 60
_KILL_TIMEOUT = 5
_MAX_MESSAGE_BYTES = 4096
_MAX_BACKGROUND_STREAMS = 64
_RESERVED_PROCESSES = 32
"""Allowed beyond `processes`, so that at the limit files can still be read and a command can kill other processes."""
_MAX_OPEN_FILES = 4096
# As root, tar would try to restore each file's owner, and fail, since a sandbox has only one user.
# Without SHELL, every bash would look up its user.
_DEFAULT_ENV = {"PATH": PATH, "USER": "root", "SHELL": "/bin/bash", "TERM": "dumb", "TAR_OPTIONS": "--no-same-owner"}

# Read from a file, since `pkill -f` matches command lines. PID 1 cannot be killed from inside.
_INIT_SCRIPT = rf"""
set -m
printf '\0'
exec >/dev/null 2>&1
end() {{
    local list child children
    kill -STOP "$1"
    for list in /proc/"$1"/task/*/children; do
        children=(); read -ra children <"$list"
        for child in "${{children[@]}}"; do end "$child"; done
    done
    kill -KILL "$1"
}}
while read -r verb n; do
    f={COMMANDS_DIRECTORY}/$n
    if [ "$verb" = run ]; then
        {{ {{
            LANG=C.UTF-8 \
            bash --norc -c 'IFS= read -rd "" __script <"$1"; set --; eval "unset __script; $__script"' bash "$f.sh" \
                <"$f.in" >"$f.out" 2>"$f.err" 3>&-
            echo $? >&3
        }} & }} 3<>"$f.status"
        started[n]=$!
    elif [ "${{started[n]}}" ]; then
        end "${{started[n]}}"
        kill -KILL -- "-${{started[n]}}"
    fi
done
"""


class BubblewrapContainer:
    def __init__(self, client: NamespaceClient, options: Options, container_id: int) -> None:
        self._client = client
        self._options = options
        self._id = container_id
        self._store = PurePosixPath(STORE_DIRECTORY, f"container-{container_id}")
        self._commands = client.to_host_path(self._store / "commands")
        requested = {
            "RLIMIT_NPROC": options.processes + _RESERVED_PROCESSES,
            "RLIMIT_NOFILE": _MAX_OPEN_FILES,
            "RLIMIT_CORE": 0,
        }
        self._limits = {name: _clamp_to_hard_limit(value, getattr(resource, name)) for name, value in requested.items()}
        self._command_ids = itertools.count(1)
        self._request_fd: int | None = None
        self._proc_fd: int | None = None
        self._meter: CpuDelayMeter | None = None
        self._streams: list[Stream] = []
        self._background_streams: list[Stream] = []
        self.failure_reason: str | None = None
        """Why the container cannot run commands, or `None` if it can."""

    @property
    def is_running(self) -> bool:
        return self.failure_reason is None

    async def start(
        self,
        mounts: Sequence[object],
        stores: Sequence[PurePosixPath],
        home: str,
        isolate_network: bool,
        is_verifier: bool,
    ) -> None:
        """Raise `StartError` if bubblewrap creates no container. Set `failure_reason` if its shell does not start.

        The files in `stores` count towards `disk` and not `memory`.
        """
        directory = self._commands.parent
        for path in (directory, self._commands):
            path.mkdir()
            path.chmod(0o755)
        _write_file(self._commands / "init", _INIT_SCRIPT.encode())
        make_fifo(directory / "requests")
        self._request_fd = os.open(directory / "requests", os.O_RDWR | os.O_NONBLOCK)
        output = Stream.create_fifo(directory / "output", OutputBuffer(_MAX_MESSAGE_BYTES))
        self._streams.append(output)
        arguments = [
            *("--unshare-user", "--disable-userns", "--uid", "0", "--gid", "0", "--cap-drop", "ALL", "--new-session"),
            *("--unshare-pid", "--as-pid-1", "--unshare-ipc", "--unshare-cgroup-try"),
            *("--unshare-uts", "--hostname", "sandbox", "--clearenv", "--chdir", "/"),
            *(argument for variable in (_DEFAULT_ENV | {"HOME": home}).items() for argument in ("--setenv", *variable)),
            *(*mounts, "--ro-bind", self._store / "commands", COMMANDS_DIRECTORY),
            *("bash", "--norc", f"{COMMANDS_DIRECTORY}/init"),
        ]
        fifo_paths = self._store / "requests", self._store / "output"
        budget = {
            "memory": self._options.memory,
            "disk": self._options.disk,
            "cpus": self._options.cpus,
            "stores": stores,
        }
        init_pid = await self._client.call(
            "start", self._id, arguments, *fifo_paths, self._limits, budget, isolate_network, is_verifier
        )
        startup_output = await _read_until(_START_TIMEOUT, output, b"\0")
        failure_reason = "bash did not start" if not startup_output else startup_output.decode(errors="replace").strip()
        if init_pid is None:
            raise StartError(failure_reason)
        output.on_close = self.close
        if not startup_output or b"\0" not in startup_output or output.is_closed:
            self.failure_reason = failure_reason
            return
        with contextlib.suppress(OSError):  # the store is two levels below the launcher's root
            proc_directory = self._client.to_host_path(
                PurePosixPath(STORE_DIRECTORY, f"../../proc/{init_pid}/root/proc")
            )
            self._proc_fd = os.open(proc_directory, os.O_PATH)
            self._meter = CpuDelayMeter(Path(f"/proc/self/fd/{self._proc_fd}"), self._options.cpus)

    async def stop(self) -> bool:
        """Kill all its processes, and wait until they have exited. Return whether the machine's OOM killer took one."""
        self.close()
        return bool(await self._client.call("stop", self._id))

    async def is_starved(self) -> bool:
        """Return whether the machine's OOM killer has taken one of its processes."""
        return bool(await self._client.call("is_starved", self._id))

    async def count_local_threads(self) -> int:
        try:
            return 0 if self._proc_fd is None else count_threads(Path(f"/proc/self/fd/{self._proc_fd}"))
        except OSError:
            return 0

    async def get_cpu_delay(self) -> float | None:
        return None if self._meter is None else self._meter.measure()

    async def execute(self, command: Command) -> int:
        check_user(command.user)
        if self.failure_reason is not None:
            command.stderr.write(f"The sandbox does not start: {self.failure_reason}".encode())
            return 127
        command_id = next(self._command_ids)
        files = {name: self._commands / f"{command_id}.{name}" for name in ("sh", "in", "out", "err", "status")}
        process_limit = _clamp_to_hard_limit(self._options.processes, resource.RLIMIT_NPROC)
        prefix = "" if command.is_file_operation else f"ulimit -u {process_limit}; "
        streams: list[Stream] = []
        try:
            _write_file(files["sh"], prefix.encode() + command.script)
            _write_file(files["in"], command.input)
            for name, buffer in (("out", command.stdout), ("err", command.stderr), ("status", OutputBuffer(16))):
                streams.append(Stream.create_fifo(files[name], buffer))
                self._streams.append(streams[-1])
            self._send_request("run", command_id)
            return await self._wait_for_exit(command_id, streams[-1])
        except OSError as error:  # a host error, which `read()` must not mistake for a missing file
            raise EpisodeError(f"The sandbox cannot run a command: {error.strerror}.", kind="sandbox_error") from None
        finally:
            self._release_streams(streams)
            for path in files.values():
                with contextlib.suppress(OSError):
                    path.unlink()

    async def _wait_for_exit(self, command_id: int, status: Stream) -> int:
        try:
            status_line = await status.read_until(b"\n")
        except asyncio.CancelledError:
            self._send_request("end", command_id)
            if await _read_until(_KILL_TIMEOUT, status, b"\n") is None:
                self.close()
            raise
        return int(status_line) if status_line.strip().isdigit() else KILLED_EXIT_CODE

    def _release_streams(self, streams: list[Stream]) -> None:
        """Keep draining the streams, since closing them would send SIGPIPE to a background process that writes."""
        for stream in streams:
            stream.finish()
            self._streams.remove(stream)
        self._background_streams = [stream for stream in (*self._background_streams, *streams) if not stream.is_closed]
        while len(self._background_streams) > _MAX_BACKGROUND_STREAMS:
            self._background_streams.pop(0).close()

    def _send_request(self, action: str, command_id: int) -> None:
        if self._request_fd is not None:
            try:
                os.write(self._request_fd, f"{action} {command_id}\n".encode())
            except BlockingIOError:
                self.close()

    def close(self) -> None:
        """Close the descriptors. The processes run until `stop()` or `NamespaceClient.close()`."""
        self.failure_reason = self.failure_reason or "it has ended"
        for fd in (self._request_fd, self._proc_fd):
            if fd is not None:
                os.close(fd)
        self._request_fd = self._proc_fd = self._meter = None
        for stream in (*self._streams, *self._background_streams):
            stream.close()


async def _read_until(timeout: float | None, stream: Stream, delimiter: bytes) -> bytes | None:
    try:
        async with asyncio.timeout(timeout):
            return await stream.read_until(delimiter)
    except TimeoutError:
        return None


def check_user(user: str | None) -> None:
    if user not in (None, "root", "0", "0:0", "root:root"):
        raise ConfigurationError(f"The bubblewrap back end has only the user root, not {user!r}; use backend='docker'.")


def _clamp_to_hard_limit(requested: int, resource_id: int) -> int:
    """Return at most the host's hard limit, which a child process cannot exceed."""
    hard_limit = resource.getrlimit(resource_id)[1]
    return requested if hard_limit == resource.RLIM_INFINITY else min(requested, hard_limit)


def _write_file(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(content)
