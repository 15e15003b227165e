"""The `Backend` on a container engine. The agent's files are the writable layer of a container that it restarts."""

import asyncio
import contextlib
import shlex
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from gym_host import ConfigurationError, EpisodeError
from gym_host_sandbox.backend import ResolvedFiles
from gym_host_sandbox.docker import changes, prepare_image, relay
from gym_host_sandbox.docker.container import DockerContainer
from gym_host_sandbox.docker.engine import Engine
from gym_host_sandbox.docker.images import load_image, make_image_error
from gym_host_sandbox.docker.launcher import Launcher, describe_mount
from gym_host_sandbox.docker.verifier import Verifier
from gym_host_sandbox.options import Options

_RESERVED_DIRECTORIES = ("/dev", "/proc", "/sys")
_FIRST_RELAY_PORT = 61080
"""Above the ephemeral ports."""


class DockerBackend:
    def __init__(self, options: Options) -> None:
        if options.root is not None:
            raise ConfigurationError("The docker back end has no root=. Use image= or build=.")
        if (options.image is None) == (options.build is None):
            raise ConfigurationError("The docker back end needs either image= or build=.")
        self._options = options
        self._engine: Engine
        self._launcher: Launcher
        self._verifier: Verifier
        self._exit_stack = contextlib.AsyncExitStack()
        self._initial_files: ResolvedFiles = {}
        self._agent: DockerContainer | None = None
        self._bind_paths: Sequence[Path] = ()
        self._committed_changes: changes.Changes = set()
        """The changes of the agent's earlier containers, which are now part of its image."""
        self._relay_paths: dict[int, Path] = {}
        self._has_relay_started = False

    @classmethod
    async def check_available(cls) -> None:
        async with Engine() as engine:
            with engine.convert_errors():
                await engine.connect(use_cache=False)

    def resolve_path(self, path: PurePosixPath) -> PurePosixPath:
        if any(path.is_relative_to(directory) for directory in _RESERVED_DIRECTORIES):
            raise ValueError(f"{path} is reserved: the engine mounts {', '.join(_RESERVED_DIRECTORIES)}")
        return path

    async def get_image_workdir(self) -> str | None:
        return (await prepare_image(image=self._options.image, build=self._options.build)).workdir

    async def create(self, files: ResolvedFiles) -> None:
        self._engine = await self._exit_stack.enter_async_context(Engine())
        image = await load_image(self._engine, self._options.image, self._options.build)
        self._launcher = Launcher(self._engine, self._options, image)
        self._exit_stack.push_async_callback(self._launcher.close)
        self._initial_files = files

    async def start_agent(self, bind_paths: Sequence[Path]) -> DockerContainer:
        with self._engine.convert_errors():
            agent, image = await self._start_agent_container(tuple(bind_paths)), self._launcher.image
            if agent.is_running:
                for port in self._relay_paths:
                    await self._start_relay(agent, port)
                if image.entrypoint:  # with the arguments that Harbor gives it
                    entrypoint = shlex.join([*image.entrypoint, "sh", "-c", "sleep infinity"])
                    script = f"cd {shlex.quote(image.workdir or '/')}; {entrypoint} &>/dev/null &"
                    await agent.run_script(script, user=image.user or "0")
            return agent

    async def start_verifier(
        self, files: ResolvedFiles, results: PurePosixPath | None, *, is_writable: bool, shares_network: bool
    ) -> DockerContainer:
        with self._engine.convert_errors():
            agent = self._agent or await self._start_agent_container(())
            if not shares_network:
                await agent.stop()
            elif agent.is_gvisor:
                raise ConfigurationError("gVisor cannot share a network between containers. Use verify(in_place=True).")
            self._verifier = Verifier(self._launcher, agent, results)
            return await self._verifier.start(files, is_writable)

    async def stop_verifier(self) -> dict[str, bytes]:
        with self._engine.convert_errors():
            return await self._verifier.stop()

    async def check_starvation(self) -> None:
        if self._agent is not None:
            await self._agent.check_starvation()

    async def set_network(self, is_enabled: bool) -> None:
        with self._engine.convert_errors():
            self._launcher.is_network_enabled = is_enabled
            if self._agent is not None and self._agent.is_running:
                if self._launcher.can_apply_network(self._agent.id):
                    await self._launcher.apply_network(self._agent.id)
                else:
                    await self._agent.stop()

    async def listen(self, listener: socket.socket) -> str:
        directory = self._exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="gym-host-relay-"))
        port = _FIRST_RELAY_PORT + len(self._relay_paths)
        self._relay_paths[port] = Path(directory, "socket")
        listener.bind(str(self._relay_paths[port]))
        listener.listen()
        if self._agent is not None and self._agent.is_running:
            with self._engine.convert_errors():
                await self._start_relay(self._agent, port)
        return f"http://127.0.0.1:{port}"

    async def list_changed_paths(self) -> list[str]:
        with self._engine.convert_errors():
            return await changes.list_changed_files(*await self._get_changes())

    async def export_files(self) -> bytes:
        with self._engine.convert_errors():
            agent, agent_changes = await self._get_changes()
            volumes = {(PurePosixPath(volume), changes.ADDED) for volume in self._launcher.image.volumes}
            return await changes.export_changes(agent, agent_changes | volumes, self._bind_paths)

    async def import_files(self, data: bytes) -> None:
        with self._engine.convert_errors():
            if self._agent is not None:
                await self._launcher.remove(self._agent.id)
            self._agent, self._initial_files, self._committed_changes = None, {}, set()
            agent = await self._start_agent_container(self._bind_paths)
            await changes.import_changes(agent, data)
            await agent.stop()

    async def close(self) -> None:
        await asyncio.shield(self._exit_stack.aclose())

    async def _get_changes(self) -> tuple[DockerContainer, changes.Changes]:
        """Return the agent's container, which is started if necessary, and its changes to the image."""
        agent = self._agent
        if agent is None or not agent.is_running:
            agent = await self._start_agent_container(self._bind_paths)
        all_changes = self._committed_changes | await changes.list_changes(self._engine, agent.id)
        return agent, changes.exclude_mounts(all_changes, self._bind_paths)

    async def _start_agent_container(self, bind_paths: Sequence[Path]) -> DockerContainer:
        launcher, previous = self._launcher, self._agent
        mounts = [describe_mount(path, path, is_writable=False) for path in bind_paths]
        if previous is None:
            container_id = await launcher.create_container(launcher.image.id, mounts)
            self._agent = await launcher.start_first_container(container_id, self._initial_files)
        else:
            await previous.stop()
            container_id = previous.id
            if bind_paths != self._bind_paths or not launcher.can_apply_network(previous.id):
                self._committed_changes |= await changes.list_changes(self._engine, previous.id)
                image_id = await launcher.resources.commit_container(previous.id)
                container_id = await launcher.create_container(image_id, mounts)
                await launcher.copy_volumes(previous.id, container_id)
                await launcher.remove(previous.id)
            self._agent = await launcher.start_later_container(container_id)
        self._bind_paths = bind_paths
        return self._agent

    async def _start_relay(self, container: DockerContainer, port: int) -> None:
        interpreter = await container.init.request(relay.FIND_INTERPRETER_SCRIPT)
        if interpreter and await relay.start_relay(self._engine, container, interpreter, port, self._relay_paths[port]):
            self._has_relay_started = True
        elif not self._has_relay_started:  # otherwise the agent has broken it
            await container.check_interrupted()
            if interpreter:
                raise EpisodeError(f"The sandbox cannot listen on port {port}.", kind="sandbox_error")
            raise make_image_error(self._options, "needs perl or python3, through which an agent reaches the host")
