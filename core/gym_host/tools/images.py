"""Images in a tool's output. In Python they are `Image` objects; in JSON, content parts of the Responses API."""

import base64
import re
from collections.abc import Iterable
from typing import Any

from gym_host.models.items import Item

_MEDIA_TYPE = re.compile(r"image/[a-z0-9][a-z0-9.+-]*")
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
}
_BASE64_PREFIXES = (b"iVBORw0KGg", b"/9j/", b"R0lGOD", b"UklGR", b"data:")


class Image:
    """A picture that a tool returns, alone or in a list with text. `data` is the content of an image file."""

    # Not a dataclass, which would be JSON-serializable. An output with images is detected by its encoding error,
    # at no cost to other outputs.
    __slots__ = ("_data", "_media_type")
    __match_args__ = ("data", "media_type")

    def __init__(self, data: bytes, media_type: str) -> None:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(
                f"an Image's data must be the bytes of an image file, not {type(data).__name__}: "
                "read the file, decode the base64, or save the picture to an io.BytesIO."
            )
        self._data = data = bytes(data)
        if not data:
            raise ValueError("an Image's data is empty.")
        if data.startswith(_BASE64_PREFIXES):
            raise ValueError("an Image's data must be the file's own bytes, not base64: decode it first.")
        if not isinstance(media_type, str) or not _MEDIA_TYPE.fullmatch(media_type.lower()):
            raise ValueError(f"an Image's media_type must be one such as 'image/png', not {media_type!r:.60}.")
        self._media_type = media_type.lower()
        for actual, signature in _SIGNATURES.items():
            if actual != self._media_type and signature.match(data):
                raise ValueError(f"this Image's media_type must be {actual!r}, as its data is, not {media_type!r}.")

    @property
    def data(self) -> bytes:
        return self._data

    @property
    def media_type(self) -> str:
        return self._media_type

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Image):
            return NotImplemented
        return self._media_type == other._media_type and self._data == other._data

    def __hash__(self) -> int:
        return hash((self._data, self._media_type))

    def __repr__(self) -> str:
        return f"Image(<{len(self._data)} bytes>, {self._media_type!r})"


Piece = str | Image


def extract_pieces(output: Any, error: ValueError) -> list[Piece]:
    """Return the text and images of `output`, whose JSON encoding raised `error`. Raises `ValueError` if none."""
    pieces = list(output) if isinstance(output, list | tuple) else [output]
    if any(isinstance(piece, Image) for piece in pieces):
        for index, piece in enumerate(pieces):
            if not isinstance(piece, Piece):
                type_name = type(piece).__name__
                raise ValueError(f"a list with an Image may hold only text and images, but item {index} is {type_name}")
        return pieces
    if re.search("Image(File)?'>", str(error)):  # a nested `Image`, or a Pillow image
        raise ValueError("a picture must be a gym_host.Image(data, media_type), alone or in a flat list with text")
    raise error


def as_text(pieces: Iterable[Piece]) -> str:
    """Join `pieces` as text, with a placeholder for each image."""
    return "\n".join(piece if isinstance(piece, str) else f"[{piece.media_type}, not shown]" for piece in pieces)


def encode_base64(image: Image) -> str:
    return base64.b64encode(image.data).decode()


def to_part(piece: Piece) -> Item:
    if isinstance(piece, str):
        return {"type": "input_text", "text": piece}
    return {
        "type": "input_image",
        "image_url": f"data:{piece.media_type};base64,{encode_base64(piece)}",
        "detail": "auto",
    }


def from_part(part: Any) -> Piece:
    """The reverse of `to_part`. Raises `ValueError` for any other part."""
    match part:
        case {"type": "input_text", "text": str(text)}:
            return text
        case {"type": "input_image", "image_url": str(url)}:
            media_type, _, data = url.removeprefix("data:").partition(";base64,")
            return Image(base64.b64decode(data, validate=True), media_type)
    raise ValueError("a part is neither text nor an image")
