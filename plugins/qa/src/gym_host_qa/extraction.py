"""Extracts the final answer from a reply. It never reads the gold answer, so no reply matches two different ones.

A reply is scanned a constant number of times. All further work is on a bounded number of bounded substrings.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice

from gym_host_qa.normalization import UNSPACED_SCRIPTS, WORD_END, WORD_START

MAX_ANSWER_LENGTH = 1000
_MAX_MARKER_COUNT = 100
_CONTEXT_LENGTH = 160
_CLOSING_SENTENCE_COUNT = 3

ALTERNATIVE = (
    rf"(?:{WORD_START}(?:or|maybe|perhaps|possibly|alternatively|oder|vielleicht|ou|peut-être|(?-i:o)(?= )|quizás?"
    rf"|oppure|или|либо){WORD_END}|或者是?|或是?|也可能是|または|あるいは|もしくは|또는|혹은|아니면)"
)
"""A word that introduces another candidate."""
DISBELIEF = re.compile(r"(?:\bnot|n't|\bcannot) (?:think|believe|sure|certain|say|know|mean|the case)\b", re.IGNORECASE)

_BOX = re.compile(r"\\(?:boxed|fbox)\b ?|<answer>", re.IGNORECASE)
_NEGATED_BOX = re.compile(r"(?:\bnot|n't|不是)(?: be)?(?>[ $*]|\\\()*+$", re.IGNORECASE)
_PLACEHOLDER = re.compile(
    r"(?>\\(?:[hv]?phantom|hspace\*?|rule\{[^{}]*\}) ?(?:\{(?>[^{}]|\{[^{}]*\})*+\}|\w)"
    r"|\\(?:q?quad|square|Box|[lc]?dots|underline|text\w*|mathstrut)\b|\\[ ,;:!_]|[\s{}?_~□]|\.\.\.)*+"
)
_ANSWER_NOUN = (
    r"answer|respuesta|resposta|réponse|risposta|antwort|antwoord|odpowiedź|ответ|cevap|jawaban|jibu|đáp án"
    r"|उत्तर|উত্তর|الإجابة|الجواب|คำตอบ|答案|答え|正解|정답|(?<![解回])答|답"
)
_ADJECTIVE = r"(?: (?:finale?|correcta|correcte|correta|corretta))?"
_LABEL = re.compile(
    r"(?<!#)(?P<hashes>####)(?!#)(?![ *]{0,4}(?:final )?answer\b)"
    rf"|(?<![a-z])(?:{_ANSWER_NOUN}){_ADJECTIVE}[*_\"]{{0,2}}(?:\}}|\](?!\()| - | ?[:=](?:[*_]{{1,2}}(?!\w)|\}}| \}})?)"
    r"|^[#* ]{0,8}(?:final )?answer[* ]{0,4}\r?$"
    r"|(?P<phrase>(?:\b(?:answer|correct (?:option|choice)) (?:is|would be)\b"
    rf"|\b(?:respuesta|resposta|réponse|risposta|antwort){_ADJECTIVE} (?:est?|é|è|ist|lautet)\b"
    r"|(?:答案|正确选项)应?该?[是为為选]|故选|(?:答え|正解)は|답은)[*_]{0,2}(?: ?:)?)",
    re.IGNORECASE | re.MULTILINE,
)
_LABEL_KEYWORD = re.compile(rf"####|correct |正确选项|故选|{_ANSWER_NOUN.replace('(?<![解回])', '')}")
_JSON_VALUE = re.compile(r'(?:"([^"]+)"|([-\w.]+)) *(?:\}|,? *$|, *"\w+":)')
_REPEATED_LABEL = re.compile(r"^the (?:final |correct )?answer is:? +", re.IGNORECASE)
_OR = rf"{ALTERNATIVE}(?: {ALTERNATIVE})?"
_OR_AFTER = re.compile(rf"((?>\W|\\text|\\quad)*+(?:[a-z]++\W++)??){_OR}[ ,:}}]*+(.*)", re.IGNORECASE)
_OR_FIRST = re.compile(rf"\W*+{_OR}[ ,:]*+(.*)", re.IGNORECASE)
_OR_BEFORE = re.compile(
    rf"((?<!\S)\$[^$]++\$|\\\((?>[^\\]|\\[^()])*+\\\)|(?<!\S)\S+?|{WORD_START}[-\w.]+?(?=[{UNSPACED_SCRIPTS}]))(?>[\s,$]|\\\)|\\text\{{)*+{_OR}\W*+$",
    re.IGNORECASE,
)
_FILLER = re.compile(
    r"(?:(?:it|it's|that|this|there|the|answer|result|we|one|you|i|is|are|be|could|may|might|would|can|also|get|say"
    r"|just|even|about|approximately|option|choice)\b[ ,:]*+)*+",
    re.IGNORECASE,
)
_CONDITION = re.compile(r",? \(?(?:if|when|unless|depending|assuming|(?:is|would|could|may|might) also)\b", re.I)
_POSSIBILITY = re.compile(
    r"(?:\b(?:could|may|might|would)\b[a-z ]{0,30}? be|^if\b.*, [a-z ]{0,20}\b(?:is|are|get)) (\S+(?: \w+)?)$", re.I
)
_LIST_ITEM = r"-?\d++(?:\.\d++)?|[A-Z]"
_LIST_BEFORE = re.compile(rf"(?:^|: |\bis )((?>(?:{_LIST_ITEM})(?:[,;] ?| and ))++)[$\\( ]*$")
_LIST_AFTER = re.compile(rf"[$\\) ]*+((?>(?:[,;/] ?| ?and )(?:{_LIST_ITEM})\b)++)(?:\.?$| {_OR})")
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<![ap]\.m\.)\s+|(?<=。)\s*+(?=.)")
_BOLD = re.compile(r"(?<!\d)\*\*(?=\S)([^*\n]+)\*\*")
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,}")
_UNSPACED_WORD = re.compile(rf"[{UNSPACED_SCRIPTS}]{{1,3}}")
_DELIMITER_LINE = re.compile(r"\s*+(?:```\w*|\\\[|\\\]|\$\$|\*\*|---+|[{}])?\s*+")
_BULLET = re.compile(r"^\s*+(?:[-*•]|\d{1,2}[.)]) +(?=\S)")
_LETTER_PREFIX = re.compile(r"\W*[A-Z][.)]")


class BoxKind(Enum):
    """How a grader classifies the content of a box."""

    ANSWER = auto()
    UNPARSED = auto()
    """A wrong answer, unless the reply also has an `Answer:` line."""
    WORKING = auto()
    """No candidate, unless the reply marks nothing else."""


@dataclass(slots=True)
class FinalAnswer:
    claims: list[str] = field(default_factory=list)
    """The texts that the reply presents as its answer. At least one is required, and each must be correct."""
    alternatives: list[str] = field(default_factory=list)
    """Texts that may hold further candidates. Each candidate must be correct."""


@dataclass(frozen=True, slots=True)
class _Box:
    start: int
    end: int
    content: str


@dataclass(frozen=True, slots=True)
class _LabelledAnswer:
    start: int
    is_phrase: bool
    text: str
    next_line: str


def extract_marked_answer(
    text: str,
    has_candidate: Callable[[str], bool] = bool,
    *,
    is_prose: bool = True,
    classify_box: Callable[[str], BoxKind] = lambda content: BoxKind.ANSWER,
    extend_box: Callable[[str, str, str], str] = lambda before, content, after: content,
) -> FinalAnswer | None:
    """Return the answer that a box or a label marks in `text`, or `None` if there is no marker.

    With `is_prose`, a labelled answer is one sentence, or its bold part. Otherwise it is a whole line.
    `extend_box` gets a box's content and the text on each side, and returns the content with whatever modifies it.
    """
    box_matches = list(islice(_BOX.finditer(text), _MAX_MARKER_COUNT + 1))
    has_keyword = _LABEL_KEYWORD.search(text.lower()) is not None  # a faster scan than _LABEL
    label_matches = list(islice(_LABEL.finditer(text), _MAX_MARKER_COUNT + 1)) if has_keyword else []
    if max(len(box_matches), len(label_matches)) > _MAX_MARKER_COUNT:
        return FinalAnswer()
    boxes = []
    for match in box_matches:
        if (box := _read_box(text, match)) is None:
            return FinalAnswer()
        if not _PLACEHOLDER.fullmatch(box.content):
            before = text[max(box.start - _CONTEXT_LENGTH, 0) : box.start].rpartition("\n")[2]
            after = text[box.end : box.end + _CONTEXT_LENGTH].partition("\n")[0]
            content = extend_box(before, box.content, after)
            boxes.append(_Box(box.start, box.end, f"not {content}" if _NEGATED_BOX.search(before) else content))
    if sum(map(len, {box.content for box in boxes})) > 4 * MAX_ANSWER_LENGTH:
        return FinalAnswer()
    labelled = [answer for match in label_matches if (answer := _read_label(text, match, is_prose)) is not None]
    boxes = _remove_working(boxes, labelled, classify_box)
    # "The answer is" also occurs in reasoning, so it counts only after the last explicit marker.
    marker_offsets = [answer.start for answer in labelled if not answer.is_phrase] + [box.start for box in boxes]
    last_offset = max(marker_offsets, default=-1)
    labelled = [answer for answer in labelled if not answer.is_phrase or answer.start > last_offset]
    if boxes:
        labelled = [answer for answer in labelled if not _BOX.search(answer.text)]
        adjacent = [candidate for box in boxes for candidate in _find_adjacent_candidates(text, box.start, box.end)]
        final = FinalAnswer([box.content for box in boxes], adjacent)
    elif labelled:
        last = next(answer for answer in labelled[::-1] if not (marker_offsets and answer.is_phrase))
        if last is not labelled[-1] and not has_candidate(last.text[:MAX_ANSWER_LENGTH]):
            last = labelled[-1]  # the label was a heading, such as "Select the closest answer:"
        labelled.remove(last)
        final = _extract_from_sentence(last.text, is_prose)
        final.alternatives += _find_next_line_candidates(last.next_line)
    else:
        return None
    final.alternatives += [
        answer.text
        for answer in labelled
        if (not has_words(answer.text) if marker_offsets and answer.is_phrase else _is_short(answer.text))
    ]
    return final


def extract_unmarked_answer(text: str, has_candidate: Callable[[str], bool], *, is_prose: bool = True) -> FinalAnswer:
    """Return the last of the closing sentences that has a candidate, or else the first line if that is short."""
    lines = [line for line in text[-4 * MAX_ANSWER_LENGTH :].splitlines() if not _DELIMITER_LINE.fullmatch(line)]
    sentence_count = 0
    for index in range(len(lines) - 1, -1, -1):
        line = _remove_bullet(lines, index)
        sentences = _split_sentences(line) if is_prose else [line]
        for sentence in sentences[::-1][: max(_CLOSING_SENTENCE_COUNT - sentence_count, 0)]:
            if len(sentence) <= MAX_ANSWER_LENGTH and has_candidate(sentence):
                final = _extract_from_sentence(sentence, is_prose)
                final.alternatives += _find_previous_list_item(lines[:index], lines[index])
                return final
        sentence_count += len(sentences)
    first_line = text[:MAX_ANSWER_LENGTH].strip().partition("\n")[0]
    is_answer = is_prose and _is_short(first_line) and not _BULLET.match(first_line)
    return FinalAnswer([first_line] if is_answer else [])


def has_words(text: str) -> bool:
    return _WORD.search(text) is not None


def _read_box(text: str, match: re.Match[str]) -> _Box | None:
    """Return the box that `match` opens, or `None` if it is not closed within `MAX_ANSWER_LENGTH`."""
    start, window = match.end(), text[match.end() : match.end() + MAX_ANSWER_LENGTH]
    if match[0].startswith("<"):
        closing_tag = re.search("</?answer>", window, re.IGNORECASE)
        if closing_tag is None or "/" not in closing_tag[0] or _BOX.search(window, 0, closing_tag.start()):
            return _Box(match.start(), start, "")  # the tag is only mentioned, or it encloses another box
        return _Box(match.start(), start + closing_tag.end(), window[: closing_tag.start()])
    if not window.startswith("{"):
        content = bare[0] if (bare := re.match(r"-?\d[^\s$]*", window)) else ""
        return _Box(match.start(), start + len(content), content)
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", window):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return _Box(match.start(), start + brace.end(), _BOX.sub("", window[1 : brace.start()]))
    return None


def _remove_working(
    boxes: list[_Box], labelled: list[_LabelledAnswer], classify_box: Callable[[str], BoxKind]
) -> list[_Box]:
    """Return the boxes that are candidates. A labelled answer takes precedence over the others."""
    if len(boxes) + len(labelled) < 2:
        return boxes
    kinds = {content: classify_box(content) for content in {box.content for box in boxes}}
    has_answer_line = any(not answer.is_phrase and not _BOX.search(answer.text) for answer in labelled)
    ignored = {BoxKind.WORKING, BoxKind.UNPARSED} if has_answer_line else {BoxKind.WORKING}
    candidates = [box for box in boxes if kinds[box.content] not in ignored]
    return candidates if candidates or labelled else boxes


def _read_label(text: str, label: re.Match[str], is_prose: bool) -> _LabelledAnswer | None:
    """Return the text after `label`, on its line or the next. Return `None` for a heading or a negated label."""
    preceding = re.split(r"[\n.,;]", text[max(label.start() - 40, 0) : label.start()])[-1]
    if label["phrase"] and DISBELIEF.search(preceding):
        return None
    window = text[label.end() : label.end() + 2 * MAX_ANSWER_LENGTH]
    lines = [line for line in window.lstrip().split("\n", 20) if not (line.strip() and _DELIMITER_LINE.fullmatch(line))]
    while lines and not lines[0].strip():
        del lines[0]
    if not lines:
        return None
    line, later_lines = lines[0].strip(), [line for line in lines[1:] if line.strip()]
    if label["hashes"] and later_lines and has_words(line) and not _LABEL.match(later_lines[0]):
        return None
    if '"' in label[0] and (member := _JSON_VALUE.match(line)):
        line = member[1] or member[2]
    line = _REPEATED_LABEL.sub("", line)
    if _BULLET.match(line) and later_lines and _BULLET.match(later_lines[0]):
        line = f"{line} or {later_lines[0]}"
    elif re.match(r"\s*\n\s*- (?!\\)", window):
        line = _BULLET.sub("", line)
    if is_prose:
        first, *others = _split_sentences(line)
        if label["phrase"]:
            line = first.removesuffix("!")
        elif not others or _is_short(first):  # otherwise "Answer:" introduces the reasoning
            line = first
    next_line = later_lines[0] if later_lines and _OR_FIRST.match(later_lines[0]) else "".join(lines[1:2])
    return _LabelledAnswer(label.start(), bool(label["phrase"]), line, next_line)


def _remove_bullet(lines: list[str], index: int) -> str:
    """A hyphen before a bare number is a minus sign, unless the line is one of several bullets."""
    is_list = any(_BULLET.match(line) for line in lines[max(index - 1, 0) : index] + lines[index + 1 : index + 2])
    is_sign = not is_list and re.match(r"\s*- +[\d\\$.]", lines[index]) and not has_words(lines[index])
    return lines[index] if is_sign else _BULLET.sub("", lines[index])


def _split_sentences(line: str) -> list[str]:
    """Split `line` into sentences. One that only offers another candidate is joined to the previous one."""
    groups: list[list[str]] = []
    for sentence in _SENTENCE_END.split(line.strip()):
        is_candidate = _find_offered_candidates(sentence) or not (has_words(sentence) or "=" in sentence)
        if groups and (is_candidate or _LETTER_PREFIX.fullmatch(groups[-1][-1])):
            groups[-1].append(sentence)
        else:
            groups.append([sentence])
    return [" ".join(group) for group in groups]


def _extract_from_sentence(sentence: str, is_prose: bool) -> FinalAnswer:
    """Return the bold part of `sentence`, unless adjacent text negates or modifies it, or else the whole sentence."""
    if len(sentence) > MAX_ANSWER_LENGTH:
        return FinalAnswer()
    spans = [span for span in _BOLD.finditer(sentence) if not span[1].endswith(":")] if is_prose else []
    if not spans or re.search(r"(?:\bnot|n't) \W*$", sentence[: spans[0].start()]):
        return FinalAnswer([sentence])
    adjacent = [candidate for span in spans for candidate in _find_adjacent_candidates(sentence, *span.span())]
    *others, last = sorted(spans, key=lambda span: re.search(r"\d", span[1]) is not None)
    if re.search(r"\d", last[1]):  # the sign or the magnitude may be outside, as in "**2** million"
        prefix = re.search(r"^- $|(?:[^\W\d]+ ){0,2}[^\w\s,:;*]*$", sentence[max(last.start() - 30, 0) : last.start()])
        suffix = re.match(r"[^\w\s,:;*.]*(?:(?<=[\^_{])\w+\}?)?(?: ?[^\W\d]+){0,3}", sentence[last.end() :])
        adjacent += (
            [f"{prefix[0]}{last[1]}{suffix[0]}"] if prefix and suffix and not re.search("[A-Z]", last[1]) else []
        )
    return FinalAnswer([last[1]], [span[1] for span in others] + adjacent)


def _find_adjacent_candidates(text: str, start: int, end: int) -> Iterator[str]:
    """Yield the texts that "or" or a list separator joins to `text[start:end]`."""
    before = text[max(start - _CONTEXT_LENGTH, 0) : start].rpartition("\n")[2]
    after, _, following_lines = text[end : end + _CONTEXT_LENGTH].partition("\n")
    matches = (_OR_BEFORE.search(before), _LIST_BEFORE.search(before), _LIST_AFTER.match(after))
    candidates = [match[1] for match in matches if match]
    if (match := _OR_AFTER.match(after)) and not re.search("[.!。]", match[1]):
        candidates.append(match[2])
    else:
        candidates += _find_offered_candidates(after[match.end(1) :] if match else following_lines)
    for candidate in candidates:
        if not _BOX.search(candidate):
            yield _SENTENCE_END.split(candidate)[0].strip(",; ")


def _find_offered_candidates(text: str) -> list[str]:
    """Return the candidate that a sentence such as "Alternatively, 12." offers. A second method offers none."""
    if (match := _OR_FIRST.match(text[:MAX_ANSWER_LENGTH])) is None:
        return []
    sentence = re.split(r"(?<=[a-z\d$)}][.!?])\s|。", match[1])[0].rstrip(".!? ")
    if possibility := _POSSIBILITY.search(sentence):
        return [possibility[1]]
    candidate = _CONDITION.split(_FILLER.sub("", sentence, count=1))[0]
    is_value = not has_words(re.split(r"[\d$\\]", candidate)[0]) or not re.search(r"[\d$\\]", candidate)
    return [candidate] if is_value and _is_short(re.sub(r"\$[^$]+\$|\\\(.+?\\\)", "x", candidate)) else []


def _find_next_line_candidates(line: str) -> list[str]:
    return [line] if re.fullmatch(rf"\W*+(?:{_LIST_ITEM})\W*+", line) else _find_offered_candidates(line)


def _find_previous_list_item(previous_lines: list[str], line: str) -> list[str]:
    """Return the line before `line`, if both are items of one list of candidates."""
    if not previous_lines or "=" in previous_lines[-1]:
        return []
    previous = _BULLET.sub("", previous_lines[-1])[-MAX_ANSWER_LENGTH:]
    is_list = any(predicate(previous) and predicate(line) for predicate in (_is_short, _LETTER_PREFIX.match))
    return [previous] if is_list or _OR_FIRST.match(line) else []


def _is_short(text: str) -> bool:
    """Return whether `text` is short enough to be an answer by itself, as opposed to a step of reasoning."""
    if len(text) > MAX_ANSWER_LENGTH or text.rstrip("* ").endswith(":"):
        return False
    return 0 < len(_UNSPACED_WORD.sub(" x ", text).split()) <= 4
