"""A tool from a function's signature: its schema, and how its arguments are checked.

A tool that is defined within an episode is a new function each time. Pydantic's schema and validator are cached
by the signature's content, so the closures of one function share them, and each keeps its own defaults.

The one cache also has two shortcut keys that avoid `inspect`, for bound methods and for simple closures. They take
under 3 µs of CPU per tool and episode, against 30 to 45 µs.
"""

__lazy_modules__ = ["gym_host.tools.annotation_scope"]

import contextlib
import copy
import functools
import inspect
import traceback
import typing
from annotationlib import Format
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from inspect import Parameter
from types import FunctionType, MethodType, SimpleNamespace
from typing import Annotated, Any, NotRequired, TypedDict, cast

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from gym_host.errors import ConfigurationError, describe, describe_invalid
from gym_host.serialization import decode, encode
from gym_host.tools.annotation_scope import find_reassigned_variables
from gym_host.tools.docstrings import split_docstring
from gym_host.tools.specs import ToolArgumentsError, ToolResult, ToolSpec, as_result
from gym_host.tools.threads import run_in_thread

_SCALARS = (type(None), bool, int, float, str)
_FIELD_SLOTS = [name for name in FieldInfo.__slots__ if not name.startswith("_")]
_SCOPE_HINT = "define its types at module level, or do without quotes and `from __future__ import annotations`"
_UNSUPPORTED_KIND_MESSAGES = {
    Parameter.VAR_POSITIONAL: "takes *{}, but a model passes arguments by name; take a list instead",
    Parameter.VAR_KEYWORD: "takes **{}, which no schema can describe; name each argument, or take a dict",
    Parameter.POSITIONAL_ONLY: "takes {} by position only, but a model passes arguments by name; remove the /",
}


@dataclass(frozen=True, slots=True)
class _ArgumentSchema:
    description: str
    schema: dict[str, Any]
    validate: Callable[[bytes], Any] | None = None
    by_name: bool = False
    """Whether `validate` gives the keyword arguments, and not the one model that the function takes."""


@dataclass(frozen=True, slots=True)
class FunctionTool:
    spec: ToolSpec
    _arguments: _ArgumentSchema
    _mutable_defaults: dict[str, Any]
    _is_async: bool

    async def call(self, function: Callable[..., Any], arguments: dict[str, Any]) -> ToolResult:
        """A plain `def` runs in a thread."""
        validate = self._arguments.validate
        try:
            # As JSON, or a strict model would accept no enum, date or tuple.
            parsed = validate(to_json(arguments)) if validate else {}
        except ValidationError as error:
            raise ToolArgumentsError(describe_invalid(error)) from None
        positional, keywords = ((parsed,), {}) if validate and not self._arguments.by_name else ((), parsed)
        if self._mutable_defaults:
            keywords = copy.deepcopy(self._mutable_defaults) | keywords
        if self._is_async:
            return as_result(await function(*positional, **keywords))
        result = await run_in_thread(functools.partial(function, *positional, **keywords))
        return as_result(await result if inspect.isawaitable(result) else result)  # a plain decorator hides `async`


def build_function_tool(function: Callable[..., Any], name: str, label: str, *, has_self: bool = False) -> FunctionTool:
    """Raises `ConfigurationError`, with the label and the fix, for a signature that cannot be served."""
    if type(function) is MethodType and type(unbound := function.__func__) is FunctionType and not unbound.__closure__:
        if not (
            entry := _get_cache_entry((unbound, name, has_self, unbound.__doc__))
        ):  # the same for each episode's object
            entry.append(_inspect_function(function, name, label, has_self))
        return cast("FunctionTool", entry[0])
    if type(function) is not FunctionType or vars(function) or function.__kwdefaults__:
        return _inspect_function(function, name, label, has_self)
    defaults = function.__defaults__ or ()
    if not all(type(default) in _SCALARS for default in defaults):
        return _inspect_function(function, name, label, has_self)
    try:
        annotations = function.__annotations__
    except Exception:  # such as a return type that is imported under TYPE_CHECKING
        return _inspect_function(function, name, label, has_self)
    key_parts = (function.__code__, name, has_self, function.__doc__, repr(defaults), id(function.__globals__))
    if not (entry := _get_cache_entry((*key_parts, *map(_get_cache_key, annotations.values())))):
        entry[:] = _inspect_function(function, name, label, has_self), function.__globals__
    tool: FunctionTool = entry[0]
    return tool


