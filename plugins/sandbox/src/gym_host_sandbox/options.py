"""A sandbox's options and resource limits."""

import os
import posixpath
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, ByteSize, ConfigDict, Field, field_validator

MIB = 1 << 20
GIB = 1 << 30
DEFAULT_BACKEND = "bubblewrap"
DEFAULT_PROCESSES = 1024
DEFAULT_WORKDIR = "/work"

_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def get_default_backend() -> str:
    return os.environ.get("GYM_HOST_SANDBOX_BACKEND") or DEFAULT_BACKEND


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", title="sandbox")

    backend: str = Field(
        default_factory=get_default_backend,
        description="The back end. By default, `GYM_HOST_SANDBOX_BACKEND`, or else bubblewrap.",
    )
    image: str | None = Field(None, description="A container image.")
    build: Path | None = Field(None, description="A directory with a Dockerfile, from which the image is built.")
    user: str | None = Field(None, description="The user of commands, as a name or ID. By default, the image's.")
    runtime: str | None = Field(None, description="The container runtime, such as runsc for gVisor.")
    cpus: float | None = Field(None, gt=0, allow_inf_nan=False, description="The CPU limit, in cores.")
    root: Path | None = Field(None, description="A root filesystem. By default, the system's programs.")
    workdir: str = Field(DEFAULT_WORKDIR, description="The working directory.")
    network: bool = Field(False, description="Allow outbound connections.", json_schema_extra={"grants_access": True})
    memory: ByteSize = Field(ByteSize(2 * GIB), ge=16 * MIB, description="The memory of all processes together.")
    processes: int = Field(DEFAULT_PROCESSES, ge=8, description="Processes and threads at one time.")
    disk: ByteSize = Field(ByteSize(GIB), ge=MIB, description="All the files that are written.")
    output: ByteSize = Field(ByteSize(MIB), ge=1024, description="What is kept of each stream of a command.")

    @field_validator("root", "build")
    @classmethod
    def _validate_directory(cls, root: Path | None) -> Path | None:
        if root is None or (root := root.expanduser().resolve()) == Path("/"):
            return None
        if not root.is_dir():
            raise ValueError(f"{root} is not a directory")
        return root

    @field_validator("workdir")
    @classmethod
    def _validate_workdir(cls, workdir: str) -> str:
        if not workdir.startswith("/") or "\0" in workdir:
            raise ValueError("it must be an absolute path")
        return posixpath.normpath("/" + workdir.lstrip("/"))


def format_exports(variables: Mapping[str, str]) -> str:
    """Return `export` statements as a prefix for a script's first line, so that errors keep their line numbers."""
    for name, value in variables.items():
        if not _VARIABLE_NAME.fullmatch(name) or not isinstance(value, str) or "\0" in value:
            raise ValueError(f"{name!r} cannot be set: a variable needs a name such as MY_NAME, and text without NUL")
    return "".join(f"export {name}={shlex.quote(value)}; " for name, value in variables.items())
