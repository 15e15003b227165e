"""The host's side of the launcher: its process, and each sandbox's connection to it."""

import asyncio
import atexit
import contextlib
import errno
import functools
import json
import os
import re
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

from gym_host import ConfigurationError
from gym_host_sandbox.bubblewrap.cgroup_discovery import find_cgroups
from gym_host_sandbox.bubblewrap.launcher.constants import (
    BWRAP_PATH,
    CGROUP_DIRECTORY,
    SHARED_DIRECTORY,
    STORE_DIRECTORY,
)

_INSTALL_HINT = (
    "install it with `apt-get install bubblewrap`, `dnf install bubblewrap` or "
    "`conda install -c conda-forge bubblewrap`"
)
_MIN_BUBBLEWRAP_VERSION = (0, 8)
_IDLE_TIMEOUT = 3
_MAX_OPEN_FILES = 1 << 20
_MAX_MESSAGE_BYTES = 4096
_BOOTSTRAP_CODE = (
    "import sys; sys.path.append(sys.argv[1]); from launcher.main import main; main(sys.argv[2] == 'True')"
)


class StartError(Exception):
    """A setup step that the agent cannot influence has failed."""


class RequestError(StartError):
    """The launcher is running, and has answered a call with an error."""


def is_root() -> bool:
    """Whether the host is root. Sandboxes then run as `nobody`: root ignores RLIMIT_NPROC and owns the system files."""
    return os.geteuid() == 0


def find_bubblewrap() -> str:
    if sys.platform != "linux":
        raise ConfigurationError("The sandbox needs Linux, with bubblewrap.")
    return _find_bubblewrap_in(os.environ.get("PATH", os.defpath))


@functools.cache
def _find_bubblewrap_in(path: str) -> str:
    executable = shutil.which("bwrap", path=path)
    if executable is None:
        raise ConfigurationError(f"The sandbox needs bubblewrap, and there is no bwrap on PATH: {_INSTALL_HINT}.")
    output = subprocess.run([executable, "--version"], capture_output=True, errors="replace", timeout=60).stdout.strip()
    if tuple(map(int, re.findall(r"\d+", output))) < _MIN_BUBBLEWRAP_VERSION:
        raise ConfigurationError(
            f"The sandbox needs bubblewrap 0.8 or later, but {executable} reports {output!r}: {_INSTALL_HINT}."
        )
    return os.path.realpath(executable)


class Launcher:
    """The launcher process, shared by all threads. It exits `_IDLE_TIMEOUT` seconds after its last sandbox closes."""

    _lock = threading.Lock()
    _instances: ClassVar[dict[tuple[int, str], Launcher]] = {}

    def __init__(self, bubblewrap: str) -> None:
        # A sandbox takes four to seven descriptors, and the usual soft limit is 1,024. The launcher inherits this.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_OPEN_FILES)), hard))
        self._key = (os.getpid(), bubblewrap)
        self._reference_count = 0
        self._released_at = 0.0
        self._has_timer = False
        with tempfile.TemporaryFile() as log_file:  # conda's Python has no `os.memfd_create`
            self._log_fd = os.dup(log_file.fileno())
        self._socket, peer_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        command = [
            *(bubblewrap, *([] if is_root() else ["--unshare-user", "--uid", "0", "--gid", "0"])),
            *("--unshare-pid", "--as-pid-1", "--cap-add", "ALL", "--chdir", "/", "--ro-bind", "/", "/"),
            *("--dev", "/dev", "--ro-bind-try", "/dev/shm", "/dev/shm"),  # a root or a program may be kept there
            *("--tmpfs", SHARED_DIRECTORY, "--ro-bind", bubblewrap, BWRAP_PATH),
            *("--dev-bind-try", "/dev/net/tun", "/dev/net/tun"),
            *(word for name, path in find_cgroups().items() for word in ("--bind", path, f"{CGROUP_DIRECTORY}/{name}")),
            *(sys.executable, "-I", "-S", "-c", _BOOTSTRAP_CODE, str(Path(__file__).parent), str(is_root())),
        ]
        variables = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        with peer_socket:
            self._process = subprocess.Popen(
                command,
                stdin=peer_socket.fileno(),
                stdout=self._log_fd,
                stderr=self._log_fd,
                env=variables,
                start_new_session=True,
            )
        atexit.register(self._stop)

    @classmethod
    def acquire(cls, bubblewrap: str) -> Launcher:
        with cls._lock:
            launcher = cls._instances.get((os.getpid(), bubblewrap))
            if launcher is None or launcher._process.poll() is not None:
                launcher = cls._instances[os.getpid(), bubblewrap] = cls(bubblewrap)
            launcher._reference_count += 1
            return launcher

    def release(self) -> None:
        with self._lock:
            self._reference_count -= 1
            self._released_at = time.monotonic()
            if not self._reference_count and not self._has_timer:
                self._start_timer(_IDLE_TIMEOUT)

    async def send_connection(self, connection: socket.socket) -> None:
        while True:
            try:
                socket.send_fds(self._socket, [b"1"], [connection.fileno()])
            except BlockingIOError:
                await asyncio.sleep(0.02)
            except ConnectionError:
                raise StartError(self.read_last_error()) from None
            else:
                return

    def read_last_error(self) -> str:
        output = os.pread(self._log_fd, _MAX_MESSAGE_BYTES, 0).decode(errors="replace").strip()
        return output.rpartition("\n")[2] or "the sandbox launcher process has exited"

    def _start_timer(self, delay: float) -> None:
        """Schedule an idle check. The timer is never cancelled, since a new thread per episode would cost more."""
        timer = threading.Timer(delay, self._stop_if_idle)
        timer.daemon = True
        timer.start()
        self._has_timer = True

    def _stop_if_idle(self) -> None:
        with self._lock:
            self._has_timer = False
            if self._reference_count:
                return
            if (remaining := self._released_at + _IDLE_TIMEOUT - time.monotonic()) > 0:
                self._start_timer(remaining)
                return
            if self._instances.get(self._key) is self:
                del self._instances[self._key]
        atexit.unregister(self._stop)
        self._stop()
        os.close(self._log_fd)

    def _stop(self) -> None:
        if self._key[0] == os.getpid():
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
            self._process.wait()


