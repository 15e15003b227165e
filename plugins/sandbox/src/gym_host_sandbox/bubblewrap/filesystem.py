"""The mounts and filesystem layers of each container.

The agent's files are one layer, in a tmpfs of size `disk`, over the root filesystem if there is one. A verifier gets a
second layer on top, which is discarded afterwards.
"""

import asyncio
import contextlib
import errno
import stat
from pathlib import Path, PurePosixPath
from typing import ClassVar, cast

from gym_host import ConfigurationError, EpisodeError
from gym_host_sandbox.backend import MAX_RESULT_BYTES, MAX_SNAPSHOT_BYTES, ResolvedFiles, SnapshotError
from gym_host_sandbox.bubblewrap import system
from gym_host_sandbox.bubblewrap.container import COMMANDS_DIRECTORY
from gym_host_sandbox.bubblewrap.launcher.constants import NOBODY_ID, STORE_DIRECTORY
from gym_host_sandbox.bubblewrap.launcher.etc import HOSTS, RESOLVER
from gym_host_sandbox.bubblewrap.launcher_client import NamespaceClient, RequestError, StartError, is_root
from gym_host_sandbox.bubblewrap.layer import Layer, resolve
from gym_host_sandbox.options import MIB, Options

VERIFIER_HOME = "/dev/shm/home"
"""Outside the layers, so that it contains none of the agent's files."""

_BYTES_PER_FILE = 4096
_RESERVED_INODES = 8
_OPAQUE_ATTRIBUTE = {True: "trusted.overlay.opaque", False: "user.overlay.opaque"}
"""By `is_root()`. It marks a directory that hides the lower layers' directory."""
_APT_AS_ROOT = 'APT::Sandbox::User "root";\n'
"""Stops apt from switching to its own user, since a sandbox has only one user."""
_TRANSIENT_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO)
_MOUNT_POINTS = tuple(map(PurePosixPath, ("/proc", "/dev", COMMANDS_DIRECTORY)))
AGENT_STORE, VERIFIER_STORE, _ROOT, _ARCHIVE = (
    PurePosixPath(STORE_DIRECTORY, name) for name in ("agent", "verifier", "root", "archive")
)
_MERGED = {store: store.with_suffix(".merged") for store in (AGENT_STORE, VERIFIER_STORE)}


def resolve_path(options: Options, path: PurePosixPath) -> PurePosixPath:
    """Resolve the symlinks of the root filesystem in `path`. Raise `ValueError` if it is reserved."""
    resolved = resolve(options.root, str(path))
    for reserved in (*_MOUNT_POINTS, *(() if options.root else system.READ_ONLY)):
        if f"{resolved}/".startswith(f"{reserved}/"):
            raise ValueError(
                f"{str(path)!r} is in {reserved}, which is reserved for the system; choose another path, or pass root="
            )
    return resolved


