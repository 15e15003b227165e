"""The public interface through which a plugin runs a suite's shards on a scheduler."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True, slots=True)
class ShardJob:
    """One shard of a suite. Its paths are absolute, and the node that runs it must share the file system."""

    index: int
    command: tuple[str, ...]
    """The program and its arguments, to run in this process's working directory and with its variables."""
    log_path: Path
    """The file to which the command's stdout and stderr are appended. Its directory exists."""


class SuiteExecutor(Protocol):
    """An entry point in the group `gym_host.executors` names a class, which is called with its table of the file."""

    def run(self, jobs: Sequence[ShardJob]) -> AsyncGenerator[ShardJob]:
        """Submit `jobs`, and yield each when it has ended for any reason. Cancel the remaining ones in `finally`.

        It is called again, concurrently, for a job that ended early. Raises `ConfigurationError` if it cannot submit.
        """
