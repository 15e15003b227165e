"""Matches a simulated user's stop word, whose case, brackets and markup a model may change."""

import re

_MARKUP = r"[^\w\n]|_"
_FAREWELL = re.compile(
    r"(?:[\W_]|(?:thanks?|you|(?:so|very) much|for (?:your|the) help|(?:good)?bye|that(?: is|['\u2019]s) all)\b)*+",
    re.IGNORECASE,
)


def is_only_farewell(text: str) -> bool:
    """Whether `text` is empty, or only a common English thanks or goodbye."""
    return bool(_FAREWELL.fullmatch(text))


def compile_stop_pattern(stop: str) -> re.Pattern[str]:
    """A pattern for `search`. In `[END]` or `###STOP###` the word is `END` or `STOP`, and the rest is delimiters.

    It matches `stop` itself anywhere. It matches the word in any case between brackets or alone on the last line,
    and in capitals after the last sentence. So "at the end" and "I am done with that" do not match.
    """
    words = re.findall(r"[^\W_]+", stop)
    if not words:
        return re.compile(re.escape(stop))
    word, capitals = (r"[\W_]{1,3}".join(map(re.escape, parts)) for parts in (words, map(str.upper, words)))
    # Scripts without spaces have no word boundaries, so only an ASCII letter or digit can extend the word.
    before, after = ("(?<![A-Za-z0-9])" * stop[0].isalnum(), "(?![A-Za-z0-9])" * stop[-1].isalnum())
    literal = re.escape(stop)
    if stop[0].isalnum() and stop[-1].isalnum() and len(words) == 1 and stop.islower():
        literal = rf"(?:^|(?<=[.!?] )){literal}(?=[\W_]*\Z)"  # an ordinary word, such as "done"
    elif not stop.replace(" ", "").isalnum():
        literal = f"(?i:{literal})"
    alternatives = (
        f"{before}{literal}{after}",
        rf"(?i:[\[<{{]\\? ?/?{word} ?\\?/?[\]>}}]|## ?{word} ?##)",
        rf"(?im:^(?:{_MARKUP})*+{word}[\W_]*+\Z)",
        rf"(?<=[.!?])[\W_]{{1,8}}{capitals}[\W_]*+\Z",
    )
    return re.compile("|".join(alternatives))
