"""The tar files in which the engine receives and returns files."""

import contextlib
import heapq
import io
import os
import tarfile
import time
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import IO

from gym_host_sandbox.backend import MAX_RESULT_BYTES, Content

_MAX_RESULT_FILES = 10_000


def reset_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def write_archive(file: IO[bytes], files: Mapping[PurePosixPath, Content | None]) -> None:
    """Write `files`, owned by root. `None` is an empty directory that every user can write to."""
    with tarfile.open(fileobj=file, mode="w") as archive:
        for path, content in files.items():
            member = tarfile.TarInfo(str(path).lstrip("/") or ".")
            member.mtime = int(time.time())
            if content is None:
                member.type, member.mode = tarfile.DIRTYPE, 0o777
                archive.addfile(member)
            elif isinstance(content, os.PathLike):
                archive.add(Path(content).resolve(), member.name, filter=_make_accessible)
            else:
                data = content.encode(errors="replace") if isinstance(content, str) else content
                member.size, member.mode = len(data), 0o755 if data.startswith(b"#!") else 0o644
                archive.addfile(member, io.BytesIO(data))


def read_results(file: IO[bytes]) -> dict[str, bytes]:
    """Return the regular files directly in the archived directory, smallest first, up to `MAX_RESULT_BYTES`."""
    members: list[tarfile.TarInfo] = []
    results: dict[str, bytes] = {}
    with tarfile.open(fileobj=file, mode="r:") as archive:
        with contextlib.suppress(tarfile.ReadError):  # the download may be truncated
            for member in archive:
                if (member.isfile() or member.islnk()) and len(PurePosixPath(member.name).parts) == 2:
                    members.append(member)
        remaining_bytes = MAX_RESULT_BYTES
        for member in heapq.nsmallest(_MAX_RESULT_FILES, members, key=lambda member: member.size):
            with contextlib.suppress(tarfile.ReadError):
                content = archive.extractfile(member)
                if content and len(data := content.read(remaining_bytes + 1)) <= remaining_bytes:
                    results[PurePosixPath(member.name).name] = data
                    remaining_bytes -= len(data)
    return results


def _make_accessible(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Let every user read the file, since the sandbox's user is unrelated to its owner on the host."""
    member.mode = 0o755 if member.isdir() or member.mode & 0o100 else 0o644
    return reset_owner(member)
