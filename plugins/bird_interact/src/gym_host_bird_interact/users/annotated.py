"""The deterministic user, which answers from the annotation of the term that a question mentions."""

import re

from gym_host_bird_interact.data.records import Ambiguity
from gym_host_bird_interact.users.base import REFUSAL, Intent
from gym_host_bird_interact.users.leak_detection import contains_gold_statement

_STOP_WORDS = frozenset(["a", "an", "and", "are", "by", "for", "in", "is", "of", "on", "or", "the", "to", "with"])
_WITH_ABBREVIATION = re.compile(r"(.+)\((.+)\)\s*")


class AnnotatedUser:
    label = "deterministic"

    async def answer_question(self, question: str, intent: Intent) -> str:
        if not intent.annotations:
            return "I have nothing to add: take my request as it is written."
        question_words = _extract_words(question)
        # Only the longest matching term is explained, so listing every term in one question gains nothing.
        best_match = max(intent.annotations, key=lambda annotation: _score_term(annotation.term, question_words))
        if not _score_term(best_match.term, question_words):
            return REFUSAL
        same_term = [other for other in intent.annotations if other.term.lower() == best_match.term.lower()]
        definitions = dict.fromkeys(
            definition for annotation in same_term for definition in _list_definitions(annotation, intent)
        )
        return f'By "{best_match.term}" I mean: ' + "\n".join(definitions) if definitions else REFUSAL


def _list_definitions(annotation: Ambiguity, intent: Intent) -> list[str]:
    entries = intent.database_docs.get_knowledge().values()
    texts = [
        *(entry.definition for entry in entries if entry.id == annotation.deleted_knowledge),
        annotation.sql_snippet,
    ]
    return [
        text.strip()
        for text in texts
        if text.strip() and not contains_gold_statement(text, intent.gold, intent.dialect)
    ]


def _score_term(term: str, question_words: set[str]) -> int:
    """Count the term's words in the question, or 0 if no name matches fully. `Load Factor (LF)` has two names."""
    parts = _WITH_ABBREVIATION.fullmatch(term)
    names = [_extract_words(name) for name in (parts.groups() if parts else [term])]
    return len(_extract_words(term) & question_words) if any(name and name <= question_words for name in names) else 0


def _extract_words(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"\w+", text.lower()) if word not in _STOP_WORDS}
