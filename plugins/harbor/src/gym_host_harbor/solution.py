"""Runs a step's solution through the bash tool, as an agent would, so that its rollout can be replayed."""

import base64
import os
import posixpath
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from shlex import join, quote

from gym_host import ToolResult
from gym_host_harbor.task_loader import read_script

Bash = Callable[[str], Awaitable[ToolResult]]

CLEAR_SOLUTION = "rm -rf /solution/{*,.[!.]*}"
"""It keeps the directory, which a user other than root cannot create."""

_CHUNK_BYTES = 1 << 18
_STILL_RUNNING = "solve.sh is still running"
# Each call waits at most 20 seconds, since a solution may run longer than `command_timeout`.
_WAIT_SCRIPT = (
    "until=$((SECONDS + 20)); while [[ ! -e /solution/.ended && $SECONDS -lt $until ]]; do sleep 0.01; done; "
    f"if [[ -e /solution/.ended ]]; then cat /solution/.output /solution/.ended; else echo {_STILL_RUNNING}; fi"
)


async def run_solution(directory: Path, env: Mapping[str, str], bash: Bash) -> str:
    """Upload the solution in `directory`, run it, and return its output."""
    variables = [f"{name}={value}" for name, value in {"DEBIAN_FRONTEND": "noninteractive", **env}.items()]
    solve_command = f"env {join([*variables, '/solution/solve.sh'])} >/solution/.output 2>&1"
    record_status = 'echo "solve.sh ended with status $?." >/solution/.status; mv /solution/.status /solution/.ended'
    start_commands = [
        f"echo {quote(_WAIT_SCRIPT)} >/solution/.wait",
        f"( {{ {solve_command}; {record_status}; }} &>/dev/null & )",
    ]
    for command in _batch_commands([CLEAR_SOLUTION, *_iter_upload_commands(directory), *start_commands]):
        if (result := await bash(command)).is_error:
            return result.text
    while True:
        result = await bash("bash /solution/.wait")
        timed_out = result.is_error and "[killed after" in result.text
        if not timed_out and result.text.strip() != _STILL_RUNNING:
            return result.text


def _iter_upload_commands(directory: Path) -> Iterator[str]:
    yield "mkdir -p /solution"
    for path in sorted(directory.rglob("*")):
        name = path.relative_to(directory).as_posix()
        target = _quote_filename(posixpath.join("/solution", name))
        if path.is_file():
            yield from _iter_write_commands(read_script(path) if name == "solve.sh" else path.read_bytes(), target)
            if name == "solve.sh" or path.stat().st_mode & 0o100:
                yield f"chmod +x {target}"
        elif path.is_symlink():
            yield f"ln -s -- {_quote_filename(str(path.readlink()))} {target}"
        elif path.is_dir():
            yield f"mkdir {target}"


def _quote_filename(name: str) -> str:
    """Quote `name` for bash. Non-printable names are hex-escaped, since tool arguments must be valid Unicode."""
    return quote(name) if name.isprintable() else "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(name)) + "'"


def _iter_write_commands(content: bytes, target: str) -> Iterator[str]:
    for offset in range(0, len(content) or 1, _CHUNK_BYTES):
        chunk = content[offset : offset + _CHUNK_BYTES]
        text = chunk.decode(errors="ignore")
        if text.encode() == chunk and text.replace("\n", "").replace("\t", "").isprintable():
            yield f"printf %s {quote(text)} >>{target}"
        else:
            yield f"printf %s {base64.b64encode(chunk).decode()} | base64 -d >>{target}"


def _batch_commands(commands: list[str]) -> Iterator[str]:
    batch = ""
    for command in commands:
        if batch and len(batch) + len(command) > _CHUNK_BYTES:
            yield batch
            batch = ""
        batch += f"{command}\n"
    yield batch
