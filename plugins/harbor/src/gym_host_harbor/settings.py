"""The plugin's `--set` settings."""

import os
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from gym_host_harbor.sandbox_spec import BUBBLEWRAP

SAMPLES_DIRECTORY = Path(__file__).parent / "samples"

if TYPE_CHECKING:
    BackendName = str
else:  # a rollout records a `Literal` verbatim, and other text only as a hash
    BackendName = Literal[*sorted({BUBBLEWRAP, *entry_points(group="gym_host_sandbox.backends").names})]


class HarborSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    tasks_dir: Path | None = Field(None, description="One task, or a directory of tasks. By default, the samples.")
    backend: BackendName | None = Field(
        None, description="The sandbox back end. By default, docker for tasks with an image if an engine answers."
    )
    runtime: str | None = Field(None, description="The container runtime, such as runsc for gVisor.")
    force_build: bool = Field(False, description="Build a task's Dockerfile even if it names a docker_image.")
    root: Path | None = Field(None, description="A ready root filesystem, in place of images. / is the system's own.")
    run_dockerfile: bool = Field(True, description="With root: run the Dockerfile's COPY and RUN in each sandbox.")
    builder: Literal["buildah", "podman", "docker"] | None = Field(
        None, description="For bubblewrap. By default, the first on PATH."
    )
    cache_dir: Path | None = Field(None, description="For built roots and checks. By default, under ~/.cache.")
    network: bool | None = Field(
        None,
        description="Give a network to the tasks that ask for a public one. By default, only in a container.",
        json_schema_extra={"grants_access": True},
    )
    pass_env: list[str] = Field(default_factory=list, description="The host's variables that a task.toml may read.")
    min_solution_reward: float = Field(1, description="What a task's own solution must earn for it to be accepted.")
    max_reward: float | None = Field(None, description="The highest reward. By default, that of the task's solution.")
    resume_trajectory: bool = Field(False, description="Keep the agent's conversation from one step to the next.")
    agent_timeout_multiplier: float = Field(1, gt=0, description="Scales each task's time limit for the agent.")
    verifier_timeout_multiplier: float = Field(1, gt=0, description="Scales each task's time limit for its tests.")
    command_timeout: float = Field(120, gt=0, description="Seconds for one command of the bash tool.")
    max_storage_mb: int | None = Field(None, ge=1, description="The most that a sandbox may write, in MiB.")

    @field_validator("tasks_dir", "root", "cache_dir")
    @classmethod
    def _resolve_path(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().resolve()

    @field_validator("tasks_dir", "root")
    @classmethod
    def _check_directory(cls, path: Path | None) -> Path | None:
        if path is not None and not path.is_dir():
            raise ValueError(f"{path} is not a directory")
        return path

    @field_validator("pass_env", mode="before")
    @classmethod
    def _split_names(cls, names: Any) -> Any:
        return names.replace(",", " ").split() if isinstance(names, str) else names

    @property
    def cache(self) -> Path:
        return self.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gym-host", "harbor")
