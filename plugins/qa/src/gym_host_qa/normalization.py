"""Unicode normalization that preserves values, and the removal of presentational markdown and LaTeX."""

import re
import unicodedata
from functools import lru_cache

UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1100-\u11ff\u3005-\u9fff\uac00-\ud7af"
"""Thai, Lao, Chinese, Japanese and Korean, whose words need no space beside a number or a Latin letter."""
SPACED_LETTER = rf"[^\W\d_{UNSPACED_SCRIPTS}]"
WORD_START = rf"(?<![^\W_{UNSPACED_SCRIPTS}])"
WORD_END = rf"(?![^\W_{UNSPACED_SCRIPTS}])"

_SUPERSCRIPTS = "\u2070\u00b9\u00b2\u00b3\u2074-\u207f\u2071\u02e3"
_SUBSCRIPTS = "\u2080-\u209c"
_SCRIPT_RUN = re.compile(rf"([{_SUPERSCRIPTS}]++)(?:[/\u2044]([{_SUBSCRIPTS}]++))?|([{_SUBSCRIPTS}]++)")
_FULLWIDTH_GROUP_SEPARATOR = re.compile("(?<=[\uff10-\uff19])\uff0c(?=[\uff10-\uff19]{3}(?![\uff10-\uff19]))")
_KANA_MINUS = re.compile("(?<![\u30a1-\u30fa])[\u30fc\uff70](?=\\d)")
_DASH_BEFORE_NUMBER = re.compile(r"(?<=[^\W\d]{2}) \u2014 (?=[\d$])")
_REPLACEMENTS = {
    **dict.fromkeys("\u2212\u2796\u02d7\u2043\u207b\u208b", "-"),
    **dict.fromkeys("\u301c\u3030", "~"),
    **dict.fromkeys("\u2018\u2019\u2032", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb\u300c\u300d\u2033", '"'),
    **dict.fromkeys("\u2044\u2215", "/"),
    **dict.fromkeys("\uff0c\u3001\u060c", ", "),
    **dict.fromkeys("\ufe0e\ufe0f", ""),
    **{"\u3010": "[", "\u3011": "]", "\u066b": ".", "\u066c": ",", "\u066a": "%", "\u00ba": "°", "\u0964": "。"},
}
_STYLE_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|tt)?|math(?:bf|rm|it)|mbox|emph|underline|boxed) ?\{([^{}]*)\}")
_DELIMITER = re.compile(
    r"(?<!\d)\*\*|\*\*(?!\d)|__|`|\\[()\[\]]|\\(?:left|right|displaystyle)\b|\\!"
    r"|(?<=.)</s>|(?<=.)<\|\w+\|>"  # an end-of-sequence token that the model server did not remove
)
_LATEX_SPACE = re.compile(r"\\[ ,;:]|\\q?quad\b")


def normalize_unicode(text: str) -> str:
    """Apply NFKC to each character, except where that changes a value: `10⁶` becomes `10^{6}`, and `2⅓` `2 1/3`.

    The digits of every script become ASCII digits, and every dash a hyphen. The time is linear in `len(text)`.
    """
    if text.isascii():
        return text
    text = _KANA_MINUS.sub("-", _FULLWIDTH_GROUP_SEPARATOR.sub(",", _SCRIPT_RUN.sub(_convert_script_run, text)))
    text = _DASH_BEFORE_NUMBER.sub(": ", text)
    return text.translate({ord(character): _normalize_character(character) for character in set(text)})


def strip_markup(text: str) -> str:
    """Return `text` normalized, on one line, without the markdown and LaTeX that only affect its presentation."""
    text = unicodedata.normalize("NFC", normalize_unicode(text))
    for _ in range(3):
        text = _STYLE_COMMAND.sub(r"\1", text)
    text = re.sub(r"\\([$%&#_])", r"\1", _LATEX_SPACE.sub(" ", _DELIMITER.sub("", text)))
    return " ".join(text.split())


def _convert_script_run(match: re.Match[str]) -> str:
    superscript, denominator, subscript = (unicodedata.normalize("NFKC", group or "") for group in match.groups())
    if denominator:
        return f" {superscript}/{denominator}"
    return f"^{{{superscript}}}" if superscript else f"_{{{subscript}}}"


@lru_cache(maxsize=2**15)
def _normalize_character(character: str) -> str:
    if character in _REPLACEMENTS:
        return _REPLACEMENTS[character]
    category = unicodedata.category(character)
    if category == "Nd":
        return str(unicodedata.decimal(character))
    if category in ("Pd", "Cf"):
        return "-" if category == "Pd" else ""
    tag, *code_points = unicodedata.decomposition(character).split() or [""]
    if not tag.startswith("<") or len(code_points) > 6:  # U+FDFA would expand to 18 characters
        return unicodedata.normalize("NFC", character)
    expansion = normalize_unicode("".join(chr(int(code_point, 16)) for code_point in code_points))
    return f" {expansion}" if category == "No" else expansion  # a fraction or a circled number joins no other digits
