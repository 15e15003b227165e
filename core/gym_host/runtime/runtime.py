"""One worker's state, shared by all protocols: its started plugins, loaded tasks and agent."""

import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self, cast

from gym_host.agents.base import BaseAgent
from gym_host.agents.options import AgentOptions
from gym_host.agents.player import AgentPlayer, release_player
from gym_host.concurrency.process import cancellable_startup
from gym_host.concurrency.subprocesses.calls import close_idle_processes
from gym_host.datasets.selection_options import SelectionOptions
from gym_host.datasets.task_file_options import DEFAULT_FILE_OPTIONS, TaskFileOptions
from gym_host.declarations import get_option_hooks
from gym_host.distribution import FALLBACK_GROUP, get_builtin_entry_points
from gym_host.episodes.lifecycle import CallSerializer, Journal, RunningEpisode
from gym_host.episodes.pool import EpisodePool
from gym_host.episodes.sampling import Sampling, SamplingOptions, build_sampling
from gym_host.episodes.tasks import EpisodeId, Task
from gym_host.errors import ConfigurationError, HostError, suggest
from gym_host.http_client.pool import HttpPool
from gym_host.limits import Limits
from gym_host.models.roles import Roles
from gym_host.plugins.discovery import normalize_name
from gym_host.plugins.loading import PluginSource, load_plugins, wrap_plugin_errors
from gym_host.plugins.manager import PluginManager
from gym_host.plugins.options import PluginOptions
from gym_host.plugins.settings import PluginSettings
from gym_host.runtime.catalog import Catalog, LoadedEnvironment
from gym_host.runtime.episode_service import Checkpoints, EpisodeService
from gym_host.runtime.extensions import PluginExtensions
from gym_host.runtime.task_loader import TaskLoader, TaskSource
from gym_host.tools.records import serialize_record_with_exception_type


@dataclass(frozen=True)
class Setup:
    """Everything that decides what a runtime serves. `tasks` is by environment or plugin; `""` is the only one."""

    plugins: Sequence[PluginSource] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    tasks: Mapping[str, TaskSource] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    agent: AgentOptions = field(default_factory=AgentOptions)
    disable: Collection[str] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    """`--map`: for each field, the column of the task rows that fills it."""
    roles: Mapping[str, Any] = field(default_factory=dict, repr=False)
    choice: SelectionOptions = field(default_factory=SelectionOptions)
    defaults: bool = True
    """Whether the built-in plugins that need no `--plugin` are enabled, less those in `disable`."""
    secret: str | None = field(default_factory=lambda: os.environ.get("GYM_HOST_SECRET"), repr=False)
    file_options: TaskFileOptions = DEFAULT_FILE_OPTIONS
    log_resolved_settings: bool = True
    """Only the first of several workers logs the values of `auto` settings."""
    toolset: Mapping[str, Any] = field(default_factory=dict)
    """`--toolset`: a value by `NAME.FIELD`, or a table of fields by `NAME`."""
    plugin_options: PluginOptions = field(default_factory=PluginOptions)


