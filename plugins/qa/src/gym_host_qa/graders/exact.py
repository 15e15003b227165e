"""`exact`: the same text, apart from letter case, whitespace and markup."""

import re
from collections.abc import Set

from gym_host import Grade, Turn
from gym_host_qa.extraction import MAX_ANSWER_LENGTH
from gym_host_qa.formulas import expand_formula, is_operand
from gym_host_qa.graders.base import RuleGrader
from gym_host_qa.normalization import strip_markup
from gym_host_qa.tasks import extract_gold_answer, format_gold

_QUOTED = re.compile(r"([\"'*_$]) ?(.+?) ?\1")
_LETTER_SUBSCRIPT = re.compile(r"(?<=[a-z)])_\{(\w+)\}")
_SCRIPT_BRACES = re.compile(r"(?<=[\^_])\{([-+]?\w*)\}")


class ExactGrader(RuleGrader[str]):
    instruction = 'End your reply with a line that has "Answer:" and then only your final answer.'
    is_prose = False

    async def prepare(self) -> None:
        golds = self.task.golds
        if isinstance(self.task.answer, str):
            golds.append(self.task.answer)  # a list in a cell may itself be the expected text
        self._verbatim_golds = {" ".join(format_gold(gold).casefold().split()) for gold in golds}
        texts = map(extract_gold_answer, dict.fromkeys(golds))
        self._accepted = {normalize_answer(text) for text in texts if len(text) <= MAX_ANSWER_LENGTH}
        self._accepted |= {"yes" if gold else "no" for gold in golds if isinstance(gold, bool)}

    def parse_candidates(self, text: str) -> Set[str]:
        return {normalize_answer(text)} - {""}

    def extend_box(self, before: str, content: str, after: str) -> str:
        if any(map(str.isdigit, content)) and is_operand(before, after):
            return expand_formula(before, content, after, self.task.question[-4 * MAX_ANSWER_LENGTH :])
        return content

    async def are_correct(self, candidates: Set[str]) -> bool:
        return candidates <= self._accepted

    async def grade(self, turn: Turn) -> Grade:
        """A reply that equals the gold answer is correct, however many lines or markers it has."""
        if " ".join(turn.answer.casefold().split()) in self._verbatim_golds:
            return Grade(reward=1, **{"answered": True, "final_answer": turn.answer[-MAX_ANSWER_LENGTH:]})
        return await super().grade(turn)


def normalize_answer(text: str) -> str:
    """Significant symbols are kept, as in "C++", "-5" and "10^6". "H₂O" equals "H2O"."""
    normalized = _SCRIPT_BRACES.sub(r"\1", _LETTER_SUBSCRIPT.sub(r"\1", strip_markup(text).casefold()))
    for _ in range(2):
        normalized = normalized.rstrip(".!。 ")
        normalized = match[2] if (match := _QUOTED.fullmatch(normalized)) else normalized
    return normalized or text.strip()
