"""The public API: `open_sandbox()`, `Sandbox` and `CommandResult`."""

import asyncio
import contextlib
import logging
import os
import posixpath
import shlex
import socket
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import ValidationError

from gym_host import Cleanup, ConfigurationError, EpisodeError
from gym_host_sandbox.backend import Content, Files, ResolvedFiles, SnapshotError, load_backend
from gym_host_sandbox.execution import ProcessResult, Request
from gym_host_sandbox.files import MAX_READ_BYTES, FileAccess, check_content, to_bytes
from gym_host_sandbox.options import DEFAULT_PROCESSES, DEFAULT_WORKDIR, GIB, MIB, Options, format_exports
from gym_host_sandbox.runtime import Runtime
from gym_host_sandbox.shell import Shell
from gym_host_sandbox.snapshots import CHECK_ALL_SAVED_SCRIPT, decode_snapshot, encode_snapshot
from gym_host_sandbox.tools import Tools
from gym_host_sandbox.verification import Verification
from gym_host_sandbox.workdir import Baseline, patch_workdir

_logger = logging.getLogger("gym_host.sandbox")

_MIN_VERIFIER_OUTPUT_BYTES = 64 * MIB
_PROBE_TIMEOUT = 30


@dataclass(frozen=True, slots=True)
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool
    files: dict[str, bytes] = field(default_factory=dict)
    """The files in the `results` directory of `verify()`, by name."""
    truncated: bool = False
    """Whether the middle of `stdout` or `stderr` was replaced with a notice."""


