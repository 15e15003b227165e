"""Converts an answer to the LaTeX that math-verify gets, and keeps the suffixes that math-verify would drop."""

import re
from dataclasses import dataclass
from decimal import Decimal
from itertools import accumulate

from gym_host_qa import units
from gym_host_qa.extraction import ALTERNATIVE, has_words
from gym_host_qa.normalization import UNSPACED_SCRIPTS, strip_markup
from gym_host_qa.numerals import NumberParser, Quantity

_INVALID = "\\invalid"
_MATH_SPAN = re.compile(r"(?<!\\)\$\$?(?!\d[\d.,]* [a-z]{2})([^$]+?)(?<!\\)\$\$?(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]")
_TEXT_COMMAND = re.compile(r"\\(?:text\w*|math\w+|mbox|operatorname|begin|end) ?\{[^{}]*\}")
_FUNCTIONS = r"sqrt|pi|a?(?:sin|cos|tan)h?|log|ln|exp|abs"
_WORD = re.compile(
    rf"(?<![\\\w])(?!(?:{_FUNCTIONS})\b)(?:[A-Za-z]{{3,}}|(?:is|so|or|of|it|to|in|So|It)\b)|^[A-Z]: "
    rf"|[{UNSPACED_SCRIPTS}\u0400-\u0dff]"
)
_VARIABLE_PRODUCT = re.compile(
    r"(?:(?<=[-+*/^{(])|(?<=[-+*/] ))[A-Za-z]++(?! [A-Za-z\d])"
    r"|(?<![A-Za-z\\])[A-Za-z]++(?= ?[-+*/^_}] ?(?![A-Za-z]{3})|[+*^])"
)
"""Letters beside an operator, as in `abc+1`, are variables and not a word."""
_TEXT_ALTERNATIVE = re.compile(rf"\\text\w* ?\{{[ ,]*{ALTERNATIVE}([^{{}}]*)\}}")
_TEXT_BOUND = re.compile(r"\\text\w* ?\{ *or (?:more|less|fewer|greater|higher|lower) *\}")
_SPACE = r"(?>\\[ ,;:!]|[ ~])*+"
_TEXT_SUFFIX = re.compile(
    rf"(?<=[\w}})]){_SPACE}\\(?:text\w*|mbox|mathrm) ?\{{(?!\s*[ie]\s*\}})([^{{}}\d]+)\}}(?:\^\{{?\d\}}?)? *$"
)
_PLAIN_SUFFIX = re.compile(
    r"(?<=\d) ([a-z]{2,9}/[a-z]{1,9}|m/s|[ckm]?[gm]|ml|ft|in|lb|oz|hr|[AB]\.?[CD])(?:\^\{?[23]\}?)?$"
)
_CLOCK_TIME = re.compile(r"(\d\d?)(?: ?: ?([0-5]\d))?[ ~]*(?:([ap])\.? ?m\.?)?", re.IGNORECASE)
_BASE = re.compile(
    r"(?<=\d)(?:_ ?(?:(\d++)|\{(?:\\\w+ ?\{)? ?\(?(\w+)\)? ?\}?\})"
    rf"|{_SPACE}(?:\\text\w* ?\{{)?[ (]*(?:in )?base[ -]?\}}? ?(\w+)\)?\}}?)"
)
_BASE_NAMES = "2 two binary; 3 three ternary; 4 four; 5 five; 6 six; 7 seven; 8 eight octal; 9 nine; 10 ten; 16 hex"
_BASES = {name: group.split() for group in _BASE_NAMES.split(";") for name in group.split()}
_THOUSANDS = re.compile(r"(?<=\d)(?:,\\! ?|\{,\}|\\,)(?=\d{3}(?!\d))")
_GROUPED_ARGUMENT = re.compile(r"(?<=[^\\]\{)[1-9]\d{0,2}(?:,\d{3})+(?=\})")
_RADICAL = re.compile(r"([√∛∜]) ?(?:\(((?>[^()]|\([^()]*+\))++)\)|(\d++(?:\.\d++)?|[A-Za-zπ])|(?=\{))")
_RADICAL_COMMANDS = {"√": r"\sqrt", "∛": r"\sqrt[3]", "∜": r"\sqrt[4]"}
_SYMBOL_COMMANDS = str.maketrans(
    {"∞": r"\infty ", "\u222a": r"\cup ", "∩": r"\cap ", "∈": r"\in ", "±": r"\pm ", "∅": r"\emptyset ", "·": r"\cdot "}
)
_NUMBER_NOTATION = re.compile(r"\d[eE]|\$|‰")


@dataclass(frozen=True, slots=True)
class Expression:
    latex: str
    unit: str | None = None
    bases: tuple[str, ...] = ()
    """The radix subscripts, as in `101_2`."""
    clock_time: tuple[int, int] | None = None
    """The hour and the minute. math-verify parses `4:30` as a ratio."""

    @property
    def is_valid(self) -> bool:
        return _INVALID not in self.latex

    def is_comparable(self, gold: Expression, question: str) -> bool:
        """Return whether the suffixes agree with those of `gold`. A reply may omit them."""
        if not self.is_valid or not units.are_units_compatible(self.unit, gold.unit):
            return False
        if gold.clock_time and (self.clock_time or gold.unit) and self.clock_time != gold.clock_time:
            return False
        if gold.bases:
            return self.bases in ((), gold.bases)
        return all(base == "10" or _is_base_mentioned(question, base) for base in self.bases)


