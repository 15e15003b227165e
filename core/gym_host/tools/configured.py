"""`--toolset`: selecting and renaming the tools of a toolset."""

import contextlib
import json
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, Self

from pydantic import Field, field_validator

from gym_host.limits import Options
from gym_host.tools.names import to_served_name
from gym_host.tools.specs import EpisodeToolset, ToolResult, ToolSpec
from gym_host.tools.typed import TypedToolset


class ToolsetOptions(Options):
    """One toolset's options. `include` and `exclude` hold tool names without the prefix, or glob patterns."""

    prefix: str = Field("", pattern=r"^[A-Za-z0-9_-]{0,32}$")
    include: list[str] | None = None
    exclude: list[str] = Field(default_factory=list)
    environments: list[str] | None = None

    @field_validator("include", "exclude", "environments", mode="before")
    @classmethod
    def _split_names(cls, value: Any) -> Any:
        """A flag's value is a JSON list, or names separated by commas."""
        if not isinstance(value, str):
            return value
        if value.lstrip().startswith("["):
            with contextlib.suppress(ValueError):
                return json.loads(value)
        return [name.strip() for name in value.split(",") if name.strip()]

    @field_validator("include", "exclude", "environments")
    @classmethod
    def _sort_names(cls, names: list[str] | None) -> list[str] | None:
        """A resume compares these lists, and their order has no effect."""
        return names and sorted(set(names))

    @property
    def changes_tools(self) -> bool:
        return bool(self.prefix or self.exclude) or self.include is not None

    def map_names(self, names: Iterable[str]) -> dict[str, str]:
        """Return the served name of each of `names` that is selected."""
        return {
            name: to_served_name(self.prefix + name)
            for name in names
            if (self.include is None or matches_any(name, self.include)) and not matches_any(name, self.exclude)
        }


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """A pattern may also be an illegal name, such as `math.add`, that is served as `name`."""
    return any(fnmatchcase(name, pattern) or name == to_served_name(pattern) for pattern in patterns)


class ConfiguredToolset(EpisodeToolset):
    """Serves the tools of `toolset` that `options` select, under their prefixed names."""

    def __init__(self, toolset: EpisodeToolset, options: ToolsetOptions) -> None:
        self.__wrapped__ = toolset
        self._object = toolset.obj if isinstance(toolset, TypedToolset) else toolset
        self._options = options
        self._original_names: dict[str, str] = {}

    async def __aenter__(self) -> Self:
        if isinstance(self._object, AbstractAsyncContextManager):
            await self._object.__aenter__()
        return self

    async def __aexit__(self, *details: Any) -> None:
        if isinstance(self._object, AbstractAsyncContextManager):
            await self._object.__aexit__(*details)

    @property
    def agent_sandbox(self) -> object:
        return getattr(self._object, "agent_sandbox", None)

    def specs(self) -> list[ToolSpec]:
        specs = self.__wrapped__.specs()
        served_names = self._options.map_names(spec.name for spec in specs)
        self._original_names = {served: original for original, served in served_names.items()}
        return [replace(spec, name=served_names[spec.name]) for spec in specs if spec.name in served_names]

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        return await self.__wrapped__.call(self._original_names[name], arguments)
