"""Writes a sandbox's initial files. A layer is only written before any process has run in it."""

# ruff: noqa: PTH101, PTH102, PTH112, PTH114, PTH211

import os
import posixpath
import shutil
import stat
from pathlib import Path, PurePosixPath

from gym_host_sandbox.backend import Content
from gym_host_sandbox.bubblewrap.launcher.constants import NOBODY_ID
from gym_host_sandbox.bubblewrap.launcher_client import is_root
from gym_host_sandbox.files import to_bytes

_MAX_SYMLINKS = 40


def resolve(root: Path | None, path: str) -> PurePosixPath:
    """Resolve an absolute `path` as if chrooted to `root`, so that no symlink leads outside it."""
    if root is None:
        return PurePosixPath(posixpath.normpath("/" + path.lstrip("/")))
    resolved, pending_parts, symlink_count = PurePosixPath("/"), path.split("/")[::-1], 0
    while pending_parts:
        candidate = PurePosixPath(posixpath.normpath(resolved / pending_parts.pop()))
        if symlink_count < _MAX_SYMLINKS and os.path.islink(host_path := f"{root}{candidate}"):
            target, symlink_count = str(Path(host_path).readlink()), symlink_count + 1
            resolved = PurePosixPath("/") if target.startswith("/") else resolved
            pending_parts += target.split("/")[::-1]
        else:
            resolved = candidate
    return resolved


class Layer:
    """An overlay layer above `root`, if there is one. Its files belong to the sandbox's user.

    Paths are strings internally: with `pathlib`, a sandbox takes 10% longer to start.
    """

    def __init__(self, directory: Path, root: Path | None = None) -> None:
        self._directory = str(directory)
        self._root = root
        self._created_directories = {""}
        _create_directory(self._directory, 0o755)

    def make_directory(self, path: PurePosixPath | str) -> str:
        """Create `path` and its parents. They shadow symlinks in lower layers, so no mount can be redirected."""
        path = str(path).rstrip("/")
        if path not in self._created_directories:
            self.make_directory(path.rpartition("/")[0])
            _create_directory(self._directory + path, self._get_directory_mode(path))
            self._created_directories.add(path)
        return self._directory + path

    def add(self, path: PurePosixPath, content: Content) -> None:
        if isinstance(content, os.PathLike) and Path(content).is_dir():
            self.make_directory(path)
            for source in sorted(Path(content).iterdir()):
                if source.is_symlink():
                    self.add_symlink(path / source.name, source.readlink())
                else:
                    self.add(path / source.name, source)
            return
        target = Path(self.make_directory(path.parent), path.name)
        target.unlink(missing_ok=True)
        if isinstance(content, os.PathLike):
            shutil.copyfile(content, target)
            _set_owner_and_mode(target, Path(content).stat().st_mode & 0o777 | 0o600)
        else:
            data = to_bytes(content)
            target.write_bytes(data)
            _set_owner_and_mode(target, 0o755 if data.startswith(b"#!") else 0o644)

    def add_symlink(self, path: PurePosixPath, target: Path) -> None:
        link_path = f"{self.make_directory(str(path).rpartition('/')[0])}/{path.name}"
        os.symlink(target, link_path)
        if is_root():
            os.lchown(link_path, NOBODY_ID, NOBODY_ID)

    def _get_directory_mode(self, path: str) -> int:
        """Return the mode of the same directory in `root`, or a default."""
        if self._root is not None and os.path.isdir(lower_path := f"{self._root}{path}"):
            return stat.S_IMODE(Path(lower_path).stat().st_mode) | 0o700
        return 0o1777 if path in ("/tmp", "/var/tmp") else 0o755


def _create_directory(directory: str, mode: int) -> None:
    os.mkdir(directory)
    _set_owner_and_mode(directory, mode)


def _set_owner_and_mode(path: Path | str, mode: int) -> None:
    if is_root():
        os.chown(path, NOBODY_ID, NOBODY_ID)
    os.chmod(path, mode)
