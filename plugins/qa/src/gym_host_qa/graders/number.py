"""`number`: the same number, in any notation."""

from collections.abc import Set
from fractions import Fraction

from gym_host_qa.extraction import MAX_ANSWER_LENGTH, BoxKind
from gym_host_qa.graders.base import RuleGrader
from gym_host_qa.numerals import NumberParser, Quantity
from gym_host_qa.tasks import Gold, extract_gold_answer
from gym_host_qa.units import are_units_compatible


class NumberGrader(RuleGrader[Quantity | None]):
    instruction = 'End your reply with a line that has "Answer:" and then only the number.'

    async def prepare(self) -> None:
        self._parser = NumberParser(self.task.question[-4 * MAX_ANSWER_LENGTH :])
        self._accepted = [self._parse_gold(gold) for gold in self.task.golds]

    def parse_candidates(self, text: str) -> Set[Quantity | None]:
        return self._parser.parse_candidates(text)

    def classify_box(self, content: str) -> BoxKind:
        if candidates := self.parse_candidates(content):
            return BoxKind.ANSWER if any(candidates) else BoxKind.UNPARSED
        return BoxKind.WORKING if f"\\boxed{{{content}}}" in self.task.question else BoxKind.UNPARSED

    def extend_box(self, before: str, content: str, after: str) -> str:
        return self._parser.attach_modifiers(before, content, after)

    async def are_correct(self, candidates: Set[Quantity | None]) -> bool:
        return all(
            candidate is not None and any(self._is_match(candidate, gold) for gold in self._accepted)
            for candidate in candidates
        )

    def _is_match(self, candidate: Quantity, gold: Quantity) -> bool:
        max_error = Fraction(str(self.settings.tolerance)) * abs(gold.value)
        return abs(candidate.value - gold.value) <= max_error and are_units_compatible(candidate.unit, gold.unit)

    def _parse_gold(self, gold: Gold) -> Quantity:
        text = extract_gold_answer(gold)
        match list(self._parser.parse_candidates(text, skip_repeated=False)) if len(text) <= MAX_ANSWER_LENGTH else []:
            case [Quantity() as quantity]:
                return quantity
        reason = "is not one number; correct it, or use another grader such as --set grader=math"
        raise self.build_gold_error(gold, reason)
