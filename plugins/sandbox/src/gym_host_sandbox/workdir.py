"""Reads and patches a sandbox's working directory, for `diff()` and `apply_diff()`."""

__lazy_modules__ = ["gym_host_sandbox.patches"]

import asyncio
import errno
import os
import tempfile
from typing import IO

from gym_host import waiting
from gym_host_sandbox.files import FileAccess
from gym_host_sandbox.options import MIB
from gym_host_sandbox.patches import MAX_TREE_BYTES, apply_patch, create_patch
from gym_host_sandbox.runtime import Runtime


class Baseline:
    """The working directory before the agent's first action. A large one is kept in an unnamed temporary file."""

    def __init__(self, workdir: str) -> None:
        self._workdir = workdir
        self._archive: IO[bytes] | OSError | None = None

    @property
    def is_captured(self) -> bool:
        return self._archive is not None

    async def capture(self, runtime: Runtime) -> None:
        """An error is raised only by `diff()`, since most environments never call that."""
        try:
            with waiting():
                archive = await _read_workdir(runtime, self._workdir)
                self.close()
                self._archive = tempfile.SpooledTemporaryFile(MIB)  # noqa: SIM115
                await asyncio.to_thread(self._archive.write, archive)
        except OSError as error:
            self.close()
            self._archive = error

    async def diff(self, runtime: Runtime) -> str:
        archive = self._archive
        assert archive is not None
        if isinstance(archive, OSError):
            raise archive
        current = await _read_workdir(runtime, self._workdir)
        archive.seek(0)
        return await asyncio.to_thread(lambda: create_patch(archive.read(), current))

    def close(self) -> None:
        if not isinstance(self._archive, OSError | None):
            self._archive.close()


async def patch_workdir(runtime: Runtime, workdir: str, patch: str) -> None:
    deleted_paths, archive = await asyncio.to_thread(apply_patch, await _read_workdir(runtime, workdir), patch)
    access = FileAccess(runtime.execute, workdir)
    script = (
        'cd -- "$f" || exit; while IFS= read -rd "" p; do '
        'rm -f -- "$p" || exit; [[ $p != */* ]] || rmdir -p -- "${p%/*}" 2>/dev/null; done; exit 0'
    )
    await access.run_script(workdir, script, b"".join(os.fsencode(path) + b"\0" for path in deleted_paths))
    await access.extract_archive(workdir, archive)


async def _read_workdir(runtime: Runtime, workdir: str) -> bytes:
    if workdir == "/":
        raise OSError(errno.EFBIG, "The working directory is the whole filesystem", workdir)
    try:
        return await FileAccess(runtime.execute, workdir, "0").read_archive(workdir, MAX_TREE_BYTES, exclude=[".git"])
    except FileNotFoundError, NotADirectoryError:
        return b""
