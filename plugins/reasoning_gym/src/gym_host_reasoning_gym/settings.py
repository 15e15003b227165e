"""The environment's settings."""

import dataclasses
import json
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, get_type_hints

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, ValidationError, field_validator, model_validator
from reasoning_gym.factory import DATASETS

from gym_host_reasoning_gym.catalog import CATEGORIES, format_suggestion, validate_dataset_name

DatasetName = Annotated[str, AfterValidator(validate_dataset_name)]
SEED_COUNT = 2**32
"""A task's number is its seed, and NumPy requires seeds below this value."""
_SEED_MULTIPLIER = 2_654_435_761
"""Near `SEED_COUNT` divided by the golden ratio, so that the multiples of nearby seeds are far apart."""
_OPTION_TYPE_OVERRIDES: dict[tuple[str, str], Any] = {
    ("intermediate_integration", "symbols"): tuple[str, ...] | Annotated[str, Field(max_length=1)],
    ("polynomial_multiplication", "variables"): tuple[str, ...],
    ("rearc", "diff_lb"): float,
    ("rearc", "diff_ub"): float,
}
"""Types of the options whose upstream annotations reject their own defaults."""


class ReasoningGymSettings(BaseModel):
    # The first three only select tasks, so a resumed run may change them.
    datasets: list[DatasetName] = Field(
        default=list(CATEGORIES), min_length=1, exclude=True, description="A name or a list. The default is all."
    )
    size: int = Field(default=100, ge=1, exclude=True, description="The number of tasks of each dataset.")
    seed: int = Field(default=0, ge=0, exclude=True, description="Selects the number of each dataset's first task.")
    spread_seeds: bool = Field(
        default=True, description="Give each seed its own range of task numbers. If false, seed is the first number."
    )
    difficulty: dict[DatasetName, dict[str, Any]] = Field(
        default={}, description="Each dataset's own options, as in difficulty.chain_sum.max_terms=8."
    )
    prompt: Literal["default", "simple", "direct", "chain_of_draft", "DeepSeekZero"] = Field(
        default="default", description="Which of Reasoning Gym's system prompts the agent gets."
    )
    partial_credit: bool = Field(default=True, description="If false, a score below 1 earns 0.")
    generation_timeout: float = Field(
        default=120, gt=0, exclude=True, description="The timeout for generating one task, in seconds."
    )
    grading_timeout: float = Field(default=10, gt=0, description="The timeout for grading one answer, in seconds.")

    @property
    def first_number(self) -> int:
        return self.seed * _SEED_MULTIPLIER % SEED_COUNT if self.spread_seeds else self.seed

    @field_validator("datasets", mode="before")
    @classmethod
    def _split_names(cls, names: Any) -> Any:
        if not isinstance(names, str):
            return names
        return [name for part in names.strip("[] ").split(",") if (name := part.strip("\"' "))]

    @field_validator("datasets")
    @classmethod
    def _remove_duplicates(cls, names: list[str]) -> list[str]:
        return list(dict.fromkeys(names))

    @field_validator("difficulty")
    @classmethod
    def _parse_difficulty(cls, difficulty_options: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        return {
            name: {key: _parse_option(name, key, options[key]) for key in sorted(options)}
            for name, options in sorted(difficulty_options.items())
            if options
        }

    @model_validator(mode="after")
    def _validate_seed_range(self) -> Self:
        if self.seed + self.size > SEED_COUNT:
            raise ValueError(f"seed plus size may be at most {SEED_COUNT}")
        return self

    @model_validator(mode="after")
    def _resolve_spread_seeds(self) -> Self:
        """Seed 0 has the same tasks either way, so by default it resumes a run that was recorded without spreading."""
        if self.seed == 0 and "spread_seeds" not in self.model_fields_set:
            self.spread_seeds = False
        return self


def _parse_option(dataset: str, key: str, value: Any) -> Any:
    """Convert `value` to the type that `dataset` declares for `key`. Command-line values are strings, possibly JSON."""
    config = DATASETS[dataset][1]
    keys = [field.name for field in dataclasses.fields(config) if field.name not in ("seed", "size")]
    if key not in keys:
        raise ValueError(f"{dataset} has no option {key!r}; {format_suggestion(key, keys)}")
    adapter: TypeAdapter[Any] = TypeAdapter(_OPTION_TYPE_OVERRIDES.get((dataset, key)) or get_type_hints(config)[key])
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        with suppress(ValueError, TypeError):
            return adapter.validate_python(json.loads(value))
        raise ValueError(f"{dataset}.{key} cannot be {value!r}: {error.errors()[0]['msg']}") from None
