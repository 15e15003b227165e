"""Archives an overlay layer, with its whiteouts and opaque directories.

The agent's processes may change the layer meanwhile, and an archive is untrusted, so no symlink is ever followed.
"""

import contextlib
import errno
import io
import os
import posixpath
import shutil
import stat
import tarfile
from collections.abc import Iterator

from . import linux

_OPAQUE_HEADER = "GYMHOST.opaque"
_MAX_LISTED_CHARACTERS = 16 << 20
_TYPES = {
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,  # a whiteout, since a sandbox can create no other device
}
_CONCURRENT_CHANGE_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.ENXIO)


def list_layer(directory: str) -> list[str]:
    """Return the paths of all but directories, or only `/` if they are too many or too long to list."""
    paths, remaining_characters = [], _MAX_LISTED_CHARACTERS
    try:
        for path, _, info in _walk(directory):
            if (remaining_characters := remaining_characters - len(path)) < 0:
                return ["/"]
            if not stat.S_ISDIR(info.st_mode):
                paths.append(f"/{path}")
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        return ["/"]
    return paths


def export_layer(directory: str, archive_path: str, opaque_attribute: str, max_bytes: int) -> None:
    paths_by_inode: dict[int, str] = {}
    with tarfile.open(archive_path, "w") as archive:
        for path, parent_fd, info in _walk(directory):
            if stat.S_IFMT(info.st_mode) not in _TYPES:
                continue
            member, name = tarfile.TarInfo(path), posixpath.basename(path)
            member.type, member.mode = _TYPES[stat.S_IFMT(info.st_mode)], stat.S_IMODE(info.st_mode)
            member.mtime = info.st_mtime
            content = b""
            with _ignore_concurrent_change():
                if member.issym():
                    member.linkname = os.readlink(name, dir_fd=parent_fd)
                elif member.isreg() and info.st_ino in paths_by_inode:
                    member.type, member.linkname = tarfile.LNKTYPE, paths_by_inode[info.st_ino]
                elif member.isreg():
                    with _open_beneath(parent_fd, name, os.O_NONBLOCK) as fd:
                        content = os.read(fd, min(info.st_size, max_bytes))
                    paths_by_inode[info.st_ino], member.size = path, len(content)
                elif member.isdir():
                    with _open_beneath(parent_fd, name, os.O_DIRECTORY) as fd:
                        if opaque_attribute in os.listxattr(fd):
                            member.pax_headers = {_OPAQUE_HEADER: "y"}
                if archive.offset + len(content) >= max_bytes:
                    raise OSError(f"its files exceed the limit of {max_bytes} bytes")
                archive.addfile(member, io.BytesIO(content))


def import_layer(directory: str, archive_path: str, opaque_attribute: str) -> None:
    """Directories that exist are kept, and no other member may replace them."""
    try:
        with _open_directory(directory) as root_fd, tarfile.open(archive_path, "r:") as archive:
            for member in archive:
                with _open_parent(root_fd, member.name) as (parent_fd, name):
                    _create_member(archive, member, root_fd, parent_fd, name, opaque_attribute)
            for member in archive:  # last, since creating a file changes its directory's time
                with _open_parent(root_fd, member.name) as (parent_fd, name):
                    os.utime(name, (member.mtime, member.mtime), dir_fd=parent_fd, follow_symlinks=False)
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise OSError(f"malformed archive: {error}") from None


def _create_member(
    archive: tarfile.TarFile, member: tarfile.TarInfo, root_fd: int, parent_fd: int, name: str, opaque_attribute: str
) -> None:
    mode = member.mode & 0o7777
    if member.isdir():
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, dir_fd=parent_fd)
        with _open_beneath(parent_fd, name, os.O_DIRECTORY) as fd:
            os.fchmod(fd, mode)
            if _OPAQUE_HEADER in member.pax_headers:
                os.setxattr(fd, opaque_attribute, b"y")
    elif member.issym():
        os.symlink(member.linkname, name, dir_fd=parent_fd)
    elif member.islnk():
        with _open_parent(root_fd, member.linkname) as (source_fd, source_name):
            os.link(source_name, name, src_dir_fd=source_fd, dst_dir_fd=parent_fd, follow_symlinks=False)
    elif member.isfifo() or member.ischr():
        os.mknod(name, mode | (stat.S_IFIFO if member.isfifo() else stat.S_IFCHR), 0, dir_fd=parent_fd)
    elif (source := archive.extractfile(member)) is not None:
        with os.fdopen(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=parent_fd), "wb") as target:
            shutil.copyfileobj(source, target)
            os.fchmod(target.fileno(), mode)


def _walk(directory: str) -> Iterator[tuple[str, int, os.stat_result]]:
    """Yield each entry's relative path, its parent's descriptor and its status. A directory precedes its contents."""
    pending = [""]
    with _open_directory(directory) as root_fd:
        while pending:
            parent = pending.pop()
            with _ignore_concurrent_change(), _open_beneath(root_fd, parent or ".", os.O_DIRECTORY) as parent_fd:
                for name in sorted(os.listdir(parent_fd)):  # noqa: PTH208
                    with _ignore_concurrent_change():
                        path, info = posixpath.join(parent, name), os.lstat(name, dir_fd=parent_fd)
                        yield path, parent_fd, info
                        if stat.S_ISDIR(info.st_mode):
                            pending.append(path)


@contextlib.contextmanager
def _ignore_concurrent_change() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _CONCURRENT_CHANGE_ERRNOS:
            raise


@contextlib.contextmanager
def _open_parent(root_fd: int, path: str) -> Iterator[tuple[int, str]]:
    parent, name = posixpath.split(path)
    if name in ("", ".", "..") or "\0" in path:
        raise ValueError(f"invalid path {path!r}")
    with _open_beneath(root_fd, parent or ".", os.O_DIRECTORY) as parent_fd:
        yield parent_fd, name


def _open_beneath(directory_fd: int, path: str, flags: int) -> contextlib.AbstractContextManager[int]:
    return _close_after_use(linux.open_beneath(directory_fd, path, flags))


def _open_directory(path: str) -> contextlib.AbstractContextManager[int]:
    return _close_after_use(os.open(path, os.O_DIRECTORY))


@contextlib.contextmanager
def _close_after_use(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)