def _inspect_function(function: Callable[..., Any], name: str, label: str, has_self: bool) -> FunctionTool:
    inner, bound = function, set[str]()
    while isinstance(inner, functools.partial):
        bound.update(inner.keywords)
        inner = inner.func
    try:
        declared = list(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values())[has_self:]
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise ConfigurationError("it yields, but a call has one result; return a list instead")
        parameters = [
            parameter
            for parameter in declared
            if parameter.name not in bound and not (_is_private(parameter) and len(declared) > 1)
        ]
        _check_reassignment(inspect.unwrap(inner), parameters)
        namespace = getattr(inspect.unwrap(inner), "__globals__", {})
        doc = inner.__doc__ or inspect.getdoc(inner) or ""  # a method may inherit it
        if not (entry := _get_cache_entry((doc, id(namespace), *map(_get_parameter_key, parameters)))):
            _check_scope(inspect.unwrap(inner), parameters)
            entry[:] = (
                _build_argument_schema(parameters, inspect.cleandoc(doc), namespace),
                namespace,
            )  # the reference prevents reuse of its id
    except NameError as error:
        raise ConfigurationError(f"tool {label}: {error}; {_SCOPE_HINT}.") from None
    except Exception as error:
        raise ConfigurationError(f"tool {label} cannot be served: {describe(error)}.") from None
    arguments: _ArgumentSchema = entry[0]
    defaults = {
        parameter.name: parameter.default
        for parameter in parameters
        if arguments.by_name and _has_plain_default(parameter)
    }
    spec = ToolSpec(name, arguments.description, _add_defaults(arguments.schema, defaults))
    mutable = {key: value for key, value in defaults.items() if _is_mutable(value)}
    return FunctionTool(spec, arguments, mutable, inspect.iscoroutinefunction(function))


def _check_reassignment(function: Any, parameters: list[Parameter]) -> None:
    annotations = [parameter.annotation for parameter in parameters]
    is_deferred = getattr(function, "__annotate__", None) or any(
        isinstance(annotation, str) for annotation in annotations
    )
    if not is_deferred or not hasattr(function, "__code__"):
        return
    variables = find_reassigned_variables(getattr(function, "__func__", function))
    for name in (parameter.name for parameter in parameters if parameter.name in variables):
        raise ConfigurationError(
            f"the type of its argument {name} uses the variable {variables[name]!r}, which a loop or a later statement "
            "assigns again before Python evaluates the type; define the tool in a function that takes "
            f"{variables[name]} as an argument and returns the tool"
        )


def _check_scope(function: Any, parameters: list[Parameter]) -> None:
    """Reject a string annotation that uses a local name, since it would resolve to a global of that name."""
    texts = [parameter.annotation for parameter in parameters if isinstance(parameter.annotation, str)]
    used = {name for text in texts for name in compile(text, "its type", "eval").co_names}
    for frame, _ in traceback.walk_stack(inspect.currentframe()) if used else ():
        if getattr(function, "__code__", None) in frame.f_code.co_consts:
            for name in used.intersection((*frame.f_code.co_varnames, *frame.f_code.co_cellvars)):
                raise NameError(f"its types use the local name {name!r}")


def _is_mutable(default: Any) -> bool:
    return not isinstance(default, Hashable)


def _is_private(parameter: Parameter) -> bool:
    return parameter.name.startswith("_") and parameter.default is not Parameter.empty


def _has_plain_default(parameter: Parameter) -> bool:
    return parameter.default is not Parameter.empty and not isinstance(parameter.default, FieldInfo)


@functools.lru_cache(maxsize=1024)
def _get_cache_entry(key: Hashable) -> list[Any]:
    return []


def _get_parameter_key(parameter: Parameter) -> Hashable:
    default = _has_plain_default(parameter) or _get_cache_key(parameter.default)
    return parameter.name, parameter.kind, _get_cache_key(parameter.annotation), default


