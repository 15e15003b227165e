"""BFCL's categories, and the setting that selects them."""

from typing import Any

from pydantic import BaseModel, Field, field_validator

NON_LIVE = ("simple_python", "multiple", "parallel", "parallel_multiple", "irrelevance")
LIVE = ("live_simple", "live_multiple", "live_parallel", "live_parallel_multiple", "live_irrelevance", "live_relevance")
MULTI_TURN = ("multi_turn_base", "multi_turn_miss_func", "multi_turn_miss_param", "multi_turn_long_context")
CATEGORIES = NON_LIVE + LIVE + MULTI_TURN

NO_CALL_EXPECTED = ("irrelevance", "live_irrelevance")
ANY_CALL_EXPECTED = ("live_relevance",)
WITHOUT_GOLD = NO_CALL_EXPECTED + ANY_CALL_EXPECTED

_GROUPS = {
    "all": CATEGORIES,
    "single_turn": NON_LIVE + LIVE,
    "non_live": NON_LIVE,
    "live": LIVE,
    "multi_turn": MULTI_TURN,
}


class BFCLSettings(BaseModel):
    # Excluded from the settings comparison on resume: it selects tasks and does not affect rewards.
    categories: list[str] = Field(
        default=list(CATEGORIES),
        exclude=True,
        description="Categories or groups of them: a list, or names with commas.",
    )

    @field_validator("categories", mode="before")
    @classmethod
    def _split_names(cls, value: Any) -> Any:
        if isinstance(value, str) and not value.lstrip().startswith("["):  # the host parses a list as JSON
            return value.replace(",", " ").split()
        return value

    @field_validator("categories")
    @classmethod
    def _expand_groups(cls, names: list[str]) -> list[str]:
        selected = {category for name in names for category in _GROUPS.get(name, [name])}
        if unknown := selected - set(CATEGORIES):
            problem = f"{min(unknown)!r} is not a supported category"
        elif not selected:
            problem = "no category is named"
        else:
            return [name for name in CATEGORIES if name in selected]
        raise ValueError(f"{problem}; choose from {', '.join(CATEGORIES)}, or the groups {', '.join(_GROUPS)}")