def parse_expression(text: str, parser: NumberParser, *, skip_repeated: bool = True) -> Expression | None:
    """Return the mathematics in `text`. Several expressions become a list, which matches only a gold list."""
    if _TEXT_BOUND.search(text):
        return Expression(_INVALID)
    text = _TEXT_ALTERNATIVE.sub(r", \1", text.strip().strip("*").rstrip(". 。"))
    clock = _CLOCK_TIME.fullmatch(strip_markup(text).replace("$", "").replace("{:}", ":"))
    if clock and (clock[2] or clock[3]):
        hour, minute, unit = int(clock[1]), int(clock[2] or 0), clock[3] and f"{clock[3].lower()}m"
        return Expression(f"{hour}:{minute}" if minute else str(hour), unit, (), (hour, minute) if minute else None)
    bases = tuple(_BASES.get(name := "".join(groups), [name])[0] for groups in _BASE.findall(text))
    text = _BASE.sub("", text)
    if spans := list(_MATH_SPAN.finditer(text)):
        parts = [_convert_span(span) for span in spans]
        if re.search(ALTERNATIVE, remainder := _MATH_SPAN.sub(" ", text)):
            parts += map(_format_quantity, parser.parse_candidates(remainder))
    elif _WORD.search(_VARIABLE_PRODUCT.sub("x", _TEXT_COMMAND.sub("", _PLAIN_SUFFIX.sub("", text)))):
        parts = sorted(map(_format_quantity, parser.parse_candidates(text, skip_repeated=skip_repeated)), key=str)
    else:
        parts = [_convert_latex(text)] if re.search(r"\w", text) else []
    return Expression(", ".join(latex for latex, _ in parts), parts[-1][1], bases) if parts else None


def parse_text(text: str) -> Expression | None:
    """Return an answer that consists of words, such as a name."""
    return Expression(f"\\text{{{strip_markup(text).rstrip('.')}}}") if has_words(text) else None


def _convert_span(span: re.Match[str]) -> tuple[str, str | None]:
    """Like `_convert_latex`, for a span inside a sentence, whose adjacent words may change its value."""
    latex, before, after = "".join(span.groups("")).rstrip(". "), span.string[: span.start()], span.string[span.end() :]
    if re.search(r"(?:^|\s)-$|\b(?:not|negative|minus|twice|half of) $", before):
        return _INVALID, None
    if (magnitude := re.match(rf" ?{units.MAGNITUDE}", after)) is not None:
        return _convert_latex(f"{latex}\\text{{{magnitude[0]}}}")
    if units.POSTFIX_MODIFIER.match(after):
        return _INVALID, None
    latex, unit = _convert_latex(latex)
    return latex, unit or units.get_unit(after)


def _convert_latex(latex: str) -> tuple[str, str | None]:
    """Return `latex` without its unit, and the unit.

    math-verify parses `1e3` as a product and `2 3` as a sum, drops "million", and stops at an unmatched `}`.
    """
    if min(accumulate({"{": 1, "}": -1}.get(token, 0) for token in re.findall(r"\\.|.", latex)), default=0) < 0:
        return _INVALID, None
    latex = _GROUPED_ARGUMENT.sub(lambda match: match[0].replace(",", ""), _THOUSANDS.sub("", latex))
    suffix = _TEXT_SUFFIX.search(latex) or _PLAIN_SUFFIX.search(latex)
    words = f" {suffix[1].strip()}" if suffix else ""
    is_modified = units.POSTFIX_MODIFIER.match(words) or units.FRACTION_NOUN.match(words) or words == " k"
    if is_modified or _NUMBER_NOTATION.search(latex):
        if (quantity := NumberParser().parse_number(latex)) is not None:
            return _format_quantity(quantity)
        if is_modified:
            candidates = NumberParser().parse_candidates(latex)
            return _format_quantity(candidates.pop() if len(candidates) == 1 else None)
    body = latex[: suffix.start()] if suffix else latex
    degree = "°" if words and re.search(r"(?:\\circ\}?|°)$", body) and len(words) == 2 else ""
    body = _convert_radicals(body).translate(_SYMBOL_COMMANDS)
    body = re.sub(r"(\\[dt]?frac) ?(\\pi) ?(\d)", r"\1{\2}{\3}", body)
    body = re.sub(r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", body)  # a mixed number
    body = re.sub(rf"{_SPACE}\\?%", r"\\%", body.replace("°", r"^\circ"))
    return re.sub(r"(?<=\d) +(?=\d+(?![\d/]))", ", ", body), units.get_unit(degree + words)


def _convert_radicals(text: str) -> str:
    """Return `text` with `√13` and `√(x+1)` in LaTeX."""

    def convert_radical(match: re.Match[str]) -> str:
        radicand = match[2] or match[3]
        return _RADICAL_COMMANDS[match[1]] + (f"{{{_convert_radicals(radicand)}}}" if radicand else "")

    return _RADICAL.sub(convert_radical, text)


def _format_quantity(quantity: Quantity | None) -> tuple[str, str | None]:
    if quantity is None:
        return _INVALID, None
    value = quantity.value
    if value.denominator == 1 or (value * 10**40).denominator != 1:
        return str(value), quantity.unit
    return f"{Decimal(value.numerator) / value.denominator:f}", quantity.unit  # a decimal is compared after rounding


def _is_base_mentioned(question: str, base: str) -> bool:
    names = "|".join(map(re.escape, _BASES.get(base, [base])))
    return re.search(rf"(?:base\W*|_\{{?)(?:{names})\b|\b(?=binary|ternary|octal|hex)(?:{names})", question) is not None
