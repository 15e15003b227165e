"""`choice`: the correct option of a question. Options are always shown under letters."""

import re
from collections.abc import Set

from gym_host import EpisodeError
from gym_host_qa.detection import GoldFormatDetector
from gym_host_qa.extraction import ALTERNATIVE, DISBELIEF, BoxKind
from gym_host_qa.graders.base import RuleGrader
from gym_host_qa.normalization import WORD_END, WORD_START, strip_markup
from gym_host_qa.options import MISSING_OPTIONS, has_inline_options, read_options

_NOUN = r"(?i:options?|choices?|letter|选项)"
_CONJUNCTION = rf"(?:{ALTERNATIVE}|(?:and|nor|und|et)\b|[和与及と와과])"
_ONLY_LETTERS = re.compile(
    rf"[\W_]*+(?>(?:{_NOUN} ?)?[a-z]{WORD_END}(?!\.[a-z])(?>[\W_]|{_CONJUNCTION})*+)++", re.IGNORECASE
)
_SINGLE_LETTER = re.compile(rf"{WORD_START}(?!o )[A-Za-z]{WORD_END}")
_LEADING_LETTER = re.compile(
    rf"\W*+(?:{_NOUN} ?)?([a-z])(?:(?:[):\]]|\.(?![a-z]\.))++| -|(?= \()|(?=です|입니다))(.*)", re.IGNORECASE
)
_NON_NOUN = (
    rf"(?:{_CONJUNCTION}|(?:is|isn't|was|seems|looks|would|could|may|might|because|since|as|but|not|rather|instead|if"
    r"|vs|versus|plus|then|with)\b)"
)
_LETTER = (
    rf"(?:(?<!\b[A-Za-z])\([a-z]\)|{WORD_START}(?<!['.°^_\\])(?<!\d )(?<!\b[A-Z]\()(?<!\bN/)"
    rf"(?!^A (?!{_NON_NOUN})[a-z]|I(?:'| (?!{_NON_NOUN})[a-z])|N/A)[A-Z]{WORD_END}(?!\.\w|[_^]|-[a-z]| ?=))"
)
_HEDGE = r"maybe|perhaps|possibly|alternatively"
_LETTER_LIST = re.compile(rf"{_LETTER}(?:(?>[\s,/&()$]|(?!{_HEDGE})(?i:{_CONJUNCTION})|{_NOUN})+?{_LETTER})*")
_NEGATION = (
    r"(?:(?<!if )\bnot\b(?! only)|n't\b|\b(?:cannot|never|neither|none of|except|unlike|rather than|instead of"
    r"|other than|apart from|(?:any|every)(?:thing|one) (?:but|besides)|all but"
    r"|rules? out|eliminat\w+|exclud\w+|nicht|pas|no es|não|не)\b|\bnon-|^no (?=$)"
    r"|不是|不选|并非|排除|除了?(?=[ (]*$)|而非)"
)
_NEGATION_BEFORE = re.compile(rf"{_NEGATION}(?P<gap>[^,;:.?!。]*+)$", re.IGNORECASE)
_NEGATION_AFTER = re.compile(
    r"[^\w,;.。]*+(?:(?:is|are|was|were|seems?|would be|ist|sind|est|es) (?:also |both |all |clearly )?"
    r"(?:not|wrong|incorrect|false|a distractor|ruled out|eliminated|nicht|falsch|faux|incorrect[ao])\b"
    r"|(?:is|are|does|do|ca)n't|cannot|does not|n'est pas|no es"
    r"|(?:选项|项)?[都均也是]?(?:不对|不正确|不是|不符合|错)"
    r"|では(?:ない|あり)|じゃない|以外|は(?:誤|間違|不正解|不適切|正しく(?:な|あり)|(?:正解|答え|適切)では(?:な|あり))"
    r"|[이가은는]? ?(?:정?답이 )?(?:아[니닙님]|틀|오답|옳지 않))",
    re.IGNORECASE,
)
_CLAUSE_START = re.compile(
    rf"\b(?:{_HEDGE}|(?<!thing )(?<!yone )(?<!\ball )but|so|therefore|thus|hence|leaving|leaves us)\b|所以|因此|而是"
)
_COPULA_END = re.compile(rf"\w.*\b(?:is|was|be)\W*+(?:{_NOUN}\W*+)?$", re.IGNORECASE)
_REASON = re.compile(r"\b(?:because|since|which|(?<!well )as(?! well))\b|因为")
_OFFERED_LETTER = re.compile(
    rf"(?:(?i:{ALTERNATIVE}|\bif not\b|\b(?:could|may|might) (?:also )?be\b)\W*+(?:{_NOUN}\W*+)?"
    rf"|(?:[,;/&]|^\W*+and) ?\(?(?=[A-Z](?:[.):]|$)))([A-Z]){WORD_END}"
    rf"|{WORD_START}([A-Z])\)? (?:(?:is|would be) also (?:correct|right|possible|valid)|(?:could|may|might) also)\b"
)


