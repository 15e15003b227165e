"""Case-insensitive search in the text of transcripts, as the page shows it: JSON decoded, and colour codes removed."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_CONTEXT_BEFORE, _CONTEXT_AFTER = 12, 80
_MAX_TERMS = 6
_TERM = re.compile(r"[ !#-%(-*,-.0-;?-\[\]-_a-~]+|[^\x00-\x7f]")
"""A run of ASCII characters that JSON encoders do not escape, or one other character."""
_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
_ENCODED_ESCAPE = b"\\u001b"
_ENCODED_COLOUR = re.compile(rb"\\\\?u001b\[[0-9;]*[a-z]")
_JSON_BLOCK = re.compile(r"^[{\[].*[}\]]$|^[{\[]\n(?:[ \t].*\n)+[}\]]$", re.MULTILINE)
_METADATA_KEYS = frozenset({"type", "role", "id", "call_id", "status", "encrypted_content", "chat_completion"})


class TextSearch:
    """The state of one search, which `Index.advance_search` continues from `scanned_count`."""

    def __init__(self, text: str) -> None:
        self.scanned_count = 0
        self.snippets: dict[int, str] = {}
        """The text around the first match, for each matching row."""
        self._pattern = re.compile(re.escape(text), re.IGNORECASE)
        terms = sorted(dict.fromkeys(_TERM.findall(text)), key=len, reverse=True)
        self._terms = [*map(_list_encodings, terms[:_MAX_TERMS])]

    def may_match(self, data: bytes) -> bool:
        """Return `False` if no line in `data` can match. This is far cheaper than parsing them."""
        if self._has_terms(lowered := data.lower()):
            return True
        if _ENCODED_ESCAPE not in lowered:
            return False
        return self._has_terms(uncoloured := _ENCODED_COLOUR.sub(b"", lowered)) or _ENCODED_ESCAPE in uncoloured

    def _has_terms(self, data: bytes) -> bool:
        return all(any(map(data.__contains__, encodings)) for encodings in self._terms)

    def scan_line(self, row: int, line: bytes) -> None:
        with suppress(RecursionError):  # a tool's output can be nested to any depth
            for text in _iter_transcript_texts(json.loads(line)):
                if match := self._pattern.search(text):
                    start, end = max(match.start() - _CONTEXT_BEFORE, 0), match.end() + _CONTEXT_AFTER
                    self.snippets[row] = ("…" if start else "") + " ".join(text[start:end].split())
                    return


def _list_encodings(term: str) -> set[bytes]:
    """Return the forms that `term` can have in a line after `bytes.lower()`."""
    if term.isascii():
        return {term.lower().encode()}
    cases = {term, term.lower(), term.upper(), term.title(), term.upper().lower()}
    # The last escape only: in nested JSON, the backslash between the halves of a surrogate pair is doubled.
    escapes = {json.dumps(case)[1:-1].rpartition("\\")[2] for case in cases}
    return {form.encode(errors="surrogatepass").lower() for form in cases | escapes}


def _iter_transcript_texts(rollout: dict[str, Any]) -> Iterator[str]:
    """Yield what the agent saw and did. Tool definitions, the task's row and the grade are left out."""
    response = rollout.get("response")
    items = [
        *(_pick(conversations, "items", "rewrites") for conversations in _pick(response, "agent_conversations")),
        _pick(rollout.get("responses_create_params"), "instructions", "input"),
        _pick(response, "output"),
    ]
    yield from _iter_texts(items, is_content=False)
    yield from _iter_texts(_pick(rollout.get("tool_calls"), "name", "arguments", "output"), is_content=True)


def _pick(values: Any, *keys: str) -> list[Any]:
    """Return the values of `keys` in an object, or in each object of a list."""
    objects = values if isinstance(values, list) else [values]
    return [value.get(key) for value in objects if isinstance(value, dict) for key in keys]


def _iter_texts(value: Any, *, is_content: bool) -> Iterator[str]:
    """Yield the strings in `value`. In a tool's arguments or output (`is_content`), keys and numbers are text too."""
    if isinstance(value, list):
        for child in value:
            yield from _iter_texts(child, is_content=is_content)
    elif isinstance(value, dict):
        for key, child in value.items():
            if is_content:
                yield key
            if is_content or key not in _METADATA_KEYS:
                yield from _iter_texts(child, is_content=is_content)
    elif isinstance(value, str) and not value.startswith("data:image/"):
        for match in _JSON_BLOCK.finditer(value) if "\\" in value else ():
            with suppress(ValueError, RecursionError):
                yield from _iter_texts(json.loads(match[0]), is_content=True)
        yield _ESCAPE_SEQUENCE.sub("", value)
    elif is_content and isinstance(value, int | float):
        yield json.dumps(value)
