"""`--agent-bind`: the host paths to mount in a sandbox so that the agent's program can run there."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from gym_host.errors import ConfigurationError

_PLAIN_WORDS = re.compile(r"(?:\s*[\w./+@-]+(?=[\s;&|<>]|$))*")
_SYSTEM_DIRECTORIES = (Path("/usr"), Path("/bin"))
"""Never mounted, since they would shadow the sandbox's own directories."""
_BIN_DIRECTORIES = ("bin", ".bin")


class Binds:
    """`paths` are mounted in the sandbox, and `search_path` is appended to the sandbox's `PATH`."""

    def __init__(self, arguments: Sequence[str]) -> None:
        requested = [_validate_path(Path(path)) for path in arguments]
        required = {*requested, *(path.resolve() for path in requested)}
        required |= {dependency for path in requested for dependency in _iter_interpreter_paths(path)}
        self.paths = sorted(path for path in required if required.isdisjoint(path.parents))
        executable_directories = [path.parent for path in requested if path.is_file() and os.access(path, os.X_OK)]
        host_search_path = [Path(entry) for entry in os.get_exec_path() if entry.startswith("/")]
        directories = [
            *(sandbox_path for entry in host_search_path if (sandbox_path := self._to_sandbox_path(entry))),
            *(path / name for path in requested for name in _BIN_DIRECTORIES if (path / name).is_dir()),
            *(path for path in requested if path.name in _BIN_DIRECTORIES),
            *executable_directories,
        ]
        self.search_path = list(dict.fromkeys(map(str, directories)))

    def make_paths_absolute(self, command: str) -> str:
        """Make the bound files in the leading plain words absolute, since a sandbox has another working directory."""
        start = _PLAIN_WORDS.match(command)
        assert start is not None

        def make_absolute(word: re.Match[str]) -> str:
            uses_path_lookup = "/" not in word[0] and not command[: word.start()].strip()
            path = Path(os.path.abspath(word[0]))  # noqa: PTH100
            sandbox_path = self._to_sandbox_path(path) if not uses_path_lookup and os.path.isfile(path) else None  # noqa: PTH113
            return shlex.quote(str(sandbox_path)) if sandbox_path else word[0]

        return re.sub(r"\S+", make_absolute, start[0]) + command[start.end() :]

    def _to_sandbox_path(self, path: Path) -> Path | None:
        """Return the sandbox path for the host's `path`. Symlinks, such as a venv's Python, are kept if possible."""
        for candidate in (path, path.parent.resolve() / path.name, path.resolve()):
            if any(map(candidate.is_relative_to, self.paths)):
                return candidate
        return None


def _validate_path(path: Path) -> Path:
    try:
        resolved = path.resolve(strict=True)
    except (OSError, RuntimeError) as error:
        raise ConfigurationError(f"cannot use --agent-bind {path}: {getattr(error, 'strerror', error)}.") from None
    if resolved == resolved.parent:
        raise ConfigurationError("--agent-bind / would show the agent every file of the host; name its program's.")
    return path


def _iter_interpreter_paths(directory: Path) -> Iterator[Path]:
    """If `directory` is a virtual environment, yield the symlink chain to its interpreter, and the library."""
    link = directory / "bin" / "python"
    if not (directory / "pyvenv.cfg").is_file() or not link.exists():
        return
    chain = [link]
    while link.is_symlink():
        chain.append(link := Path(os.path.normpath(link.parent / link.readlink())))
    chain.append(resolved := chain[0].resolve())
    # Python looks for its library beside `home`, which may reach the interpreter through other symlinks than `chain`.
    home = re.search(r"^home\s*=\s*(.+?)\s*$", (directory / "pyvenv.cfg").read_text(errors="replace"), re.MULTILINE)
    if home:
        chain.append(home_interpreter := Path(home[1]) / "python3")
        if resolved.is_relative_to(directory.resolve()):  # made with --copies
            chain.append(resolved := home_interpreter.resolve())
    library = (resolved.parent.parent / "lib").resolve()
    libraries = [lib for entry in chain if (lib := entry.parent.parent / "lib").resolve() == library]
    for path in (*chain, *libraries):
        if path.exists() and not any(map(path.is_relative_to, _SYSTEM_DIRECTORIES)):
            yield path
