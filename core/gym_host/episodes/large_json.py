"""JSON documents that are encoded in chunks when they are large, so that a record is never held in memory twice."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gym_host.serialization import decode_trusted, encode, encode_text

STREAMING_MIN_BYTES = 1024 * 1024
"""A record of at least this size is streamed. A smaller one is faster to encode in one call."""

_CHUNK_BYTES = 64 * 1024


class LazyList:
    """A list in a streamed `JsonDocument`. Iteration builds each element by calling `convert` on its source."""

    __slots__ = ("_convert", "_sources", "size")

    def __init__(self, sources: Iterable[Any], convert: Callable[[Any], Any], size: int = 0) -> None:
        self.size = size
        self._sources = list(sources)
        self._convert = convert

    def __iter__(self) -> Iterator[Any]:
        return map(self._convert, self._sources)


def snapshot_items(items: Iterable[dict[str, Any]]) -> LazyList:
    """Return an immutable copy of `items` that shares their strings. Raises `ValueError` if they are not JSON."""
    copies = [dict(item) if _has_only_valid_strings(item) else encode(item) for item in items]
    size = sum(len(item) if isinstance(item, bytes) else sum(map(len, item.values())) for item in copies)
    return LazyList(copies, lambda item: json.loads(item) if isinstance(item, bytes) else dict(item), size)


class JsonDocument:
    """An immutable JSON object, held as encoded bytes or, if it is streamed, as a dict that may contain `LazyList`s."""

    __slots__ = ("content", "size")

    def __init__(self, content: bytes | dict[str, Any], streamed_size: int = 0) -> None:
        self.content = content
        self.size = len(content) if isinstance(content, bytes) else streamed_size
        """The approximate number of bytes that the document keeps in memory."""

    def to_dict(self) -> dict[str, Any]:
        """Return a deep copy that consists of plain dicts and lists."""
        content = self.content
        value: dict[str, Any] = decode_trusted(content) if isinstance(content, bytes) else _copy_value(content, {})
        return value

    def iter_json(self, suffix: bytes = b"") -> Iterator[bytes]:
        """Yield the encoded document, followed by `suffix`. Only a streamed document has more than one chunk."""
        if isinstance(self.content, bytes):
            yield self.content + suffix
            return
        chunk = bytearray()
        for fragment in _iter_fragments(_wrap_lists(self.content)):
            chunk += fragment
            if len(chunk) >= _CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
        yield bytes(chunk + suffix)

    def map_fields(self, function: Callable[[dict[str, Any]], dict[str, Any]]) -> JsonDocument:
        """Return a document of the fields that `function` returns for a shallow copy of this document's fields."""
        if isinstance(self.content, bytes):
            return JsonDocument(encode(function(self.to_dict())))
        return JsonDocument(function(dict(self.content)), self.size)


def _wrap_lists(value: Any) -> Any:
    """Replace each outermost list with a `LazyList`, so that it is encoded one element at a time."""
    if type(value) is dict:
        return {key: _wrap_lists(field) for key, field in value.items()}
    return LazyList(value, lambda element: element) if type(value) is list else value


def _copy_value(value: Any, interned: dict[str, str]) -> Any:
    """Deep-copy `value` and intern its strings, since a tool's output is in both the transcript and `tool_calls`."""
    if isinstance(value, LazyList):
        return [
            {key: interned.setdefault(field, field) if type(field) is str else field for key, field in element.items()}
            for element in value
        ]
    if type(value) is dict and _needs_streaming(value):
        return {key: _copy_value(field, interned) for key, field in value.items()}
    return json.loads(encode(value))


def _iter_fragments(value: Any) -> Iterator[bytes]:
    if not _needs_streaming(value):
        yield encode(value)
    elif isinstance(value, str):
        yield b'"'
        yield from (encode(value[start : start + _CHUNK_BYTES])[1:-1] for start in range(0, len(value), _CHUNK_BYTES))
        yield b'"'
    elif isinstance(value, LazyList):
        yield b"["
        for index, element in enumerate(value):
            yield b"," if index else b""
            yield from _iter_fragments(element)
        yield b"]"
    else:
        for index, (key, field) in enumerate(value.items()):
            yield (b"," if index else b"{") + encode(key) + b":"
            yield from _iter_fragments(field)
        yield b"}"


def _needs_streaming(value: Any) -> bool:
    if type(value) is dict:
        return any(map(_needs_streaming, value.values()))
    return len(value) > _CHUNK_BYTES if type(value) is str else type(value) is LazyList


def _has_only_valid_strings(item: dict[str, Any]) -> bool:
    """Return whether every key and value is a string without a lone surrogate, which `encode` would replace."""
    texts = (*item, *item.values())
    return all(type(text) is str and (text.isascii() or encode_text(text).decode() == text) for text in texts)
