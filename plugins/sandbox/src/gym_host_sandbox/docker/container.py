"""A container from its start until it stops, and the commands in it."""

import asyncio
import contextlib
import os
import shlex
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from typing import Any

from aiodocker import DockerError

from gym_host import EpisodeError
from gym_host_sandbox.backend import KILLED_EXIT_CODE, MAX_SNAPSHOT_BYTES, Command, make_out_of_memory_error
from gym_host_sandbox.docker.cpu_meter import CpuMeter
from gym_host_sandbox.docker.engine import Channel, Engine, call_with_retries, is_connection_error
from gym_host_sandbox.docker.execution import WRAPPER_ARGUMENTS, Execution
from gym_host_sandbox.docker.images import Image
from gym_host_sandbox.docker.init_process import DISCONNECTED_EXIT_CODE, InitProcess
from gym_host_sandbox.options import Options
from gym_host_sandbox.output import OutputBuffer

_NOT_STARTED_EXIT_CODE = 127
_START_ATTEMPTS = 3
_SCRIPT_TIMEOUT = 600
_MAX_BACKGROUND_STREAMS = 32
_MIN_DISK_CHECK_INTERVAL, _MAX_DISK_CHECK_INTERVAL = 3, 30
_DISK_CHECK_COST_RATIO = 200
"""The interval between measurements of the disk usage, as a multiple of their duration."""
_PROCESS_LIMIT_NOTICE = b"[All processes were killed, since the sandbox was at its limit of processes.]\n"


