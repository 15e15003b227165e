"""Substring search for an expected answer, at word and number boundaries only."""

import re
import unicodedata
from collections.abc import Iterator

# Korean has spaces, but writes its particles onto the word.
_UNSPACED_SCRIPTS = (
    *("CJK ", "IDEOGRAPHIC ", "HIRAGANA ", "KATAKANA", "HALFWIDTH ", "BOPOMOFO ", "HANGUL ", "YI "),
    *("THAI ", "LAO ", "KHMER ", "MYANMAR ", "TIBETAN ", "TAI ", "NEW TAI ", "JAVANESE ", "BALINESE "),
)
_ASCII_SUBSTITUTES = {
    **dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}", "-"),
    **dict.fromkeys("\N{FULLWIDTH FULL STOP}\N{ARABIC DECIMAL SEPARATOR}\N{ARABIC THOUSANDS SEPARATOR}", "."),
    **dict.fromkeys("\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}\N{SOFT HYPHEN}", "_"),
    **dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}", "'"),
    "\N{FRACTION SLASH}": "/",
}
_MARK, _UNSPACED = "\x81", "\x82"

# Indivisible tokens. The patterns match text in which `_get_substitute` has replaced each non-ASCII character.
_TOKEN_PATTERNS = [
    re.compile(pattern, re.ASCII | re.IGNORECASE)
    for pattern in (
        rf"[a-z\d](?>_*+[a-z\d{_MARK}])*+",  # a word, or a run of digits
        rf"{_UNSPACED}[{_MARK}]++",
        r"[a-z](?:\+\+|#|'t\b)",  # C++, C#, can't
        r"\d++(?>(?:[./:]|e[-+]|'(?=\d{3}\b)| (?=0\d\d\b)|\{,\}|\\,)\d++)*+",  # 17.5, 1/17, 1e-17, 17 000, LaTeX
        # 1,017 and 17,5, but not the list 16,17,18
        r"(?<!\d)(?<!\d[.,])(?:\d{1,3}(?:,\d\d)*(?>,\d{3})++(?:\.\d++)?|\d++(?>\.\d{3})*+,\d++)(?![.,]?\d)",
        rf"(?<![a-z\d{_MARK}%)\]-])-\$?\.?\d",  # a minus sign, but not the dash in 16-17
        rf"(?<![a-z\d{_MARK}{_UNSPACED}.)\]])\.\d",  # .17
    )
]
_DASH = re.compile(r"[A-Za-z\d]-")

_HAN_DIGIT = "[\N{IDEOGRAPHIC NUMBER ZERO}零一二两兩三四五六七八九壹贰貳叁參肆伍陆陸柒捌玖]"
_HAN_POWER = "(?:[十廿卅万萬亿億兆拾佰仟]|百(?!分)|千(?![克米瓦卡]))"  # less those that begin a unit
_HAN = f"(?:{_HAN_DIGIT}|{_HAN_POWER})"
_HANGUL_DIGIT, _HANGUL_POWER = "[일이삼사오육칠팔구]", "[십백천만억]"
_THAI = "(?:ศูนย์|หนึ่ง|เอ็ด|สอง|ยี่|สาม|สี่|ห้า|หก|เจ็ด|แปด|เก้า|สิบ|ร้อย|พัน|หมื่น|แสน|ล้าน)"
_NUMERALS = re.compile(
    rf"[负負]?(?>\d++(?>{_HAN_POWER})++)++\d*+|[负負]\d|[负負]?(?>{_HAN})++(?:(?:[点點]|分之)(?>{_HAN})++)?"
    rf"|(?>(?:{_HANGUL_DIGIT}|\d++)?{_HANGUL_POWER})++(?:{_HANGUL_DIGIT}|\d*+)"
    rf"|(?>{_THAI})++(?:จุด(?>{_THAI})++)?|\d++"
)
"""Numerals of unspaced scripts. Ordinary words contain these characters too, so it applies only to a numeric answer."""
_IS_NUMBER = re.compile(rf"\d|^(?:[第负負]|百分之)?(?:{_HAN}|{_THAI}|{_HANGUL_DIGIT}|{_HANGUL_POWER})")


def contains_at_token_boundaries(text: str, expected: str) -> bool:
    """Return whether `expected` occurs in `text` and neither starts nor ends inside a word or number. Linear time."""
    text, expected = unicodedata.normalize("NFC", text), unicodedata.normalize("NFC", expected)
    if expected not in text:
        return False
    simplified = text.translate({ord(char): _get_substitute(char) for char in set(text) if not char.isascii()})
    searches = [pattern.finditer(simplified) for pattern in _TOKEN_PATTERNS]
    if expected.startswith("-"):  # 16-17 does not contain -17
        searches.append(_DASH.finditer(simplified))
    if _IS_NUMBER.search(expected):
        searches.append(_NUMERALS.finditer(text))
    is_inside_token = bytearray(len(text) + 1)
    for search in searches:
        for token in search:
            start, end = token.span()
            is_inside_token[start + 1 : end] = b"\1" * (end - start - 1)
    return any(
        not is_inside_token[start] and not is_inside_token[start + len(expected)]
        for start in _find_occurrences(text, expected)
    )


def _get_substitute(char: str) -> str:
    if char in _ASCII_SUBSTITUTES:
        return _ASCII_SUBSTITUTES[char]
    category, name = unicodedata.category(char), unicodedata.name(char, "")
    if category == "Nd":
        return "1" if unicodedata.digit(char) else "0"
    if category == "Sc":
        return "$"
    if category[0] == "M" and not name.startswith("VARIATION "):
        return _MARK
    if category[0] in "LN":
        return _UNSPACED if name.startswith(_UNSPACED_SCRIPTS) else "a"
    return "?"


def _find_occurrences(text: str, substring: str) -> Iterator[int]:
    """Yield each match index, including overlaps. For periodic matches, only the new characters are compared."""
    start, period = text.find(substring), 0
    while start >= 0:
        yield start
        if 0 < period < len(substring) and text.startswith(substring[-period:], start + len(substring)):
            start += period
        else:
            next_start = text.find(substring, start + 1)
            start, period = next_start, next_start - start
