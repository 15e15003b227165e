"""The environment's settings."""

from typing import Any

from pydantic import BaseModel, Field


class InspectSettings(BaseModel):
    task: str = Field(
        min_length=1,
        description="A registered task, such as inspect_evals/tau2_airline, or FILE.py@NAME.",
        json_schema_extra={"grants_access": True},
    )
    task_args: dict[str, Any] = Field(default={}, description="The arguments of the task's function.")
    score: str | None = Field(
        default=None, description="The score that is the reward: SCORER, KEY or SCORER.KEY. Default: the first."
    )
    lowest_reward: float = Field(default=0, allow_inf_nan=False, description="The lowest value of that score.")
    allow_network: bool = Field(
        default=False,
        exclude=True,
        description="Let the task's code download data and open connections.",
        json_schema_extra={"grants_access": True},
    )
    skip_sandbox_samples: bool = Field(default=False, description="Omit the samples that need a sandbox.")
    estimate_tokens: bool = Field(default=False, description="Apply the task's token limit to estimated token counts.")
