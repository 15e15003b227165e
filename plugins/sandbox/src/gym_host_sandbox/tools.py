"""The agent's tools. Their errors are returned as results that the model can read."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from gym_host import ToolArgumentsError, ToolResult, episode_tool
from gym_host_sandbox.files import FileAccess, to_bytes
from gym_host_sandbox.output import join_truncated
from gym_host_sandbox.shell import Shell

if TYPE_CHECKING:
    from gym_host_sandbox.sandbox import Sandbox

MAX_OUTPUT_BYTES = 16_000

FilePath = Annotated[str, Field(min_length=1, description="Absolute, or relative to the folder that bash starts in.")]


class SandboxState:
    """The members through which the host's checkpoints save and restore a toolset's sandbox."""

    _sandbox: Sandbox

    @property
    def access_count(self) -> int:
        return self._sandbox.access_count

    async def snapshot(self) -> bytes | None:
        return await self._sandbox.snapshot()

    async def has_unsaved_state(self) -> bool:
        return await self._sandbox.has_unsaved_state()

    async def restore(self, snapshot: bytes | None) -> None:
        await self._sandbox.restore(snapshot)


class Tools(SandboxState):
    def __init__(self, files: FileAccess, shell: Shell, sandbox: Sandbox, timeout: float, output_limit: int) -> None:
        self._sandbox = sandbox
        self._files = files
        self._shell = shell
        self._timeout = timeout
        self._output_limit = min(output_limit, MAX_OUTPUT_BYTES)

    def to_list(self) -> list[Callable[..., Any]]:
        return [self.bash, self.read_file, self.write_file, self.edit_file]

    @episode_tool
    async def bash(self, command: str) -> ToolResult:
        """Run a bash command on Linux and get its output. The folder and the variables are kept between calls.

        It has no terminal and no input. A slow command is killed, so start a server or a long job in the background
        with `&`, send its output to a file, and end it by its process id.
        """
        if "\0" in command:
            raise ToolArgumentsError("A command cannot contain a NUL character.")
        result = await self._shell.run(command, self._timeout, self._output_limit)
        output = result.stdout.decode(errors="replace")
        if result.exit_code == 0:
            return ToolResult(output or "[no output]")
        status = f"killed after {self._timeout:g} seconds" if result.timed_out else f"exit code {result.exit_code}"
        separator = "\n" if output and not output.endswith("\n") else ""
        return ToolResult(f"{output}{separator}[{status}]", is_error=result.timed_out)

    @episode_tool
    async def read_file(
        self,
        path: FilePath,
        start_line: Annotated[int, Field(ge=1, description="The first line to show.")] = 1,
        lines: Annotated[int | None, Field(ge=1, description="How many lines to show. By default, all.")] = None,
    ) -> ToolResult:
        """Read a text file."""
        try:
            data = await self._files.read_bytes(path)
        except OSError as error:
            return _make_error_result("read", path, error)
        start = _skip_lines(data, 0, start_line - 1)
        if start == len(data):
            return ToolResult(f"[the file has no line {start_line}]" if data else "[the file is empty]")
        part, half = (
            data[start : len(data) if lines is None else _skip_lines(data, start, lines)],
            self._output_limit // 2,
        )
        if len(part) > 2 * half:
            part = join_truncated(part[:half], len(part) - 2 * half, part[-half:])
        return ToolResult(part.decode(errors="replace"))

    @episode_tool
    async def write_file(self, path: FilePath, content: str) -> ToolResult:
        """Create a file, or replace all of its content. Missing folders are made."""
        try:
            await self._files.write(path, content)
        except OSError as error:
            return _make_error_result("write", path, error)
        return ToolResult(f"Wrote {path}.")

    @episode_tool
    async def edit_file(
        self,
        path: FilePath,
        old_text: Annotated[str, Field(min_length=1, description="Must occur exactly once, spaces included.")],
        new_text: str,
    ) -> ToolResult:
        """Replace one piece of text in a file."""
        try:
            data = await self._files.read_bytes(path)
        except OSError as error:
            return _make_error_result("read", path, error)
        old, new = to_bytes(old_text), to_bytes(new_text)
        if 0 < data.count(b"\r\n") == data.count(b"\n"):  # models write \n whatever the file has
            old, new = (text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for text in (old, new))
        if (index := data.find(old)) < 0:
            return ToolResult(f"old_text is not in {path}. Read the file, and copy the text exactly.", is_error=True)
        if data.find(old, index + 1) >= 0:
            return ToolResult(f"old_text is in {path} more than once. Add the lines around it.", is_error=True)
        try:
            await self._files.write_bytes(path, data.replace(old, new))
        except OSError as error:
            with contextlib.suppress(OSError):  # a full disk truncated the file, but the original content still fits
                await self._files.write_bytes(path, data)
            return _make_error_result("write", path, error)
        return ToolResult(f"Edited {path}.")


def _skip_lines(data: bytes, start: int, line_count: int) -> int:
    """Return the offset `line_count` lines after `start`, or `len(data)` if there are fewer lines."""
    while start < len(data) and (count := data.count(b"\n", start, start + 4096)) < line_count:
        start, line_count = start + 4096, line_count - count
    for _ in range(line_count if start < len(data) else 0):
        start = data.index(b"\n", start) + 1
    return min(start, len(data))


def _make_error_result(action: str, path: str, error: OSError) -> ToolResult:
    return ToolResult(f"Cannot {action} {path}: {error.strerror}.", is_error=True)
