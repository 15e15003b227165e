"""The processes and files of one episode of `--agent command`."""

import asyncio
import contextlib
import os
import re
import shutil
import signal
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gym_host import paths
from gym_host.errors import ConfigurationError, EpisodeError
from gym_host.limits import MIB
from gym_host.serialization import encode_text

SHELL = "/bin/sh"
MAX_OUTPUT_BYTES = 16 * MIB

_PROGRAM = re.compile(r"\s*([\w./+@-]+)(?:\s+[^\s(]|\s*$)")
_ERROR_TAIL_BYTES = 8192
_OUTPUT_CHECK_SECONDS = 0.1
_GRACE_SECONDS = 2

# One shell leads the episode's process group. For each turn number that it reads, it runs the command and prints the
# exit status. While it runs, the group id cannot be reused. If the host dies, the shell reads EOF and kills the group.
_LEADER_SCRIPT = """
trap '' TERM
while read -r turn; do
    if [ "$turn" = end ]; then kill -TERM 0; wait; break; fi
    {
        (
            trap - TERM
            export GYM_HOST_TURN="$turn"
            exec "$0" -c "$1" <"$2/$turn.in" >"$2/$turn.out" 2>"$2/$turn.err"
        )
        echo $?
    } &
done
kill -KILL 0
"""


@dataclass(frozen=True, slots=True)
class CommandResult:
    status: int
    output: str
    errors: str
    """The tail of standard error."""


class CommandProcesses:
    """Runs a command once per turn, in one process group that lasts until `close()`.

    Its standard streams are files, so a turn ends when the command exits, even if background processes remain.
    """

    def __init__(self, command: str, environment: Mapping[str, str]) -> None:
        self._command = command
        self._temporary_directory = tempfile.TemporaryDirectory(prefix=paths.temporary_prefix)
        self._directory = Path(self._temporary_directory.name)
        self._history_path = self._directory / "history.txt"
        episode_directory = self._directory / "episode"
        episode_directory.mkdir()
        self._environment = {
            **environment,
            "GYM_HOST_EPISODE_DIR": str(episode_directory),
            "GYM_HOST_HISTORY": str(self._history_path),
        }
        self._leader: asyncio.subprocess.Process | None = None
        self._turn = 0

    async def run(self, input: str, history: str) -> CommandResult:
        try:
            return await self._run_turn(input, history)
        finally:
            # The command's output may have been truncated, or its input not written.
            if shutil.disk_usage(self._directory.parent).free == 0 and not _is_writable(self._directory):
                raise ConfigurationError(
                    f"no space is left in {self._directory.parent} for the agent's command; free some, or set TMPDIR."
                )

    async def _run_turn(self, input: str, history: str) -> CommandResult:
        self._turn += 1
        stdin, stdout, stderr = (self._directory / f"{self._turn}.{stream}" for stream in ("in", "out", "err"))
        for path, text in ((stdin, input), (self._history_path, history), (stdout, ""), (stderr, "")):
            path.write_bytes(encode_text(text))
        with stdout.open("rb") as output, stderr.open("rb") as errors:
            leader = self._leader = self._leader or await self._start_leader()
            _send_line(leader, self._turn)
            status = await _wait_for_exit_status(leader, output.fileno())
            errors.seek(max(0, os.fstat(errors.fileno()).st_size - _ERROR_TAIL_BYTES))
            return CommandResult(
                status,
                output.read(MAX_OUTPUT_BYTES).decode(errors="replace"),
                errors.read(_ERROR_TAIL_BYTES).decode(errors="replace"),
            )

    async def close(self) -> None:
        """Terminate the process group, with a grace period for a running command, and delete the files."""
        leader, self._leader = self._leader, None
        try:
            if leader is not None:
                await _terminate_group(leader)
        finally:
            await asyncio.to_thread(self._temporary_directory.cleanup)

    async def _start_leader(self) -> asyncio.subprocess.Process:
        return await asyncio.create_subprocess_exec(
            *(SHELL, "-c", _LEADER_SCRIPT, SHELL, self._command, self._directory),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
            env=self._environment,
            start_new_session=True,
        )


def get_program_name(command: str) -> str | None:
    """Return the program that `command` starts with, if that is a plain word."""
    return match[1] if (match := _PROGRAM.match(command)) else None


def _is_writable(directory: Path) -> bool:
    """Test by writing, since a file system with no free blocks may still have blocks reserved for root."""
    try:
        (directory / "probe").write_bytes(b"0")
    except OSError:
        return False
    return True


def _send_line(leader: asyncio.subprocess.Process, line: int | str) -> None:
    if leader.stdin is not None and not leader.stdin.is_closing():
        leader.stdin.write(f"{line}\n".encode())


async def _wait_for_exit_status(leader: asyncio.subprocess.Process, output: int) -> int:
    assert leader.stdout is not None
    line = None
    while line is None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_OUTPUT_CHECK_SECONDS):
                line = await leader.stdout.readline()
        if os.fstat(output).st_size > MAX_OUTPUT_BYTES:
            raise EpisodeError(
                f"the agent's command wrote more than the limit of {MAX_OUTPUT_BYTES} bytes", kind="agent_error"
            )
    if not line:
        raise EpisodeError("the agent's command was killed, with its process group", kind="agent_error")
    return int(line)


async def _terminate_group(leader: asyncio.subprocess.Process) -> None:
    _send_line(leader, "end")
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GRACE_SECONDS):
                await leader.wait()
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS: EPERM for a group of zombies
            os.killpg(leader.pid, signal.SIGKILL)
    await leader.wait()
