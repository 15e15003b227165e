"""The settings that `--set` accepts."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, model_validator

from gym_host_bird_interact.databases.base import Limits

Mode = Literal["a-interact", "c-interact"]
Grading = Literal["official", "exact"]
UserPath = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)))]  # noqa: PTH111  (which raises)


class Settings(BaseModel):
    """With none of these, the sample is served."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    mode: Mode = "a-interact"
    grading: Grading = "exact"
    patience: int = Field(default=3, ge=0, description="Questions that the user allows beyond one per ambiguity.")
    flatten_long_tables: bool = Field(default=False, description="Put a table that is cut at 500 words on one line.")
    data_dir: UserPath | None = Field(default=None, description="The official download.")
    ground_truth: UserPath | None = Field(default=None, description="The file that the benchmark's authors send.")
    database_url: SecretStr | None = Field(default=None, description="A superuser's login to a PostgreSQL server.")
    server_dir: UserPath | None = Field(default=None, description="Where the private server is kept.")
    user_model: str | None = None
    user_model_url: str | None = None
    user_model_api: Literal["chat", "responses"] = "chat"
    user_temperature: float | None = Field(default=None, ge=0, description="For the user's model. Not sent if unset.")
    user_max_tokens: int | None = Field(default=None, ge=1, description="For each of its calls. Not sent if unset.")
    user_token_limit_field: Literal["max_tokens", "max_completion_tokens"] | None = Field(
        default=None, description="The Chat field that carries user_max_tokens."
    )
    sql_timeout: float = Field(default=Limits.timeout_seconds, gt=0, le=86_400, description="Seconds for one script.")
    test_timeout: float = Field(default=60, gt=0, le=86_400, description="Seconds for one test case.")
    max_rows: int = Field(default=Limits.rows, ge=1, description="Rows in one result.")
    max_result_bytes: int = Field(default=Limits.result_bytes, ge=1024, le=1 << 36, description="Bytes in one result.")
    max_memory_bytes: int = Field(default=Limits.memory_bytes, ge=1 << 24, le=1 << 40, description="For one script.")
    max_temp_bytes: int = Field(default=Limits.temp_bytes, ge=1024, le=1 << 40, description="Its temporary files.")

    @model_validator(mode="after")
    def _require_data_dir(self) -> Self:
        for name in ("ground_truth", "database_url"):
            if self.data_dir is None and getattr(self, name) is not None:
                raise ValueError(f"{name} needs data_dir, the directory of the official download")
        return self

    @property
    def limits(self) -> Limits:
        return Limits(
            self.sql_timeout, self.max_rows, self.max_result_bytes, self.max_memory_bytes, self.max_temp_bytes
        )