class ChoiceGrader(RuleGrader[str]):
    instruction = 'End your reply with a line that has "Answer:" and then only the letter of your choice.'

    async def prepare(self) -> None:
        try:
            self._options = read_options(self.task)
            if not self._options.texts and not has_inline_options(self.task):
                raise ValueError(MISSING_OPTIONS)
            self._accepted = self._match_golds()
        except ValueError as error:
            raise EpisodeError(f"task {self.task.task_id!r}: {error}", kind="invalid_task", terminal=True) from None
        self._letters = set(self._options.letters)
        question, options = self.task.question, self._options.texts.items()
        if not self._options.is_inline and not all(_has_option(question, letter, text) for letter, text in options):
            self.options_text = "\n".join(f"{letter}. {text}" for letter, text in options)

    def parse_candidates(self, text: str) -> Set[str]:
        text = strip_markup(text)
        return self._parse_option(text) or self._parse_sentence(text)

    def classify_box(self, content: str) -> BoxKind:
        return BoxKind.ANSWER if self._parse_option(strip_markup(content)) else BoxKind.WORKING

    async def are_correct(self, candidates: Set[str]) -> bool:
        return candidates <= self._accepted

    def get_solution(self) -> str:
        return f"Answer: {min(self._accepted)}"

    def _parse_option(self, text: str) -> set[str]:
        """Parse `text` as only letters, as an option's text, or as a letter followed by a description."""
        is_only_letters = _ONLY_LETTERS.fullmatch(text) is not None
        letters = {letter.upper() for letter in _SINGLE_LETTER.findall(text)} if is_only_letters else set()
        if len(letters) == 1 and letters <= self._letters:
            return letters
        if text_matches := self._options.match_text(text):
            return text_matches
        if text[1:2] == " " and text[0] in self._options.match_text(text[2:]):
            return {text[0]}
        if (match := _LEADING_LETTER.match(text)) and (letter := match[1].upper()) in self._letters:
            text_matches = self._options.match_text(match[2]) or self._options.match_text(match[2].strip(" ()."))
            if letter in text_matches:
                return {letter}
            if not is_only_letters and not _NEGATION_AFTER.match(match[2]):
                rest = match[2].replace(strip_markup(self._options.texts.get(letter, "")), "", 1)
                return {letter} | text_matches | self._find_offered_letters(rest)
        # Every letter is a candidate, even one that is no option, so that "N/A" is not reduced to A.
        return letters if letters & self._letters else set()

    def _parse_sentence(self, text: str) -> set[str]:
        """Return the letters that `text` affirms before it gives a reason, and those that it offers after that."""
        affirmed: set[str] = set()
        negated: set[str] = set()
        for match in _LETTER_LIST.finditer(text):
            before, after = text[: match.start()], text[match.end() :]
            if affirmed and _REASON.search(before):
                break
            letters = {letter.upper() for letter in _SINGLE_LETTER.findall(match[0])}
            if re.fullmatch("[A-Z]&[A-Z]", match[0]) and not letters <= self._letters:
                continue  # an abbreviation, such as Q&A
            (negated if _is_negated(before, after) else affirmed).update(letters)
        if not (affirmed := affirmed & self._letters) or affirmed & negated:
            return set()
        return affirmed | (self._find_offered_letters(text) - negated)

    def _find_offered_letters(self, text: str) -> set[str]:
        matches = [match for match in _OFFERED_LETTER.finditer(text) if not self._is_rejected(match)]
        letters = {match[1] or match[2] for match in matches} & self._letters
        for letter, option in self._options.texts.items():  # an option may also be offered by its text
            if option and option in text:
                prefix = rf"(?:{ALTERNATIVE} |(?<!not ){WORD_START}{letter}[.)] ?)"
                letters |= {letter} if re.search(rf"{prefix}{re.escape(option)}\W*$", text) else set()
        return letters

    def _is_rejected(self, match: re.Match[str]) -> bool:
        """Return whether the letter ends a negated list, as in "not A or B"."""
        for letter_list in _LETTER_LIST.finditer(text := match.string):
            if letter_list.start() < match.end() <= letter_list.end():
                return _is_negated(text[: letter_list.start()], text[letter_list.end() :])
        return False

    def _match_golds(self) -> set[str]:
        gold_format: str = self.settings.gold
        matches = self._options.match_formats(self.task.golds) if gold_format == "auto" else {}
        if matches:  # no task file has decided, so this row must be unambiguous by itself
            detector = GoldFormatDetector()
            detector.add_row(self.task, matches)
            return matches[detector.get_format()]
        accepted = set()
        for gold in self.task.golds:
            if gold_format == "auto" or not (letters := self._options.match_gold(gold, gold_format)):
                option_count = len(self._options.texts)
                reason = f"names none of its {option_count} options" if option_count else "names no letter"
                raise self.build_gold_error(gold, f"{reason} with gold={gold_format}")
            accepted |= letters
        return accepted


def _has_option(question: str, letter: str, text: str) -> bool:
    return any(question.startswith(text, match.end()) for match in re.finditer(rf"\b{letter}[.):] *", question))


def _is_negated(before: str, after: str) -> bool:
    """Return whether a negation applies to the letters between `before` and `after`.

    One inside the subject does not, as in "the tree that does not shed leaves is D".
    """
    if _NEGATION_AFTER.match(after):
        return True
    clause = _CLAUSE_START.split(before[-120:])[-1]
    if (negation := _NEGATION_BEFORE.search(clause)) is None:
        return False
    return DISBELIEF.search(clause) is not None or _COPULA_END.search(negation["gap"]) is None
