"""Task files that several worker processes can each read from the start."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from gym_host.errors import ConfigurationError
from gym_host.paths import expand_path
from gym_host.runtime.runtime import Setup


@contextmanager
def share_task_files(setup: Setup) -> Iterator[Setup]:
    """Yield `setup` with a temporary copy of each task file that is a pipe or a descriptor of this process.

    A `ConfigurationError` from the block names the original file, not the copy.
    """
    paths = {name: expand_path(source) for name, source in setup.tasks.items() if isinstance(source, str | os.PathLike)}
    pipes = {name: path for name, path in paths.items() if _is_private_to_process(path)}
    if not pipes:
        yield setup
        return
    with tempfile.TemporaryDirectory(prefix="gym-host-") as directory:
        copies = {name: Path(directory, str(index), path.name) for index, (name, path) in enumerate(pipes.items())}
        for name, copy in copies.items():
            try:
                copy.parent.mkdir()
                with pipes[name].open("rb") as source, copy.open("wb") as target:
                    shutil.copyfileobj(source, target)
            except OSError as error:
                raise ConfigurationError(f"cannot copy {pipes[name]} to {directory}: {error.strerror}.") from None
        try:
            yield replace(setup, tasks={**setup.tasks, **copies})
        except ConfigurationError as error:
            message = str(error)
            for name, copy in copies.items():
                message = message.replace(str(copy), str(pipes[name]))
            if message == str(error):
                raise
            raise ConfigurationError(message) from None


def _is_private_to_process(path: Path) -> bool:
    return path.is_fifo() or str(path).startswith(("/dev/stdin", "/dev/fd/", "/proc/self/"))
