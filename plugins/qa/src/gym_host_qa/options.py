"""The options of a multiple-choice row, and the formats in which its gold answer names one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from string import ascii_uppercase as LETTERS
from typing import Any

from gym_host_qa.graders.exact import normalize_answer
from gym_host_qa.normalization import UNSPACED_SCRIPTS, WORD_END, WORD_START, normalize_unicode
from gym_host_qa.tasks import Gold, QATask, extract_gold_answer, format_gold, parse_cell

GOLD_FORMATS = ("letter", "index", "position", "text")
MISSING_OPTIONS = (
    "neither its columns nor its question has options; use --map choices=COLUMN, name one column per option "
    "(A, B, ... or choice0, choice1, ...), or choose another --set grader"
)

_LIST_COLUMNS = ("choices", "options", "answerchoices", "answeroptions", "endings")
_AMBIGUOUS_LIST_COLUMNS = ("candidates", "alternatives", "choicelist", "optionlist", "multiplechoicetargets")
"""Columns that may have another purpose. For `grader=auto`, they count only if the gold answers fit them."""
_COLUMN_PREFIXES = (
    *("", "choice", "choices", "option", "options", "opt", "op", "answer", "ans", "ending", "sol", "solution"),
    *("alternative", "candidate", "mcanswer", "answerchoice", "answeroption"),
)
_COLUMN_SUFFIXES = (LETTERS.lower(), [*map(str, range(26))], [*map(str, range(1, 27))])
_LETTER_AND_TEXT = re.compile(r"\W*+([A-Za-z])[.):\]]++(.+)")
_FIRST_LABEL = re.compile(rf"(?<![^\s:?{UNSPACED_SCRIPTS}])[(\[\uff08]?[Aa][)\].:\uff09\uff0e\uff1a\u3001]")
_MAX_FIRST_LABEL_COUNT = 4
_FIRST_MARKER, _SECOND_MARKER = (
    re.compile(
        rf"{WORD_START}(?:(?i:{letter})(?:[)\]:]|\.(?![a-z]\.))|{letter}(?:,| [-=:)]| or ))"
        rf"|^[^\w\n]*{letter}\s|(?:\b(?:or|and|[Oo]ption)|,) {letter}{WORD_END}",
        re.MULTILINE,
    )
    for letter in "AB"
)


@dataclass(frozen=True)
class Options:
    texts: dict[str, str]
    """The text of each option, by letter. Empty if the row has no option columns and a letter as its gold answer."""
    labels: list[str]
    """The dataset's own labels, in upper case, if it has any."""
    is_inline: bool = False
    """Whether `texts` come from the question, which therefore shows them."""
    gold_formats: tuple[str, ...] = GOLD_FORMATS
    """The formats that `gold=auto` may choose."""

    @property
    def letters(self) -> str:
        return LETTERS[: len(self.texts)] or LETTERS

    @cached_property
    def _normalized_texts(self) -> dict[str, str]:
        return {letter: normalize_answer(text) for letter, text in self.texts.items()}

    def match_text(self, text: str) -> set[str]:
        """Return the letters of the options whose text is `text`."""
        normalized = normalize_answer(text)
        return {letter for letter, option in self._normalized_texts.items() if option == normalized}

    def match_gold(self, gold: Gold, gold_format: str) -> set[str]:
        """Return the letters that `gold` names, if it is in `gold_format`."""
        text = format_gold(gold)
        if gold_format == "text":
            return {letter for letter, option in self.texts.items() if option == text} or self.match_text(text)
        if gold_format == "letter":
            label = normalize_unicode(extract_gold_answer(gold)).strip("(). ").upper()
            letters = {
                letter for letter, own in zip(LETTERS, self.labels or self.letters, strict=False) if own == label
            }
            match = _LETTER_AND_TEXT.fullmatch(text)
            return letters or ({match[1].upper()} & self.match_text(match[2]) if match else set())
        if text.endswith(".0") and not self.match_text(text):  # pandas writes an integer column with gaps as floats
            text = text.removesuffix(".0")
        index = int(text) - (gold_format == "position") if re.fullmatch("[0-9]{1,3}", text) else -1
        return {LETTERS[index]} if 0 <= index < len(self.letters) else set()

    def match_formats(self, golds: list[Gold]) -> dict[str, set[str]]:
        """Return the accepted letters for each format that `gold=auto` can choose for this row."""
        matches = {}
        for gold_format in self.gold_formats if self.texts else ("letter",):
            letter_sets = [self.match_gold(gold, gold_format) for gold in golds]
            if all(letter_sets):
                matches[gold_format] = set().union(*letter_sets)
        return {"letter": matches["letter"]} if self.labels and "letter" in matches else matches


def has_list_column(task: QATask) -> bool:
    return not _get_columns(task).keys().isdisjoint(_LIST_COLUMNS)


def has_inline_options(task: QATask) -> bool:
    """Return whether the input lists options under letters, or has an attachment that may."""
    texts = []
    for item in task.opening_input():
        content = item.get("content") or ""
        texts += [content] if isinstance(content, str) else [part.get("text") for part in content]
    if None in texts:
        return True
    text = normalize_unicode("\n".join(texts))
    return (first := _FIRST_MARKER.search(text)) is not None and _SECOND_MARKER.search(text, first.start()) is not None


def may_have_unknown_option_columns(task: QATask) -> bool:
    """Return whether the gold answer is an option's letter, and the row has a list or several other text columns."""
    if not all(re.fullmatch(r"\(?[A-Ja-j][.)]?", format_gold(gold)) for gold in task.golds):
        return False
    cells = [
        cell
        for name, cell in _get_columns(task).items()
        if name not in ("id", "tasksource", "agentref") and not name.startswith("ng") and cell != task.answer
        if not (isinstance(cell, str) and len(cell) > 1 and task.question.startswith(cell))
    ]
    return len(cells) > 1 or any(
        isinstance(cell, list | dict) or re.search(r"[|,;\n]|\b[Bb][.):]", str(cell)) for cell in cells
    )


