"""Answer extraction and reward computation."""

import decimal
import math

from gym_host_reasoning_gym.generation import DatasetSpec, Entry, get_dataset
from gym_host_reasoning_gym.guards import GUARDS

_UNBOUNDED_GRADERS = {
    *("intermediate_integration", "polynomial_multiplication", "simple_integration"),  # 9**9**9
    *("rubiks_cube", "rush_hour"),  # a move that is repeated 999999999 times
    "propositional_logic",  # a parser of quadratic time, and a table of exponential size
}
_MAX_INLINE_ANSWER_LENGTH = 2000
_DEFAULT_JUNK_SCORE = 0.05
"""The score that many graders give to any text."""
_JUNK_SCORES = {
    "emoji_mystery": 0.2,
    "figlet_font": 0.2,
    "letter_jumble": 0.4,
    "spell_backward": 0.5,
    "pool_matrix": 0.1,
}
"""`pool_matrix` rewards the correct shape. The others reward each letter at the correct index, even by chance."""
_FORMATTING_CHARACTERS = " \n\t*`$\"'()[]"


def extract_final_answer(reply: str) -> str | None:
    """Return the text in the last answer tags. The library's regex takes quadratic time on unclosed tags."""
    _, opening_tag, answer = reply.rpartition("</answer>")[0].rpartition("<answer>")
    return answer.strip() if opening_tag else None


def needs_grading_subprocess(spec: DatasetSpec, answer: str) -> bool:
    return spec.name in _UNBOUNDED_GRADERS or len(answer) > _MAX_INLINE_ANSWER_LENGTH


def compute_reward(spec: DatasetSpec, answer: str, entry: Entry) -> float:
    """Return the dataset's score for `answer`, or 0 if junk could score as high."""
    dataset, guard = get_dataset(spec), GUARDS.get(spec.name)
    if not answer and entry["answer"] != "":
        return 0.0
    try:
        with decimal.localcontext():
            score = float(dataset.score_answer(answer, entry)) if guard is None or guard(answer, entry) else 0.0
    except Exception:  # graders are pure functions of the answer, so it is unparseable
        return 0.0
    if score <= _JUNK_SCORES.get(spec.name, _DEFAULT_JUNK_SCORE) or _is_credit_for_another_answer(score, answer, entry):
        return 0.0
    return min(score, 1.0)


def _is_credit_for_another_answer(score: float, answer: str, entry: Entry) -> bool:
    """Return whether `score` is the gold's share of an `answer` whose other characters may change its meaning.

    Many graders give that score to any text that contains the gold: for `42`, to `142`, `-42` and `41 or 42`.
    """
    if score >= 1 or not isinstance(entry["answer"], str):
        return False
    for ignored in ("", ","):  # some graders remove thousands separators first
        gold, text = (string.replace(ignored, "").lower() for string in (entry["answer"], answer))
        if gold and gold in text and math.isclose(score, len(gold) / len(text)):
            return text.strip(_FORMATTING_CHARACTERS).removesuffix(".").strip(_FORMATTING_CHARACTERS) != gold.strip(
                _FORMATTING_CHARACTERS
            )
    return False
