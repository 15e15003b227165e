"""Creates and starts one sandbox's containers, and decides whose fault it is when one does not start."""

import asyncio
import contextlib
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from aiodocker import DockerError

from gym_host import ConfigurationError, EpisodeError
from gym_host_sandbox.backend import Content, ResolvedFiles
from gym_host_sandbox.docker import changes
from gym_host_sandbox.docker.archives import write_archive
from gym_host_sandbox.docker.container import DockerContainer
from gym_host_sandbox.docker.engine import Engine, is_connection_error
from gym_host_sandbox.docker.images import Image, make_image_error
from gym_host_sandbox.docker.init_process import INIT_ARGUMENTS
from gym_host_sandbox.docker.resources import Resources
from gym_host_sandbox.options import Options

Mounts = Sequence[Mapping[str, Any]]

_PROBE_PATH = PurePosixPath("/.gym-host-probe")


def describe_mount(source: object, target: object, *, is_writable: bool) -> dict[str, Any]:
    return {"Type": "bind", "Source": str(source), "Target": str(target), "ReadOnly": not is_writable}


class Launcher:
    def __init__(self, engine: Engine, options: Options, image: Image) -> None:
        self.engine = engine
        self.options = options
        self.image = image
        self.resources = Resources(engine, options)
        self.is_network_enabled = options.network
        self._bash_path = "bash"
        self._containers: dict[str, DockerContainer] = {}
        self._connection_states: dict[str, bool] = {}
        """Whether each container that was created on the sandbox's network is connected to it, by ID."""

    async def create_container(self, image_id: str, mounts: Mounts = (), network_peer_id: str | None = None) -> str:
        """Create a container, which shares the network namespace of `network_peer_id` if that is given."""
        network_mode = "none"
        if network_peer_id is not None:
            network_mode = f"container:{network_peer_id}"
        elif self.is_network_enabled or self.options.network or self._connection_states:
            network_mode = await self.resources.get_network_id()
        command = [self._bash_path, *INIT_ARGUMENTS]
        volumes: dict[str, object] = {path: {} for path in self.image.volumes}  # Podman's commit omits them
        try:
            container_id = await self.resources.create_container(
                image_id, command, mounts, network_mode, Volumes=volumes
            )
        except DockerError as error:
            if not is_connection_error(error):
                self._check_configuration(error.message)
            raise
        if network_peer_id is None and network_mode != "none":
            self._connection_states[container_id] = True
        return container_id

    async def start_first_container(self, container_id: str, files: ResolvedFiles) -> DockerContainer:
        """Copy the initial files to a container of the image itself, start it, and check the image and the options."""
        if self.options.runtime and self.engine.is_podman:
            await self._check_podman_runtime(container_id)
        if files:
            await self.upload_files(container_id, "/", files)
        container = await self._start_container(container_id)
        if (error := container.start_error) is not None:
            if "bash" in error and ("not found" in error or "no such file" in error):
                raise make_image_error(self.options, "must have bash on its PATH")
            self._check_configuration(error)
            raise EpisodeError(f"The sandbox does not start: {error}", kind="sandbox_error")
        self._bash_path = container.bash_path
        await self._create_workdir(container)
        if container.default_user not in ("0", "root"):
            await self._transfer_ownership(container, files)
        if self.options.runtime:
            await self._check_commit_support(container)
        return container

    async def start_later_container(self, container_id: str) -> DockerContainer:
        """Start a container over the agent's files. If they prevent it, its commands fail, and not the episode."""
        container = await self._start_container(container_id)
        if container.start_error is not None:
            self._check_configuration(container.start_error)
            control = await self._start_container(await self.create_container(self.image.id))
            if control.start_error is not None:
                raise EpisodeError(f"The sandbox does not start: {control.start_error}", kind="sandbox_error")
            await self.remove(control.id)
            container = await self._start_container(container_id)
        if container.is_running:
            await self._create_workdir(container)
        return container

    def can_apply_network(self, container_id: str) -> bool:
        """An engine cannot connect a container that was created without a network."""
        return container_id in self._connection_states or not self.is_network_enabled

    async def apply_network(self, container_id: str) -> None:
        if self._connection_states.get(container_id, self.is_network_enabled) != self.is_network_enabled:
            action = "connect" if self.is_network_enabled else "disconnect"
            path = f"networks/{await self.resources.get_network_id()}/{action}"
            await self.engine.request("POST", path, data={"Container": container_id})
            self._connection_states[container_id] = self.is_network_enabled

    async def upload_files(
        self, container_id: str, directory: str, files: Mapping[PurePosixPath, Content | None]
    ) -> None:
        with tempfile.TemporaryFile() as archive:
            await asyncio.to_thread(write_archive, archive, files)
            await self.engine.upload_archive(container_id, directory, archive)

    async def copy_volumes(self, source_id: str, target_id: str) -> None:
        """Copy the image's `VOLUME` directories, which a commit leaves out. Podman's archives would lose owners."""
        if not self.image.volumes:
            return
        mounts: list[dict[str, Any]] = []
        for directory, container_id in {"/.source": source_id, "/.target": target_id}.items():
            sources = await self.get_mount_sources(container_id)
            mounts += (
                describe_mount(sources[volume], f"{directory}/{index}", is_writable=container_id == target_id)
                for index, volume in enumerate(self.image.volumes)
            )
        helper = await self._start_container(await self.create_container(self.image.id, mounts))
        script = "shopt -s dotglob; rm -rf /.target/*/*; cp -a /.source/* /.target"
        exit_code, _, error = await helper.run_script(script)
        if exit_code != 0:
            raise EpisodeError(f"Cannot copy the image's volumes: {error}", kind="sandbox_error")
        await self.remove(helper.id)

    async def get_mount_sources(self, container_id: str) -> dict[str, str]:
        """Return where the engine stores each of the container's mounts, by its path in the container."""
        details = await self.engine.client.containers.container(container_id).show()
        return {mount["Destination"]: mount["Source"] for mount in details["Mounts"]}

    async def remove(self, resource_id: str) -> None:
        container = self._containers.pop(resource_id, None)
        async with container.shut_down() if container else contextlib.nullcontext():
            await self.resources.remove(resource_id)

    async def close(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            for container in self._containers.values():
                await stack.enter_async_context(container.shut_down())
            await self.resources.remove_all()

    async def _start_container(self, container_id: str) -> DockerContainer:
        container = DockerContainer(self.engine, self.options, self.image, container_id)
        self._containers[container_id] = container
        await container.start()
        if container.is_running:
            await self.apply_network(container_id)
        return container

    def _check_configuration(self, message: str) -> None:
        """Raise `ConfigurationError` if the engine's error `message` is about the sandbox's options."""
        runtime = self.options.runtime
        if runtime and runtime in message and "unknown" in message.lower():
            raise ConfigurationError(f"The engine has no runtime {runtime!r}: {message}")
        if "bind source path does not exist" in message:
            raise ConfigurationError(f"The engine must see the host's files in order to mount them: {message}")

    async def _check_podman_runtime(self, container_id: str) -> None:
        """Podman's API ignores a container's `Runtime`, and uses the service's."""
        details = await self.engine.request("GET", f"v4.0.0/libpod/containers/{container_id}/json", versioned_api=False)
        if (runtime := self.options.runtime) not in (actual := details["OCIRuntime"], PurePosixPath(actual).name):
            raise ConfigurationError(
                f"This Podman service uses the runtime {actual}, and cannot choose another for one container. "
                f"Start it with `podman --runtime {runtime} system service`."
            )

    async def _check_commit_support(self, container: DockerContainer) -> None:
        await container.init.request(f": >{_PROBE_PATH}")
        if (_PROBE_PATH, changes.ADDED) not in await changes.list_changes(self.engine, container.id):
            await container.check_interrupted()
            raise ConfigurationError(
                f"The runtime {self.options.runtime} hides a container's files from the engine, so they cannot be "
                "graded. Give runsc the flag --overlay2=none."
            )
        await container.init.request(f"rm {_PROBE_PATH}")

    async def _create_workdir(self, container: DockerContainer) -> None:
        workdir = shlex.quote(self.options.workdir)
        await container.init.request(f"[[ -d {workdir} ]] || {{ rm -f -- {workdir}; mkdir -p -- {workdir}; }}")

    async def _transfer_ownership(self, container: DockerContainer, files: ResolvedFiles) -> None:
        """Give the default user the initial files, and the directories that were created for them or as the workdir."""
        if not await container.has_user(container.default_user):
            await container.check_interrupted()
            raise make_image_error(self.options, f"has no user {container.default_user!r}")
        added = {path for path, kind in await changes.list_changes(self.engine, container.id) if kind == changes.ADDED}
        targets = [PurePosixPath(self.options.workdir), *files]
        created = added & {path for target in targets for path in (target, *target.parents)}
        if paths := shlex.join(map(str, changes.find_roots(created | files.keys()))):
            owner = shlex.quote(container.default_user)  # with a colon, chown also sets the user's login group
            await container.init.request(f"chown -hR -- {owner}: {paths} || chown -hR -- {owner} {paths}")
