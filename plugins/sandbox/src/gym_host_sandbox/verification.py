"""Runs a verifier, and runs it again if something outside the sandbox may have decided its result."""

import asyncio
import contextlib
import fcntl
import os
import statistics
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from gym_host import waiting
from gym_host_sandbox.backend import KILLED_EXIT_CODE, MAX_RESULT_BYTES, Container, ResolvedFiles
from gym_host_sandbox.execution import ProcessResult, Request, execute_request
from gym_host_sandbox.files import MAX_READ_BYTES, FileAccess, iter_archive
from gym_host_sandbox.machine_load import count_machine_threads
from gym_host_sandbox.runtime import Runtime

_LOCK_POLL_INTERVAL = 0.05
_LOAD_SAMPLE_COUNT, _LOAD_SAMPLE_INTERVAL = 5, 0.02
_MAX_SLOWDOWN = 8


@dataclass(slots=True)
class Verification:
    runtime: Runtime
    request: Request
    files: ResolvedFiles
    results: PurePosixPath | None
    is_writable: bool
    shares_network: bool
    is_in_place: bool
    _measures_own_time: bool = True
    _runs_alone: bool = False

    def __post_init__(self) -> None:
        if PurePosixPath("/") in (*self.files, self.results):
            raise ValueError("verify() cannot replace all of /; name the directories or files in it")
        for path in self.files:
            if self.results and path.is_relative_to(self.results):
                raise ValueError(
                    f"{path} cannot be in files, since {self.results} is the results directory and starts empty"
                )

    async def run(self) -> tuple[ProcessResult, dict[str, bytes]]:
        """A SIGKILL from outside looks like one from the code under test, but only the latter recurs."""
        result, result_files = await self._run_once()
        is_suspect = not self._measures_own_time if result.timed_out else result.exit_code == KILLED_EXIT_CODE
        if not is_suspect:
            return result, result_files
        self._runs_alone = result.timed_out
        return await self._run_once()

    async def _run_once(self) -> tuple[ProcessResult, dict[str, bytes]]:
        if self.is_in_place:
            outcome = await self._run_in_place()
        else:
            outcome = await self.runtime.verify(
                self.files,
                self.results,
                self._execute,
                is_writable=self.is_writable,
                shares_network=self.shares_network,
            )
        if self.is_in_place or self.shares_network:  # the agent's container has not been stopped
            await self.runtime.call_backend(self.runtime.backend.check_starvation)
        return outcome

    async def _execute(self, container: Container) -> ProcessResult:
        self._measures_own_time = await container.get_cpu_delay() is not None
        async with contextlib.nullcontext() if self._measures_own_time else _lock_machine(self._runs_alone):
            request = self.request
            if self._runs_alone and request.timeout is not None:
                request = replace(request, timeout=request.timeout * await _estimate_slowdown())
            return await execute_request(container, request)

    async def _run_in_place(self) -> tuple[ProcessResult, dict[str, bytes]]:
        """The agent can make any of these file operations fail, so that is a result and not an exception."""
        access = FileAccess(self.runtime.execute, "/", "0")
        try:
            await self._remove_inputs(access)
            for path, content in self.files.items():
                await access.write(str(path), content)
            if self.results:
                await access.run_script(str(self.results), 'mkdir -p -- "$f" && chmod 777 -- "$f"')
            result = await self._execute(await self.runtime.get_agent_container())
            return result, await self._read_results(access)
        except OSError as error:
            return ProcessResult(1, stderr=os.fsencode(f"verify() cannot use the sandbox's files: {error}")), {}
        finally:
            with contextlib.suppress(OSError):
                await self._remove_inputs(access)

    async def _remove_inputs(self, access: FileAccess) -> None:
        paths = [*self.files, *([self.results] if self.results else [])]
        script = 'while IFS= read -rd "" p; do rm -rf -- "$p" || exit; done'
        await access.run_script("/", script, b"".join(bytes(path) + b"\0" for path in paths))

    async def _read_results(self, access: FileAccess) -> dict[str, bytes]:
        if self.results is None:
            return {}
        script = (
            'cd -- "$f" || exit 0; shopt -s nullglob dotglob; names=(); total=0; '
            "while read -rd '' size name; do [[ -f $name && ! -L $name ]] && "
            f'(((total += size) <= {MAX_RESULT_BYTES})) && names+=("$name"); '
            "done < <(stat --printf '%s %n\\0' . ./* | sort -zn); "
            'tar -cf - --no-recursion . "${names[@]}"; (($? < 2))'
        )
        archive = await access.run_script(str(self.results), script)
        return {member.name: content for member, content in iter_archive(archive, MAX_READ_BYTES) if not member.isdir()}


async def _estimate_slowdown() -> float:
    """Return the factor by which the machine's busy threads, such as other agents', would slow down one more.

    Call it before the verifier's command starts, so that the code under test cannot raise it.
    """
    counts = []
    with waiting():
        for _ in range(_LOAD_SAMPLE_COUNT):
            await asyncio.sleep(_LOAD_SAMPLE_INTERVAL)
            with contextlib.suppress(OSError):  # not Linux
                counts.append(count_machine_threads()[0])
    return min(max(statistics.median(counts or [0]) / (os.process_cpu_count() or 1), 1), _MAX_SLOWDOWN)


@contextlib.asynccontextmanager
async def _lock_machine(is_exclusive: bool) -> AsyncIterator[None]:
    """Hold a readers-writer lock that all workers share. The turnstile keeps new readers from starving a writer."""
    prefix = Path(tempfile.gettempdir(), f"gym-host-verify-{os.getuid()}")
    with prefix.with_suffix(".turnstile").open("ab") as turnstile, prefix.with_suffix(".lock").open("ab") as lock:
        await _acquire_lock(turnstile.fileno(), fcntl.LOCK_EX)
        await _acquire_lock(lock.fileno(), fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH)
        fcntl.flock(turnstile, fcntl.LOCK_UN)
        yield


async def _acquire_lock(fd: int, operation: int) -> None:
    while True:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(fd, operation | fcntl.LOCK_NB)
        with waiting():
            await asyncio.sleep(_LOCK_POLL_INTERVAL)