def read_options(task: QATask) -> Options:
    """Return the options in the columns of `task`, or else in its question. Raise `ValueError` if malformed."""
    options = _read_column_options(task)
    return options if options.texts else _read_inline_options(task) or options


def _read_inline_options(task: QATask) -> Options | None:
    """Return the last list of options in the question, if the gold answer names one other than by its letter."""
    question = task.question
    for label in [*_FIRST_LABEL.finditer(question)][::-1][:_MAX_FIRST_LABEL_COUNT]:
        if (texts := _split_options(listing := question[label.start() :])) is None:
            continue
        # Lines such as "A: Hello" may be a dialogue, so a number is an index only into a final list of options.
        is_final_list = len(listing.strip().splitlines()) == len(texts) and not label[0].endswith(":")
        texts = [re.sub(r",? or$|\?$", "", text.partition("\n")[0].strip()) for text in texts]
        gold_formats = GOLD_FORMATS if is_final_list else ("letter", "text")
        options = Options(dict(zip(LETTERS, texts, strict=False)), [], is_inline=True, gold_formats=gold_formats)
        if options.match_formats(task.golds).keys() - {"letter"}:
            return options
    return None


def _read_column_options(task: QATask) -> Options:
    columns = _get_columns(task)
    cell = next((columns[name] for name in _LIST_COLUMNS if name in columns), None)
    labels: Any = []
    match _collect_option_columns(columns) if cell is None else _parse_options_cell(cell):
        case {"text": list(options), "label": list(labels)}:
            pass
        case dict(table):
            labels = [label for label in table if table[label] is not None]
            options = [table[label] for label in labels]
        case [{"text": _, "label": _}, *_] as rows if all(isinstance(row, dict) for row in rows):
            labels, options = [row.get("label") for row in rows], [row.get("text") for row in rows]
        case [{"key": _, "value": _}, *_] as rows if all(isinstance(row, dict) for row in rows):
            labels, options = [row.get("key") for row in rows], [row.get("value") for row in rows]
        case list(options) | tuple(options):
            pass
        case _:
            raise ValueError(
                'its choices must be a list, such as ["Lima", "Cusco"], or text such as "A) Lima B) Cusco"'
            )
    if len(options) > len(LETTERS) or not all(isinstance(option, Gold) for option in options):
        raise ValueError(f"its choices must be strings or numbers, and at most {len(LETTERS)}")
    texts = dict(zip(LETTERS, map(format_gold, options), strict=False))
    unprefixed = {
        letter: re.sub(rf"^\(?(?:{letter}[.):]|{letter.lower()} ?\)) *(?=.)", "", text)
        for letter, text in texts.items()
    }
    is_prefixed = all(unprefixed[letter] != text for letter, text in texts.items())
    return Options(unprefixed if is_prefixed else texts, [str(label).upper() for label in labels[: len(texts)]])


def _parse_options_cell(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    return _split_options(cell) if (parsed := parse_cell(cell)) is None else parsed


def _split_options(text: str) -> list[str] | None:
    """Split `A) oak B) elm`, or text with one option on each line. Return `None` if `text` is neither.

    Every label must have the punctuation of the first, and occur once, so that an option's text is never split.
    """
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if (first := re.match(r"\s*+([(\[\uff08]?)([Aa])( ?[)\]\uff09]|[.:\uff0e\uff1a\u3001])", text)) is None:
        return lines if len(lines) > 1 and not lines[0].startswith(("[", "{")) else None
    opening, letter, closing = map(re.escape, first.groups())
    is_one_per_line = len(lines) > 1 and lines[1].startswith(first[0].lstrip().replace("A", "B").replace("a", "b"))
    separator = r"\n[ \t]*+" if is_one_per_line else rf"(?<=[\s,;{UNSPACED_SCRIPTS}])"
    options, rest = [], text[first.end() :]
    for label in (LETTERS if letter.isupper() else LETTERS.lower())[1:]:
        option, *following = re.split(f"{separator}{opening}{label}{closing}", rest)
        if len(following) > 1:
            return None
        if not following:
            break
        options.append(option.strip().rstrip(",;").removesuffix(" |").strip())
        rest = following[0]
    return [*options, rest.strip()] if options else None


def _get_columns(task: QATask) -> dict[str, Any]:
    """Return the extra columns that have a value, by their name in lower case and without separators."""
    columns = (task.model_extra or {}).items()
    return {re.sub(r"[\W_]", "", name.lower()): value for name, value in columns if value not in (None, "", [])}


def _collect_option_columns(columns: Mapping[str, Any]) -> list[Any]:
    """Return the values of columns such as `a, b, c` or `choice0, choice1`. An empty cell keeps its letter.

    Without such columns, return the list in one of `_AMBIGUOUS_LIST_COLUMNS`.
    """
    for prefix in _COLUMN_PREFIXES:
        for suffixes in _COLUMN_SUFFIXES:
            if all(prefix + suffix in columns for suffix in suffixes[:2]):
                values = [columns.get(prefix + suffix, "") for suffix in suffixes]
                end = next((index for index in range(25) if values[index] == values[index + 1] == ""), 26)
                return values[:end]
    cells = (_parse_options_cell(columns.get(name)) for name in _AMBIGUOUS_LIST_COLUMNS)
    return next((cell for cell in cells if isinstance(cell, list) and all(isinstance(item, Gold) for item in cell)), [])
