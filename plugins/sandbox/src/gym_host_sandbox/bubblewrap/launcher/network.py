"""Outbound connections from a private network namespace, through slirp4netns."""

import contextlib
import os
import socket
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import linux

_START_TIMEOUT = 60
_OPTIONS = ("--configure", "--mtu=65520", "--disable-host-loopback", "--enable-sandbox", "--enable-seccomp")
_spawner = ThreadPoolExecutor(1)
"""Its thread stays in the host's network namespace, to which an ordinary user's thread cannot return."""


def start_spawner() -> None:
    """Call it from the host's network namespace."""
    _spawner.submit(int).result()


class Uplink:
    """Connects the network namespace of the thread that calls `set_program`."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def set_program(self, slirp: str | None) -> None:
        if slirp is None and self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None
        elif slirp is not None and self._process is None:
            self._start(slirp)

    def _start(self, slirp: str) -> None:
        namespace = f"/proc/{os.getpid()}/task/{threading.get_native_id()}/ns/net"
        ready_reader, ready_writer = socket.socketpair()
        log_reader, log_writer = socket.socketpair()
        with ready_reader, ready_writer, log_reader, log_writer:
            fd = ready_writer.fileno()
            # It needs root's capabilities to enter the namespace, and `--enable-sandbox` then drops them.
            self._process = _spawner.submit(
                lambda: subprocess.Popen(
                    [slirp, *_OPTIONS, f"--ready-fd={fd}", "--netns-type=path", namespace, "tap0"],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=log_writer.fileno(),
                    pass_fds=[fd],
                    user=0,
                    env={},
                    restore_signals=False,  # it may log after `log_reader` is closed
                )
            ).result()
            ready_writer.close()
            log_writer.close()
            ready_reader.settimeout(_START_TIMEOUT)
            if not ready_reader.recv(1):
                self.set_program(None)
                raise OSError(f"slirp4netns failed: {log_reader.recv(1024).decode(errors='replace').strip()}")


@contextlib.contextmanager
def enter_temporary_namespace() -> Iterator[None]:
    with Path("/proc/thread-self/ns/net").open("rb") as original_namespace:
        try:
            linux.unshare_network()
            yield
        finally:
            os.setns(original_namespace, os.CLONE_NEWNET)
