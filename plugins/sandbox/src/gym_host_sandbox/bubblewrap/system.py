"""The default root: the system's programs, read-only."""

import functools
import sysconfig
from pathlib import Path, PurePosixPath

from gym_host_sandbox.bubblewrap.launcher.constants import EMPTY_DIRECTORY, ETC_DIRECTORY

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_PROGRAM_DIRECTORIES = [Path("/", name) for name in ("bin", "lib", "lib32", "lib64", "libx32", "sbin", "usr")]

READ_ONLY = (*map(PurePosixPath, _PROGRAM_DIRECTORIES), PurePosixPath("/etc"))


@functools.cache
def get_entries() -> dict[PurePosixPath, Path | None]:
    """Map each `READ_ONLY` path that exists on the host to its target if it is a symlink, or else to `None`."""
    existing = (path for path in map(Path, READ_ONLY) if path.exists())
    return {PurePosixPath(path): path.readlink() if path.is_symlink() else None for path in existing}


@functools.cache
def build_mount_arguments(cwd: Path) -> list[object]:
    """Return bubblewrap's mount arguments for the default root."""
    directories = [path for path in _PROGRAM_DIRECTORIES if path.is_dir() and not path.is_symlink()]
    return [
        *(argument for path in directories for argument in ("--ro-bind", path, path)),
        *(argument for path in _find_hidden_directories(cwd) for argument in ("--ro-bind", EMPTY_DIRECTORY, path)),
        *("--ro-bind", ETC_DIRECTORY, "/etc"),
    ]


def _find_hidden_directories(cwd: Path) -> list[Path]:
    """Return the directories in /usr where container images put application files, such as an environment's tests."""
    candidates = {Path("/usr/src"), Path("/usr/local/src"), Path("/usr/local/etc"), Path(sysconfig.get_path("purelib"))}
    if len(cwd.parts) > 2 and not {"bin", "sbin", "lib", "lib64", "share", "local"} & {cwd.name}:
        candidates.add(cwd)
    existing = {path for path in map(Path.resolve, candidates) if path.is_relative_to("/usr") and path.is_dir()}
    return sorted(path for path in existing if not existing.intersection(path.parents) and any(path.iterdir()))
