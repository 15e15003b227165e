"""The specification from which a task's sandbox is created."""

from dataclasses import dataclass, field
from pathlib import Path

BUBBLEWRAP = "bubblewrap"
DOCKER = "docker"


@dataclass(frozen=True, slots=True)
class CopyAction:
    """A directory is merged into `target`. A file is copied to it, or into it if it is a directory or ends in /."""

    source: Path
    target: str
    mode: str | None = None


@dataclass(frozen=True, slots=True)
class RunAction:
    command: str
    workdir: str
    env: dict[str, str]
    is_script: bool = False
    """Whether `command` is a file for the interpreter in its `#!` line."""


@dataclass(slots=True)
class SandboxSpec:
    root: Path | None = None
    """`None` selects the system's root."""
    workdir: str | None = "/app"
    """`None` leaves the choice to the back end."""
    env: dict[str, str] = field(default_factory=dict)
    actions: list[CopyAction | RunAction] = field(default_factory=list)
    """The actions to run in each sandbox before the first step."""
    has_entrypoint: bool = False
    backend: str = BUBBLEWRAP
    image: str | None = None
    build: Path | None = None
    user: str | None = None
    """The image's user."""

    @property
    def is_container(self) -> bool:
        return self.backend != BUBBLEWRAP
