"""The toolsets that plugins add to every episode, and the `gym_episode_finished` hook."""

import asyncio
import inspect
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from gym_host.concurrency.timeouts import TimeLimit
from gym_host.episodes.environment import AnyEnvironment
from gym_host.episodes.lifecycle import RunningEpisode
from gym_host.episodes.outcomes import Outcome, build_rollout
from gym_host.episodes.tasks import Task, to_task_row
from gym_host.errors import is_interrupt
from gym_host.plugins.loading import Plugin, wrap_plugin_errors
from gym_host.plugins.manager import PluginManager
from gym_host.plugins.settings import PluginSettings
from gym_host.runtime.toolset_options import check_selected_tools, is_served_in, read_toolset_options
from gym_host.serialization import encode
from gym_host.tools.configured import ConfiguredToolset, ToolsetOptions
from gym_host.tools.names import ToolsetOwner, check_names
from gym_host.tools.specs import EpisodeToolset, ToolSpec
from gym_host.tools.typed import TypedToolset, get_class_specs

log = logging.getLogger(__name__)

_FINISHED = "gym_episode_finished"
_TASK_TOOLSETS = "gym_task_toolsets"

added_toolsets: ContextVar[list[tuple[ToolsetOwner, EpisodeToolset]] | None] = ContextVar("toolsets", default=None)
"""If it is set to a list, the toolsets that are added to an episode of this context are appended to it."""