class DockerContainer:
    def __init__(self, engine: Engine, options: Options, image: Image, container_id: str) -> None:
        self.id = container_id
        self._engine = engine
        self._options = options
        self._image = image
        self._handle = engine.client.containers.container(container_id)
        self._tasks: set[asyncio.Task[None]] = set()
        self._background_readers: list[asyncio.Task[None]] = []
        self._is_stopped = True
        self._disk_usage = 0
        self.init: InitProcess
        self._meter: CpuMeter
        self.bash_path = "bash"
        self.default_user = options.user or image.user or "0"
        self.is_gvisor = any(name in (options.runtime or "") for name in ("runsc", "gvisor"))
        self.network_peer: DockerContainer | None = None
        """The container whose servers this one's commands may wait for."""
        self.start_error: str | None = None
        """Why it did not start. Its commands then fail."""

    @property
    def is_running(self) -> bool:
        return not self._is_stopped and self.init.is_connected

    async def start(self) -> None:
        """Set `start_error` if the runtime or bash fails."""
        try:
            self.init = InitProcess(await Channel.open(self._handle.attach(stdin=True, stdout=True, stderr=True)))
            self._is_stopped = False
            self._meter = CpuMeter(self.init, self._options.cpus, self._engine.is_local)
            await self._handle.start()
            if bash_path := await self.init.initialize():
                self.bash_path = bash_path
                self.start_task(self._enforce_disk_limit())
                return
            self.start_error = self.init.error_output.decode(errors="replace").strip() or "bash did not start"
        except DockerError as error:
            if is_connection_error(error) or "no such container" in error.message.lower():
                raise
            self.start_error = error.message
        async with self.shut_down():
            with contextlib.suppress(DockerError):  # it may never have started
                await self._handle.stop(t=0)

    async def stop(self) -> None:
        """Kill every process, and wait until they have exited."""
        if not self._is_stopped:
            await self.check_starvation()
            await self.check_interrupted()
            async with self.shut_down():
                await call_with_retries(lambda: self._handle.stop(t=0))

    @contextlib.asynccontextmanager
    async def shut_down(self) -> AsyncIterator[None]:
        """Close every connection, around a request that stops or removes the container.

        That of PID 1 closes last, since Podman fails such a request if the container exits during it.
        """
        was_started, self._is_stopped = not self._is_stopped, True
        for task in (tasks := list(self._tasks)):
            task.cancel()
        try:
            await asyncio.gather(*tasks, return_exceptions=True)
            yield
        finally:
            if was_started:
                await self.init.close()

    async def check_interrupted(self) -> None:
        """Raise `EpisodeError` if something outside the sandbox has stopped the container or broken its connection."""
        if self._is_stopped or await self.init.request(":") is not None or self._is_stopped:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(5):
                await self._handle.wait()
        state = (await self._handle.show())["State"]
        is_external = state["Running"] or state["ExitCode"] in (DISCONNECTED_EXIT_CODE, KILLED_EXIT_CODE, -1, 255)
        if is_external and not state["OOMKilled"] and not self._is_stopped:
            raise EpisodeError("The container was stopped or disconnected from outside.", kind="sandbox_error")

    async def check_starvation(self) -> None:
        if self.is_running and await self.init.check("is_killed_by_machine"):
            raise make_out_of_memory_error()

    async def count_local_threads(self) -> int:
        if not (self.is_running and self._engine.is_local):
            return 0
        reply = await self.init.request("read_counter pids.current || read_counter pids/pids.current; reply=$value")
        return int(reply) if reply and reply.isdecimal() else 0

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `coroutine` until the container stops."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def open_process(self, arguments: Sequence[str], user: str) -> Channel:
        return await Channel.open((await self._handle.exec(arguments, stdin=True, user=user)).start())

    async def get_cpu_delay(self) -> float | None:
        # gVisor counts the time that a thread waits for the host's CPUs as its usage.
        if not self.is_running or self.is_gvisor:
            return None
        delay = await self._meter.measure()
        if delay is not None and self.network_peer is not None:
            delay += await self.network_peer.get_cpu_delay() or 0
        return delay

    async def has_user(self, user: str) -> bool:
        return (name := user.partition(":")[0]).isdigit() or await self.init.check(f"id -- {shlex.quote(name)}")

    async def run_script(self, script: str, input: bytes = b"", user: str = "0") -> tuple[int, bytes, str]:
        """Run one of the back end's own scripts, and return its exit code, stdout and stderr."""
        stdout, stderr = OutputBuffer(2 * MAX_SNAPSHOT_BYTES), OutputBuffer(1024)
        async with asyncio.timeout(_SCRIPT_TIMEOUT):
            exit_code = await self.execute(Command(os.fsencode(script), input, stdout, stderr, user, True))
        return exit_code, stdout.content, stderr.content.decode(errors="replace").strip()

    async def execute(self, command: Command) -> int:
        if self.start_error is not None:
            command.stderr.write(f"The sandbox does not start: {self.start_error}".encode())
            return _NOT_STARTED_EXIT_CODE
        try:
            with self._engine.convert_errors(), self._meter.track_command(), self._track_peer():
                exit_code = await self._execute(command)
                if exit_code is None:
                    await self.check_interrupted()
        except EpisodeError, RuntimeError:  # the client raises RuntimeError once it is closed
            if not self._is_stopped:
                raise
            exit_code = None
        return KILLED_EXIT_CODE if exit_code is None else exit_code

    def _track_peer(self) -> contextlib.AbstractContextManager[None]:
        return self.network_peer._meter.track_command() if self.network_peer else contextlib.nullcontext()

    async def _execute(self, command: Command) -> int | None:
        """Return `None` if the wrapper or the container was killed."""
        user = command.user or self.default_user
        for _ in range(_START_ATTEMPTS):
            if not self.is_running:
                return None
            with self._meter.track_start():
                if self._is_disk_full:
                    await self._measure_disk_usage()
                started = await self._start_wrapper(user)
            if not isinstance(started, str):
                return await self._run_command(command, *started)
            if await self.init.check("is_at_process_limit && kill -KILL -1"):
                if not command.is_file_operation:
                    command.stderr.write(_PROCESS_LIMIT_NOTICE)
            elif self.is_running and not await self._can_start_bash(user):
                command.stderr.write(f"bash does not start as the user {user}: {started}".encode())
                return _NOT_STARTED_EXIT_CODE if self.is_running else None
        raise EpisodeError(f"The container engine cannot start a command: {started}", kind="sandbox_error")

    async def _start_wrapper(self, user: str) -> tuple[Execution, int] | str:
        """Return the execution and its PID, or else an error message."""
        try:
            execution = Execution(await self.open_process([self.bash_path, *WRAPPER_ARGUMENTS], user))
        except DockerError as error:
            if is_connection_error(error):
                raise
            return str(error.message)
        pid = None
        try:
            pid = await execution.read_pid()
        finally:
            if pid is None:
                await execution.close()
        return execution.error_output.decode(errors="replace").strip() if pid is None else (execution, pid)

    async def _can_start_bash(self, user: str) -> bool:
        """Return whether the files that a command needs are intact, so that its failure to start is the engine's."""
        condition = '[[ -f /etc/passwd && -f /etc/group && $("$BASH" -pc "echo 1") == 1 ]]'
        return await self.init.check(condition) and await self.has_user(user)

    async def _run_command(self, command: Command, execution: Execution, pid: int) -> int | None:
        prelude = f"ulimit -c 0; ulimit -f {0 if self._is_disk_full else self._options.disk // 1024}"
        if not self._image.sets_home:  # Podman would keep root's for every user
            prelude += "; unset HOME; export HOME=~"
        try:
            return await execution.run(command, prelude)
        except asyncio.CancelledError:
            await self.init.request(f"kill_tree {pid}; kill -KILL -- -{pid}")
            raise
        finally:
            if execution.has_background_writers and self.is_running:
                self._background_readers = [task for task in self._background_readers if not task.done()]
                self._background_readers.append(self.start_task(execution.discard_output()))
                if len(self._background_readers) > _MAX_BACKGROUND_STREAMS:
                    self._background_readers.pop(0).cancel()
                await asyncio.sleep(0)  # a task that is cancelled before it starts would not close the connection
            else:
                await execution.close()

    @property
    def _is_disk_full(self) -> bool:
        return self._disk_usage > self._options.disk

    async def _measure_disk_usage(self) -> None:
        self._disk_usage = (await self._handle.show(size=True)).get("SizeRw") or 0

    async def _enforce_disk_limit(self) -> None:
        """Measure, since engines have quotas only on some filesystems. Beyond the limit, kill whatever may write."""
        interval: float = _MIN_DISK_CHECK_INTERVAL
        while True:
            await asyncio.sleep(interval)
            previous_usage, start_time = self._disk_usage, time.monotonic()
            with contextlib.suppress(EpisodeError), self._engine.convert_errors():
                await self._measure_disk_usage()
            interval = (time.monotonic() - start_time) * _DISK_CHECK_COST_RATIO
            interval = min(max(interval, _MIN_DISK_CHECK_INTERVAL), _MAX_DISK_CHECK_INTERVAL)
            if self._is_disk_full and self._disk_usage > previous_usage:
                await self.init.request("kill -KILL -1")
