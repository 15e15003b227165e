"""The supported datasets and their categories."""

from collections.abc import Collection
from difflib import get_close_matches

from reasoning_gym.factory import DATASETS

_UNSUPPORTED_REASONS = {
    "codeio": "it generates its tasks by running programs that a model wrote",
    "composite": "it only mixes others, so list those in datasets",
}
CATEGORIES: dict[str, str] = {
    name: dataset.__module__.split(".")[1]
    for name, (dataset, _) in sorted(DATASETS.items())
    if name not in _UNSUPPORTED_REASONS and dataset.__module__.startswith("reasoning_gym.")
}
"""Maps each supported dataset to its category. Third-party datasets are excluded, since their graders are unknown."""


def validate_dataset_name(name: str) -> str:
    if name in _UNSUPPORTED_REASONS:
        raise ValueError(f"the dataset {name} is not supported: {_UNSUPPORTED_REASONS[name]}")
    if name not in CATEGORIES:
        raise ValueError(f"there is no dataset {name[:100]!r}; {format_suggestion(name[:100], CATEGORIES)}")
    return name


def format_suggestion(name: str, known: Collection[str]) -> str:
    if close_matches := get_close_matches(name, known, 1):
        return f"did you mean {close_matches[0]!r}?"
    return f"choose from {', '.join(known)}" if known else "it has none"
