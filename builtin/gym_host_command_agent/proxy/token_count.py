"""The estimate for `count_tokens`, since the host has no tokenizer."""

from typing import Any

_BYTES_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 1600


def estimate_tokens(body: Any, byte_count: int) -> int:
    """Estimate the tokens of a Messages request of `byte_count` bytes. Base64 data does not count as text."""
    image_count, pending = 0, [body]
    while pending:
        match pending.pop():
            case {"type": "image" | "document" as kind, "source": {"type": "base64" | "url" | "file"} as source}:
                image_count += kind == "image"
                byte_count -= len(str(source.get("data", "")))
            case dict(fields):
                pending += (fields.get(name) for name in ("system", "messages", "content"))
            case list(blocks):
                pending += blocks
    return max(byte_count, 0) // _BYTES_PER_TOKEN + image_count * _TOKENS_PER_IMAGE
