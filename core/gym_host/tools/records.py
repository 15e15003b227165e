"""A call's response and its record. Both hold bytes, so nothing that a tool does later can change them."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_core import from_json

from gym_host.models.items import Item, function_call, function_output
from gym_host.serialization import MAX_DEPTH, decode, encode, encode_text
from gym_host.tools.images import Image, extract_pieces, from_part, to_part
from gym_host.tools.specs import Ends, ToolResult

CallStatus = Literal["ran", "rejected", "raised", "timed_out"]
Arguments = dict[str, Any] | str | bytes | None

RECORDED: dict[int, CallStatus] = {200: "ran", 422: "rejected", 500: "raised", 504: "timed_out"}
"""The status of a recorded call, by HTTP status."""


@dataclass(slots=True)
class ToolResponse:
    """The response to a tool call over any protocol. `status` is the HTTP status."""

    status: int
    body: bytes
    is_text: bool = True
    is_error: bool = True
    ends: Ends | None = None

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")

    @property
    def content(self) -> str | list[Item]:
        """The `output` of the call's `function_call_output` item."""
        return self.body.decode(errors="replace")

    @property
    def value(self) -> Any:
        """The output as JSON holds it."""
        return self.text if self.is_text else from_json(self.body)

    def result(self) -> ToolResult:
        return ToolResult(self.text if self.is_text else from_json(self.body), self.is_error, self.ends)


@dataclass(slots=True)
class ImageResponse(ToolResponse):
    """An output with images, as a list of content parts. Only this class tells it from JSON that looks the same."""

    is_list: bool = True
    """False if the tool returned one image by itself."""

    @property
    def text(self) -> str:
        return self.result().text

    @property
    def content(self) -> list[Item]:
        parts: list[Item] = from_json(self.body)
        return parts

    def result(self) -> ToolResult:
        pieces = [from_part(part) for part in self.content]
        return ToolResult(pieces if self.is_list else pieces[0], self.is_error, self.ends)


@dataclass(slots=True)
class ExceptionResponse(ToolResponse):
    """The response of a tool that raised. Only the record has the details; the caller gets `body`."""

    exception: str = ""
    """`TYPE: MESSAGE`."""
    traceback: str | None = None
    """Only for an episode's first call of this tool that raised this type."""
    redacted_traceback: str | None = None
    """`traceback` without messages and source lines."""


def build_error_response(status: int, message: str) -> ToolResponse:
    return ToolResponse(status, encode_text(message))


def build_unknown_tool_response(name: str, hint: str = "") -> ToolResponse:
    return build_error_response(404, f"There is no tool named {name[:100]!r}. {hint}".rstrip())


def build_tool_response(result: ToolResult) -> ToolResponse:
    """The response of a tool that ran. Raises `ValueError` if its result cannot be delivered."""
    output, ends = result.output, result.ends
    if ends is not None and ends not in ("turn", "episode"):
        raise ValueError(f"ends must be 'turn', 'episode' or None, not {ends!r}")
    if isinstance(output, str):
        return ToolResponse(200, encode_text(output), True, bool(result.is_error), ends)
    try:
        body = encode(output)
    except ValueError as error:
        body = encode([to_part(piece) for piece in extract_pieces(output, error)])
        return ImageResponse(200, body, False, bool(result.is_error), ends, not isinstance(output, Image))
    if len(body) > 2 * MAX_DEPTH:
        decode(body)  # long enough to be nested too deeply to read back
    return ToolResponse(200, body, False, bool(result.is_error), ends)


def encode_arguments(arguments: Arguments) -> bytes:
    """Return `arguments` as an HTTP body, even if invalid, so that every protocol treats them alike."""
    if isinstance(arguments, bytes):
        return arguments
    if isinstance(arguments, str):
        return b"" if arguments.isspace() else arguments.encode(errors="backslashreplace")
    return b"" if arguments is None else json.dumps(arguments).encode()


class ToolCallRecord:
    """One tool call, as the grader sees it."""

    __slots__ = ("_answer", "_body", "client_disconnected", "duration_ms", "name")

    def __init__(
        self, name: str, body: bytes, answer: ToolResponse, duration_ms: float, client_disconnected: bool = False
    ) -> None:
        self.name = name
        self.client_disconnected = client_disconnected
        self.duration_ms = duration_ms
        self._body = body
        self._answer = answer

    @property
    def arguments(self) -> Any:
        """The arguments as a dict; if they were not a JSON object, the text that was sent."""
        try:
            arguments = decode(self._body or b"{}")
        except ValueError:
            arguments = None
        return arguments if isinstance(arguments, dict) else self._body.decode(errors="backslashreplace")

    @property
    def output(self) -> Any:
        return self._answer.result().output

    @property
    def is_error(self) -> bool:
        return self._answer.is_error

    @property
    def status(self) -> CallStatus:
        return RECORDED[self._answer.status]

    def __repr__(self) -> str:
        return f"ToolCallRecord({self.name!r}, {self.arguments!r}, {self.output!r}, {self.status!r})"


def serialize_record(record: ToolCallRecord) -> dict[str, Any]:
    """The record as it appears in a result's `tool_calls`."""
    fields = {
        "name": record.name,
        "arguments": record.arguments,
        "output": record._answer.value,
        "is_error": record.is_error,
        "duration_ms": round(record.duration_ms, 3),
        "status": record.status,
    }
    if type(record._answer) is ImageResponse:
        fields["has_images"] = True
    if record.client_disconnected:
        fields["client_disconnected"] = True
    return fields


def serialize_record_with_exception(record: ToolCallRecord) -> dict[str, Any]:
    """Like `serialize_record`, with exception details. They may reveal an answer, so no agent may get them."""
    fields = serialize_record(record)
    if type(answer := record._answer) is ExceptionResponse:
        fields["exception"] = answer.exception
        if answer.traceback is not None:
            fields["traceback"] = answer.traceback
    return fields


def serialize_record_with_exception_type(record: ToolCallRecord) -> dict[str, Any]:
    """Like `serialize_record`, with only the type and frames of an exception, so that no secret leaves the host."""
    fields = serialize_record(record)
    if type(answer := record._answer) is ExceptionResponse:
        fields["exception"] = answer.exception.partition(":")[0]
        if answer.redacted_traceback is not None:
            fields["traceback"] = answer.redacted_traceback
    return fields


def build_call_items(record: ToolCallRecord) -> tuple[Item, Item]:
    """The call and its output as transcript items."""
    call = function_call(record.name, record._body.decode(errors="backslashreplace") or "{}")
    return call, function_output(call["call_id"], record._answer.content)
