"""`math`: the same mathematical object, as math-verify decides in another process."""

from collections.abc import Set
from contextlib import suppress

from gym_host import run_in_process
from gym_host_qa.expressions import Expression, parse_expression, parse_text
from gym_host_qa.extraction import MAX_ANSWER_LENGTH, BoxKind
from gym_host_qa.graders.base import RuleGrader
from gym_host_qa.graders.symbolic import are_equivalent, is_parsable
from gym_host_qa.normalization import normalize_unicode
from gym_host_qa.numerals import NumberParser
from gym_host_qa.tasks import extract_gold_answer

_MEMORY_LIMIT = 2**29
_MAX_CACHE_SIZE = 50_000
_parsable_golds: set[str] = set()


class MathGrader(RuleGrader[Expression]):
    instruction = "Put your final answer in \\boxed{}."

    async def prepare(self) -> None:
        self._question = self.task.question[-4 * MAX_ANSWER_LENGTH :]
        self._parser = NumberParser(self._question)
        self._accepted: list[Expression] = []
        for gold in self.task.golds:
            text = normalize_unicode(extract_gold_answer(gold))
            expression = None
            if len(text) <= MAX_ANSWER_LENGTH:
                expression = parse_expression(text, self._parser, skip_repeated=False) or parse_text(text)
            if not (expression and expression.is_valid and await self._is_parsable(expression.latex)):
                raise self.build_gold_error(gold, "is no expression that math-verify can read; write it in LaTeX")
            self._accepted.append(expression)

    def parse_candidates(self, text: str) -> Set[Expression]:
        return {expression} if (expression := parse_expression(text, self._parser)) else set()

    def parse_claim(self, text: str) -> Set[Expression]:
        return self.parse_candidates(text) or ({expression} if (expression := parse_text(text)) else set())

    def classify_box(self, content: str) -> BoxKind:
        """A box of the question, such as the unknown in `2 + \\boxed{N} = 5`, is no candidate."""
        is_quoted = f"\\boxed{{{content}}}" in self._question and not any(map(str.isdigit, content))
        return BoxKind.WORKING if is_quoted else BoxKind.ANSWER

    def extend_box(self, before: str, content: str, after: str) -> str:
        return self._parser.attach_modifiers(before, content, after)

    async def are_correct(self, candidates: Set[Expression]) -> bool:
        comparisons = [
            (candidate.latex, [gold.latex for gold in self._accepted if candidate.is_comparable(gold, self._question)])
            for candidate in candidates
        ]
        if not all(golds for _, golds in comparisons):
            return False
        try:
            timeout = self.settings.math_timeout
            return await run_in_process(are_equivalent, sorted(comparisons), timeout=timeout, memory=_MEMORY_LIMIT)
        except TimeoutError, MemoryError:
            return False  # the gold answer was parsed within these limits, so the reply is the cause

    def get_solution(self) -> str:
        return f"\\boxed{{{extract_gold_answer(self.task.golds[0])}}}"

    async def _is_parsable(self, latex: str) -> bool:
        """The result is cached, so that later episodes of a task start without waiting for a process."""
        if len(_parsable_golds) > _MAX_CACHE_SIZE:
            _parsable_golds.clear()
        timeout = self.settings.math_timeout
        with suppress(TimeoutError, MemoryError):
            if latex in _parsable_golds or await run_in_process(
                is_parsable, latex, timeout=timeout, memory=_MEMORY_LIMIT
            ):
                _parsable_golds.add(latex)
                return True
        return False