class Sandbox:
    """One episode's files and processes. Get one from `open_sandbox()`. It is an `AgentSandbox`."""

    def __init__(self, options: Options, files: Files | None = None, env: Mapping[str, str] | None = None) -> None:
        self.workdir = options.workdir
        self.access_count = 0
        """Counts the environment's own accesses, from which the host learns that it has looked at the files."""
        self._options = options
        self._env = dict(env or {})
        self._exports = format_exports(self._env)
        self._backend = load_backend(options.backend)(options)
        self._resolve_path(options.workdir)
        self._initial_files = self._resolve_files(files)
        self._runtime = Runtime(self._backend, self._initial_files)
        self._files = FileAccess(self._runtime.execute, options.workdir)
        self._shells: list[Shell] = []
        self._restored_shell_states: list[bytes] = []
        self._is_modified = self._has_agent_started = False
        self._baseline, self._baseline_lock = Baseline(options.workdir), asyncio.Lock()

    async def run(
        self,
        command: str,
        *,
        timeout: float | None = 120,
        input: str = "",
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> CommandResult:
        """Run `command` with bash in the working directory. Its background processes keep running."""
        request = self._build_request(command, input, timeout, env, user, self._options.output)
        self._is_modified = True
        self.access_count += 1
        return _to_command_result(await self._runtime.execute(request))

    async def verify(
        self,
        command: str,
        *,
        files: Files | None = None,
        timeout: float | None = 600,
        input: str = "",
        env: Mapping[str, str] | None = None,
        results: str | None = None,
        user: str | None = None,
        writable: bool = False,
        keep_processes: bool = False,
        in_place: bool = False,
    ) -> CommandResult:
        """Kill the agent's processes, and run `command` in a fresh sandbox over its files. Changes are discarded.

        `files` are read-only unless `writable`. `results` is a directory that starts empty; its files are returned in
        the result. With `keep_processes`, the agent's processes keep running, and the command shares their network.
        With `in_place`, it runs among them, in the agent's own sandbox.
        """
        self.access_count += 1
        limit = max(self._options.output, _MIN_VERIFIER_OUTPUT_BYTES)
        result, result_files = await Verification(
            self._runtime,
            self._build_request(command, input, timeout, env, user, limit),
            self._resolve_files(files),
            None if results is None else self._resolve_path(results),
            is_writable=writable,
            shares_network=keep_processes,
            is_in_place=in_place,
        ).run()
        command_result = _to_command_result(result, result_files)
        if command_result.truncated:
            _logger.warning("verify() truncated an output of more than %d bytes; raise output= to keep it", limit)
        return command_result

    async def read(self, path: str, *, default: str | None = None) -> str:
        """Return a file's text. If it cannot be read, return `default`, or raise `OSError` if that is `None`."""
        try:
            return (await self.read_bytes(path)).decode(errors="replace")
        except OSError:
            if default is None:
                raise
            return default

    async def read_bytes(self, path: str) -> bytes:
        self.access_count += 1
        return await self._files.read_bytes(path)

    async def write(self, path: str, content: Content, *, user: str | None = None) -> None:
        """Write text or bytes, or copy a host file or directory given as a `Path`. Missing parents are created."""
        self._is_modified = True
        self.access_count += 1
        await replace(self._files, user=user).write(path, content)

    async def download(
        self,
        path: str,
        destination: str | os.PathLike[str],
        *,
        max_bytes: int = MAX_READ_BYTES,
        exclude: Sequence[str] = (),
    ) -> None:
        """Copy a file, or a directory's regular files, to the host. Raise `OSError` beyond `max_bytes`.

        `exclude` has patterns for `tar --exclude`. What they match does not count towards `max_bytes`.
        """
        self.access_count += 1
        await replace(self._files, user="0").download(path, Path(destination), max_bytes, exclude)

    async def diff(self) -> str:
        """Return the agent's changes to the working directory as a git patch. Raise `OSError` beyond the limits."""
        self.access_count += 1
        if self._shells:  # an agent that never called its tools has changed nothing
            await self.begin_agent_access()
        async with self._baseline_lock:
            if not self._baseline.is_captured:
                async with self._open_pristine_runtime() as pristine:
                    await self._baseline.capture(pristine)
            return await self._baseline.diff(self._runtime)

    async def apply_diff(self, patch: str) -> None:
        """Apply a patch from `diff()` to the working directory. Raise `ValueError` if it does not apply."""
        await self.begin_agent_access()
        self.access_count += 1
        if patch:
            await patch_workdir(self._runtime, self.workdir, patch)

    async def list_changed_paths(self) -> list[str]:
        """Return the paths, other than directories, that differ from the image or root. Deleted ones are included."""
        self.access_count += 1
        return sorted(await self._runtime.call_backend(self._backend.list_changed_paths))

    async def snapshot(self) -> bytes | None:
        """Return the files and the `bash` tool's state. Processes keep running, and are not saved."""
        if not self._runtime.is_created:
            return None
        try:
            files = await self._runtime.call_backend(self._backend.export_files)
        except SnapshotError as error:
            raise EpisodeError(f"The sandbox has no snapshot: {error}.", terminal=True) from None
        states = [shell.state for shell in self._shells] + self._restored_shell_states[len(self._shells) :]
        return await asyncio.to_thread(encode_snapshot, self._options.backend, files, states)

    async def has_unsaved_state(self) -> bool:
        """Return whether there is a background process or a file in /dev/shm, which `snapshot()` omits."""
        if not self._runtime.is_agent_running:
            return False
        request = Request(CHECK_ALL_SAVED_SCRIPT, b"", _PROBE_TIMEOUT, MIB, MIB, is_file_operation=True)
        return (await self._runtime.execute(request)).exit_code != 0

    async def restore(self, snapshot: bytes | None) -> None:
        """Kill every process, and return to the `snapshot()` of a sandbox with the same options."""
        if snapshot is not None:
            files, states = await asyncio.to_thread(decode_snapshot, self._options.backend, snapshot)
        elif self._runtime.is_created:
            async with self._open_pristine_runtime() as pristine:
                files, states = await pristine.call_backend(pristine.backend.export_files), []
        else:
            return
        await self.begin_agent_access()
        await self._runtime.import_files(files)
        self._restored_shell_states = states
        for index, shell in enumerate(self._shells):
            shell.state = self._get_initial_shell_state(index)

    async def set_network(self, enabled: bool) -> None:
        """Allow or forbid outbound connections from now on, for the agent and for `verify()`."""
        await self._runtime.call_backend(lambda: self._backend.set_network(enabled))

    def tools(self, *, timeout: float = 120, user: str | None = None) -> list[Callable[..., Any]]:
        """Return the tools `bash`, `read_file`, `write_file` and `edit_file`. `timeout` applies to each command."""
        return self._create_tools(timeout, user).to_list()

    async def bind(self, path: Path) -> None:
        """Mount a host file or directory read-only for the agent. A running sandbox is restarted."""
        Path(path).stat()
        await self._runtime.bind(Path(path).absolute())

    async def listen(self) -> tuple[socket.socket, str]:
        """Return a listening Unix socket, and the URL at which programs in the sandbox reach it."""
        return await self._runtime.listen()

    async def begin_agent_access(self) -> None:
        """Capture the baseline of `diff()` once, unless a new sandbox can reproduce it later. The host calls it."""
        if not self._has_agent_started and self._is_modified:
            async with self._baseline_lock:
                if not self._has_agent_started:
                    await self._baseline.capture(self._runtime)
        self._has_agent_started = True

    async def close(self) -> None:
        """Kill every process and delete every file. The episode's cleanup calls this."""
        self._baseline.close()
        await self._runtime.close()

    def _create_tools(self, timeout: float, user: str | None = None) -> Tools:
        async def execute(request: Request) -> ProcessResult:
            await self.begin_agent_access()
            return await self._runtime.execute(replace(request, user=user))

        shell = Shell(execute, self._get_initial_shell_state(len(self._shells)), self.workdir, self._env)
        self._shells.append(shell)
        files = FileAccess(execute, self.workdir, home_prefix=self._exports)
        return Tools(files, shell, self, timeout, self._options.output)

    def _get_initial_shell_state(self, index: int) -> bytes:
        if index < len(self._restored_shell_states):
            return self._restored_shell_states[index]
        return to_bytes(f"cd {shlex.quote(self.workdir)}; shopt -s expand_aliases")

    @contextlib.asynccontextmanager
    async def _open_pristine_runtime(self) -> AsyncIterator[Runtime]:
        runtime = Runtime(type(self._backend)(self._options), self._initial_files)
        try:
            yield runtime
        finally:
            await runtime.close()

    def _build_request(
        self,
        command: str,
        input: str,
        timeout: float | None,
        env: Mapping[str, str] | None,
        user: str | None,
        limit: int,
    ) -> Request:
        if not isinstance(command, str):
            raise TypeError(f"command must be a string, not a {type(command).__name__}; use shlex.join()")
        if "\0" in command:  # it may contain model output, so the command fails and not the episode
            command = "echo 'bash: a command cannot contain a NUL character' >&2; exit 2"
        script = f"{self._exports}{format_exports(env or {})}cd {shlex.quote(self.workdir)} || exit; {command}"
        return Request(to_bytes(script), to_bytes(input), timeout, limit, limit, user)

    def _resolve_path(self, path: str) -> PurePosixPath:
        if "\0" in os.fspath(path):
            raise ValueError(f"the path {path!r} contains a NUL character")
        absolute_path = posixpath.normpath("/" + posixpath.join(self.workdir, path).lstrip("/"))
        return self._backend.resolve_path(PurePosixPath(absolute_path))

    def _resolve_files(self, files: Files | None) -> ResolvedFiles:
        for path, content in (files or {}).items():
            check_content(path, content)
            if isinstance(content, os.PathLike):
                Path(content).stat()
        resolved = {self._resolve_path(path): content for path, content in (files or {}).items()}
        return dict(sorted(resolved.items()))


async def open_sandbox(
    cleanup: Cleanup,
    *,
    files: Files | None = None,
    backend: str | None = None,
    image: str | None = None,
    build: str | os.PathLike[str] | None = None,
    root: str | os.PathLike[str] | None = None,
    workdir: str | None = DEFAULT_WORKDIR,
    env: Mapping[str, str] | None = None,
    user: str | None = None,
    network: bool = False,
    runtime: str | None = None,
    cpus: float | None = None,
    memory: int | str = 2 * GIB,
    processes: int = DEFAULT_PROCESSES,
    disk: int | str = GIB,
    output: int | str = MIB,
) -> Sandbox:
    """Return a sandbox that starts on first use and closes with the episode. Sizes are bytes, or text like "4GiB".

    `workdir=None` selects the image's working directory.
    """
    source = {"backend": backend, "image": image, "build": build, "root": root, "runtime": runtime}
    limits = {"cpus": cpus, "memory": memory, "processes": processes, "disk": disk, "output": output}
    arguments = source | limits | {"workdir": workdir, "user": user, "network": network}
    options = _validate_options(arguments)
    if workdir is None:
        probe = load_backend(options.backend)(options)
        try:
            options = _validate_options(arguments | {"workdir": await probe.get_image_workdir() or None})
        finally:
            await probe.close()
    sandbox = Sandbox(options, files, env)
    cleanup.register_cleanup("sandbox", sandbox.close)
    return sandbox


def _validate_options(arguments: Mapping[str, object]) -> Options:
    try:
        return Options.model_validate({name: value for name, value in arguments.items() if value is not None})
    except ValidationError as error:
        first_error = error.errors()[0]
        reason = first_error["msg"].removeprefix("Value error, ")
        raise ConfigurationError(f"open_sandbox() cannot use its {first_error['loc'][0]}: {reason}.") from None


def _to_command_result(result: ProcessResult, files: dict[str, bytes] | None = None) -> CommandResult:
    stdout, stderr = (stream.decode(errors="replace") for stream in (result.stdout, result.stderr))
    truncated = not (result.is_stdout_complete and result.is_stderr_complete)
    return CommandResult(result.exit_code, stdout, stderr, result.timed_out, files or {}, truncated)
