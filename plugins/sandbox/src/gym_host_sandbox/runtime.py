"""The lifecycle of one sandbox: it starts the back end lazily, serializes the calls to it, and stores its failure."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path, PurePosixPath
from typing import Any, cast

from gym_host import ConfigurationError, EpisodeError, waiting
from gym_host_sandbox.backend import Backend, Container, ResolvedFiles
from gym_host_sandbox.execution import ProcessResult, Request, execute_request
from gym_host_sandbox.machine_load import compute_thread_allowance

_THREAD_CHECK_INTERVAL = 0.5


class Runtime:
    def __init__(self, backend: Backend, files: ResolvedFiles) -> None:
        self.backend = backend
        self._files = files
        self.is_created = False
        self._bind_paths: list[Path] = []
        self._agent: Container | None = None
        self._verifier: Container | None = None
        self._file_operations: set[asyncio.Task[ProcessResult]] = set()
        self._lock, self._close_lock = asyncio.Lock(), asyncio.Lock()
        self._transition_task: asyncio.Task[Any] | None = None
        self._failure: Exception | None = None
        self._thread_monitor: asyncio.Task[None] | None = None
        self._eviction: EpisodeError | None = None

    @property
    def is_agent_running(self) -> bool:
        return self._agent is not None and self._agent.is_running

    async def get_agent_container(self) -> Container:
        """Return the agent's container. If that has stopped, start a new one over the same files."""
        async with self._exclusive_access():
            if self._agent is None or not self._agent.is_running or self._verifier is not None:
                return await self._run_transition(self._start_agent)
            return self._agent

    async def execute(self, request: Request) -> ProcessResult:
        """Run `request` in the agent's container. Only `close()` interrupts a file operation."""
        execution = execute_request(await self.get_agent_container(), request)
        if request.is_file_operation:
            self._file_operations.add(task := asyncio.create_task(execution))
            task.add_done_callback(self._file_operations.discard)
            result = await asyncio.shield(task)
        else:
            result = await execution
        if self._eviction is not None:
            raise self._eviction
        return result

    async def verify[T](
        self,
        files: ResolvedFiles,
        results: PurePosixPath | None,
        run: Callable[[Container], Awaitable[T]],
        *,
        is_writable: bool,
        shares_network: bool,
    ) -> tuple[T, dict[str, bytes]]:
        async def start() -> Container:
            if shares_network:
                await self._start_agent()
            else:
                self._agent = None
            self._verifier = await self.backend.start_verifier(
                files, results, is_writable=is_writable, shares_network=shares_network
            )
            return self._verifier

        async with self._exclusive_access():
            return await run(await self._run_transition(start)), await self._run_transition(self._stop_verifier)

    async def bind(self, path: Path) -> None:
        async with self._exclusive_access():
            if path not in self._bind_paths:
                self._bind_paths.append(path)
                self._agent = None

    async def listen(self) -> tuple[socket.socket, str]:
        listener = socket.socket(socket.AF_UNIX)
        try:
            return listener, await self.call_backend(lambda: self.backend.listen(listener))
        except BaseException:
            listener.close()
            raise

    async def import_files(self, data: bytes) -> None:
        async def replace_files() -> None:
            self._agent = None
            await self.backend.import_files(data)

        await self.call_backend(replace_files)

    async def call_backend[T](self, step: Callable[[], Awaitable[T]]) -> T:
        async with self._exclusive_access():
            return await self._run_transition(step)

    async def close(self) -> None:
        self._failure = EpisodeError("the sandbox is closed, since its episode has ended", terminal=True)
        if self._thread_monitor is not None and self._eviction is None:
            self._thread_monitor.cancel()
        await self._cancel_transition()
        for task in self._file_operations:
            task.cancel()
        await self._close_backend()

    async def _cancel_transition(self) -> None:
        if self._transition_task is not None and self._transition_task.cancel():
            await asyncio.wait([self._transition_task])

    async def _close_backend(self) -> None:
        async with self._close_lock:
            await self.backend.close()

    async def _monitor_threads(self) -> None:
        """Evict the sandbox if it uses more than its allowance, before the host and other sandboxes fail to fork."""
        while self._eviction is None:
            await asyncio.sleep(_THREAD_CHECK_INTERVAL)
            if (allowance := compute_thread_allowance()) is None:
                continue
            containers = [container for container in (self._agent, self._verifier) if container is not None]
            if (count := sum([await container.count_local_threads() for container in containers])) > allowance:
                reason = (
                    f"The machine has few free process IDs, so the sandbox was stopped with {count} threads. "
                    "Raise kernel.pid_max and kernel.threads-max, or lower the concurrency."
                )
                self._failure = self._eviction = EpisodeError(reason, kind="starved")
        await self._cancel_transition()
        await self._close_backend()

    @contextlib.asynccontextmanager
    async def _exclusive_access(self) -> AsyncIterator[None]:
        async with self._lock:
            if self._transition_task is not None and not self._transition_task.done():
                await asyncio.wait([self._transition_task])
            if self._failure is not None:
                raise self._failure
            yield

    async def _run_transition[T](self, step: Callable[[], Awaitable[T]]) -> T:
        """Run `step` to completion even if the caller is cancelled, so that the sandbox's state stays consistent."""

        async def run_step() -> T | None:
            try:
                if self._file_operations:
                    await asyncio.wait(self._file_operations)
                if not self.is_created and self._failure is None:
                    self.is_created = True
                    self._thread_monitor = asyncio.create_task(self._monitor_threads())
                    await self.backend.create(self._files)
                if self._verifier is not None and step != self._stop_verifier:  # its caller was cancelled
                    await self._stop_verifier()
                return None if self._failure else await step()
            except (ConfigurationError, EpisodeError) as error:
                self._failure = self._failure or error
            except OSError as error:
                reason = f"The sandbox does not start: {str(error.strerror or error).rstrip('.')}."
                self._failure = self._failure or EpisodeError(reason, kind="sandbox_error")
            return None

        task = self._transition_task = asyncio.create_task(run_step())
        with waiting():  # starting a container, or building its image, is not the agent's time
            await asyncio.wait([task])
        if self._failure is not None:
            raise self._failure
        return cast("T", task.result())

    async def _start_agent(self) -> Container:
        if self._agent is None or not self._agent.is_running:
            self._agent = await self.backend.start_agent(tuple(self._bind_paths))
        return self._agent

    async def _stop_verifier(self) -> dict[str, bytes]:
        self._verifier = None
        return await self.backend.stop_verifier()
