"""A verifier: a container of an image that is committed from the agent's, with the verifier's files mounted."""

import asyncio
import shlex
import tempfile
from pathlib import PurePosixPath

from gym_host_sandbox.backend import MAX_RESULT_BYTES, Content, ResolvedFiles
from gym_host_sandbox.docker.archives import read_results
from gym_host_sandbox.docker.changes import find_roots
from gym_host_sandbox.docker.container import DockerContainer
from gym_host_sandbox.docker.launcher import Launcher, Mounts, describe_mount

_STAGING_DIRECTORY = "/.staging"
_MAX_RESULTS_ARCHIVE_BYTES = 16 * MAX_RESULT_BYTES


class Verifier:
    def __init__(self, launcher: Launcher, agent: DockerContainer, results: PurePosixPath | None) -> None:
        self._launcher = launcher
        self._agent = agent
        self._results = results
        self._resource_ids: list[str] = []
        self._container: DockerContainer
        self._staging_id: str
        self._staged_paths: dict[PurePosixPath, PurePosixPath] = {}

    async def start(self, files: ResolvedFiles, is_writable: bool) -> DockerContainer:
        """If the agent's container is running, share its network namespace."""
        image_id = await self._commit_container(self._agent)
        mounts = await self._stage_files(files, is_writable)
        await self._start_container(image_id, mounts)
        has_no_symlinks = " && ".join(f"[[ ! -L {shlex.quote(mount['Target'])} ]]" for mount in mounts)
        if mounts and not (self._container.is_running and await self._container.init.check(has_no_symlinks)):
            # The agent has left a symlink, or a file of another type, where a mount belongs.
            await self._container.stop()
            await self._start_container(image_id, ())
            if self._container.is_running:
                await self._container.init.request(_format_removal(mounts))
                await self._container.stop()
                image_id = await self._commit_container(self._container)
            await self._start_container(image_id, mounts)
        return self._container

    async def stop(self) -> dict[str, bytes]:
        """Remove everything that `start()` created, and return the results."""
        container = self._container
        await container.check_starvation()
        if container.is_running and self._results is not None:  # delete what would be downloaded in vain
            unused = rf"\( -type d -o -size +{MAX_RESULT_BYTES}c \)"
            search = f"find {shlex.quote(f'{self._results}/')} -mindepth 1 -maxdepth 1 {unused}"
            await container.init.request(f"kill -KILL -1; {search} -exec rm -rf {{}} +")
        await container.check_interrupted()
        await self._agent.check_interrupted()
        await self._launcher.remove(self._resource_ids.pop())
        results = await self._download_results()
        while self._resource_ids:
            await self._launcher.remove(self._resource_ids.pop())
        return results

    async def _commit_container(self, container: DockerContainer) -> str:
        self._resource_ids.append(image_id := await self._launcher.resources.commit_container(container.id))
        return image_id

    async def _start_container(self, image_id: str, mounts: Mounts) -> None:
        peer = self._agent if self._agent.is_running else None
        container_id = await self._launcher.create_container(image_id, mounts, peer.id if peer else None)
        self._resource_ids.append(container_id)
        await self._launcher.copy_volumes(self._agent.id, container_id)
        self._container = await self._launcher.start_later_container(container_id)
        self._container.network_peer = peer

    async def _stage_files(self, files: ResolvedFiles, is_writable: bool) -> Mounts:
        """Upload the files to the volume of a container that never starts, and return their mounts.

        Unlike a copy, a mount replaces the agent's files without running the agent's programs. Unlike a directory on
        the host, a volume is also available to a remote engine.
        """
        contents: dict[PurePosixPath, Content | None] = {**files}
        if self._results is not None:
            contents[self._results] = None
        if not contents:
            return []
        launcher = self._launcher
        self._staging_id = await launcher.resources.create_container(
            launcher.image.id, ["never-started"], Volumes={_STAGING_DIRECTORY: {}}
        )
        self._resource_ids.append(self._staging_id)
        roots = {root: PurePosixPath(str(index)) for index, root in enumerate(find_roots(contents))}
        for path in sorted(contents):
            root = next(candidate for candidate in (path, *path.parents) if candidate in roots)
            self._staged_paths[path] = roots[root] / path.relative_to(root)
        staged_files = {staged_path: contents[path] for path, staged_path in self._staged_paths.items()}
        await launcher.upload_files(self._staging_id, _STAGING_DIRECTORY, staged_files)
        volume = (await launcher.get_mount_sources(self._staging_id))[_STAGING_DIRECTORY]
        return [
            describe_mount(volume / staged_path, path, is_writable=is_writable or path == self._results)
            for path, staged_path in self._staged_paths.items()
            if path in roots or path == self._results
        ]

    async def _download_results(self) -> dict[str, bytes]:
        if self._results is None:
            return {}
        path = f"{_STAGING_DIRECTORY}/{self._staged_paths[self._results]}"
        with tempfile.TemporaryFile() as archive:
            await self._launcher.engine.download_archive(self._staging_id, path, archive, _MAX_RESULTS_ARCHIVE_BYTES)
            return await asyncio.to_thread(read_results, archive)


def _format_removal(mounts: Mounts) -> str:
    """Return a script that deletes the mounts' targets, and any of their parents that is not a directory."""
    targets = find_roots({PurePosixPath(mount["Target"]) for mount in mounts})
    parents = shlex.join(sorted({str(parent) for target in targets for parent in target.parents}))
    remove_parents = f'for path in {parents}; do [[ -d $path ]] || rm -f -- "$path"; done'
    return f"{remove_parents}; rm -rf -- {shlex.join(map(str, targets))}"
