"""Finds the formula of which a box is an operand, as in `\\frac{\\boxed{5}}{2}`."""

import re

_FUNCTION = r"(?:\\(?:[dt]?frac|[dt]?binom|sqrt|sin|cos|tan|log|ln|exp)(?![a-z])|√)"
_OPERATOR = r"(?:[-+/\u00d7÷\u00b7]|(?<!\*)\*(?!\*)|\\(?:times|cdot|div|pm)(?![a-z]))"
_VARIABLE = r"(?<![\\A-Za-z'])[A-Za-z](?![A-Za-z'])"
_OPENING = r"(?>[ ({]|\\left\()*+"
_OPERATION_BEFORE = re.compile(
    rf"(?:(?:[\d)}}π]|\\pi|{_VARIABLE}) ?{_OPERATOR}|\^"
    rf"|{_FUNCTION}(?:\[\w\]|_\w|_?\{{(?>[^{{}}]|\{{[^{{}}]*\}})*+\}})?)"
    rf"{_OPENING}-?$|\d(?:\(|\\left\()?$"
)
_OPERATION_AFTER = re.compile(
    r"(?>[ )}]|\\right\))*+(?:\^(?![ {]*+(?:\\circ|\\text|\\mathrm|°|st|nd|rd|th))|[²³]|!(?=\$|\\[)\]]| ?\})"
    rf"|(?!\\[dt]?frac\{{(?:\\text|\\mathrm|[a-z])){_FUNCTION}"  # a fraction of words is a unit
    rf"|(?!/ ?[A-Za-z]|- [AIa] ){_OPERATOR}{_OPENING}(?:\d|{_FUNCTION}|\\pi|π|\\boxed|{_VARIABLE}))"
)
_TERMS = re.compile(
    rf"(?>\d++(?:\.\d++)?|{_FUNCTION}(?:\[\w\])?|{_OPERATOR}|\\(?:pi|left|right|boxed)(?![a-z])|{_VARIABLE}"
    r"|(?<!\\)[ (){}^_!π²³])++"
)
_SIMPLE_BOX = re.compile(r"\\boxed\{([\w.]+)\}")
_BLANK = re.compile(
    rf"\\(?:boxed|fbox|underline) ?\{{(?>[^{{}}]|\{{[^{{}}]*\}})*+\}}"
    rf"|\\(?:square|Box)\b|[□?]|(?:\\?_){{2,}}|{_VARIABLE}"
)
_LAYOUT = re.compile(r"\\left|\\right|(?<=\\)[dt](?=frac)|[\s{}()$]")


def is_operand(before: str, after: str) -> bool:
    """Return whether an operator or a function applies to the box between `before` and `after`."""
    return bool(_OPERATION_AFTER.match(after) or _OPERATION_BEFORE.search(before))


def expand_formula(before: str, content: str, after: str, question: str) -> str:
    """Return the formula around a box that is an operand, with `content` in place of the box.

    Return only `content` if the box fills in a blank: in an equation, or in a formula that `question` has.
    """
    prefix = next((match[0] for match in _TERMS.finditer(before) if match.end() == len(before)), "")
    suffix = match[0] if (match := _TERMS.match(after)) else ""
    if after.startswith("=", len(suffix)):
        return content
    if _to_template(f"{prefix}□{suffix}") in _to_template(question):
        return content
    if not re.fullmatch(r"[\d.]+", content) or prefix[-1:].isdigit():
        content = f"({content})"
    if prefix.rstrip().endswith("^"):
        content = f"{{{content}}}"
    return _SIMPLE_BOX.sub(r"\1", f"{prefix}{content}{suffix}").replace(r"\boxed", "").strip()


def _to_template(text: str) -> str:
    """Replace each blank, box and variable with one symbol, and remove whitespace and brackets."""
    return _LAYOUT.sub("", _BLANK.sub("□", text))
