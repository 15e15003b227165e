"""The main loop of a warm process.

Each request gets three messages: the start time and the end time of the function, both from `get_own_time`, and the
pickled outcome. If the function runs out of memory, the second message is empty.
"""

import faulthandler
import fcntl
import os
import resource
import select
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from gym_host.concurrency.subprocesses.pickling import CallHandler
from gym_host.concurrency.subprocesses.usage import get_data_bytes, get_own_time


def main(channel_fd: int, lifeline: int) -> None:
    _exit_with_host(lifeline)
    faulthandler.enable()
    os.set_inheritable(channel_fd, False)
    with Connection(channel_fd) as channel, suppress(EOFError, OSError):
        while True:
            _handle_request(channel)


def _handle_request(channel: Connection) -> None:
    pid, handler, data = os.getpid(), CallHandler(), channel.recv_bytes()
    value = failure = None
    try:
        function, args, memory = handler.load(data)
    except BaseException as error:
        failure = error
    del data
    channel.send_bytes(b"%f" % get_own_time(pid))
    if failure is None:
        try:
            value = function(*args) if memory is None else _call_with_memory_limit(memory, function, args)
        except BaseException as error:
            failure = error
    if os.getpid() != pid:  # the function forked, and the child also returned
        os._exit(0)
    if isinstance(failure, MemoryError):
        channel.send_bytes(b"")
    else:
        channel.send_bytes(b"%f" % get_own_time(pid))
        channel.send_bytes(handler.dump_result(value) if failure is None else handler.dump_exception(failure))


def _call_with_memory_limit(memory: int, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """The kernel refuses the allocation that passes the limit. `RLIMIT_AS` would count libraries and reserved space."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    ceiling = 2**62 if soft == resource.RLIM_INFINITY else soft
    if (used := get_data_bytes(os.getpid())) is not None:
        resource.setrlimit(resource.RLIMIT_DATA, (int(min(used + memory, ceiling)), hard))
    try:
        return function(*args)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _exit_with_host(lifeline: int) -> None:
    """Kill this process group once the pipe's other end closes, which happens on any exit of the host."""

    def kill_when_closed() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    os.set_inheritable(lifeline, False)
    if not hasattr(fcntl, "F_SETSIG"):
        threading.Thread(target=kill_when_closed, daemon=True).start()
        return
    # Linux sends the signal itself, so this works even while `9**9**9` keeps other threads from running.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    closed = select.poll()
    closed.register(lifeline, select.POLLIN)
    if closed.poll(0):
        kill_when_closed()
