"""The settings that `--set` accepts."""

from typing import Literal

from pydantic import BaseModel, Field


class QASettings(BaseModel):
    grader: Literal["auto", "exact", "number", "choice", "math", "judge"] = Field(
        default="auto",
        description="How a reply is compared with the gold answer. auto is choice if the rows have options, "
        "number if every gold answer is a number, and else exact.",
    )
    instruction: str | None = Field(
        default=None, description="Added to each question. The default asks for a final answer; empty adds nothing."
    )
    tolerance: float = Field(default=0, ge=0, lt=1, description="For number: the relative error that is accepted.")
    gold: Literal["auto", "letter", "index", "position", "text"] = Field(
        default="auto",
        description="For choice: what the answer column holds. index counts from 0, position from 1.",
        json_schema_extra={"former_values": {"auto": ["index", "letter", "text"]}},
    )
    math_timeout: float = Field(default=5, gt=0, description="For math: the seconds that one comparison may take.")
