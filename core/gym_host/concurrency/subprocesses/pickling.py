"""Serialization of a call and its result.

`pickle` refers to a function or class by its module's name, which is not enough for a one-file plugin or a test module,
so the module's file is sent too. What `__main__` defines is pickled by value, so no script is run again.
"""

import copy
import functools
import importlib.util
import io
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle

from gym_host.errors import describe, get_message

Namespace = dict[str, Any]

_CACHED_FUNCTION_TYPE = type(functools.cache(len))


class ProcessTraceback(Exception):
    """The cause of a function's exception, whose message is the traceback in the other process."""


class CallRequest:
    """The host's side of a call. It needs `function_globals`, since a plugin's file may have been imported twice."""

    def __init__(
        self,
        name: str,
        function_globals: Namespace,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        memory: int | None,
    ) -> None:
        self._name, self._function_globals = name, function_globals
        file = io.BytesIO()
        pickle.dump((sys.path, _get_working_directory(), memory), file)
        pickler = _Pickler(file, function_globals, [])
        try:
            pickler.dump((function, args))
            pickler.dump(pickler.classes_by_value)
        except Exception as error:
            raise TypeError(f"{name}, or an argument, cannot be sent to a process: {describe(error)}") from error
        self._classes = pickler.classes_by_value
        self.data = file.getvalue()

    def load_result(self, reply: bytes) -> Any:
        """Return the function's result, or raise its exception."""
        try:
            value, traceback_text = _Unpickler(io.BytesIO(reply), self._function_globals, self._classes).load()
        except Exception as error:
            raise TypeError(f"what {self._name} returned or raised cannot be read: {describe(error)}") from error
        if traceback_text is None:
            return value
        if not isinstance(value, Exception | SystemExit):  # it would be mistaken for Ctrl-C or a cancellation
            value = RuntimeError(f"{self._name} raised {describe(value)}")
        raise value from ProcessTraceback(f"\n{traceback_text}")


class CallHandler:
    """The child process's side of a call."""

    def __init__(self) -> None:
        self._classes: list[type] = []

    def load(self, data: bytes) -> tuple[Callable[..., Any], tuple[Any, ...], int | None]:
        """Return the function, its arguments and its memory limit. This imports their modules."""
        file = io.BytesIO(data)
        sys.path[:], directory, memory = pickle.load(file)
        os.chdir(directory)
        unpickler = pickle.Unpickler(file)
        function, args = unpickler.load()
        self._classes = unpickler.load()
        return function, args, memory

    def dump_result(self, value: Any) -> bytes:
        try:
            return self._dumps((value, None))
        except Exception as error:
            return self.dump_exception(TypeError(f"the result cannot be sent from its process: {describe(error)}"))

    def dump_exception(self, error: BaseException) -> bytes:
        traceback_text = "".join(traceback.format_exception(error))
        for candidate in self._iter_fallbacks(error):
            with suppress(Exception):
                rebuilt = copy.copy(candidate)  # a copy is built as an unpickled one is
                if candidate is not error or get_message(rebuilt) == get_message(error):
                    return self._dumps((candidate, traceback_text))
        return self._dumps((RuntimeError(describe(error)), traceback_text))

    def _iter_fallbacks(self, error: BaseException) -> Iterator[Any]:
        """Yield `error`, then simpler versions, since pickle fails on many constructors and attributes."""
        yield error
        attributes = {}
        for name, value in vars(error).items():
            with suppress(Exception):
                self._dumps(value)
                attributes[name] = value
        for cls in type(error).__mro__:
            for args in (error.args, (get_message(error),)):
                yield _ExceptionState(cls, args, attributes)

    def _dumps(self, value: Any) -> bytes:
        file = io.BytesIO()
        _Pickler(file, {}, self._classes).dump(value)
        return file.getvalue()


class _ExceptionState:
    """Unpickles as an exception whose `__init__` was not called."""

    def __init__(self, cls: type, args: tuple[Any, ...], attributes: Namespace) -> None:
        self._parts = (cls, args, attributes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_exception, self._parts


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, function_globals: Namespace, host_classes: list[type]) -> None:
        super().__init__(file)
        self.classes_by_value: list[type] = []
        self._function_globals = function_globals
        self._host_classes = host_classes

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, type | FunctionType | _CACHED_FUNCTION_TYPE) or obj.__module__ == __name__:
            return super().reducer_override(obj)
        if obj in self._host_classes:  # cloudpickle would overwrite the methods of the host's class with copies
            return _get_host_class, (self._host_classes.index(obj),)
        module, name = obj.__module__, obj.__qualname__
        namespace = _get_namespace(module, self._function_globals)
        spec = namespace.get("__spec__")
        if module != "__main__" and getattr(spec, "has_location", False):
            with suppress(KeyError, AttributeError):
                if _look_up(namespace, name) is obj:
                    return _find_object, (module, namespace["__file__"], name)
        if isinstance(obj, _CACHED_FUNCTION_TYPE):
            return _rebuild_cached_function, (obj.__wrapped__, obj.cache_parameters())
        reduced = super().reducer_override(obj)
        if reduced is not NotImplemented and isinstance(obj, type):
            self.classes_by_value.append(obj)
        return reduced


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, function_globals: Namespace, classes: list[type]) -> None:
        super().__init__(file)
        self._overrides = {
            "_find_object": functools.partial(_find_object, function_globals=function_globals),
            "_get_host_class": classes.__getitem__,
        }

    def find_class(self, module: str, name: str) -> Any:
        return (module == __name__ and self._overrides.get(name)) or super().find_class(module, name)


def _get_working_directory() -> str:
    try:
        return str(Path.cwd())
    except OSError:  # it has been deleted
        return os.curdir


def _get_namespace(module: str, function_globals: Namespace | None) -> Namespace:
    return (
        function_globals
        if function_globals and function_globals.get("__name__") == module
        else getattr(sys.modules.get(module), "__dict__", {})
    )


def _look_up(namespace: Namespace, qualified_name: str) -> Any:
    first, *rest = qualified_name.split(".")
    return functools.reduce(getattr, rest, namespace[first])


def _find_object(module: str, file: str, name: str, function_globals: Namespace | None = None) -> Any:
    namespace = _get_namespace(module, function_globals)
    return _look_up(namespace if namespace.get("__file__") == file else _import_file(module, file), name)


def _import_file(name: str, file: str) -> Namespace:
    try:
        spec = importlib.util.find_spec(name)
    except ImportError, ValueError:
        spec = None
    if spec is not None and spec.origin == file:
        return vars(importlib.import_module(name))
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise ImportError(f"{file} cannot be imported")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return vars(module)


def _get_host_class(index: int) -> type:
    raise NotImplementedError("_Unpickler replaces this")


def _rebuild_cached_function(function: Callable[..., Any], parameters: Namespace) -> Any:
    return functools.lru_cache(**parameters)(function)


def _rebuild_exception(cls: type[BaseException], args: tuple[Any, ...], attributes: Namespace) -> BaseException:
    error = cls.__new__(cls, *args)
    error.args = args
    vars(error).update(attributes)
    return error
