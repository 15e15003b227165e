"""The interface of a sandbox back end. Register a class under the entry-point group `gym_host_sandbox.backends`.

A back end only starts containers and runs scripts in them. `Sandbox` adds the tools, file access, timeouts, output
limits, diffs and locking. `gym_host_sandbox.conformance` tests an implementation.
"""

import functools
import importlib.metadata
import os
import pkgutil
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Protocol, cast

from gym_host import ConfigurationError, EpisodeError
from gym_host_sandbox.options import DEFAULT_BACKEND, MIB, Options
from gym_host_sandbox.output import OutputBuffer

ENTRY_POINT_GROUP = "gym_host_sandbox.backends"
KILLED_EXIT_CODE = 137
MAX_RESULT_BYTES = 16 * MIB
MAX_SNAPSHOT_BYTES = 256 * MIB

Content = str | bytes | os.PathLike[str]
"""Text or bytes, which are executable if they start with `#!`, or a host file or directory to copy."""
Files = Mapping[str, Content]
ResolvedFiles = dict[PurePosixPath, Content]
"""Sorted by absolute path, so a directory precedes the files in it."""


class SnapshotError(Exception):
    """The agent's files cannot be exported. The sandbox remains usable."""


def make_out_of_memory_error() -> EpisodeError:
    return EpisodeError("The machine ran out of memory, and killed a process of the sandbox.", kind="starved")


@dataclass(frozen=True, slots=True)
class Command:
    script: bytes
    """A bash script without NUL. It may exceed the 128 KiB limit of a process argument."""
    input: bytes
    stdout: OutputBuffer
    stderr: OutputBuffer
    user: str | None = None
    """Overrides `Options.user`."""
    is_file_operation: bool = False
    """Whether it should also start when the container is at its `processes` limit."""


class Container(Protocol):
    """A set of running processes over the sandbox's files. Calls of its methods may overlap."""

    @property
    def is_running(self) -> bool:
        """`False` once it has stopped, so that the next command gets a new container."""

    async def execute(self, command: Command) -> int:
        """Run the script with the image's variables, `HOME` included, and return its exit code.

        Return when bash exits, even if background processes hold its streams; they keep running. On cancellation, kill
        the command and its descendants before raising. If the container stops meanwhile, return `KILLED_EXIT_CODE`.
        Nothing that the agent does may raise an exception: return 127 if bash does not start.
        """

    async def get_cpu_delay(self) -> float | None:
        """Return the total seconds that the container has lost to other processes, or `None` if that is unknown.

        It is polled several times a second while a slow command runs. `CpuDelayMeter` computes it for local processes.
        """

    async def count_local_threads(self) -> int:
        """Return how many of the host machine's threads it uses. It is called only when few of them are free."""


class Backend(Protocol):
    """One sandbox's files and containers. It runs at most one agent container and one verifier.

    Calls of the instance's coroutines never overlap, and only `close()` cancels one. Raise `ConfigurationError` for
    what the operator must correct, and `EpisodeError` for an outage. After either, only `close()` is called.
    """

    def __init__(self, options: Options) -> None:
        """Acquire nothing. Raise `ConfigurationError` for an unsupported option or a missing program."""

    @classmethod
    async def check_available(cls) -> None:
        """Raise `ConfigurationError` or `EpisodeError` if no sandbox can start now."""

    def resolve_path(self, path: PurePosixPath) -> PurePosixPath:
        """Return where a file with the absolute `path` is stored. Raise `ValueError` if the path is reserved."""

    async def get_image_workdir(self) -> str | None:
        """Return the image's working directory, if it has one. It is called on an instance that is never created."""

    async def create(self, files: ResolvedFiles) -> None:
        """Create the filesystem, with `Options.workdir` and `files`. It precedes all the methods below but `close`."""

    async def start_agent(self, bind_paths: Sequence[Path]) -> Container:
        """Stop any container, and start one over the agent's files, with the host's `bind_paths` read-only."""

    async def start_verifier(
        self, files: ResolvedFiles, results: PurePosixPath | None, *, is_writable: bool, shares_network: bool
    ) -> Container:
        """Start a container over a copy of the agent's files, without its binds.

        `files` replace the agent's, whole directories included, and are read-only unless `is_writable`. `results` is
        an empty directory that every user can write to. With `shares_network`, the agent's container keeps running and
        the verifier joins its network. Otherwise stop that container first, and use a new network without the listener.
        """

    async def stop_verifier(self) -> dict[str, bytes]:
        """Stop the verifier and discard its copy. Return the regular files in `results`, by name.

        Take the smallest first, up to `MAX_RESULT_BYTES` in total.
        """

    async def check_starvation(self) -> None:
        """Raise `make_out_of_memory_error()` if the machine, and not a limit, killed a process of the agent.

        `stop_verifier()` does the same for the verifier, as does every method that stops the agent's container.
        """

    async def set_network(self, is_enabled: bool) -> None:
        """Connect or disconnect the running container and all later ones. The initial state is `Options.network`."""

    async def listen(self, listener: socket.socket) -> str:
        """Bind the Unix socket `listener` and listen. Return its base URL in this and all later agent containers."""

    async def list_changed_paths(self) -> list[str]:
        """Return the absolute paths, other than directories, that differ from the image. Include deleted ones."""

    async def export_files(self) -> bytes:
        """Return the agent's files, as changes to the image, in any uncompressed format. Its processes keep running.

        Raise `SnapshotError` beyond `MAX_SNAPSHOT_BYTES`, or if the agent's changes prevent the export.
        """

    async def import_files(self, data: bytes) -> None:
        """Stop any container, and replace the agent's files with the result of any instance's `export_files()`.

        `data` is untrusted: it must not write outside the sandbox. Raise `ValueError` if it is malformed.
        """

    async def close(self) -> None:
        """Kill every process and delete every file. It may be called in any state, and repeatedly."""


@functools.cache
def load_backend(name: str) -> type[Backend]:
    if name == DEFAULT_BACKEND:  # scanning the installed packages takes longer than starting a sandbox
        return cast("type[Backend]", pkgutil.resolve_name("gym_host_sandbox.bubblewrap.backend:BubblewrapBackend"))
    entry_points = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    if name not in entry_points.names:
        installed = ", ".join(sorted({DEFAULT_BACKEND, *entry_points.names}))
        raise ConfigurationError(f"There is no sandbox back end {name!r}. The installed ones are: {installed}.")
    return cast("type[Backend]", entry_points[name].load())


async def check_backend(name: str) -> None:
    """Raise `ConfigurationError` or `EpisodeError` if the back end `name` cannot start a sandbox now."""
    await load_backend(name).check_available()
