"""Toolsets whose tools come from a task's data."""

__lazy_modules__ = ["gym_host.tools.schemas"]

import inspect
from collections.abc import Callable
from typing import Any

from gym_host.tools.definitions import Definitions, read_definitions
from gym_host.tools.names import ToolNameError, to_served_name
from gym_host.tools.schemas import check_arguments
from gym_host.tools.specs import EpisodeToolset, ToolResult, ToolSpec, as_result
from gym_host.tools.threads import run_in_thread


class TaskToolset(EpisodeToolset):
    """Serves tool definitions, checks arguments against them, and lets `handler(name, arguments)` answer.

    Definitions come in Responses, Chat, MCP or Anthropic shape. The handler returns a `ToolResult` or an
    output; a plain `def` runs in a thread. A tool whose name is not allowed, such as `math.factorial`, is served
    under one that is, and the handler gets the definition's own. With `validate=False` it gets any JSON object.
    """

    def __init__(
        self, definitions: Definitions, handler: Callable[[str, dict[str, Any]], Any], *, validate: bool = True
    ) -> None:
        self._specs: dict[str, ToolSpec] = {}
        """By served name."""
        for spec in read_definitions(definitions):
            name = to_served_name(spec.name)
            if (other := self._specs.setdefault(name, spec)) is not spec:
                raise ToolNameError(
                    f"tool {spec.name!r} clashes with tool {other.name!r}: both would be served as {name!r}; "
                    "rename one."
                )
        self._handler = handler
        self._validate = validate

    def specs(self) -> list[ToolSpec]:
        return [_rename_spec(name, spec) for name, spec in self._specs.items()]

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        spec = self._specs.get(name) or self._specs[to_served_name(name)]
        if self._validate:
            check_arguments(spec.parameters, arguments)
        if inspect.iscoroutinefunction(self._handler):
            return as_result(await self._handler(spec.name, arguments))
        output = await run_in_thread(self._handler, spec.name, arguments)
        return as_result(await output if inspect.isawaitable(output) else output)


def _rename_spec(name: str, spec: ToolSpec) -> ToolSpec:
    return spec if name == spec.name else ToolSpec(name, spec.description or spec.name, spec.parameters, spec.strict)
