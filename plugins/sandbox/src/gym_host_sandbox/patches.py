"""Git patches between archives of a directory. The host's git works in a temporary bare repository.

No file is extracted, so the agent's files cannot configure git. `difflib` would take quadratic time on crafted input.
"""

import contextlib
import errno
import io
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from gym_host import ConfigurationError
from gym_host_sandbox.files import iter_archive
from gym_host_sandbox.options import MIB

MAX_TREE_BYTES = 256 * MIB
MAX_PATCH_BYTES = 16 * MIB

_GIT_TIMEOUT = 300
_SYMLINK_MODE, _EXECUTABLE_MODE, _FILE_MODE = 0o120000, 0o100755, 0o100644
_FILE_HEADER = re.compile(rb"^(?=diff --git )", re.MULTILINE)
_CONFIG = "[core]\nbare = true\ncompression = 0\nprotectNTFS = false\nprotectHFS = false\n"

Tree = dict[str, tuple[int, bytes]]
"""The git mode and the content of each file, by path."""


def create_patch(old_archive: bytes, new_archive: bytes) -> str:
    old, new = _read_tree(old_archive), _read_tree(new_archive)
    changed_paths = {path for path in old.keys() | new.keys() if old.get(path) != new.get(path)}
    if not changed_paths:
        return ""
    with _create_repository() as repository:
        for branch, tree in (("old", old), ("new", new)):
            _commit_tree(repository, branch, {path: tree[path] for path in changed_paths & tree.keys()})
        sections = _diff_commits(repository)
        if not all(map(_is_utf8, sections)):  # git takes any file without NUL for text
            (repository / "info/attributes").write_text("* -diff\n")
            pairs = zip(sections, _diff_commits(repository), strict=True)
            sections = [text if _is_utf8(text) else binary for text, binary in pairs]
    patch = b"".join(sections)
    if len(patch) > MAX_PATCH_BYTES:
        raise OSError(errno.EFBIG, f"The patch has {len(patch)} bytes, and the limit is {MAX_PATCH_BYTES}")
    return patch.decode(errors="replace")


def apply_patch(archive: bytes, patch: str) -> tuple[list[str], bytes]:
    """Return the paths that `patch` deletes, and an archive of the files that it creates or changes."""
    with _create_repository() as repository:
        _commit_tree(repository, "old", _read_tree(archive))
        _run_git(repository, "read-tree", "old")
        try:
            _run_git(repository, "apply", "--cached", "--whitespace=nowarn", input=patch.encode())
        except OSError as error:
            raise ValueError(f"the patch does not apply: {error.strerror}") from None
        fields = _run_git(repository, "diff-index", "--cached", "-z", "old").split(b"\0")
        changes = {os.fsdecode(path): status.split() for status, path in zip(fields[::2], fields[1::2], strict=False)}
        written = {path: (int(mode, 8), blob) for path, (_, mode, _, blob, kind) in changes.items() if kind != b"D"}
        blob_ids = b"".join(blob + b"\n" for _, blob in written.values())
        blobs = io.BytesIO(_run_git(repository, "cat-file", "--batch=%(objectsize)", input=blob_ids))
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as writer:
        for path, (mode, _) in written.items():
            member, content = tarfile.TarInfo(path), blobs.read(int(blobs.readline()) + 1)[:-1]
            member.mtime = int(time.time())
            if mode == _SYMLINK_MODE:
                member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(content)
            else:
                member.mode, member.size = mode & 0o777, len(content)
            writer.addfile(member, io.BytesIO(content))
    return sorted(changes.keys() - written.keys()), buffer.getvalue()


def _read_tree(archive: bytes) -> Tree:
    tree: Tree = {}
    for member, content in iter_archive(archive, MAX_TREE_BYTES) if archive else ():
        parts = member.name.lower().split("/")
        if ".git" in parts or (member.issym() and ".gitmodules" in parts):  # git rejects these paths
            continue
        if member.issym():
            tree[member.name] = _SYMLINK_MODE, os.fsencode(member.linkname)
        elif member.isreg() or member.islnk():
            tree[member.name] = _EXECUTABLE_MODE if member.mode & 0o100 else _FILE_MODE, content
    return tree


@contextlib.contextmanager
def _create_repository() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="gym-host-diff-") as directory:
        repository = Path(directory)
        for name in ("objects", "refs", "info"):
            (repository / name).mkdir()
        (repository / "HEAD").write_text("ref: refs/heads/unborn\n")
        (repository / "config").write_text(_CONFIG)
        yield repository


def _commit_tree(repository: Path, branch: str, tree: Tree) -> None:
    chunks = [f"commit refs/heads/{branch}\ncommitter sandbox <> 0 +0000\ndata 0\n".encode()]
    for path, (mode, content) in tree.items():
        quoted_path = b"".join(b"\\%03o" % byte for byte in os.fsencode(path))
        chunks += (b'M %o inline "%s"\ndata %d\n' % (mode, quoted_path, len(content)), content, b"\n")
    _run_git(repository, "fast-import", "--quiet", input=b"".join(chunks))


def _diff_commits(repository: Path) -> list[bytes]:
    """Return the patch, split into one section for each file."""
    arguments = ("-c", "core.compression=6", "diff-tree", "--patch", "--binary", "old", "new")
    return _FILE_HEADER.split(_run_git(repository, *arguments))


def _is_utf8(data: bytes) -> bool:
    return b"\0" not in data and data.decode(errors="replace").encode() == data


def _run_git(repository: Path, *arguments: str, input: bytes = b"") -> bytes:
    if (git := shutil.which("git")) is None:
        raise ConfigurationError("diff() and apply_diff() need git on the host's PATH.")
    variables = {"GIT_DIR": str(repository), "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
    try:
        return subprocess.run(
            [git, *arguments],
            input=input,
            capture_output=True,
            cwd=repository,
            env=variables,
            timeout=_GIT_TIMEOUT,
            check=True,
        ).stdout
    except subprocess.CalledProcessError as error:
        raise OSError(errno.EIO, error.stderr.decode(errors="replace").strip()) from None
    except subprocess.TimeoutExpired:
        raise OSError(errno.ETIMEDOUT, f"git took more than {_GIT_TIMEOUT} s") from None