class PluginExtensions:
    """The `Extensions` of an episode pool."""

    def __init__(self, plugins: PluginManager, hook_timeout: float, toolset_options: Mapping[str, Any]) -> None:
        self._plugins = plugins
        self._hook_timeout = hook_timeout
        self._owners = {cls: plugin.label for plugin, cls in plugins.environments}
        self._task_toolset_plugins = set(plugins.get_implementers(_TASK_TOOLSETS))
        self._listener_count = len(plugins.get_implementers(_FINISHED))
        self._factories: list[tuple[Plugin, type, tuple[Any, ...]]] = []
        self.adds_tools = bool(self._task_toolset_plugins or plugins.toolsets)
        self.toolset_options = read_toolset_options(plugins, toolset_options)
        self._toolset_owners = {
            plugin: ToolsetOwner(plugin.label, plugin.name, has_task_tools=plugin in self._task_toolset_plugins)
            for plugin in self.toolset_options
        }
        self._options_by_environment = {
            cls: {
                plugin: options for plugin, options in self.toolset_options.items() if is_served_in(options, cls.name)
            }
            for cls in self._owners
        }
        self._known_specs = {
            (plugin, cls): get_class_specs(cls)
            for plugin, cls in plugins.toolsets
            if not issubclass(cls, EpisodeToolset)
        }
        self._check_known_names()

    async def start(self, settings: PluginSettings, stack: AsyncExitStack) -> None:
        """Enter each toolset's lifespan. Without one, a toolset that has `Settings` is built from those."""
        for plugin, cls in self._plugins.toolsets:
            own = settings.build(plugin, cls)
            arguments: tuple[Any, ...] = () if own is None else (own,)
            if lifespan := getattr(cls, "lifespan", None):
                with wrap_plugin_errors(_describe_start_failure(plugin, cls)):
                    arguments = (await stack.enter_async_context(lifespan(own)),)
            self._factories.append((plugin, cls, arguments))
        await self._check_tools()

    async def _check_tools(self) -> None:
        """Open each filtered toolset, or all if one is generated, so that an error precedes the first episode."""
        filtered = {plugin for plugin, options in self.toolset_options.items() if options.include or options.exclude}
        filtered -= self._task_toolset_plugins  # their tools depend on the task
        has_generated = any(plugin.definition for plugin in self.toolset_options)
        for plugin, cls, arguments in self._factories:
            if (has_generated or plugin in filtered) and (plugin, cls) not in self._known_specs:
                self._known_specs[plugin, cls] = await _fetch_specs(plugin, cls, arguments)
        for plugin in filtered:
            names = [spec.name for (owner, _), specs in self._known_specs.items() if owner is plugin for spec in specs]
            check_selected_tools(plugin, self.toolset_options[plugin], names)
        self._check_known_names()

    def _check_known_names(self) -> None:
        for options in self._options_by_environment.values():
            check_names(
                (name, self._toolset_owners[plugin])
                for (plugin, _), specs in self._known_specs.items()
                if plugin in options
                for name in options[plugin].map_names(spec.name for spec in specs).values()
            )

    def get_owner(self, environment: AnyEnvironment) -> str:
        return self._owners[type(environment)]

    def toolsets(self, task: Task, environment: AnyEnvironment) -> list[tuple[str, EpisodeToolset]]:
        if not self.adds_tools:
            return []
        options = self._options_by_environment[type(environment)]
        built = [(plugin, cls(*arguments)) for plugin, cls, arguments in self._factories if plugin in options]
        if self._task_toolset_plugins:
            own = task.model_copy(deep=True)
            try:
                task_toolsets = self._plugins.call(
                    _TASK_TOOLSETS, _call_with_task_copy, task=own, environment=environment
                )
            except Exception as error:
                log.warning(
                    "%s of %s failed", _TASK_TOOLSETS, self._plugins.get_failed_plugin(_TASK_TOOLSETS, error).label
                )
                raise
            built += [(plugin, toolset) for plugin, toolset in task_toolsets if plugin in options]
        toolsets = [(self._toolset_owners[plugin], _apply_options(obj, options[plugin])) for plugin, obj in built]
        if (added := added_toolsets.get()) is not None:
            added += toolsets
        return list(toolsets)

    async def finished(self, episode: RunningEpisode, outcome: Outcome) -> None:
        if episode.rollout_index is None or not self._listener_count:
            return
        deferred: list[tuple[Plugin, Callable[[], Any]]] = []

        def call_or_defer(plugin: Plugin, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
            """Hook calls are synchronous, so defer an async implementation and every one after it."""
            with self._log_failure(episode, plugin):
                own = arguments if self._listener_count == 1 else json.loads(encode(arguments))
                if deferred or inspect.iscoroutinefunction(function):
                    deferred.append((plugin, lambda: function(**own)))
                elif inspect.isawaitable(result := function(**own)):
                    deferred.append((plugin, lambda: result))

        with self._log_failure(episode, None):
            rollout = build_rollout(episode.environment.name, to_task_row(episode.task), episode.rollout_index, outcome)
            self._plugins.call(_FINISHED, call_or_defer, rollout=outcome.to_document(rollout).to_dict())
        for plugin, hook in deferred:
            with self._log_failure(episode, plugin):
                if inspect.isawaitable(result := hook()):
                    with TimeLimit(self._hook_timeout):
                        await result

    @contextmanager
    def _log_failure(self, episode: RunningEpisode, plugin: Plugin | None) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if is_interrupt(error) or ((task := asyncio.current_task()) and task.cancelling()):
                raise
            failed_plugin = plugin or self._plugins.get_failed_plugin(_FINISHED, error)
            log.exception("%s: %s of %s failed", episode.label, _FINISHED, failed_plugin.label)


def _apply_options(obj: object, options: ToolsetOptions) -> EpisodeToolset:
    toolset = obj if isinstance(obj, EpisodeToolset) else TypedToolset(obj)
    return ConfiguredToolset(toolset, options) if options.changes_tools else toolset


async def _fetch_specs(plugin: Plugin, cls: type, arguments: tuple[Any, ...]) -> list[ToolSpec]:
    # The errors of a generated plugin already name it.
    with nullcontext() if plugin.definition else wrap_plugin_errors(_describe_start_failure(plugin, cls)):
        async with ConfiguredToolset(cls(*arguments), ToolsetOptions()) as toolset:
            return toolset.specs()


def _describe_start_failure(plugin: Plugin, cls: type) -> str:
    return f"toolset {cls.__name__} of {plugin.label} does not start"


def _call_with_task_copy(plugin: Plugin, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Give each plugin its own copy of the task."""
    copies = {"task": arguments["task"].model_copy(deep=True)} if "task" in arguments else {}
    return function(**arguments | copies)
