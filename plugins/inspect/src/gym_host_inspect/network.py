"""Stops a task's code from downloading or connecting. It prevents accidents, and is not a sandbox.

The functions are patched, because an audit hook would also run for each `id()` call and slow `deepcopy`. Outside
`set_network_access(False)` they behave as usual.
"""

import functools
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any
from unittest.mock import patch

import anyio

from gym_host_inspect.errors import NetworkBlockedError, is_cache_miss

_DOWNLOAD_COMMAND = re.compile(
    r"\b(curl|wget|docker|kaggle|gsutil|gdown|npx|uvx)\b|\bgit\b.*\b(clone|fetch|pull|lfs)\b|\b(pip3?|uv|npm)\b.*\binstall\b"
)

_blocked_destinations: ContextVar[list[object] | None] = ContextVar("inspect_blocked_destinations", default=None)
"""The destinations that were blocked so far, or `None` if the network is allowed."""


@contextmanager
def set_network_access(is_allowed: bool) -> Iterator[None]:
    """Allow or block the network for the block, and for the asyncio tasks and thread pool jobs that it starts.

    Raises `NetworkBlockedError` at the end if an attempt was blocked, even if the code that made it caught the error.
    """
    _install_guards()
    destinations: list[object] = []
    token = _blocked_destinations.set(None if is_allowed else destinations)
    try:
        yield
    finally:
        _blocked_destinations.reset(token)
        if destinations:
            raise NetworkBlockedError(destinations[0])


@contextmanager
def use_hugging_face_cache() -> Iterator[None]:
    """Make Hugging Face's libraries read their cache without first contacting the hub."""
    try:
        from huggingface_hub import constants
    except ImportError:
        yield
        return
    sleep = time.sleep

    def sleep_unless_retrying(seconds: float) -> None:
        """inspect-evals retries a cache miss for many minutes."""
        if is_cache_miss(sys.exception()):
            raise NetworkBlockedError("Hugging Face")
        sleep(seconds)

    with patch.object(constants, "HF_HUB_OFFLINE", True), patch.object(time, "sleep", sleep_unless_retrying):
        yield


@functools.cache
def _install_guards() -> None:
    _guard_function(socket.socket, "connect", _get_socket_destination)
    _guard_function(socket.socket, "connect_ex", _get_socket_destination)
    _guard_function(socket, "getaddrinfo", lambda host, *_, **__: host)
    _guard_function(anyio, "connect_tcp", lambda remote_host, *_, **__: remote_host)  # uvloop bypasses `socket`
    _guard_function(subprocess.Popen, "__init__", _get_download_command)
    submit = ThreadPoolExecutor.submit

    def submit_with_context(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if _blocked_destinations.get() is not None:
            function = functools.partial(copy_context().run, function)
        return submit(pool, function, *args, **kwargs)

    ThreadPoolExecutor.submit = submit_with_context  # type: ignore[assignment, method-assign]


def _guard_function(owner: Any, name: str, get_destination: Callable[..., object]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        destinations = _blocked_destinations.get()
        if destinations is not None and (destination := get_destination(*args, **kwargs)):
            destinations.append(destination)
            raise NetworkBlockedError(destination)
        return original(*args, **kwargs)

    setattr(owner, name, guarded)


def _get_socket_destination(connection: socket.socket, address: Any) -> object:
    return address[0] if connection.family in (socket.AF_INET, socket.AF_INET6) else None


def _get_download_command(process: object, args: Any, *_: object, **__: object) -> str | None:
    match = _DOWNLOAD_COMMAND.search(" ".join(map(str, args)) if isinstance(args, list | tuple) else str(args))
    return match and f"it runs {match[0].split()[0]}"