class Runtime:
    """An async context manager. Building one loads the plugins; entering it starts them.

    Both raise `ConfigurationError` for an invalid configuration.
    """

    @cancellable_startup()
    def __init__(self, setup: Setup, *, before_loading_tasks: Callable[[Runtime], None] | None = None) -> None:
        self.setup = setup
        generated = list(chain(*get_option_hooks().gym_generated_plugins(options=setup.plugin_options)))
        if not setup.plugins and not generated:
            raise ConfigurationError("no plugin is enabled: give --plugin NAME; `gym-host plugins` lists them.")
        sources = [*setup.plugins, *get_option_hooks().gym_implied_plugin(options=setup.agent)]
        self.plugins = PluginManager(
            [*load_plugins(sources, defaults=setup.defaults, disable=setup.disable), *generated]
        )
        self.has_only_toolsets = not self.plugins.environments
        if self.has_only_toolsets:
            self.plugins.add_environments(*load_plugins(get_builtin_entry_points(FALLBACK_GROUP)))
        if not self.plugins.environments:
            raise ConfigurationError("a wrapper of gym_environments has dropped every environment.")
        self.catalog = Catalog()
        self.needed_tasks: Mapping[str, Collection[str]] | None = None
        """Ids by environment. If set before start-up, each `tasks()` is read only until it has yielded these."""
        self.http = HttpPool()
        self.settings = PluginSettings(self.plugins, setup.settings)
        with wrap_plugin_errors("the toolsets cannot be served together"):
            self._extensions = PluginExtensions(self.plugins, setup.limits.cleanup_timeout, setup.toolset)
        self.toolset_options = self._extensions.toolset_options
        sampling = build_sampling(setup.agent)
        self.pool = EpisodePool(setup.limits, self._extensions, Roles(setup.roles), sampling, setup.secret)
        self.service = EpisodeService(self.catalog, self.pool, self.create_checkpoints)
        self._stack = AsyncExitStack()
        for plugin, cls in self.plugins.environments:
            with wrap_plugin_errors(f"environment {cls.name!r} of {plugin.label} cannot be built"):
                environment = cls()
            environment.settings = self.settings.build(plugin, cls)
            self.catalog.add(LoadedEnvironment(plugin, environment))
        if before_loading_tasks is not None:  # replay applies the recorded settings, before `auto` ones are resolved
            before_loading_tasks(self)
        self._task_loader = TaskLoader(
            self.catalog,
            setup.tasks,
            setup.columns,
            setup.file_options,
            setup.choice,
            has_only_toolsets=self.has_only_toolsets,
            log_resolved_settings=setup.log_resolved_settings,
        )
        self._task_loader.load_sources()
        # Serving needs no agent until /run is called, so a missing agent is fatal only if one was requested.
        self._agent: BaseAgent[Any] | ConfigurationError
        try:
            self._agent = self._build_agent()
        except ConfigurationError as error:
            if setup.agent.model_fields_set - SamplingOptions.model_fields.keys():
                raise
            self._agent = error

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.http.close)
            stack.push_async_callback(self.pool.roles.close)
            stack.callback(close_idle_processes)
            with cancellable_startup():
                await self._extensions.start(self.settings, stack)
                for loaded in self.catalog:
                    await self._start_environment(loaded, stack)
                self._task_loader.check_selection()
                if isinstance(self._agent, BaseAgent):
                    with wrap_plugin_errors(f"agent {self._agent.name!r} does not start"):
                        await stack.enter_async_context(self._agent.lifespan())
            stack.enter_context(self.pool.scheduler.running())  # after the lifespans, which may block the loop
            stack.callback(self.service.close)
            stack.push_async_callback(self.end_episodes)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stack.aclose()

    def create_checkpoints(self) -> Checkpoints:
        for _, checkpoints in self.plugins.call("gym_builtin_create_checkpoints", runtime=self):
            return cast(Checkpoints, checkpoints)
        raise HostError(501, "This installation of gym-host lacks the plugin for checkpoints.")

    async def end_episodes(self) -> None:
        """End all open episodes, and wait for their cleanups."""
        await self.pool.close()

    @property
    def agent(self) -> BaseAgent[Any]:
        """The agent that the host drives. Raises `ConfigurationError` if it was given none."""
        if isinstance(self._agent, ConfigurationError):
            raise ConfigurationError(str(self._agent)) from self._agent.__cause__
        return self._agent

    async def start_run(
        self,
        loaded: LoadedEnvironment,
        task: Task,
        *,
        episode_id: EpisodeId | None = None,
        taskset: str | None = None,
        base_url: str | None = None,
        rollout_index: int | None = 0,
        sampling: Sampling | None = None,
        agent: BaseAgent[Any] | None = None,
        serialize_call: CallSerializer = serialize_record_with_exception_type,
        journal: Journal | None = None,
    ) -> RunningEpisode:
        """Start an episode that `agent`, by default the host's, plays. Await its `wait()`, or `abort()` it."""
        return await self.pool.start(
            loaded.environment,
            task,
            functools.partial(AgentPlayer, agent or self.agent, self.http),
            episode_id=episode_id,
            taskset=taskset,
            base_url=base_url,
            rollout_index=rollout_index,
            sampling=sampling,
            serialize_call=serialize_call,
            on_end=release_player,
            journal=journal,
        )

    async def _start_environment(self, loaded: LoadedEnvironment, stack: AsyncExitStack) -> None:
        with wrap_plugin_errors(f"environment {loaded.name!r} does not start"):
            await stack.enter_async_context(loaded.environment.lifespan())
            if loaded.has_own_tasks:
                loaded.tasks = self.load_own_tasks(loaded)

    def load_own_tasks(self, loaded: LoadedEnvironment) -> dict[str, Task]:
        """Call the environment's `tasks()`, and return the selected tasks by id."""
        return self._task_loader.load_own_tasks(loaded, self.needed_tasks)

    def _build_agent(self) -> BaseAgent[Any]:
        """Build the agent that `--agent` names. A plugin's agent overrides a built-in one of the same name."""
        options = self.setup.agent
        for plugin, cls in self.plugins.agents:
            if normalize_name(cls.name) == normalize_name(options.agent):
                get_option_hooks().gym_check_agent(options=options, agent_class=cls)
                with wrap_plugin_errors(f"agent {cls.name!r} cannot be used"):
                    agent = cls(options)
                    if options.token_ids and not agent._uses_agent_model:
                        raise ConfigurationError(
                            "its model calls bypass the host, which cannot record --token-ids; use --agent simple."
                        )
                agent.settings = self.settings.build(plugin, cls)
                return agent
        hint = suggest(options.agent, {cls.name for _, cls in self.plugins.agents})
        if self.setup.disable:
            hint = f"if it is one of {' or '.join(self.setup.disable)}'s, leave out --disable, or else {hint}"
        raise ConfigurationError(f"no enabled plugin offers the agent {options.agent!r}; {hint}")
