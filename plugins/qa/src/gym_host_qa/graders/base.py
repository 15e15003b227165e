"""The base classes of the graders."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Set
from typing import ClassVar

from gym_host import EpisodeError, Grade, Turn
from gym_host_qa.extraction import (
    MAX_ANSWER_LENGTH,
    BoxKind,
    FinalAnswer,
    extract_marked_answer,
    extract_unmarked_answer,
)
from gym_host_qa.normalization import normalize_unicode
from gym_host_qa.settings import QASettings
from gym_host_qa.tasks import QATask, describe_gold, format_gold


class Grader(ABC):
    """Grades the replies to one task."""

    instruction: ClassVar[str] = ""
    options_text = ""
    """The options to append to the question."""

    def __init__(self, task: QATask, settings: QASettings) -> None:
        self.task = task
        self.settings = settings

    async def prepare(self) -> None:
        """Parse the gold answer before the agent's turn. Raise an `invalid_task` error if that fails."""
        return

    @abstractmethod
    async def grade(self, turn: Turn) -> Grade: ...

    def get_solution(self) -> str:
        """Return a correct reply."""
        return format_gold(self.task.golds[0])

    def build_gold_error(self, gold: object, reason: str) -> EpisodeError:
        return EpisodeError(f"{describe_gold(self.task, gold)} {reason}", kind="invalid_task", terminal=True)


class RuleGrader[CandidateT: Hashable](Grader):
    """Extracts the final answer, parses its candidates, and requires each of them to match a gold answer."""

    is_prose: ClassVar[bool] = True

    @abstractmethod
    def parse_candidates(self, text: str) -> Set[CandidateT]:
        """Return the candidates that the short `text` offers."""

    @abstractmethod
    async def are_correct(self, candidates: Set[CandidateT]) -> bool: ...

    def parse_claim(self, text: str) -> Set[CandidateT]:
        """Like `parse_candidates`, for text that the reply presents as its answer."""
        return self.parse_candidates(text)

    def classify_box(self, content: str) -> BoxKind:
        return BoxKind.ANSWER

    def extend_box(self, before: str, content: str, after: str) -> str:
        """Return the `content` of a box, with the parts of `before` and `after` that change its value."""
        return content

    async def grade(self, turn: Turn) -> Grade:
        final = self._extract_answer(normalize_unicode(turn.answer), turn.stop_reason == "max_output_tokens")
        if sum(map(len, {*final.claims, *final.alternatives})) > 4 * MAX_ANSWER_LENGTH:
            final = FinalAnswer()  # parsing more would block the event loop
        claims = [self.parse_claim(claim) for claim in dict.fromkeys(final.claims)]
        alternatives = [self.parse_candidates(text[:MAX_ANSWER_LENGTH]) for text in set(final.alternatives)]
        is_answered = bool(claims) and all(claims)
        is_correct = is_answered and await self.are_correct(set().union(*claims, *alternatives))
        final_answer = " | ".join(dict.fromkeys(final.claims))[:MAX_ANSWER_LENGTH] if is_answered else None
        return Grade(reward=float(is_correct), **{"answered": is_answered, "final_answer": final_answer})

    def _has_candidate(self, text: str) -> bool:
        return bool(self.parse_candidates(text))

    def _extract_answer(self, reply: str, is_truncated: bool) -> FinalAnswer:
        """A truncated reply needs a marked answer, because its last sentence is no conclusion."""
        final = extract_marked_answer(
            reply,
            self._has_candidate,
            is_prose=self.is_prose,
            classify_box=self.classify_box,
            extend_box=self.extend_box,
        )
        if final is None and not is_truncated:
            return extract_unmarked_answer(reply, self._has_candidate, is_prose=self.is_prose)
        return final or FinalAnswer()
