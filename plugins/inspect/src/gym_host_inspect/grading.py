"""Converts a sample's scores to a grade."""

import math
from typing import Any

from inspect_ai.log import EvalSample
from inspect_ai.scorer import CORRECT, INCORRECT, NOANSWER, PARTIAL, Score, value_to_float

from gym_host import EpisodeError, Grade
from gym_host_inspect.errors import UnsupportedTaskError
from gym_host_inspect.loading import LoadedTask
from gym_host_inspect.runner import get_scorer_names

_to_float = value_to_float()
_WORD_VALUES = ("yes", "no", "true", "false")


def grade_sample(loaded: LoadedTask, sample: EvalSample) -> Grade:
    """Return the grade. `scores` has every numeric score by name: `SCORER`, or `SCORER.KEY` for a dict."""
    scores: dict[str, Score | None] = {**dict.fromkeys(get_scorer_names(loaded.task)), **(sample.scores or {})}
    values: dict[str, tuple[str, Any]] = {}
    for scorer, score in scores.items():
        if score is not None and isinstance(score.value, dict):
            values |= {f"{scorer}.{key}": (scorer, value) for key, value in score.value.items()}
        else:
            values[scorer] = scorer, score and score.value
    name = _select_score(values, loaded.settings.score)
    scorer, value = values[name]
    numbers = {key: _to_float(value) for key, (_, value) in values.items() if _is_convertible(value)}
    score = scores[scorer]
    fields: dict[str, Any] = {
        "scores": numbers,
        "explanation": score and score.explanation,
        "limit": sample.limit and sample.limit.type,
    }
    if name in numbers:
        return Grade(reward=numbers[name], **fields)
    if not _is_unscored(value):
        raise UnsupportedTaskError(
            f"gives the score {name!r} the value {value!r:.60}, which Inspect does not convert to a number; "
            f"choose from {', '.join(numbers) or 'none'} with --set score=NAME"
        )
    if score is not None and score.reason == "grader_failed":
        raise EpisodeError(f"the grader's reply to the scorer {scorer!r} has no verdict", kind="model_error")
    return Grade(reward=loaded.settings.lowest_reward, mask_sample=True, **fields)


def _select_score(values: dict[str, tuple[str, Any]], selector: str | None) -> str:
    if not values:
        raise UnsupportedTaskError("has no scorer")
    matches = [name for name, (scorer, _) in values.items() if selector in (None, scorer, name)]
    key_matches = [name for name, (scorer, _) in values.items() if name == f"{scorer}.{selector}"]
    if not matches and len(key_matches) > 1:
        raise UnsupportedTaskError(f"has several scores {selector!r}; choose from {', '.join(key_matches)}")
    # A scorer that gave no score has no keys, so it may be the one that `selector` names.
    unscored = [name for name, (scorer, value) in values.items() if name == scorer and _is_unscored(value)]
    if candidates := matches or key_matches or unscored:
        return candidates[0]
    raise UnsupportedTaskError(f"has no score {selector!r}; choose from {', '.join(values)}")


def _is_unscored(value: object) -> bool:
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def _is_convertible(value: Any) -> bool:
    """Return whether Inspect converts `value` to a finite number. For any other value it would warn and return 0."""
    if isinstance(value, str) and (value in (CORRECT, PARTIAL, INCORRECT, NOANSWER) or value.lower() in _WORD_VALUES):
        return True
    try:
        return math.isfinite(float(value))
    except TypeError, ValueError:
        return False
