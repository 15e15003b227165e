"""The schema of `task.toml`, as of Harbor 0.32. Keys that have no effect here are ignored."""

import re
import tomllib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from gym_host_harbor.errors import TaskRefusedError


def _format_user(user: object) -> object:
    return str(user) if type(user) is int else user or None


NetworkMode = Literal["public", "no-network", "allowlist"]
Seconds = Annotated[float, Field(gt=0)]
Variables = dict[
    Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], Annotated[str, Field(pattern=r"^[^\x00]*$")]
]

User = Annotated[str | None, BeforeValidator(_format_user), Field(pattern=r"^[^\x00]*$")]

MAIN_SERVICE = "main"
"""The compose service in which the agent works."""

_SIZE_PATTERN = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([KMG])(?:i?B|i)?\s*", re.IGNORECASE)
_MEGABYTES_BY_UNIT = {"K": 1 / 1024, "M": 1, "G": 1024}


class Table(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, frozen=True)


class Phase(Table):
    timeout_sec: Seconds | None = None
    user: User = None
    network_mode: NetworkMode | None = None


class Healthcheck(Table):
    command: str
    interval_sec: float = Field(5, ge=0)
    timeout_sec: Seconds = 30
    start_period_sec: float = Field(0, ge=0)
    start_interval_sec: float = Field(5, ge=0)
    retries: int = 3


class Environment(Table):
    build_timeout_sec: Seconds = 600
    docker_image: str | None = Field(None, pattern=r"^[\w./:@-]*$")
    os: str = "linux"
    cpus: float | None = Field(None, gt=0)
    memory_mb: int | None = Field(None, ge=16)
    storage_mb: int | None = Field(None, ge=1)
    gpus: int | None = None
    tpu: dict[str, Any] | None = None
    mcp_servers: list[Any] = []
    env: Variables = {}
    healthcheck: Healthcheck | None = None
    workdir: str | None = Field(None, pattern=r"^/[^\x00]*$")
    network_mode: NetworkMode = "public"
    allow_internet: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _convert_legacy_sizes(cls, table: Any) -> Any:
        for legacy_key in ("memory", "storage") if isinstance(table, dict) else ():
            if legacy_key not in table:
                continue
            if not (size := _SIZE_PATTERN.fullmatch(str(table[legacy_key]))):
                raise ValueError(f'{legacy_key} must be a size such as "2G" or "512M"')
            megabytes = int(float(size[1]) * _MEGABYTES_BY_UNIT[size[2].upper()])
            if table.get(f"{legacy_key}_mb", megabytes) != megabytes:
                raise ValueError(f"{legacy_key} and {legacy_key}_mb disagree")
            table = {**table, f"{legacy_key}_mb": megabytes}
        return table

    @property
    def network(self) -> NetworkMode:
        is_legacy_offline = self.allow_internet is False and "network_mode" not in self.model_fields_set
        return "no-network" if is_legacy_offline else self.network_mode


class CollectCommand(Table):
    command: str
    service: str = MAIN_SERVICE
    timeout_sec: Seconds = 60
    user: User = None


class Verifier(Phase):
    env: Variables = {}
    environment_mode: Literal["shared", "separate"] | None = None
    environment: Environment | None = None
    collect: list[CollectCommand] = []

    @property
    def mode(self) -> Literal["shared", "separate"] | None:
        return self.environment_mode or (None if self.environment is None else "separate")


class Artifact(Table):
    source: str = Field(pattern=r"^[^\x00]+$")
    destination: str | None = None
    exclude: list[str] = []
    service: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _convert_path(cls, entry: Any) -> Any:
        return {"source": entry} if isinstance(entry, str) else entry


class Solution(Table):
    env: Variables = {}


class StepConfig(Table):
    name: str = Field(pattern=r"^[^/\x00]*[^/.\x00][^/\x00]*$")
    agent: Phase = Phase()
    verifier: Verifier = Verifier()
    min_reward: float | dict[str, float] | None = None
    healthcheck: Healthcheck | None = None
    artifacts: list[Artifact] = []


class TaskConfig(Table):
    metadata: dict[str, Any] = {}
    agent: Phase = Phase()
    verifier: Verifier = Verifier()
    environment: Environment = Environment()
    solution: Solution = Solution()
    artifacts: list[Artifact] = []
    steps: list[StepConfig] = []
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"

    @field_validator("steps")
    @classmethod
    def _check_unique_names(cls, steps: list[StepConfig]) -> list[StepConfig]:
        if len({step.name for step in steps}) < len(steps):
            raise ValueError("two steps have the same name")
        return steps


def parse_config(text: str) -> TaskConfig:
    try:
        return TaskConfig.model_validate(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise TaskRefusedError(f"its task.toml is not valid TOML: {error}") from None
    except ValidationError as error:
        first_error = error.errors()[0]
        key, reason = ".".join(map(str, first_error["loc"])), first_error["msg"].removeprefix("Value error, ")
        raise TaskRefusedError(f"its task.toml has an invalid {key!r}: {reason}") from None