class Filesystem:
    _supports_overlay: ClassVar[bool] = False

    def __init__(self, client: NamespaceClient, options: Options) -> None:
        self._client = client
        self._options = options
        self._bind_arguments: list[object] = []
        self._mount_points: dict[PurePosixPath, list[PurePosixPath]] = {AGENT_STORE: [], VERIFIER_STORE: []}

    async def create(self, files: ResolvedFiles) -> None:
        client, root = self._client, self._options.root
        for directory in (AGENT_STORE, VERIFIER_STORE, _ROOT, *_MERGED.values()):
            client.to_host_path(directory).mkdir()
        await client.call("mount", "tmpfs", AGENT_STORE, self._tmpfs_options)
        await self._check_overlay_support()
        if root is not None:
            await self._mount_root(root)
        layer = self._create_layer(AGENT_STORE)
        for name in ("/root", "/tmp", "/var/tmp"):
            layer.make_directory(resolve(root, name))
        if root is not None:
            layer.add(resolve(root, "/etc/hosts"), HOSTS)
            if (root / (apt := resolve(root, "/etc/apt/apt.conf.d")).relative_to("/")).is_dir():
                layer.add(apt / "99one-user", _APT_AS_ROOT)
            layer.add(resolve(root, "/etc/resolv.conf"), RESOLVER)
        await self._add_files(layer, files)

    async def bind_read_only(self, path: Path) -> None:
        """Bind a host path from the agent's next start on.

        It is mounted at a staging path first, since the sandbox's user may lack permission to traverse its parents.
        """
        staging_path = PurePosixPath(STORE_DIRECTORY, f"program-{len(self._bind_arguments)}")
        host_path = self._client.to_host_path(staging_path)
        host_path.mkdir() if path.is_dir() else host_path.touch()
        await self._client.call("bind", path, staging_path)
        self._bind_arguments += ("--ro-bind", staging_path, resolve(self._options.root, str(path)))

    async def prepare_agent_mounts(self) -> list[object]:
        """Mount the agent's overlay if it needs one, and return bubblewrap's mount arguments."""
        if self._options.root is None:
            return [*self._build_mount_arguments(AGENT_STORE / "files", AGENT_STORE), *self._bind_arguments]
        # Mounting an overlay creates temporary files. Placeholders reserve their inodes in case the disk fills up.
        placeholders = [self._client.to_host_path(AGENT_STORE / f"spare-{index}") for index in range(_RESERVED_INODES)]
        for path in placeholders:
            path.unlink(missing_ok=True)
        await self._mount_overlay(AGENT_STORE, [_ROOT])
        with contextlib.suppress(OSError):
            for path in placeholders:
                path.touch()
        return [*self._build_mount_arguments(_MERGED[AGENT_STORE], AGENT_STORE), *self._bind_arguments]

    async def prepare_verifier_mounts(
        self, files: ResolvedFiles, results: PurePosixPath | None, is_writable: bool
    ) -> list[object]:
        await self._client.call("mount", "tmpfs", VERIFIER_STORE, self._tmpfs_options)
        self._mount_points[VERIFIER_STORE].append(VERIFIER_STORE)
        layer, input_layer = (
            self._create_layer(VERIFIER_STORE),
            Layer(self._client.to_host_path(VERIFIER_STORE / "given")),
        )
        Layer(self._client.to_host_path(VERIFIER_STORE / "shm/home"))
        Layer(self._client.to_host_path(VERIFIER_STORE / "results"))
        await self._add_files(input_layer, files)
        binds = {path: ("--bind" if is_writable else "--ro-bind", f"{VERIFIER_STORE}/given{path}") for path in files}
        binds |= {results: ("--bind", f"{VERIFIER_STORE}/results")} if results else {}
        binds = {path: bind for path, bind in binds.items() if path == results or not binds.keys() & set(path.parents)}
        for path, (_, source) in binds.items():
            is_directory = self._client.to_host_path(PurePosixPath(source)).is_dir()
            layer.make_directory(path) if is_directory else await self._add_files(layer, {path: b""})
        # A mount point cannot be renamed, so binding the parents stops the code under test from replacing the files.
        parents = {
            parent: ("--bind", f"{_MERGED[VERIFIER_STORE]}{parent}")
            for path in binds
            for parent in list(path.parents)[:-1]
        }
        await self._mount_overlay(VERIFIER_STORE, [AGENT_STORE / "files", *([_ROOT] if self._options.root else [])])
        ordered = sorted((parents | binds).items())
        return [
            *self._build_mount_arguments(_MERGED[VERIFIER_STORE], VERIFIER_STORE),
            *(argument for path, bind in ordered for argument in (*bind, path)),
        ]

    def read_results(self) -> dict[str, bytes]:
        """Read the regular files in the results directory, smallest first. The verifier must have exited."""
        directory, remaining_bytes = self._client.to_host_path(VERIFIER_STORE / "results"), MAX_RESULT_BYTES
        directory.chmod(0o700)
        entries = ((path.lstat(), path) for path in directory.iterdir())
        contents = {}
        for size, path in sorted((info.st_size, path) for info, path in entries if stat.S_ISREG(info.st_mode)):
            if (remaining_bytes := remaining_bytes - size) >= 0:
                path.chmod(0o600)
                contents[path.name] = path.read_bytes()
        return contents

    async def unmount_layers(self, store: PurePosixPath) -> None:
        """Unmount the overlay of `store`, and the verifier's tmpfs, after their container has stopped."""
        while self._mount_points[store]:
            await self._client.call("unmount", self._mount_points[store].pop())

    async def list_changed_paths(self) -> list[str]:
        return cast("list[str]", await self._client.call("list_layer", AGENT_STORE / "files"))

    async def export_files(self) -> bytes:
        archive = self._client.to_host_path(_ARCHIVE)
        try:
            await self._client.call(
                "export_layer", AGENT_STORE / "files", _ARCHIVE, _OPAQUE_ATTRIBUTE[is_root()], MAX_SNAPSHOT_BYTES
            )
            return await asyncio.to_thread(archive.read_bytes)
        except RequestError as error:
            raise SnapshotError(str(error)) from None
        finally:
            archive.unlink(missing_ok=True)

    async def import_files(self, data: bytes) -> None:
        """No container may be running. If `data` is malformed, the layer has only what a container needs to start."""
        archive = self._client.to_host_path(_ARCHIVE)
        try:
            await asyncio.to_thread(archive.write_bytes, data)
            await self._replace_agent_store()
            Layer(self._client.to_host_path(AGENT_STORE / "shm"))
            layer = Layer(self._client.to_host_path(AGENT_STORE / "files"))
            for directory in _MOUNT_POINTS:  # a symlink in their place could redirect a mount
                layer.make_directory(directory)
            await self._client.call("import_layer", AGENT_STORE / "files", _ARCHIVE, _OPAQUE_ATTRIBUTE[is_root()])
        except RequestError as error:
            await self._replace_agent_store()
            self._create_layer(AGENT_STORE)
            raise ValueError(f"the sandbox's snapshot cannot be restored: {error}") from None
        finally:
            archive.unlink(missing_ok=True)

    async def _replace_agent_store(self) -> None:
        await self._client.call("unmount", AGENT_STORE)
        await self._client.call("mount", "tmpfs", AGENT_STORE, self._tmpfs_options)

    async def _check_overlay_support(self) -> None:
        """Without its extended attributes, an overlay mounts, but fails with EIO when a directory is replaced."""
        if Filesystem._supports_overlay:
            return
        try:
            await self._client.call("probe_attribute", AGENT_STORE, f"{_OPAQUE_ATTRIBUTE[is_root()]}-probe")
        except RequestError as error:
            raise ConfigurationError(
                f"The sandbox needs the extended attribute {_OPAQUE_ATTRIBUTE[is_root()]} on tmpfs ({error}). "
                "An ordinary user has it from Linux 6.6 on. Upgrade the kernel, run the host as the machine's root, "
                "or use the docker back end."
            ) from None
        Filesystem._supports_overlay = True

    @property
    def _tmpfs_options(self) -> str:
        disk = self._options.disk
        return f"size={disk:d},nr_inodes={disk // _BYTES_PER_FILE},mode=755"

    def _create_layer(self, store: PurePosixPath) -> Layer:
        """Create a layer with every path that a container needs to start, regardless of the lower layers."""
        client, root = self._client, self._options.root
        Layer(client.to_host_path(store / "shm"))
        layer = Layer(client.to_host_path(store / "files"), root)
        for directory in (*_MOUNT_POINTS, resolve(root, self._options.workdir)):
            layer.make_directory(directory)
        for path, target in () if root else system.get_entries().items():
            layer.make_directory(path) if target is None else layer.add_symlink(path, target)
        return layer

    def _build_mount_arguments(self, root_directory: PurePosixPath, store: PurePosixPath) -> list[object]:
        return [
            *("--bind", root_directory, "/"),
            *(() if self._options.root else system.build_mount_arguments(Path.cwd())),
            *("--proc", "/proc", "--dev", "/dev", "--bind", store / "shm", "/dev/shm", "--remount-ro", "/dev"),
        ]

    async def _add_files(self, layer: Layer, files: ResolvedFiles) -> None:
        def add_all() -> None:
            for path, content in files.items():
                try:
                    layer.add(path, content)
                except OSError as error:
                    if error.errno in _TRANSIENT_ERRNOS:
                        raise
                    reason = f"The sandbox cannot create {path}: {error.strerror or error}."
                    if error.errno == errno.ENOSPC:
                        disk = self._options.disk.human_readable()
                        reason = f"The input files do not fit in the sandbox's disk of {disk}."
                    raise EpisodeError(reason, terminal=True) from None

        sizes = (
            len(content) + _BYTES_PER_FILE * 16 if isinstance(content, str | bytes) else MIB
            for content in files.values()
        )
        if sum(sizes) < MIB:
            add_all()  # faster than starting a thread
        else:
            await asyncio.to_thread(add_all)

    async def _mount_overlay(self, store: PurePosixPath, lower_directories: list[PurePosixPath]) -> None:
        self._client.to_host_path(store / "work").mkdir(exist_ok=True)
        mount_options = (
            f"lowerdir={':'.join(map(str, lower_directories))},upperdir={store}/files,workdir={store}/work,index=off"
        )
        mount_options += ",metacopy=off,redirect_dir=off" if is_root() else ",userxattr"
        await self._client.call("mount", "overlay", _MERGED[store], mount_options)
        self._mount_points[store].append(_MERGED[store])

    async def _mount_root(self, root: Path) -> None:
        if not is_root() or root.stat().st_uid != 0:
            await self._client.call("bind", root, _ROOT)
            return
        try:
            await self._client.call("bind_idmapped", root, _ROOT)
        except StartError as error:
            raise StartError(
                f"the files of {root} cannot be mapped to the sandbox's user ({error}). That needs Linux 5.19 and a "
                "filesystem with idmapped mounts; without those, "
                f"run `chown -R {NOBODY_ID}:{NOBODY_ID}` on that directory"
            ) from None
