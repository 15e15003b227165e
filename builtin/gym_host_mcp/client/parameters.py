"""The description of an MCP server, and its validation."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from urllib.parse import urlsplit

from gym_host.errors import ConfigurationError

EPISODE_DIR = "${EPISODE_DIR}"

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True)
class ServerParameters:
    """A `command` with `env` and `cwd`, or a `url` with `headers`. Raises `ConfigurationError` if they are invalid."""

    command: tuple[str, ...] = field(default=(), repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: str | None = None
    url: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    uses_sse: bool = False
    """Whether `url` has the deprecated HTTP+SSE transport."""
    name: str | None = None

    def __post_init__(self) -> None:
        if problem := self._find_problem():
            raise ConfigurationError(f"{f'MCP server {self.name!r}' if self.name else 'MCPToolset'} {problem}.")

    @property
    def label(self) -> str:
        """The server's name in messages. It omits the parts of a command or a URL that may be secret."""
        if self.name is None and self.url:
            return f"the MCP server at {urlsplit(self.url).netloc.rpartition('@')[2]}"
        return f"MCP server {self.name or PurePath(self.command[0]).name!r}"

    @property
    def uses_episode_directory(self) -> bool:
        return any(EPISODE_DIR in text for text in (*self.command, *self.env.values(), self.cwd or ""))

    def _find_problem(self) -> str | None:
        if bool(self.command) == bool(self.url):
            return "needs either a command or a url"
        if self.url is None or self.command:
            if self.headers:
                return "has headers, which need a url; pass values to a command in env"
            if any("\0" in text for text in (*self.command, *self.env, *self.env.values())):
                return "has a null character in its command or env"
            return None
        if self.env or self.cwd:
            return "has env or cwd, which need a command; pass values to a url in headers"
        if any(EPISODE_DIR in text for text in (self.url, *self.headers.values())):
            return f"has a url, so it cannot use {EPISODE_DIR}"
        for name, value in self.headers.items():
            if not (_HEADER_NAME.fullmatch(name) and value.isascii() and value.isprintable()):
                return f"has the invalid header {name!r}; its name and value must be printable ASCII"
        return None if _is_http_url(self.url) else "needs a url such as http://127.0.0.1:9000/mcp"


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def to_text(value: object, subject: str) -> str:
    """Convert a path, a number or a boolean to text. `subject` is for the error, which does not quote `value`."""
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, int | float):
        return str(value).lower()
    raise ConfigurationError(f"{subject} must be a string, not {'null' if value is None else type(value).__name__}.")


def to_text_mapping(values: object, subject: str) -> dict[str, str]:
    if not isinstance(values, Mapping | None):
        raise ConfigurationError(f"{subject} must map names to values.")
    return {str(name): to_text(value, f"{name!r} in {subject}") for name, value in (values or {}).items()}
