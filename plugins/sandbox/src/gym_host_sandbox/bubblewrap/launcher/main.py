"""The launcher's server. The host sends one socket per sandbox, and calls `Namespaces` methods on it as JSON lines."""

import contextlib
import json
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import cgroups, etc, layer_archive, linux, network, relay
from .constants import EMPTY_DIRECTORY, ETC_DIRECTORY, NOBODY_ID, STORE_DIRECTORY
from .container_process import ContainerProcess
from .memory import Budget

_SHUTDOWN_TIMEOUT = 10


class Namespaces:
    """One sandbox's mount and network namespaces. They apply to the thread that creates the instance."""

    def __init__(self, user_namespace_fd: int | None) -> None:
        os.unshare(os.CLONE_NEWNS)
        linux.mount("tmpfs", STORE_DIRECTORY, "mode=755")
        linux.unshare_network()
        self._user_namespace_fd = user_namespace_fd
        self._containers: dict[int, ContainerProcess] = {}
        self._uplink = network.Uplink()
        self._isolated_uplinks: dict[int, network.Uplink] = {}
        self._slirp: str | None = None
        self._relays: list[socket.socket] = []

    mount = staticmethod(linux.mount)
    bind = staticmethod(linux.bind)
    unmount = staticmethod(linux.unmount)
    list_layer = staticmethod(layer_archive.list_layer)
    export_layer = staticmethod(layer_archive.export_layer)
    import_layer = staticmethod(layer_archive.import_layer)

    def probe_attribute(self, path: str, name: str) -> None:
        os.setxattr(path, name, b"y")

    def bind_idmapped(self, source: str, target: str) -> None:
        """Bind `source` so that the sandbox's user owns root's files."""
        assert self._user_namespace_fd is not None
        linux.bind_idmapped(self._user_namespace_fd, source, target)

    def set_network(self, slirp: str | None) -> None:
        """Connect through the slirp4netns at the path `slirp`, or disconnect if it is `None`."""
        self._slirp = slirp
        self._uplink.set_program(slirp)

    def start(
        self,
        container_id: int,
        arguments: list[str],
        input_path: str,
        output_path: str,
        limits: dict[str, int],
        budget: dict[str, Any],
        isolate_network: bool,
        is_verifier: bool,
    ) -> int | None:
        """Return the PID of the container's PID 1, or `None` if bubblewrap created no container."""
        container = self._containers[container_id] = ContainerProcess(Budget(**budget), is_verifier)
        with network.enter_temporary_namespace() if isolate_network else contextlib.nullcontext():
            if isolate_network:
                self._isolated_uplinks.setdefault(container_id, network.Uplink()).set_program(self._slirp)
            return container.start(arguments, input_path, output_path, limits)

    def stop(self, container_id: int) -> bool:
        if (uplink := self._isolated_uplinks.pop(container_id, None)) is not None:
            uplink.set_program(None)
        return container_id in self._containers and self._containers.pop(container_id).stop()

    def is_starved(self, container_id: int) -> bool:
        return container_id in self._containers and self._containers[container_id].is_starved()

    def start_relay(self, path: str) -> int:
        self._relays.append(relay.start(path))
        return int(self._relays[-1].getsockname()[1])

    def enforce_memory_limits(self) -> float | None:
        """Return the seconds until the next check is due, or `None` if no container is running."""
        return min((container.memory.enforce_limit() for container in self._containers.values()), default=None)

    def close(self) -> None:
        for container_id in list(self._containers):
            self.stop(container_id)
        self._uplink.set_program(None)
        for listener in self._relays:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)


def _iter_requests(connection: socket.socket, namespaces: Namespaces) -> Iterator[Any]:
    """Enforce the memory limits between requests. The host sends a request only after the previous response."""
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    with connection.makefile("rb") as requests:
        while True:
            timeout = namespaces.enforce_memory_limits()
            if poller.poll(None if timeout is None else timeout * 1000):
                if not (line := requests.readline()).endswith(b"\n"):
                    return
                yield json.loads(line)


def _serve(connection: socket.socket, user_namespace_fd: int | None) -> None:
    with contextlib.suppress(OSError), connection, contextlib.ExitStack() as stack:
        try:
            namespaces = stack.enter_context(contextlib.closing(Namespaces(user_namespace_fd)))
            store_fd = os.open(STORE_DIRECTORY, os.O_RDONLY)
        except OSError as error:
            connection.sendall(_encode_response(error=str(error)))
            return
        try:
            socket.send_fds(connection, [_encode_response()], [store_fd])
        finally:
            os.close(store_fd)
        for name, *arguments in _iter_requests(connection, namespaces):
            try:
                response = _encode_response(value=getattr(namespaces, name)(*arguments))
            except OSError as error:
                response = _encode_response(error=str(error))
            connection.sendall(response)


def _encode_response(**fields: object) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def _reset_signals() -> None:
    """Keep sandboxes from inheriting signals that the host's parent ignores or blocks, as `nohup` does."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for signal_number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # `subprocess` restores these two
        if signal.getsignal(signal_number) == signal.SIG_IGN:
            signal.signal(signal_number, signal.SIG_DFL)


def main(is_root: bool) -> None:
    os.umask(0o022)
    _reset_signals()
    linux.mount("proc", "/proc")  # bubblewrap's /proc is partly masked, which makes the kernel reject nested ones
    etc.build(Path(ETC_DIRECTORY))
    for directory in (EMPTY_DIRECTORY, STORE_DIRECTORY):
        Path(directory).mkdir()
    user_namespace_fd = linux.create_user_namespace(NOBODY_ID) if is_root else None
    if is_root:
        linux.switch_user(NOBODY_ID)
    threading.stack_size(1 << 19)
    network.start_spawner()
    cgroups.remove_stale_cgroups()
    control_socket = socket.socket(fileno=0)
    while (message := socket.recv_fds(control_socket, 1, 1))[0]:
        for fd in message[1]:
            with contextlib.suppress(RuntimeError):  # if no thread can start, only that sandbox fails
                threading.Thread(target=_serve, args=(socket.socket(fileno=fd), user_namespace_fd)).start()
    with contextlib.suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)  # only this PID namespace; cgroups outlive the launcher unless they are removed
    deadline = time.monotonic() + _SHUTDOWN_TIMEOUT
    while not cgroups.remove_own_cgroups() and time.monotonic() < deadline:
        time.sleep(0.01)
    os._exit(0)