def _get_cache_key(value: Any) -> Any:
    """Return a key that is equal only for identical schemas. `==` ignores the order of `Literal` values."""
    if value is None or type(value) is type:
        return value
    if isinstance(value, FieldInfo):
        return tuple(
            (name, _get_cache_key(item)) for name in _FIELD_SLOTS if (item := getattr(value, name)) is not None
        )
    if isinstance(value, list | tuple | Mapping):
        return type(value), *map(_get_cache_key, value.items() if isinstance(value, Mapping) else value)
    if (origin := typing.get_origin(value)) is not None:
        return origin, *map(_get_cache_key, typing.get_args(value))
    if type(value).__name__ == "_PydanticGeneralMetadata":  # such as a pattern
        return _get_cache_key(vars(value))
    try:
        hash(key := (type(value), value))
    except TypeError:
        return object()
    return key


def _build_argument_schema(parameters: list[Parameter], doc: str, namespace: dict[str, Any]) -> _ArgumentSchema:
    if not parameters:
        return _ArgumentSchema(doc, {"type": "object", "properties": {}})
    annotations = {
        parameter.name: parameter.annotation for parameter in parameters if parameter.annotation is not Parameter.empty
    }
    holder: Any = SimpleNamespace(__annotations__=annotations)
    model = typing.get_type_hints(holder, namespace).get(parameters[0].name)
    is_positional = parameters[0].kind not in (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD)
    if len(parameters) == 1 and is_positional and isinstance(model, type) and issubclass(model, BaseModel):
        return _ArgumentSchema(
            doc, {"type": "object", **model.model_json_schema()}, model.__pydantic_validator__.validate_json
        )
    if _is_private(parameters[0]):
        return _build_argument_schema([], doc, namespace)
    hints = typing.get_type_hints(holder, namespace, include_extras=True)
    description, descriptions = split_docstring(doc, annotations)
    fields = {}
    for parameter in parameters:
        if parameter.kind in _UNSUPPORTED_KIND_MESSAGES:
            raise ConfigurationError(f"it {_UNSUPPORTED_KIND_MESSAGES[parameter.kind].format(parameter.name)}")
        if parameter.name not in hints:
            raise ConfigurationError(
                f"its argument {parameter.name} has no type; write one, such as {parameter.name}: str"
            )
        fields[parameter.name] = _build_field(parameter, hints[parameter.name], descriptions.get(parameter.name))
    try:
        return _ArgumentSchema(description, *_build_validator(fields), by_name=True)
    except Exception:
        for name, field in fields.items():
            try:
                _build_validator({name: field})
            except Exception as error:
                reason = describe(error).partition(". ")[0]
                fix = "use types that JSON can hold, a dataclass or a Pydantic model"
                raise ConfigurationError(f"its argument {name} has no JSON Schema ({reason}); {fix}") from None
        raise


def _build_field(parameter: Parameter, hint: Any, description: str | None) -> Any:
    """Return the argument's annotated type. `Annotated` metadata overrides the docstring's `description`."""
    kind, *extras = typing.get_args(hint) if typing.get_origin(hint) is Annotated else (hint,)
    texts = [description, *(getattr(extra, "documentation", extra) for extra in extras)]
    extras = [*(Field(description=text) for text in texts if text and isinstance(text, str)), *extras]
    # A new Field also keeps `typing` from reusing an equal type, which may have its choices in another order.
    extras.append(parameter.default if isinstance(parameter.default, FieldInfo) else Field())
    metadata = (
        copy.deepcopy(extra) if isinstance(extra, FieldInfo) and _is_mutable(extra.default) else extra
        for extra in extras
    )
    field: Any = Annotated[kind, *metadata]
    return NotRequired[field] if _has_plain_default(parameter) else field  # then the function's own default applies


class _UntitledSchemaGenerator(GenerateJsonSchema):
    """A title only repeats the name, and costs the model tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _build_validator(fields: dict[str, Any]) -> tuple[dict[str, Any], Callable[[bytes], Any]]:
    """Return the schema and validator. A Pydantic model could not have a field named `schema` or `json`."""
    arguments = cast(Any, TypedDict)("arguments", fields)
    adapter = TypeAdapter(with_config(ConfigDict(extra="forbid"))(arguments))
    schema = adapter.json_schema(schema_generator=_UntitledSchemaGenerator)
    del schema["title"]
    return {"type": "object", **schema}, adapter.validator.validate_json


def _add_defaults(schema: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    if not defaults:
        return schema
    properties = dict(schema["properties"])
    for name in defaults.keys() & properties.keys():
        with contextlib.suppress(ValueError):  # JSON cannot hold it
            properties[name] = {**properties[name], "default": decode(encode(defaults[name]))}
    return {**schema, "properties": properties}
