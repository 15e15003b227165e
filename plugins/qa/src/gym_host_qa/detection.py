"""Resolves `grader=auto` and `gold=auto` from the rows of a task file, in one pass and constant memory."""

from collections.abc import Iterable
from itertools import combinations

from gym_host import ConfigurationError
from gym_host_qa.extraction import MAX_ANSWER_LENGTH
from gym_host_qa.numerals import NumberParser
from gym_host_qa.options import (
    GOLD_FORMATS,
    MISSING_OPTIONS,
    has_inline_options,
    has_list_column,
    may_have_unknown_option_columns,
    read_options,
)
from gym_host_qa.tasks import Gold, QATask, describe_gold, extract_gold_answer


class GoldFormatDetector:
    """Finds the one format of the `answer` column that fits every row."""

    def __init__(self) -> None:
        self.matched_row_count = 0
        self._counterexamples: dict[str, str] = {}
        self._conflicts: dict[tuple[str, str], str] = {}

    def add_row(self, task: QATask, matches: dict[str, set[str]]) -> None:
        """A row that fits no format is skipped: it fails alone, as `invalid_task`."""
        if not matches:
            return
        self.matched_row_count += 1
        description = describe_gold(task, task.answer)
        for gold_format in GOLD_FORMATS:
            if gold_format not in matches:
                self._counterexamples.setdefault(gold_format, description)
        for first, second in combinations(matches, 2):
            if matches[first] != matches[second]:
                readings = f"option {min(matches[first])} as {first} and option {min(matches[second])} as {second}"
                self._conflicts.setdefault((first, second), f"{description} is {readings}")

    def get_format(self) -> str:
        """Raise `ValueError` if no format fits every row, or if two fit and select different options."""
        usage = "use --set gold=letter, gold=index (from 0), gold=position (from 1) or gold=text"
        formats = [gold_format for gold_format in GOLD_FORMATS if gold_format not in self._counterexamples]
        if not self.matched_row_count:
            raise ValueError("no gold answer is the letter, index, position or text of one of its row's options")
        if not formats:
            reasons = "; ".join(f"{row} is no {name}" for name, row in self._counterexamples.items())
            raise ValueError(f"gold=auto found no format that fits every row: {reasons}. Correct the rows, or {usage}")
        for pair in combinations(formats, 2):
            if pair in self._conflicts:
                flags = " or ".join(f"gold={gold_format}" for gold_format in formats)
                raise ValueError(f"gold=auto is ambiguous: {self._conflicts[pair]}; use --set {flags}")
        return formats[0]


class TaskProfile:
    """The properties of a set of rows that decide the `auto` settings."""

    def __init__(self, tasks: Iterable[QATask]) -> None:
        self._gold_detector = GoldFormatDetector()
        self._row_count = 0
        self._has_list_column = False
        self._has_option_columns = False
        self._are_golds_numbers = True
        self._may_have_unknown_columns = True
        self.options_error: str | None = None
        for task in tasks:
            self._add_task(task)

    def get_grader(self) -> str:
        # Columns named a and b may be operands, and a question may mention A and B, so the gold answers must fit too.
        matched_count = self._gold_detector.matched_row_count
        is_matched = (
            2 * matched_count > self._row_count if self._has_option_columns else matched_count == self._row_count
        )
        if self._has_list_column or is_matched:
            return "choice"
        if self._may_have_unknown_columns and self.options_error:
            return "choice"  # which refuses the rows, instead of grading letters whose options are never shown
        return "number" if self._are_golds_numbers else "exact"

    def check_options(self) -> None:
        if self.options_error is not None:
            raise ConfigurationError(f"grader=choice cannot use {self.options_error}.")

    def get_gold_format(self) -> str:
        try:
            return self._gold_detector.get_format()
        except ValueError as error:
            raise ConfigurationError(f"{error}.") from None

    def _add_task(self, task: QATask) -> None:
        self._row_count += 1
        self._has_list_column = self._has_list_column or has_list_column(task)
        self._are_golds_numbers = self._are_golds_numbers and all(map(_is_number, task.golds))
        self._may_have_unknown_columns = self._may_have_unknown_columns and may_have_unknown_option_columns(task)
        try:
            options = read_options(task)
            if not options.texts and not has_inline_options(task):
                raise ValueError(MISSING_OPTIONS)
        except ValueError as error:
            self.options_error = self.options_error or f"task {task.task_id!r}: {error}"
            return
        self._has_option_columns = self._has_option_columns or bool(options.texts)
        self._gold_detector.add_row(task, options.match_formats(task.golds))


def is_grader_applicable(task: QATask, grader: str) -> bool:
    """Return whether `task` could be a row of a file for which `auto` chose `grader`. A posted task may not."""
    if has_list_column(task):
        return grader == "choice"
    if grader == "choice":
        return TaskProfile([task]).options_error is None
    return grader == "exact" or all(map(_is_number, task.golds))


def _is_number(gold: Gold) -> bool:
    text = extract_gold_answer(gold)
    return text.isdecimal() or (len(text) <= MAX_ANSWER_LENGTH and NumberParser().parse_number(text) is not None)
