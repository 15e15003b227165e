"""The toolset interface, tool specifications and tool results."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

from gym_host.models.items import Item
from gym_host.serialization import encode
from gym_host.tools.images import Piece, as_text, extract_pieces, to_part

Ends = Literal["turn", "episode"]


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool as the model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool = False


@dataclass(slots=True)
class ToolResult:
    """A tool's answer: text, images, or anything that JSON can hold. `ends` ends the agent's turn or episode."""

    output: Any
    is_error: bool = False
    ends: Ends | None = None
    status: int = field(default=200, init=False, repr=False, compare=False)
    """In what `OpenEpisode.call()` returns, the call's HTTP status, which tells the kinds of error apart."""

    @property
    def text(self) -> str:
        """The output as a model reads it. An image is only named."""
        rendered = render_output(self)
        return rendered if isinstance(rendered, str) else as_text(rendered)


def render_output(result: ToolResult) -> str | list[Piece]:
    """Return the output as shown to a model: text, unless the output has images."""
    output = result.output
    try:
        return output if isinstance(output, str) else encode(output).decode()
    except ValueError as error:
        return extract_pieces(output, error)


def to_output_content(result: ToolResult) -> str | list[Item]:
    """The `output` of the result's `function_call_output` item."""
    rendered = render_output(result)
    return rendered if isinstance(rendered, str) else [to_part(piece) for piece in rendered]


class ToolArgumentsError(ValueError):
    """The arguments were rejected. The message goes to the model, so say what to change."""


class EpisodeToolset(ABC):
    """The tools of one episode. A toolset validates its own arguments."""

    __slots__ = ()

    @abstractmethod
    def specs(self) -> list[ToolSpec]:
        """The tools, asked for once when they are served."""

    @abstractmethod
    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Run one of the tools. Calls of one episode never overlap."""


def to_function_spec(spec: ToolSpec) -> dict[str, Any]:
    """The tool in the shape of the Responses API."""
    return {
        "type": "function",
        "name": spec.name,
        "description": spec.description,
        "parameters": spec.parameters,
        "strict": spec.strict,
    }


def as_result(value: Any) -> ToolResult:
    return value if isinstance(value, ToolResult) else ToolResult(value)
