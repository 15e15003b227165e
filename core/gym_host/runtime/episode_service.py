"""Episodes that the caller drives: `/v1/episodes` and `Host` are both thin adapters over this."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from pydantic import BaseModel, ConfigDict, Field, field_validator

from gym_host.concurrency.waiting import IdempotencyCache
from gym_host.episodes.caller import CallerPlayer
from gym_host.episodes.credentials import HANDLE_PREFIX, Credentials
from gym_host.episodes.large_json import JsonDocument
from gym_host.episodes.lifecycle import RunningEpisode
from gym_host.episodes.outcomes import Outcome
from gym_host.episodes.pool import EpisodePool
from gym_host.episodes.tasks import EpisodeId, Task, TaskId, to_task_row
from gym_host.errors import EpisodeError, HostError, parse_request
from gym_host.failures import Stop
from gym_host.models.chat import to_items
from gym_host.runtime.catalog import Catalog, LoadedEnvironment
from gym_host.runtime.episode_handle import EpisodeHandle, get_caller_player, get_opening_fields
from gym_host.runtime.retention import RetentionCache
from gym_host.serialization import compute_digest


class OpenRequest(BaseModel):
    """With no `task` or `task_id`, the environment's first task is opened."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    environment: str | None = None
    task: dict[str, Any] | None = None
    task_id: str | TaskId | None = None
    episode_id: EpisodeId | None = None
    checkpoint: Any = None

    @field_validator("episode_id", mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"rollout_id": value} if isinstance(value, str) else value


class TurnRequest(BaseModel):
    """`output` is text, Responses items or a Chat message. `stop` is true, or the reason why the agent stops."""

    model_config = ConfigDict(extra="forbid")

    output: str | dict[str, Any] | list[dict[str, Any]] = Field(default_factory=list)
    stop: Stop = False


class Checkpoints(Protocol):
    """Implemented by a built-in plugin. `id` is the handle of an episode, and `key` an idempotency key."""

    async def save(self, id: str) -> dict[str, Any]: ...

    async def open(self, request: OpenRequest, key: str | None, base_url: str | None) -> JsonDocument: ...

    async def fork(self, id: str, key: str | None, base_url: str | None) -> JsonDocument: ...


class EpisodeService:
    """Opens episodes and finds them by handle. It raises `HostError` for every rejected request."""

    def __init__(self, catalog: Catalog, pool: EpisodePool, create_checkpoints: Callable[[], Checkpoints]) -> None:
        self.get_checkpoints = functools.cache(create_checkpoints)
        self.handles = Credentials(pool.secret, HANDLE_PREFIX)
        self._catalog = catalog
        self._pool = pool
        self._by_id: dict[str, EpisodeHandle] = {}
        self._opened: IdempotencyCache[tuple[str, JsonDocument]] = IdempotencyCache()
        self._ended = RetentionCache(pool.limits, self._evict_handle)

    def close(self) -> None:
        self._ended.close()

    async def open(self, body: Any, key: str | None = None, base_url: str | None = None) -> JsonDocument:
        request = parse_request(OpenRequest, body)
        open_episode = self._open if request.checkpoint is None else self.get_checkpoints().open
        if key is None:
            return await open_episode(request, None, base_url)
        digest = compute_digest(request.model_dump())
        return await self._open_once(key, digest, lambda: open_episode(request, key, base_url))

    async def fork(self, id: str, key: str | None = None, base_url: str | None = None) -> JsonDocument:
        fork_episode = functools.partial(self.get_checkpoints().fork, id, key, base_url)
        return await (fork_episode() if key is None else self._open_once(key, id, fork_episode))

    async def _open_once(
        self, key: str, digest: str, open_episode: Callable[[], Awaitable[JsonDocument]]
    ) -> JsonDocument:
        async def open_first() -> tuple[str, JsonDocument]:
            return digest, await open_episode()

        first_digest, state = await self._opened.get(key, open_first)
        if first_digest != digest:
            raise HostError(409, "This Idempotency-Key came with another request before; give each open its own.")
        return state

    async def turn(self, id: str, body: Any, key: str | None = None) -> JsonDocument:
        handle = self.find(id)
        request = parse_request(TurnRequest, body)
        try:
            output = to_items(request.output, "assistant")
        except ValueError as error:
            raise HostError(422, f"The request is wrong: output: {error}.") from None
        return await handle.turn(output, request.stop, key)

    def find(self, id: str) -> EpisodeHandle:
        if handle := self._by_id.get(id):
            return handle
        if self.handles.read(id) is None:
            raise HostError(404, "This host gave out no such episode id.")
        raise HostError(410, "This episode is not running here, and its result is no longer kept.")

    async def collate(self, loaded: LoadedEnvironment, task: Task) -> dict[str, Any]:
        """Return the task's row with the input and tools that its agent would get.

        It runs the episode to its first `respond()` and cancels it. Raises `EpisodeError` if that fails.
        """
        episode = await self._pool.start(loaded.environment, task, CallerPlayer, rollout_index=None, is_preview=True)
        try:
            caller = get_caller_player(episode)
            await caller.wait_until_ready()
            if episode.outcome is not None and (failure := episode.outcome.get_failure()):
                raise failure.to_error()
            opening = get_opening_fields(episode)
        finally:
            episode.abort(EpisodeError("the preview needs only the opening input", kind="cancelled"))
            await episode.wait()
        parameters = {**opening["sampling"], "input": caller.input, "tools": opening["tools"]}
        # A typed seed omits the parameters, so an opening that the environment generated is stored as `prompt`.
        generated = {} if task.opening_input() or not caller.input else {"prompt": caller.input}
        return {**to_task_row(task), **generated, "responses_create_params": parameters, "task_source": loaded.name}

    async def _open(self, request: OpenRequest, key: str | None, base_url: str | None) -> JsonDocument:
        task_id, taskset = request.task_id, None
        if isinstance(task_id, TaskId):
            taskset = task_id.taskset
            task_id = task_id.task_id
        loaded = self._catalog.select_environment_for_row(request.environment, request.task, taskset)
        task = loaded.get_task(task_id, request.task)
        return await self.start(loaded, task, key, episode_id=request.episode_id, taskset=taskset, base_url=base_url)

    async def start(self, loaded: LoadedEnvironment, task: Task, key: str | None, **options: Any) -> JsonDocument:
        """Start an episode with the `options` of `EpisodePool.start`, and return its first state."""

        def retain_outcome(_: RunningEpisode, outcome: Outcome) -> None:
            self._retain_outcome(handle, outcome)

        episode = await self._pool.start(loaded.environment, task, CallerPlayer, on_end=retain_outcome, **options)
        handle = self._create_handle(episode, key)
        self._by_id[handle.id] = handle
        try:
            state = await handle.get_state(with_history=episode.journal is not None)
        except asyncio.CancelledError:  # the caller will never receive the handle
            episode.abort(
                EpisodeError("the caller left while the episode was opening", kind="cancelled", terminal=True)
            )
            raise
        if key is not None:
            handle.size += state.size
        return state

    def _create_handle(self, episode: RunningEpisode, key: str | None) -> EpisodeHandle:
        return EpisodeHandle(self.handles.issue(episode.id, self._pool.owner), episode, key)

    def _retain_outcome(self, handle: EpisodeHandle, outcome: Outcome) -> None:
        handle.store_outcome(outcome)
        self._ended.retain(handle.id, handle.size)

    def _evict_handle(self, id: str) -> None:
        handle = self._by_id.pop(id)
        if handle.key is not None:
            self._opened.forget(handle.key)
