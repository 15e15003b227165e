"""Extracts an image's files from an untrusted archive.

The filters of `tarfile` either reject the absolute symlinks that every root has, or let a hard link escape.
"""

import os
import shutil
import tarfile
from pathlib import Path, PurePosixPath

from gym_host_harbor.errors import TaskRefusedError


def extract_image(archive: Path, root: Path) -> None:
    """Extract into the new directory `root`. The current user owns all files; devices and setuid bits are dropped."""
    root.mkdir()
    root.chmod(0o755)
    directories, files = {root}, set()

    def resolve_member(name: str) -> Path:
        parts = PurePosixPath(name.lstrip("/")).parts
        if ".." in parts:
            raise TaskRefusedError(f"its image has a file outside its root: {name!r}")
        return root.joinpath(*parts)

    def make_directory(path: Path) -> None:
        if path not in directories:
            make_directory(path.parent)
            path.mkdir()  # fails on a symlink, so nothing is written through one
            path.chmod(0o755)
            directories.add(path)

    with tarfile.open(archive) as members:
        for member in members:
            path = resolve_member(member.name)
            try:
                make_directory(path if member.isdir() or path == root else path.parent)
                if member.isdir():
                    path.chmod(member.mode & 0o1777 | 0o700)
                elif member.issym():
                    path.symlink_to(member.linkname)
                elif member.islnk():
                    if (link_target := resolve_member(member.linkname)) not in files:
                        raise TaskRefusedError(
                            f"its image has a hard link whose target is not in the image: {member.name!r}"
                        )
                    path.hardlink_to(link_target)
                    files.add(path)
                elif member.isfile() and (content := members.extractfile(member)):
                    with path.open("xb") as file:
                        shutil.copyfileobj(content, file)
                    path.chmod(member.mode & 0o777 | 0o600)
                    os.utime(path, (member.mtime, member.mtime))
                    files.add(path)
            except FileExistsError:
                raise TaskRefusedError(
                    f"its image has a duplicate file, or one below a symlink: {member.name!r}"
                ) from None
