"""The record of calls to tools that do not exist. They are in the transcript, but not in `tool_calls`."""

from collections.abc import Sequence

from gym_host.models.items import Item, pair_calls
from gym_host.tools.names import RESERVED_NAMES, is_well_formed

_MAX_NAMES = 1000


class UnknownTools:
    """The tool names that one episode rejected. They distinguish an invented tool from a tool of the agent's own."""

    __slots__ = ("names",)

    def __init__(self) -> None:
        self.names: tuple[str, ...] = ()

    def add(self, name: str) -> None:
        if len(self.names) < _MAX_NAMES and is_well_formed(name) and name not in self.names:
            self.names += (name,)

    def find_calls(self, items: Sequence[Item]) -> list[int]:
        """Return the indices in `items` of the calls that have an output and name an unknown tool."""
        indices = [
            index
            for index, item in enumerate(items)
            if item.get("type") == "function_call" and self._is_unknown(item.get("name"))
        ]
        if not indices:
            return indices
        answered = {id(call) for call, _ in pair_calls(list(items))[0]}
        return [index for index in indices if id(items[index]) in answered]

    def _is_unknown(self, name: object) -> bool:
        if not isinstance(name, str) or not name:
            return False
        if name.startswith("mcp__") and name.rpartition("__")[2] in self.names:  # MCP clients add the server's name
            return True
        # Clients reject an invalid or reserved name without sending the call.
        return name in self.names or name in RESERVED_NAMES or not (is_well_formed(name) or name.startswith("mcp__"))
