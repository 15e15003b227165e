"""The `Backend` on bubblewrap, and the classification of its startup errors."""

import asyncio
import contextlib
import itertools
import os
import shutil
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import ClassVar

from gym_host import ConfigurationError, EpisodeError
from gym_host_sandbox.backend import ResolvedFiles, make_out_of_memory_error
from gym_host_sandbox.bubblewrap.container import BubblewrapContainer, check_user
from gym_host_sandbox.bubblewrap.filesystem import AGENT_STORE, VERIFIER_HOME, VERIFIER_STORE, Filesystem, resolve_path
from gym_host_sandbox.bubblewrap.launcher.constants import STORE_DIRECTORY
from gym_host_sandbox.bubblewrap.launcher_client import NamespaceClient, StartError, find_bubblewrap
from gym_host_sandbox.options import Options

_USER_NAMESPACE_HINT = (
    "It needs user namespaces. In Docker, give the container --privileged. On Ubuntu 24.04 or later, set the sysctl "
    "kernel.apparmor_restrict_unprivileged_userns=0. Ubuntu 25.04 and later also confine bwrap with an AppArmor "
    "profile, whatever that sysctl says: unload it with "
    "`sudo apparmor_parser -R /etc/apparmor.d/bwrap-userns-restrict`, and link that file into /etc/apparmor.d/disable/"
)
_PERMISSION_ERROR_FRAGMENTS = ("namespace", "not permitted", "uid map", "Permission denied")


class BubblewrapBackend:
    _working_setups: ClassVar[set[tuple[object, ...]]] = set()
    """The options with which a sandbox has started in this process. A later failure with them is retryable."""

    def __init__(self, options: Options) -> None:
        for name in ("image", "build", "runtime"):
            if getattr(options, name) is not None:
                raise ConfigurationError(f"The bubblewrap back end has no {name}=. Use backend='docker', or root=.")
        check_user(options.user)
        self._bubblewrap = find_bubblewrap()
        self._slirp = _find_slirp() if options.network else None
        self._options = options
        self._setup = (options.root, options.network, options.cpus)
        self._client: NamespaceClient | None = None
        self._filesystem: Filesystem
        self._containers: dict[PurePosixPath, BubblewrapContainer] = {}
        """The agent's and the verifier's, by the store of their files."""
        self._ids = itertools.count(1)
        self._bound_count = 0
        self._has_results = self._agent_has_run = False

    @classmethod
    async def check_available(cls) -> None:
        find_bubblewrap()

    def resolve_path(self, path: PurePosixPath) -> PurePosixPath:
        return resolve_path(self._options, path)

    async def get_image_workdir(self) -> None:
        return None

    async def create(self, files: ResolvedFiles) -> None:
        with self._convert_errors():
            client = self._client = NamespaceClient(self._bubblewrap)
            await client.start()
            if self._slirp is not None:
                await client.call("set_network", self._slirp)
            self._filesystem = Filesystem(client, self._options)
            await self._filesystem.create(files)

    async def start_agent(self, bind_paths: Sequence[Path]) -> BubblewrapContainer:
        with self._convert_errors():
            await self._stop_container(AGENT_STORE)
            for path in bind_paths[self._bound_count :]:
                await self._filesystem.bind_read_only(path)
            self._bound_count = len(bind_paths)
            mounts = await self._filesystem.prepare_agent_mounts()
            container = await self._start_container(mounts, AGENT_STORE, "/root", isolate_network=False)
            self._agent_has_run = True
            return container

    async def start_verifier(
        self, files: ResolvedFiles, results: PurePosixPath | None, *, is_writable: bool, shares_network: bool
    ) -> BubblewrapContainer:
        with self._convert_errors():
            if not shares_network:
                await self._stop_container(AGENT_STORE)
            self._has_results = results is not None
            mounts = await self._filesystem.prepare_verifier_mounts(files, results, is_writable)
            # The default root is read-only, so only files in the home directory could change a program's behavior.
            home = "/root" if self._options.root else VERIFIER_HOME
            return await self._start_container(mounts, VERIFIER_STORE, home, isolate_network=not shares_network)

    async def stop_verifier(self) -> dict[str, bytes]:
        with self._convert_errors():
            if await self._containers[VERIFIER_STORE].stop():
                raise make_out_of_memory_error()
            del self._containers[VERIFIER_STORE]
            results = await asyncio.to_thread(self._filesystem.read_results) if self._has_results else {}
            await self._filesystem.unmount_layers(VERIFIER_STORE)
            return results

    async def check_starvation(self) -> None:
        with self._convert_errors():
            if AGENT_STORE in self._containers and await self._containers[AGENT_STORE].is_starved():
                raise make_out_of_memory_error()

    async def set_network(self, is_enabled: bool) -> None:
        assert self._client is not None
        with self._convert_errors():
            await self._client.call("set_network", _find_slirp() if is_enabled else None)

    async def listen(self, listener: socket.socket) -> str:
        assert self._client is not None
        address = PurePosixPath(STORE_DIRECTORY, f"socket-{next(self._ids)}")
        listener.bind(str(self._client.to_host_path(address)))
        self._client.to_host_path(address).chmod(0o666)
        listener.listen()
        with self._convert_errors():
            return f"http://127.0.0.1:{await self._client.call('start_relay', address)}"

    async def list_changed_paths(self) -> list[str]:
        with self._convert_errors():
            return await self._filesystem.list_changed_paths()

    async def export_files(self) -> bytes:
        with self._convert_errors():
            return await self._filesystem.export_files()

    async def import_files(self, data: bytes) -> None:
        with self._convert_errors():
            await self._stop_container(AGENT_STORE)
            await self._filesystem.import_files(data)
            self._agent_has_run = True

    async def close(self) -> None:
        for container in self._containers.values():
            container.close()
        if self._client is not None:
            await self._client.close()

    async def _start_container(
        self, mounts: list[object], store: PurePosixPath, home: str, isolate_network: bool
    ) -> BubblewrapContainer:
        assert self._client is not None
        container = self._containers[store] = BubblewrapContainer(self._client, self._options, next(self._ids))
        await container.start(mounts, list({store, AGENT_STORE}), home, isolate_network, store == VERIFIER_STORE)
        if container.failure_reason is None:
            self._working_setups.add(self._setup)
        elif not self._agent_has_run:  # otherwise the agent broke it, and is graded on the failing commands
            raise StartError(container.failure_reason)
        return container

    async def _stop_container(self, store: PurePosixPath) -> None:
        if store in self._containers and await self._containers.pop(store).stop():
            raise make_out_of_memory_error()
        await self._filesystem.unmount_layers(store)

    @contextlib.contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except StartError as error:
            reason = f"The sandbox does not start: {str(error).rstrip('.')}."
            if self._setup in self._working_setups:
                raise EpisodeError(reason, kind="sandbox_error") from None
            if "execvp bash" in reason:
                reason += f" Its root, {self._options.root}, must have bash."
            elif any(fragment in reason for fragment in _PERMISSION_ERROR_FRAGMENTS):
                reason += f" {_USER_NAMESPACE_HINT}."
            raise ConfigurationError(reason) from None


def _find_slirp() -> str:
    if (executable := shutil.which("slirp4netns")) is None:
        raise ConfigurationError(
            "A sandbox with network=True needs slirp4netns, and there is none on PATH: "
            "install it with `apt-get install slirp4netns` or `dnf install slirp4netns`."
        )
    return os.path.realpath(executable)
