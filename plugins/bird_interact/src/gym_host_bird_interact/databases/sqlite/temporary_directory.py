"""A temporary directory that is removed even if the host is killed."""

import asyncio
import os
import shutil
import subprocess
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

_REMOVE_ON_EOF_SCRIPT = 'trap "" HUP INT TERM; read line; rm -rf -- "$1"'


@asynccontextmanager
async def create_temporary_directory() -> AsyncIterator[tuple[Path, int]]:
    """Yield the directory and a pipe descriptor. A shell removes the directory when the pipe's last writer exits."""
    directory = Path(tempfile.mkdtemp(prefix="gym-host-bird-sqlite-")).resolve()
    command = ["/bin/sh", "-c", _REMOVE_ON_EOF_SCRIPT, "sh", os.fspath(directory)]
    devnull = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=devnull, stderr=devnull, env={"PATH": os.defpath}, start_new_session=True
    ) as shell:
        assert shell.stdin is not None
        try:
            yield directory, shell.stdin.fileno()
        finally:
            try:
                await asyncio.to_thread(shutil.rmtree, directory, ignore_errors=True)
            finally:
                shell.kill()
