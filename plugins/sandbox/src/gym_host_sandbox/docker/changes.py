"""Lists and exports a container's changes to its image, and applies them to another container.

A snapshot is one line of JSON, which lists the paths to delete, and then a tar file. Both directions run GNU tar in the
container, so a snapshot cannot write outside it.
"""

import asyncio
import io
import json
import os
import shlex
import tarfile
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from gym_host import EpisodeError
from gym_host_sandbox.backend import MAX_SNAPSHOT_BYTES, SnapshotError
from gym_host_sandbox.docker.container import DockerContainer
from gym_host_sandbox.docker.engine import Engine

MODIFIED, ADDED, DELETED = range(3)
Changes = set[tuple[PurePosixPath, int]]

_ENGINE_PATHS = (
    *("/dev", "/proc", "/sys", "/etc/hostname", "/etc/hosts", "/etc/resolv.conf", "/etc/mtab"),
    *("/.dockerenv", "/run/.containerenv"),
)
_PRELUDE = "PATH=/usr/bin:/bin:$PATH; unset TAR_OPTIONS; cd /; "


async def list_changes(engine: Engine, container_id: str) -> Changes:
    changes = await engine.request("GET", f"containers/{container_id}/changes")
    return {(PurePosixPath(change["Path"]), change["Kind"]) for change in changes or ()}


def find_roots(paths: Collection[PurePosixPath]) -> list[PurePosixPath]:
    """Return the `paths` that are not inside another one."""
    return sorted(path for path in paths if not any(parent in paths for parent in path.parents))


def exclude_mounts(changes: Changes, bind_paths: Iterable[Path]) -> Changes:
    excluded = {*map(PurePosixPath, _ENGINE_PATHS), *map(PurePosixPath, bind_paths)}
    return {(path, kind) for path, kind in changes if excluded.isdisjoint((path, *path.parents))}


async def list_changed_files(container: DockerContainer, changes: Changes) -> list[str]:
    """Return the paths that were deleted or that are not directories."""
    paths = {path for path, _ in changes}
    leaves = paths - {path.parent for path in paths}
    script = r"""while IFS= read -rd "" path; do [[ -d $path && ! -L $path ]] && printf '%s\0' "${path#.}"; done"""
    _, output, _ = await container.run_script(f"{_PRELUDE}{script} < <({_format_list(leaves)})")
    directories = {PurePosixPath(os.fsdecode(path)) for path in output.split(b"\0")}
    return sorted(map(str, (leaves - directories) | {path for path, kind in changes if kind == DELETED}))


async def export_changes(container: DockerContainer, changes: Changes, bind_paths: Iterable[Path]) -> bytes:
    deleted = {path for path, kind in changes if kind == DELETED}
    # Podman reports a directory that was deleted and created again as deleted.
    trees = {path for path, kind in changes if kind != MODIFIED}
    entries = {path for path, _ in changes if trees.isdisjoint((path, *path.parents))}
    exclusions = shlex.join(f"--exclude=.{path}" for path in (*_ENGINE_PATHS, *bind_paths))
    script = (
        f"tar --version | grep -q GNU || {{ echo 'the image needs GNU tar' >&2; exit 2; }}; "
        f"tar -c --format=posix --numeric-owner --sparse --ignore-failed-read --anchored --no-wildcards {exclusions} "
        f"--null --no-recursion -T <({_format_list(entries)}) --recursion -T <({_format_list(find_roots(trees))}) "
        f"| head -c {MAX_SNAPSHOT_BYTES + 1}; ((PIPESTATUS[0] <= 1))"  # 1 means that a file changed meanwhile
    )
    exit_code, archive, error = await container.run_script(_PRELUDE + script)
    if len(archive) > MAX_SNAPSHOT_BYTES:
        raise SnapshotError(f"its changes exceed {MAX_SNAPSHOT_BYTES >> 20} MiB")
    if exit_code != 0:
        raise SnapshotError(f"its files cannot be exported: {error}")
    return b"".join((json.dumps([str(path) for path in find_roots(deleted)]).encode(), b"\n", archive))


async def import_changes(container: DockerContainer, data: bytes) -> None:
    header, _, archive = data.partition(b"\n")
    try:
        deleted = [PurePosixPath("/", path) for path in json.loads(header)]
        files = await asyncio.to_thread(_list_files, archive)
        if any("\0" in str(path) for path in (*deleted, *files)):
            raise ValueError("a path contains NUL")
    except (ValueError, TypeError, RecursionError, tarfile.TarError) as error:
        raise ValueError(f"the sandbox's snapshot is malformed: {error}") from None
    # A deleted path may hold tar itself, so paths that the archive lacks are deleted last.
    script = (
        f'while IFS= read -rd "" path; do [[ -d $path && ! -L $path ]] && rm -rf -- "$path"; done '
        f"< <({_format_list([*files, *deleted])}); tar -xp --numeric-owner || exit; "
        f'while IFS= read -rd "" path; do [[ -d $path && ! -L $path ]] || rm -f -- "$path"; done '
        f"< <({_format_list(set(deleted) - files)})"
    )
    exit_code, _, error_output = await container.run_script(_PRELUDE + script, archive)
    if exit_code != 0:
        raise EpisodeError(f"Cannot restore the sandbox's files: {error_output}", terminal=True)


def _list_files(archive: bytes) -> set[PurePosixPath]:
    """Return the members that are not directories."""
    with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as members:
        return {PurePosixPath("/", member.name) for member in members if not member.isdir()}


def _format_list(paths: Iterable[PurePosixPath]) -> str:
    """Return a command that prints the paths, relative to the root and each followed by NUL."""
    arguments = shlex.join(f".{path}" for path in sorted(paths))
    return rf"printf '%s\0' {arguments}" if arguments else ":"
