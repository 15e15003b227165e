"""Parsing of argument descriptions in a tool's docstring, in Google's, NumPy's or Sphinx's style."""

import re
from collections.abc import Collection

_HEADING = re.compile(r"(?:(?:keyword |other )?(?:args|arguments|parameters|params)):?", re.IGNORECASE)
_UNDERLINE = re.compile(r"-{3,}")
_GOOGLE = re.compile(r"(?:[-*] )?`?(\w+)`?(?: ?\(.*?\))? ?(?::| -)(.*)")
_NUMPY = re.compile(r"(\w+(?:, \w+)*)()(?: ?:.*)?")
_SPHINX = re.compile(r":(?:(?:param|parameter|arg|argument) (?:[^:]* )?(\w+):(.*)|type \w+:.*)")


def split_docstring(text: str, names: Collection[str]) -> tuple[str, dict[str, str]]:
    """Return `text` without the descriptions of the arguments in `names`, and those descriptions by name."""
    lines, kept_lines, index = text.splitlines(), [], 0
    descriptions: dict[str, str] = {}
    entry_pattern: re.Pattern[str] | None = None
    heading: list[str] = []
    while index < len(lines):
        line, end = lines[index].strip(), _find_block_end(lines, index)
        is_underlined = index + 1 < len(lines) and _UNDERLINE.fullmatch(lines[index + 1].strip()) is not None
        match = _SPHINX.fullmatch(line) or (
            entry_pattern.fullmatch(line) if entry_pattern and not is_underlined else None
        )
        matched_names = [name for name in (match[1] or "").split(", ") if name in names] if match else []
        if match and (matched_names or match[1] is None):
            words = " ".join([match[2] or "", *lines[index + 1 : end]]).split()
            descriptions.update(dict.fromkeys(matched_names, " ".join(words)))
            index, heading = end, []
        elif _HEADING.fullmatch(line):
            kept_lines += heading
            entry_pattern, heading = _NUMPY if is_underlined else _GOOGLE, lines[index : index + 1 + is_underlined]
            index += len(heading)
        else:
            kept_lines += [*heading, lines[index]] if line else [""]
            heading = [] if line else heading
            entry_pattern = (
                None if is_underlined or (line.endswith(":") and not _get_indent(lines[index])) else entry_pattern
            )
            index += 1
    return re.sub(r"\n{3,}", "\n\n", "\n".join(kept_lines + heading)).strip(), descriptions


def _find_block_end(lines: list[str], start: int) -> int:
    """Return the index after the indented block that follows `lines[start]`."""
    end = start + 1
    for index in range(start + 1, len(lines)):
        if lines[index].strip():
            if _get_indent(lines[index]) <= _get_indent(lines[start]):
                break
            end = index + 1
    return end


def _get_indent(line: str) -> int:
    return len(line) - len(line.lstrip())
