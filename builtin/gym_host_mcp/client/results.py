"""Converting the result of `tools/call` to a `ToolResult`."""

import base64
import contextlib
import json
from typing import Any

from gym_host.tools.images import Image, Piece
from gym_host.tools.specs import ToolResult

_KNOWN_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def convert_result(result: dict[str, Any]) -> ToolResult:
    """Servers usually send one value as both text and structured content. Then the output has it once."""
    pieces = [_convert_block(block) for block in result["content"]]
    texts = [piece for piece in pieces if isinstance(piece, str)]
    has_images, is_error = len(texts) < len(pieces), bool(result.get("isError"))
    structured = result.get("structuredContent")
    if structured is not None:
        # SDKs wrap a value that is not an object, as in {"result": 5}.
        value = next(iter(structured.values())) if isinstance(structured, dict) and len(structured) == 1 else structured
        parsed = [_parse_json(text) for text in texts]
        is_repeated = [structured] == parsed or [value] in (texts, parsed) or value in (texts, parsed)
        if not has_images and (not texts or (is_repeated and isinstance(value, dict | list)) or [structured] == parsed):
            return ToolResult(structured, is_error)
        if not (texts and is_repeated) and value != result["content"]:
            pieces.append(json.dumps(structured, ensure_ascii=False))
    return ToolResult(pieces if has_images else "\n".join(map(str, pieces)), is_error)


def _parse_json(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _convert_block(block: dict[str, Any]) -> Piece:
    if block["type"] == "resource_link":
        return json.dumps(block, ensure_ascii=False, default=str)
    content = block.get("resource", block)
    if "text" in content:
        return str(content["text"])
    media_type = content.get("mimeType", "application/octet-stream")
    if media_type.lower().startswith("image/"):
        # A server may derive the type from a file's name, and `Image` rejects one that contradicts the data.
        for candidate in (media_type, *_KNOWN_IMAGE_TYPES):
            with contextlib.suppress(ValueError):
                return Image(base64.b64decode(content.get("data") or content.get("blob", "")), candidate)
    return f"[{media_type}, not shown]"