class NamespaceClient:
    """The client of one sandbox's `Namespaces` in the launcher, where `STORE_DIRECTORY` is a tmpfs of its own."""

    def __init__(self, bubblewrap: str) -> None:
        self._launcher: Launcher | None = Launcher.acquire(bubblewrap)
        try:
            self._socket, self._peer_socket = socket.socketpair()
        except OSError:
            self._launcher.release()
            raise
        self._socket.setblocking(False)
        self._received_fds: list[int] = []

    async def start(self) -> None:
        assert self._launcher is not None
        with self._peer_socket:
            await self._launcher.send_connection(self._peer_socket)
        await self._read_response()
        if not self._received_fds:  # the kernel drops a descriptor that would exceed RLIMIT_NOFILE
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        # Paths go through a unique symlink, so that a stale path fails to resolve once the descriptor number is reused.
        name = os.urandom(8).hex()
        os.symlink(".", name, dir_fd=self._received_fds[0])
        self._store = f"/proc/self/fd/{self._received_fds[0]}/{name}"

    def to_host_path(self, store_path: PurePosixPath) -> Path:
        """Return the path at which the host can access a file in `STORE_DIRECTORY`."""
        return Path(self._store + str(store_path).removeprefix(STORE_DIRECTORY))

    async def call(self, method: str, *arguments: object) -> Any:
        """Call a method of the launcher's `Namespaces`. Calls must not overlap."""
        request = json.dumps([method, *arguments], default=str).encode() + b"\n"
        with contextlib.suppress(ConnectionError):
            await asyncio.get_running_loop().sock_sendall(self._socket, request)
        return await self._read_response()

    async def close(self) -> None:
        """Disconnect, and wait until all the sandbox's processes have exited. No call may be in progress."""
        if self._launcher is None:
            return
        try:
            self._peer_socket.close()
            self._socket.shutdown(socket.SHUT_WR)
            while await self._receive():
                pass
        finally:
            launcher, self._launcher = self._launcher, None
            self._socket.close()
            for fd in self._received_fds:
                os.close(fd)
            launcher.release()

    async def _read_response(self) -> Any:
        line = bytearray()
        while not line.endswith(b"\n"):
            if not (chunk := await self._receive()):
                raise StartError(
                    self._launcher.read_last_error() if self._launcher else "the connection to the launcher is closed"
                )
            line += chunk
        response = json.loads(line)
        if "error" in response:
            raise RequestError(response["error"])
        return response.get("value")

    async def _receive(self) -> bytes:
        loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._socket.fileno(), is_readable.set)
        try:
            await is_readable.wait()
        finally:
            loop.remove_reader(self._socket.fileno())
        try:
            data, fds, _, _ = socket.recv_fds(self._socket, _MAX_MESSAGE_BYTES, 1)
        except ConnectionError:
            return b""
        for fd in fds:
            os.set_inheritable(fd, False)
        self._received_fds += fds
        return data
