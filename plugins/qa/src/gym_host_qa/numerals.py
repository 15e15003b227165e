"""Parses the numbers of a short text. A number has a value only if everything around it is known to be neutral."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import pairwise

from gym_host_qa import units
from gym_host_qa.extraction import ALTERNATIVE, MAX_ANSWER_LENGTH
from gym_host_qa.formulas import expand_formula, is_operand
from gym_host_qa.normalization import SPACED_LETTER, UNSPACED_SCRIPTS, WORD_START, normalize_unicode, strip_markup

_CURRENCY = "[$€£¥₹₩₽]"
_INTEGER = r"[1-9]\d{0,2}(?>,\d{3})++(?!\d)|[1-9]\d?(?>,\d\d(?=,))++,\d{3}(?!\d)|\d++"
_DECIMAL = rf"(?:(?:{_INTEGER})(?:\.\d++)?|(?<![^\W{UNSPACED_SCRIPTS}])(?<!\.)\.\d++)"
_NUMERAL = re.compile(
    rf"(?:(?:(?<![^\W{UNSPACED_SCRIPTS}])(?<![)%])(?P<currency>{_CURRENCY} ?)?(?P<sign>[-+]) ?"
    rf"|{WORD_START}(?P<negative>{units.NEGATIVE_WORD}) ?))?(?P<symbol>{_CURRENCY} ?)?"
    rf"(?:(?P<whole>\d++)(?: | and |又)(?=\d++/\d))?(?P<digits>{_DECIMAL})(?: ?/ ?(?P<denominator>-?{_DECIMAL}))?"
    r"(?:e(?P<exponent>[-+]?\d{1,3})(?!\d)"
    r"| ?(?:[x*\u00d7\u00b7]|\\times|\\cdot) ?10\^\{?(?P<power>[-+]?\d{1,3})(?![\d/]|\.\d)\}?)?"
    rf"(?P<magnitudes>(?:[ -]?{units.MAGNITUDE}){{0,3}})",
    re.IGNORECASE,
)
_MAGNITUDE = re.compile(units.MAGNITUDE, re.IGNORECASE)
_SUFFIX = re.compile(
    rf"( ?)([ap]\. ?m\b|[bB]\.[cC]\b|[aA]\.[dD]\b|° ?[CFNSEW]\b|[°¢€]|{SPACED_LETTER}++(?:/\w++)?|\w++)"
)
_ACCOUNTING_NEGATIVE = re.compile(
    rf"({_CURRENCY}?) ?\(({_CURRENCY}?[\d.,]++ ?%?)\)(%?)[.。]?|({_CURRENCY}?[\d.,]++%?) ?-[.。]?"
)
_LATEX_FRACTION = re.compile(r"(\d?) ?\\[dt]?frac ?(?:\{(-?[\d.,]++)\}|(\d)) ?(?:\{(-?[\d.,]++)\}|(\d))")
_GROUP_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,\\! ?|\\,|['\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
_SPACED_GROUPS = re.compile(r"(?<![\d.,/])[1-9]\d{0,2}(?> \d{3}(?![\d/]))++")
_ARROW = re.compile(r"[→⇒⟹∴]|[-=]>|\\(?:[Rr]ightarrow|implies|therefore)\b")
_PARENTHESIZED_MAGNITUDE = re.compile(rf"(?<=\d),? \(?(?:in )?({units.MAGNITUDE})\)?", re.IGNORECASE)
_DEGREE = re.compile(r"\^ ?\{? ?\\circ\}?|\\degree")
_UNIT_EXPONENT = re.compile(r"(?:(?<=[a-z]{2})|(?<=[\d /][ms]))\^(?:\{-?[123]\}|-?[123])")
_EQUALS = re.compile(r"(?<![<>!])=|≈|\\approx")
_CLAUSE_END = re.compile(r", |;|\. |。| and (?!\d+/|\w+[ -](?:half|quarter|third|\w+th))|(?<=\w) - (?=[a-z]{3})")
_REASON = re.compile(
    r"\b(?:because|since)\b|, as\b|因为| \((?=\$?(?=\d)[^()]*?\w (?:[-+*/x\u00d7÷]) \$?\d)", re.IGNORECASE
)
_CONTRAST = re.compile(r"(?:, ?| \(| and | but )(?:not|rather than|instead of|而?不是)| (?:rather than|instead of)\b")
_ALTERNATIVE = re.compile(rf"{ALTERNATIVE}|\b(?:either|between)\b", re.IGNORECASE)
_LIST_SEPARATOR = re.compile(r"(?>\W|and|to|[和到至])*+")
_OUTER_SIGN = re.compile(rf"(?:(?:^|[=:$(是为]|\bis) ?-|{WORD_START}{units.NEGATIVE_WORD} ?(?:\$|\\\()?)$")
_OUTER_SUFFIX = re.compile(
    rf"(?>[ $]|\\[ ,;)]|\\text\{{)*+"
    rf"(?:(?P<factor>{units.MAGNITUDE}|\\pi\b|π|(?:\\times|\u00d7) ?10\^(?:\{{-?\d+\}}|\d+))"
    r"|(?P<period>[ap]\.m\.|[AP]M\b|[ap]m\b))"
)
_PUNCTUATION = frozenset(" .,;:!?'\"()[]{}%°#&@*_/-~。¿¡\u00b7")
_OPERATOR = re.compile(
    r"!=|[0)] ?[-*/\u00b7] ?[0(]|0 ?[-*/\u00b7] ?[a-z]\b(?<!/[hsmgl])|\b[a-z] ?[-*/] ?0|- ?[-(]*0|/ ?0"
    r"|(?<!\w)-[^\s0]{1,4} ?0"
    r"|0(?:_\{?0|\.\.|!!|\.?\(0|[\u0300-\u036f]| ?[-/]\W*$|!\W*+0| ?[xyz]\b)|^\W*0!"
)
"""Punctuation that acts on a number, in a text whose numerals have been replaced with 0."""


@dataclass(frozen=True, slots=True)
class Quantity:
    value: Fraction
    unit: str | None = None


class NumberParser:
    """Parses the answers to `question`, which decides what is a unit and which numbers are only repeated."""

    def __init__(self, question: str = "") -> None:
        self._question = question

    @cached_property
    def _question_values(self) -> set[Fraction | None]:
        return {_get_value(match) for match in _NUMERAL.finditer(_normalize_numerals(self._question))}

    def parse_candidates(self, text: str, *, skip_repeated: bool = True) -> set[Quantity | None]:
        """Return each number that `text` offers. `None` is one that cannot be parsed whole, such as `2^3` or "not 5".

        With `skip_repeated`, the numbers of the question are skipped in a sentence such as "3 hours for the 200 GB".
        """
        text = _normalize_numerals(text)
        alternatives = _ALTERNATIVE.split(text)
        if len(alternatives) == 1:
            alternatives = [_remove_commentary(text)]
        clauses = [clause for alternative in alternatives for clause in _CLAUSE_END.split(alternative)]
        text = ", ".join(_EQUALS.split(clause)[-1] for clause in clauses)
        if not (matches := list(_NUMERAL.finditer(text))):
            return set()
        has_number_word = len(alternatives) > 1 and any(map(units.NUMBER_WORD.match, alternatives))
        if has_number_word or _has_operator(_NUMERAL.sub(_mask_numeral, text)):
            return {None}
        parsed = list(self._parse_quantities(text, matches))
        gaps = [text[left.end() : right.start()] for left, right in pairwise(matches)]
        is_list = len(alternatives) > 1 or any(_LIST_SEPARATOR.fullmatch(gap) or units.get_unit(gap) for gap in gaps)
        if skip_repeated and len(parsed) > 1 and not is_list:
            parsed = [(value, quantity) for value, quantity in parsed if value not in self._question_values] or parsed
        return {quantity for _, quantity in parsed}

    def parse_number(self, text: str) -> Quantity | None:
        """Return the number that `text` is, if it has nothing else but a currency, `%` or a known unit."""
        text = _normalize_numerals(text).removesuffix(".").removeprefix("$")
        if (match := _NUMERAL.match(text)) is None or len(candidates := self.parse_candidates(text)) != 1:
            return None
        suffix = text[match.end() :].strip("$% ")
        is_whole = not suffix or units.get_unit(suffix) or suffix in units.MAGNITUDE_SYMBOLS
        return candidates.pop() if is_whole else None

    def attach_modifiers(self, before: str, content: str, after: str) -> str:
        """Return the `content` of a box with the sign that ends `before`, and the factor or p.m. that starts `after`.

        A factor that the question mentions is the unit of the answer, as in "the area is kπ; find k". A box that is an
        operand is replaced with its formula.
        """
        suffix = _OUTER_SUFFIX.match(after)
        if is_operand(before, after[suffix.end() :] if suffix else after):
            return expand_formula(before, content, after, self._question[-4 * MAX_ANSWER_LENGTH :])
        if _OUTER_SIGN.search(before):
            content = f"-{content}"
        if suffix is None:
            return content
        factor = (suffix["factor"] or "").replace("π", r"\pi")
        is_unit = factor and ("10^" if "10^" in factor else factor) in self._question.lower().replace("π", r"\pi")
        return content if is_unit else f"{content} {factor or suffix['period']}"

    def _parse_quantities(
        self, text: str, matches: list[re.Match[str]]
    ) -> Iterator[tuple[Fraction | None, Quantity | None]]:
        """Yield the value of each numeral, and its quantity in context. The terms of `3万5千` are one numeral."""
        total, start = Fraction(0), None
        for match, following in pairwise([*matches, None]):
            assert match is not None
            value, start = _get_value(match), start or match
            if value is not None and following and _is_next_term(match, following):
                total += value
                continue
            quantity = None
            if value is not None and not units.PREFIX_MODIFIER.search(text, max(start.start() - 30, 0), start.start()):
                quantity = self._apply_suffix(total + (-value if total < 0 else value), match, text[match.end() :])
            yield value, quantity
            total, start = Fraction(0), None

    def _apply_suffix(self, value: Fraction, match: re.Match[str], rest: str) -> Quantity | None:
        for name in _MAGNITUDE.findall(match["magnitudes"]):
            stem = re.escape(name.removesuffix("s"))
            if re.search(
                rf"(?:how many |number of |多少|几)(?:\w+ )?{stem}|\bin {stem}s", self._question, re.IGNORECASE
            ):
                value /= _get_magnitude(name)  # the question asks for this unit
        if (noun := units.FRACTION_NOUN.match(rest)) and noun[1].lower() not in self._question.lower():
            return None
        if units.POSTFIX_MODIFIER.match(rest):
            return None
        currency = (match["currency"] or match["symbol"] or "").strip()
        if (suffix := _SUFFIX.match(rest)) is None:
            return Quantity(value)
        space, name = suffix.groups()
        symbols = units.CURRENCY_MAGNITUDE_SYMBOLS if currency and "$" not in rest else units.MAGNITUDE_SYMBOLS
        if name in symbols:
            topic = units.SYMBOL_TOPICS.get(name)
            is_unit = (space and name in "KT") or (topic and re.search(topic, self._question, re.IGNORECASE))
            return Quantity(value if is_unit and not currency else value * symbols[name])
        if not space and re.match(SPACED_LETTER, name) and not units.is_neutral_suffix(name.partition("/")[0]):
            return None
        is_preposition = name == "in" and re.match(r" \w", rest[suffix.end() :])
        return Quantity(value, None if is_preposition else units.get_unit(name))


def _normalize_numerals(text: str) -> str:
    text = _GROUP_SEPARATOR.sub(",", re.sub(r"<<[^<>]*>>", "", text))  # <<2*9=18>> is GSM8K's calculator annotation
    text = strip_markup(_DEGREE.sub("°", normalize_unicode(text))).removeprefix("> ")
    text = _PARENTHESIZED_MAGNITUDE.sub(r" \1", _ARROW.sub(": ", re.sub(r"^<([^<>]+)>[.。]?$", r"\1", text)))
    text = _SPACED_GROUPS.sub(lambda match: match[0].replace(" ", ","), _UNIT_EXPONENT.sub("", text))
    text = _LATEX_FRACTION.sub(_convert_fraction, text).strip()
    text = re.sub(r"(?<![\d.])(\d++)分[之の](\d++)", r"\2/\1", text)  # the denominator comes first
    text = re.sub(r"^-\(([\d./]++)\)", r"-\1", text)
    if match := _ACCOUNTING_NEGATIVE.fullmatch(text):
        return f"-{''.join(match.groups(''))}"
    return text


def _convert_fraction(match: re.Match[str]) -> str:
    space = " " if match[1] or match[0].startswith(" ") else ""
    return f"{match[1]}{space}{match[2] or match[3]}/{match[4] or match[5]}"


def _remove_commentary(text: str) -> str:
    """Remove a reason or a contrast that follows a number, as in "5, not 4"."""
    for pattern in (_REASON, _CONTRAST):
        head, *tail = pattern.split(text, maxsplit=1)
        if tail and re.search(r"\d", head) and not re.search(r"\b(?:but|so|answer|could|may|might)\b", tail[0]):
            text = head
    return text


def _mask_numeral(match: re.Match[str]) -> str:
    """Replace a numeral with 0. Its sign stays if that may be a binary operator or a dash, as in "x - 5"."""
    preceding = match.string[max(match.start() - 12, 0) : match.start()]
    if match["sign"] and re.search(r"(?:[\d)]|\b[a-zA-Z]) ?$", preceding):
        return "+0"
    is_dash = re.match(r"- ", match[0]) and re.search(rf"{SPACED_LETTER} $", preceding)
    return "+0" if is_dash and not re.search(r"\b(?:is|be|equals|get) $", preceding) else "0"


def _has_operator(skeleton: str) -> bool:
    """Return whether `skeleton` has anything but words, currencies, pictographs and neutral punctuation."""
    for character in set(skeleton) - _PUNCTUATION:
        category = unicodedata.category(character)
        is_pictograph = category == "So" and character >= "\u2600"
        if not (character == "0" or category[0] in "LM" or category == "Sc" or is_pictograph):
            return True
    return _OPERATOR.search(skeleton) is not None


def _is_next_term(match: re.Match[str], following: re.Match[str]) -> bool:
    magnitudes, value = _MAGNITUDE.findall(match["magnitudes"]), _get_value(following)
    is_adjacent = not match.string[match.end() : following.start()].strip()
    return bool(magnitudes) and is_adjacent and value is not None and 0 < value < _get_magnitude(magnitudes[-1])


def _get_magnitude(name: str) -> Fraction:
    return units.MAGNITUDES.get(name.lower(), Fraction(1))


def _get_value(match: re.Match[str]) -> Fraction | None:
    try:
        value = Fraction(match["digits"].replace(",", "")) / Fraction((match["denominator"] or "1").replace(",", ""))
        value += int(match["whole"] or 0)
    except ValueError, ZeroDivisionError:
        return None
    value *= Fraction(10) ** int(match["exponent"] or match["power"] or 0)
    for name in _MAGNITUDE.findall(match["magnitudes"]):
        value *= _get_magnitude(name)
    return -value if match["sign"] == "-" or match["negative"] else value
