"""File access by scripts in the sandbox, so that symlinks resolve only to what the agent can reach."""

import asyncio
import errno
import io
import os
import posixpath
import shlex
import tarfile
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gym_host_sandbox.backend import KILLED_EXIT_CODE, Content
from gym_host_sandbox.execution import ProcessResult, Request
from gym_host_sandbox.options import MIB

MAX_READ_BYTES = 64 * MIB

_TIMEOUT = 60
_MAX_MESSAGE_BYTES = 4096
_ERRNO_BY_MESSAGE = {os.strerror(number): number for number in errno.errorcode}
_REJECT_SPECIAL_FILES = '[[ -e $f && ! -f $f && ! -d $f ]] && { echo "Not a regular file" >&2; exit 1; }'


def to_bytes(content: str | bytes) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content


def check_content(path: str, content: object) -> None:
    if not isinstance(content, str | bytes | os.PathLike):
        raise TypeError(f"the content of {path!r} must be text, bytes or a Path, not {type(content).__name__}")


@dataclass(frozen=True, slots=True)
class FileAccess:
    """Its methods raise `OSError` with the sandbox's errno."""

    execute: Callable[[Request], Awaitable[ProcessResult]]
    workdir: str
    user: str | None = None
    home_prefix: str | None = None
    """If set, a leading `~` is expanded, after this script prefix has run."""

    async def read_bytes(self, path: str) -> bytes:
        size_check = f'[[ $(stat -Lc %s -- "$f") -gt {MAX_READ_BYTES} ]] && {{ echo "File too large" >&2; exit 1; }}'
        return await self.run_script(path, f'{size_check}; exec head -c {MAX_READ_BYTES} -- "$f"')

    async def write_bytes(self, path: str, data: bytes, *, is_executable: bool = False) -> None:
        script = '{ [[ -d ${f%/*}/ ]] || mkdir -p -- "${f%/*}"; } && cat >"$f"'
        await self.run_script(path, script + (' && chmod +x -- "$f"' if is_executable else ""), data)

    async def write(self, path: str, content: Content) -> None:
        check_content(path, content)
        if not isinstance(content, os.PathLike):
            data = to_bytes(content)
            await self.write_bytes(path, data, is_executable=data.startswith(b"#!"))
        elif Path(content).is_dir():
            await self.extract_archive(path, await asyncio.to_thread(_create_archive, Path(content)))
        else:
            data = await asyncio.to_thread(Path(content).read_bytes)
            await self.write_bytes(path, data, is_executable=os.access(content, os.X_OK))

    async def extract_archive(self, directory: str, archive: bytes) -> None:
        await self.run_script(directory, 'mkdir -p -- "$f" && exec tar -xof - -C "$f"', archive)

    async def read_archive(self, directory: str, max_bytes: int, *, exclude: Sequence[str] = ()) -> bytes:
        """Return a tar archive of the contents of `directory`. `max_bytes` limits the archive's size."""
        options = shlex.join(f"--exclude={pattern}" for pattern in exclude)
        # tar exits with 1 if a file changes while it is read, and with 141 once `head` has exited.
        script = (
            f'cd -- "$f" || exit; tar -cf - {options} . | head -c {max_bytes + 1}; '
            "case ${PIPESTATUS[0]} in 0|1|141) ;; *) exit 2;; esac"
        )
        archive = await self.run_script(directory, script, max_bytes=max_bytes + 1)
        if len(archive) > max_bytes:
            raise OSError(errno.EFBIG, f"The directory exceeds the limit of {max_bytes} bytes", directory)
        return archive

    async def download(self, path: str, destination: Path, max_bytes: int, exclude: Sequence[str]) -> None:
        if await self.run_script(path, 'if [[ -d $f ]]; then echo "directory"; fi'):
            archive = await self.read_archive(path, max_bytes, exclude=exclude)
            await asyncio.to_thread(_extract_to_host, archive, destination, max_bytes)
            return
        data = await self.run_script(path, f'exec head -c {max_bytes + 1} -- "$f"', max_bytes=max_bytes + 1)
        if len(data) > max_bytes:
            raise OSError(errno.EFBIG, f"The file exceeds the limit of {max_bytes} bytes", path)
        destination.parent.mkdir(parents=True, exist_ok=True)
        await asyncio.to_thread(destination.write_bytes, data)

    async def run_script(self, path: str, script: str, input: bytes = b"", *, max_bytes: int = MAX_READ_BYTES) -> bytes:
        """Run `script` with `$f` set to `path`, and return its stdout."""
        if "\0" in path:
            raise OSError(errno.EINVAL, "A path cannot contain a NUL character", path)
        if self.home_prefix is not None and path.partition("/")[0] == "~":
            assignment = f"{self.home_prefix}f=~/{shlex.quote(path[2:])}"
        else:
            assignment = f"f={shlex.quote(posixpath.join(self.workdir, path))}"
        source = to_bytes(f"{assignment}; {_REJECT_SPECIAL_FILES}; {script}")
        request = Request(source, input, _TIMEOUT, max_bytes, _MAX_MESSAGE_BYTES, self.user, is_file_operation=True)
        result = await self.execute(request)
        if result.exit_code == KILLED_EXIT_CODE and not result.timed_out:  # by the agent's `kill -9 -1`, for example
            result = await self.execute(request)
        if result.exit_code == 0:
            return result.stdout
        lines = result.stderr.decode(errors="replace").strip().splitlines() or ["The sandbox gave no answer"]
        reasons = [line.rpartition(": ")[2] for line in lines]
        reason = next((message for message in reasons if message in _ERRNO_BY_MESSAGE), reasons[-1])
        raise OSError(_ERRNO_BY_MESSAGE.get(reason, errno.EIO), reason, path)


def iter_archive(archive: bytes, max_bytes: int) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    """Yield the members of an untrusted archive with their content. A hard link has the content of its target.

    Names are normalized, and those outside the archive's root are skipped. Raise `OSError` if the archive is malformed,
    or if the content exceeds `max_bytes`, as that of sparse files and hard links can.
    """
    contents: dict[str, bytes] = {}
    remaining_bytes = max_bytes
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as reader:
            for member in reader:
                member.name = posixpath.normpath(member.name)
                if member.name.partition("/")[0] in ("", ".", "..") or "\0" in member.name + member.linkname:
                    continue
                content = contents.get(posixpath.normpath(member.linkname), b"") if member.islnk() else b""
                if (remaining_bytes := remaining_bytes - max(member.size, len(content))) < 0:
                    raise OSError(errno.EFBIG, f"The files exceed the limit of {max_bytes} bytes")
                if member.isreg() and (file := reader.extractfile(member)):
                    content = contents[member.name] = file.read()
                yield member, content
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise OSError(errno.EIO, f"The sandbox returned a malformed archive: {error}") from None


def _extract_to_host(archive: bytes, destination: Path, max_bytes: int) -> None:
    """Extract only directories and regular files, since a symlink could later lead a reader to the host's files."""
    destination.mkdir(parents=True, exist_ok=True)
    for member, content in iter_archive(archive, max_bytes):
        target = destination / member.name
        if member.isdir():
            target.mkdir(parents=True, exist_ok=True)
        elif member.isreg() or member.islnk():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
            target.chmod(0o755 if member.mode & 0o100 else 0o644)


def _create_archive(directory: Path) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for path in sorted(directory.iterdir()):
            archive.add(path, path.name)
    return buffer.getvalue()
