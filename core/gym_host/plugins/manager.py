"""The enabled plugins in one pluggy manager, and the components that they provide.

pluggy validates and orders the implementations, and runs the wrappers. The other implementations are called from their
metadata, so that each result and exception has a known plugin and each call can have its own copy of the arguments.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import pluggy

from gym_host.agents.base import BaseAgent
from gym_host.distribution import PROJECT, is_host_module
from gym_host.episodes.environment import AnyEnvironment
from gym_host.errors import ConfigurationError, suggest
from gym_host.plugins import hookspecs
from gym_host.plugins.components import check_component, find_function_environments
from gym_host.plugins.loading import Plugin, wrap_plugin_errors

Invoker = Callable[[Plugin, Callable[..., Any], dict[str, Any]], Any]
"""Calls one plugin's hook implementation with the keyword arguments that it declares."""
_Results = list[tuple[Plugin, Any]]

_PLUGIN_ATTRIBUTE = "_gym_host_plugin"


def _call_directly(plugin: Plugin, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    return function(**arguments)


def _call_for_list(plugin: Plugin, function: Callable[..., Any], arguments: dict[str, Any]) -> list[Any] | None:
    result = function(**arguments)
    return None if result is None else _to_list(result)


class PluginManager:
    """Calls hooks in the order of their plugins, unless an implementation sets `tryfirst` or `trylast`."""

    def __init__(self, plugins: Sequence[Plugin]) -> None:
        self.plugins = list(plugins)
        self._manager = pluggy.PluginManager(PROJECT)
        self._manager.add_hookspecs(hookspecs)
        self._wrapper_callers: dict[Callable[..., Any], pluggy.HookCaller] = {}
        for plugin in reversed(plugins):  # pluggy calls the last one first
            self._register(plugin)
        self.environments: list[tuple[Plugin, type[AnyEnvironment]]] = self._collect_components("gym_environments")
        self.agents: list[tuple[Plugin, type[BaseAgent[Any]]]] = self._collect_components("gym_agents")
        self.toolsets: list[tuple[Plugin, type]] = self._collect_components("gym_toolsets")

    def add_environments(self, plugin: Plugin) -> None:
        self.plugins.append(plugin)
        self._register(plugin)
        self.environments = self._collect_components("gym_environments")

    def get_implementers(self, hook: str) -> list[Plugin]:
        """Return the plugins that implement `hook`, in reverse call order."""
        return [implementation.plugin.source for implementation in self._get_implementations(hook)]

    def call(self, hook: str, invoke: Invoker = _call_directly, /, **arguments: Any) -> _Results:
        """Return each result other than `None` with its plugin. `get_failed_plugin` attributes an exception."""
        pending = self._get_implementations(hook)
        origins: _Results = []

        def call_pending() -> _Results:
            """Call the outermost wrapper, which recurses, or else all the other implementations."""
            if not (pending and pending[-1].wrapper):
                results = [_call_implementation(implementation, invoke, arguments) for implementation in pending[::-1]]
                return [(plugin, result) for plugin, result in results if result is not None]
            wrapper = pending.pop()
            with _attribute_errors(plugin := wrapper.plugin.source):
                values = self._wrapper_callers[wrapper.function](**arguments, call_wrapped=call_wrapped)
                if not hook.endswith("_finished") and not isinstance(values, list | tuple):
                    raise ConfigurationError(f"its wrapper of {hook} must return the list of results that it received.")
            return [(plugin, value) for value in values or ()]

        def call_wrapped() -> list[Any]:
            results = call_pending()
            origins.extend(_flatten(results))
            return [value for _, value in results]

        results = _flatten(call_pending()) if invoke is _call_for_list else call_pending()
        # A value that a wrapper passes on belongs to the plugin that first returned it.
        return [next((origin for origin in origins if origin[1] is result[1]), result) for result in results]

    def call_at_start(self, hook: str, invoke: Invoker = _call_directly, /, **arguments: Any) -> _Results:
        """Like `call`, but an exception becomes a `ConfigurationError` that names the plugin."""
        try:
            return self.call(hook, invoke, **arguments)
        except (Exception, SystemExit) as error:
            with wrap_plugin_errors(f"{self.get_failed_plugin(hook, error).label} does not load"):
                raise

    def get_failed_plugin(self, hook: str, error: BaseException) -> Plugin:
        """Return the plugin whose implementation of `hook` raised `error`."""
        return getattr(error, _PLUGIN_ATTRIBUTE, None) or self.get_implementers(hook)[-1]

    def _get_implementations(self, hook: str) -> list[Any]:
        return list(getattr(self._manager.hook, hook).get_hookimpls())

    def _register(self, plugin: Plugin) -> None:
        functions, implemented, namespace = {}, set(), plugin.namespace
        with wrap_plugin_errors(f"{plugin.label} does not load"):
            for name in dir(namespace):
                if (options := self._manager.parse_hookimpl_opts(namespace, name)) is not None:
                    function = functions[name] = getattr(namespace, name)
                    hook = options.get("specname") or name
                    _check_implementation(name, hook, function, options)
                    if options.get("wrapper"):
                        self._wrapper_callers[function] = _build_wrapper_caller(hook, function)
                    else:
                        implemented.add(hook)
                elif name in hookspecs.HOOKS and callable(getattr(namespace, name)):
                    raise ConfigurationError(f"{name} needs the decorator @gym_host.hookimpl.")
            if "gym_environments" not in implemented and (
                environments := find_function_environments(namespace, has_hooks=bool(functions))
            ):
                functions["_environments"] = hookspecs.hookimpl(lambda: environments, specname="gym_environments")
            if not functions:
                raise ConfigurationError("it implements no hook; add an @environment function, or a @hookimpl.")
            is_name_taken = self._manager.has_plugin(plugin.name)
            self._manager.register(SimpleNamespace(**functions, source=plugin), None if is_name_taken else plugin.name)

    def _collect_components(self, hook: str) -> list[tuple[Plugin, Any]]:
        components = self.call_at_start(hook, _call_for_list)
        for plugin, cls in components:
            with wrap_plugin_errors(f"{plugin.label} does not load"):
                check_component(hook, cls)
        return components


def _check_implementation(name: str, hook: str, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
    is_builtin = hook in hookspecs.PRIVATE_HOOKS and is_host_module(function.__module__)
    if not (hook in hookspecs.HOOKS or is_builtin or options.get("optionalhook")):
        raise ConfigurationError(f"{hook!r} is not a hook; {suggest(hook, hookspecs.HOOKS)}")
    if options.get("hookwrapper"):
        raise ConfigurationError(f"{name} has hookwrapper=True; use wrapper=True.")


def _call_implementation(implementation: Any, invoke: Invoker, arguments: dict[str, Any]) -> tuple[Plugin, Any]:
    names = (*implementation.argnames, *implementation.kwargnames)
    with _attribute_errors(plugin := implementation.plugin.source):
        return plugin, invoke(
            plugin, implementation.function, {key: arguments[key] for key in arguments.keys() & names}
        )


def _build_wrapper_caller(hook: str, wrapper: Callable[..., Any]) -> pluggy.HookCaller:
    """Return a caller that runs `wrapper` around its extra argument `call_wrapped`."""
    manager = pluggy.PluginManager(PROJECT)
    for function in (wrapper, _run_wrapped):
        manager.register(SimpleNamespace(**{hook: function}))
    caller: pluggy.HookCaller = getattr(manager.hook, hook)
    return caller


@hookspecs.hookimpl(wrapper=True, trylast=True)
def _run_wrapped(call_wrapped: Callable[[], list[Any]]) -> Generator[None, Any, list[Any]]:
    yield
    return call_wrapped()


def _to_list(result: object) -> list[Any]:
    return list(result) if isinstance(result, Iterable) else [result]


def _flatten(results: _Results) -> _Results:
    return [(plugin, value) for plugin, result in results for value in _to_list(result)]


@contextmanager
def _attribute_errors(plugin: Plugin) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        vars(error).setdefault(_PLUGIN_ATTRIBUTE, plugin)
        raise
