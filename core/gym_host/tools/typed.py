"""Toolsets made from functions, and from the `@episode_tool` methods of an ordinary object."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from gym_host.errors import ConfigurationError
from gym_host.tools.names import check_name
from gym_host.tools.signatures import FunctionTool, build_function_tool
from gym_host.tools.specs import EpisodeToolset, ToolResult, ToolSpec

ToolSources = EpisodeToolset | Sequence[object] | object
"""A function, an object with `@episode_tool` methods or a toolset, or a list of those."""

_TOOL_MARKER = "__episode_tool__"


def episode_tool[MethodT: Callable[..., Any]](method: MethodT) -> MethodT:
    """Make a method a tool. It takes typed arguments or one Pydantic model; its docstring is the description."""
    check_name(method.__name__, f"class {method.__qualname__.rpartition('.')[0]}")
    setattr(method, _TOOL_MARKER, True)
    return method


class TypedToolset(EpisodeToolset):
    """Serves the `@episode_tool` methods of `obj`. A plain `def` runs in a thread."""

    __slots__ = ("_methods", "obj")

    def __init__(self, obj: object) -> None:
        if isinstance(obj, type):
            raise ConfigurationError(f"TypedToolset takes an instance: write {obj.__name__}(...).")
        self.obj = obj
        self._methods = _get_method_tools(type(obj))

    def specs(self) -> list[ToolSpec]:
        return [method.spec for method in self._methods.values()]

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        return await self._methods[name].call(getattr(self.obj, name), arguments)


class _FunctionToolset(EpisodeToolset):
    __slots__ = ("_function", "_tool")

    def __init__(self, function: Callable[..., Any]) -> None:
        named = function
        while not hasattr(named, "__name__") and isinstance(named, functools.partial):
            named = named.func
        if (name := getattr(named, "__name__", "<lambda>")) == "<lambda>":
            raise ConfigurationError("a tool needs a name and typed arguments, so write it with def, not lambda.")
        self._function, self._tool = function, build_function_tool(function, name, name)

    def specs(self) -> list[ToolSpec]:
        return [self._tool.spec]

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        return await self._tool.call(self._function, arguments)


def as_toolsets(tools: ToolSources) -> list[EpisodeToolset]:
    if isinstance(tools, EpisodeToolset):
        return [tools]
    if isinstance(tools, list | tuple):
        return [toolset for source in tools for toolset in as_toolsets(source)]
    if isinstance(tools, type):
        raise ConfigurationError(f"tools come from an instance, not a class: write {tools.__name__}(...).")
    if inspect.isroutine(tools) or isinstance(tools, functools.partial):
        return [_FunctionToolset(tools)]
    if type(tools).__module__ == "builtins":
        fix = "serve definitions with TaskToolset" if isinstance(tools, Mapping) else "give a list of functions"
        raise ConfigurationError(f"a {type(tools).__name__} is not a tool; {fix}.")
    return [TypedToolset(tools)]


def get_tool_object(toolset: object) -> object:
    """Return the object that holds the state of `toolset`: that of its methods, or the one that it wraps."""
    if type(toolset) is TypedToolset:
        return toolset.obj
    if type(toolset) is _FunctionToolset:
        return getattr(toolset._function, "__self__", None)
    wrapped = getattr(toolset, "__wrapped__", None)
    return toolset if wrapped is None else get_tool_object(wrapped)


def get_class_specs(cls: type) -> list[ToolSpec]:
    """The tools that instances of `cls` will have."""
    return [method.spec for method in _get_method_tools(cls).values()]


_tools_by_class: WeakKeyDictionary[type, dict[str, FunctionTool]] = WeakKeyDictionary()


def _get_method_tools(cls: type) -> dict[str, FunctionTool]:
    methods = _tools_by_class.get(cls)
    if methods is None:
        marked = [
            name
            for base in reversed(cls.__mro__)
            for name, member in vars(base).items()
            if getattr(member, _TOOL_MARKER, None) is True
        ]
        if not marked:
            raise ConfigurationError(f"{cls.__name__} has no tools: mark its methods with @episode_tool.")
        methods = _tools_by_class[cls] = {name: _build_method_tool(cls, name) for name in marked}
    return methods


def _build_method_tool(cls: type, name: str) -> FunctionTool:
    has_self = not isinstance(inspect.getattr_static(cls, name), staticmethod | classmethod)
    return build_function_tool(getattr(cls, name), name, f"{cls.__name__}.{name}", has_self=has_self)
