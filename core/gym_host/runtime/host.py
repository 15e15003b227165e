"""`Host`: environments in this process, with no socket."""

from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack
from typing import Any, Self

from pydantic import ValidationError

from gym_host.agents.options import AgentOptions
from gym_host.concurrency.waiting import IdempotencyCache, run_shielded
from gym_host.datasets.task_file_options import TaskFileOptions
from gym_host.errors import ConfigurationError, HostError, describe_invalid
from gym_host.limits import Limits, Options
from gym_host.plugins.loading import PluginSource
from gym_host.plugins.options import PluginOptions
from gym_host.runtime.connection import Connection, OpenEpisode
from gym_host.runtime.groups import GroupService, load_implementation
from gym_host.runtime.runtime import Runtime, Setup
from gym_host.runtime.task_loader import TaskSource
from gym_host.serialization import decode
from gym_host.tools.records import ToolResponse, build_error_response
from gym_host.tools.runner import EPISODE_GONE

Tasks = TaskSource | Mapping[str, TaskSource] | None

NON_LIMIT_KEYWORDS = frozenset({"disable", "map", "roles", "toolset"}).union(
    AgentOptions.model_fields, TaskFileOptions.model_fields, PluginOptions.model_fields
)


def build_setup(
    plugins: Iterable[PluginSource],
    settings: Mapping[str, Any] | None,
    tasks: Tasks,
    options: Mapping[str, Any],
) -> Setup:
    """Build a `Setup` from the arguments of the Python API. The keys of `options` are flag names."""
    disable = options.get("disable") or ()
    for name, table in (("settings", settings), *((key, options.get(key)) for key in ("map", "roles", "toolset"))):
        if isinstance(table, str) or (isinstance(table, list) and any(isinstance(entry, str) for entry in table)):
            raise ConfigurationError(f"in Python, {name} is a dict: write {{KEY: VALUE}} in place of KEY=VALUE.")
    return Setup(
        list(plugins) if isinstance(plugins, Iterable) and not isinstance(plugins, str) else [plugins],
        settings or {},
        {} if tasks is None else tasks if isinstance(tasks, Mapping) else {"": tasks},
        _validate_options(Limits, {key: value for key, value in options.items() if key not in NON_LIMIT_KEYWORDS}),
        build_options(AgentOptions, options),
        [disable] if isinstance(disable, str) else list(disable),
        dict(options.get("map") or {}),
        dict(options.get("roles") or {}),
        file_options=build_options(TaskFileOptions, options),
        toolset=dict(options.get("toolset") or {}),
        plugin_options=build_options(PluginOptions, options),
    )


def build_options[OptionsT: Options](model: type[OptionsT], keywords: Mapping[str, Any]) -> OptionsT:
    """Build `model` from the `keywords` that are its fields."""
    return _validate_options(model, {key: value for key, value in keywords.items() if key in model.model_fields})


def _validate_options[OptionsT: Options](model: type[OptionsT], values: Mapping[str, Any]) -> OptionsT:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise ConfigurationError(f"an option is wrong: {describe_invalid(error)}.") from None


class Host(Connection):
    """Serves plugins inside an `async with` block. Leaving it ends every episode and runs the cleanups.

    A plugin is an installed name, the path of a `.py` file, a module, or an environment. `settings` and `roles` are
    `--set` and `--role`. Further keywords are named as the flags are, such as `toolset={...}` or `tool_timeout=5`.
    """

    def __init__(
        self,
        plugins: Iterable[PluginSource],
        *,
        settings: Mapping[str, Any] | None = None,
        tasks: Tasks = None,
        **limits: Any,
    ) -> None:
        self._setup = build_setup(plugins, settings, tasks, limits)
        self._running: Runtime | None = None

    async def __aenter__(self) -> Self:
        self._stack = AsyncExitStack()
        self._group_service: IdempotencyCache[GroupService] = IdempotencyCache()
        self._running = await self._stack.enter_async_context(Runtime(self._setup))
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            self._stack.push_async_callback(self._close_iterators)
            await self._stack.aclose()
        finally:
            self._running = None

    @property
    def options(self) -> dict[str, Any]:
        """The effective limits, by keyword name."""
        return self._setup.limits.model_dump()

    async def task_ids(self, environment: str | None = None) -> list[str]:
        catalog = self._runtime.catalog
        chosen = catalog if environment is None else [catalog.select_environment(environment)]
        return [task_id for loaded in chosen for task_id in loaded.tasks]

    @property
    def _runtime(self) -> Runtime:
        if self._running is None:
            raise RuntimeError("a Host works inside `async with Host(...) as host:`")
        return self._running

    async def _run_group(self, body: bytes) -> dict[str, Any]:
        runtime = self._runtime
        service = await self._group_service.get(None, lambda: self._start_group_service(runtime))
        return (await service.run(self._parse(body))).to_dict()

    async def _start_group_service(self, runtime: Runtime) -> GroupService:
        service: GroupService = await self._stack.enter_async_context(load_implementation("service")(runtime))
        return service

    async def _list_environments(self) -> list[dict[str, Any]]:
        return [loaded.describe() for loaded in self._runtime.catalog]

    async def _get_task_page(self, environment: str | None, offset: int, limit: int) -> dict[str, Any]:
        return self._runtime.catalog.get_page(environment, offset, limit)

    async def _open(self, body: bytes) -> dict[str, Any]:
        return (await self._runtime.service.open(self._parse(body))).to_dict()

    async def _submit_turn(self, episode: OpenEpisode, body: bytes, key: str | None) -> dict[str, Any]:
        turn = self._runtime.service.turn(episode.id, self._parse(body), key)
        return (await (turn if key is None else run_shielded(turn))).to_dict()

    async def _get_state(self, episode: OpenEpisode) -> dict[str, Any]:
        return (await self._runtime.service.find(episode.id).get_state()).to_dict()

    async def _fork(self, episode: OpenEpisode) -> dict[str, Any]:
        return (await self._runtime.service.fork(episode.id)).to_dict()

    async def _get_checkpoint(self, episode: OpenEpisode) -> dict[str, Any]:
        return await self._runtime.service.get_checkpoints().save(episode.id)

    async def _end(self, episode: OpenEpisode) -> dict[str, Any]:
        return (await self._runtime.service.find(episode.id).end()).to_dict()

    async def _call(self, episode: OpenEpisode, name: str, body: bytes, key: str | None, shield: bool) -> ToolResponse:
        running = self._runtime.service.find(episode.id).episode
        if running is None:
            return EPISODE_GONE
        if (runner := running.runner) is None:
            return build_error_response(404, "This host serves no tools for the episode.")
        call = runner.call(name, body) if key is None else runner.call_once(name, body, key)
        return await (run_shielded(call) if shield else call)

    def _parse(self, body: bytes) -> Any:
        try:
            return decode(body, self._setup.limits.max_json_depth)
        except ValueError as error:
            raise HostError(422, f"The request is not valid JSON: {error}.") from None


class RunningHost(Host):
    """A `Host` over the runtime of a server, which starts and stops it."""

    def __init__(self, runtime: Runtime, server: Options) -> None:
        self._setup, self._running, self._server = runtime.setup, runtime, server
        self._group_service = IdempotencyCache()

    async def _start_group_service(self, runtime: Runtime) -> GroupService:
        service: GroupService = load_implementation("service")(runtime)  # not entered: the server serves the tools
        return service

    @property
    def options(self) -> dict[str, Any]:
        return super().options | self._server.model_dump()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        return None
