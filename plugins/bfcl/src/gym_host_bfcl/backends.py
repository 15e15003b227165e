"""The simulated services of a multi-turn task, called as methods. The upstream executor uses `eval` and globals."""

import ast
import functools
import inspect
import json
from collections.abc import Iterable
from typing import Any

from gym_host import ToolResult, run_in_process
from gym_host_bfcl import guards, upstream
from gym_host_bfcl.copying import deep_copy

BACKEND_CLASSES = (
    "GorillaFileSystem",
    "MathAPI",
    "MessageAPI",
    "TicketAPI",
    "TradingBot",
    "TravelAPI",
    "TwitterAPI",
    "VehicleControlAPI",
)


class Backends:
    """New instances of the upstream backend classes, which share no state with other instances."""

    def __init__(self, classes: list[str], initial_config: dict[str, Any], long_context: bool) -> None:
        self.instances = {name: _create_instance(name, initial_config.get(name, {}), long_context) for name in classes}
        self.outputs: list[str] = []

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Call the public method `name` with unvalidated `arguments`. Outputs and errors have the upstream format."""
        class_name = _find_class_with_method(self.instances, name)
        instance = self.instances[class_name]
        try:
            guards.check_arguments(instance, name, arguments)
            if name in guards.UNBOUNDED_MATH:
                text = await run_in_process(
                    _call_math_method,
                    name,
                    arguments,
                    timeout=guards.MATH_TIMEOUT_SECONDS,
                    memory=guards.MATH_MEMORY_BYTES,
                )
            else:
                text = _call_method(instance, name, {**deep_copy(_get_mutable_defaults(class_name, name)), **arguments})
        except guards.InputTooLargeError as error:
            text = _format_error(error)
        except TimeoutError, MemoryError:
            text = _format_error("the numbers are too large to compute with.")
        self.outputs.append(text)
        return ToolResult(text, is_error=text.startswith((_format_error(""), '{"error":')))


def parse_call(classes: Iterable[str], source: str) -> tuple[str, dict[str, Any]]:
    """Parse a gold call's Python `source` into its name and arguments. Returns a copy, which a backend may mutate."""
    return deep_copy(_parse_call(tuple(classes), source))


@functools.lru_cache(maxsize=4096)
def _parse_call(classes: tuple[str, ...], source: str) -> tuple[str, dict[str, Any]]:
    match ast.parse(source.strip(), mode="eval").body:
        case ast.Call(func=ast.Name(id=name), args=positional, keywords=keywords):
            nodes = dict(
                zip(
                    list(_get_public_methods(_find_class_with_method(classes, name))[name].parameters)[1:],
                    positional,
                    strict=False,
                )
            )
            nodes.update((str(keyword.arg), keyword.value) for keyword in keywords)
            return name, {key: ast.literal_eval(node) for key, node in nodes.items()}
    raise ValueError(f"the gold call {source!r} is not a call of a tool")


def _find_class_with_method(classes: Iterable[str], name: str) -> str:
    for class_name in classes:
        if name in _get_public_methods(class_name):
            return class_name
    raise ValueError(f"no backend of this task has a method {name!r}")


@functools.cache
def get_backend_class(name: str) -> Any:
    if name not in BACKEND_CLASSES:  # the other upstream backends search the web or write files
        raise ValueError(f"{name!r} is not a backend of the multi-turn categories")
    path = upstream.load_module("constants.executable_backend_config").CLASS_FILE_PATH_MAPPING[name]
    return getattr(upstream.load_module(path.removeprefix("bfcl_eval.")), name)


def _create_instance(class_name: str, config: dict[str, Any], long_context: bool) -> Any:
    instance = get_backend_class(class_name)()
    if class_name != "MathAPI":
        instance._load_scenario(deep_copy(config), long_context=long_context)
    if class_name == "TravelAPI" and long_context:  # the cards are module globals, and calls mutate their balances
        instance.credit_card_list = deep_copy(instance.credit_card_list)
    return instance


@functools.cache
def _get_public_methods(class_name: str) -> dict[str, inspect.Signature]:
    functions = inspect.getmembers(get_backend_class(class_name), inspect.isfunction)
    return {name: inspect.signature(function) for name, function in functions if not name.startswith("_")}


@functools.cache
def _get_mutable_defaults(class_name: str, name: str) -> dict[str, Any]:
    """Return the list and dict defaults of the method `name`, which the caller must copy.

    `post_tweet` stores its default list of mentions, which `mention` would then mutate for the whole process.
    """
    parameters = _get_public_methods(class_name)[name].parameters
    return {
        key: parameter.default for key, parameter in parameters.items() if isinstance(parameter.default, list | dict)
    }


def _call_math_method(name: str, arguments: dict[str, Any]) -> str:
    return _call_method(get_backend_class("MathAPI")(), name, arguments)


def _call_method(instance: Any, name: str, arguments: dict[str, Any]) -> str:
    try:
        result = guards.sort_error_items(getattr(instance, name)(**arguments))
        try:
            return json.dumps(result) if type(result) is dict else str(result)
        except TypeError:  # a Decimal, an mpf or a complex number
            return str(result)
    except MemoryError:
        raise
    except Exception as error:
        return _format_error(error)


def _format_error(reason: object) -> str:
    return f"Error during execution: {reason}"
