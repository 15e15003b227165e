"""Saves the episodes of one runtime as checkpoints, and starts episodes from them."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from gym_host.agents.base import BaseAgent
from gym_host.agents.simple import SimpleAgent
from gym_host.episodes.history import Event
from gym_host.episodes.large_json import JsonDocument
from gym_host.episodes.lifecycle import RunningEpisode
from gym_host.episodes.tasks import Task, to_task_row
from gym_host.errors import EpisodeError, HostError
from gym_host.models.token_ids import NEMO_FIELDS
from gym_host.runtime.catalog import LoadedEnvironment
from gym_host.runtime.episode_handle import get_caller_player
from gym_host.runtime.episode_service import OpenRequest
from gym_host.runtime.runtime import Runtime
from gym_host.serialization import decode_trusted, encode
from gym_host_checkpoints.events import EventCursor, drop_superseded_snapshots, get_refusal_reason, take_snapshots
from gym_host_checkpoints.format import (
    Header,
    describe_version_change,
    extract_environment_version,
    parse_checkpoint,
    serialize_checkpoint,
)
from gym_host_checkpoints.restorer import Restorer


class CheckpointRequest(Protocol):
    checkpoint: Any
    environment: str | None


@dataclass(frozen=True)
class SavedEpisode:
    """A checkpoint that fits this runtime. Any number of episodes can start from it."""

    loaded: LoadedEnvironment
    task: Task
    header: Header
    encoded_events: bytes

    def create_events(self) -> list[Event]:
        """Return a copy of the events for a fork, without the token ids that would put a loss on them."""
        events: list[Event] = decode_trusted(self.encoded_events)
        for item in (item for event in events if event["type"] == "output" for item in event["items"]):
            for field in NEMO_FIELDS:
                item.pop(field, None)
        return events

    def create_agent_restorer(self, agent: BaseAgent[Any]) -> Restorer:
        """Return the journal of an episode that `agent` continues. The shared steps count toward its `max_steps`."""
        max_steps = agent.options.max_steps if isinstance(agent, SimpleAgent) else None
        return Restorer(self.create_events(), self.header.random_seed, is_fork=True, max_steps=max_steps)


class CheckpointService:
    """The core's `Checkpoints`. It raises `HostError` for every rejected request."""

    def __init__(self, runtime: Runtime, create_restorer: Callable[..., Restorer] = Restorer) -> None:
        self._runtime = runtime
        self._create_restorer = create_restorer
        self._versions: dict[str, dict[str, Any]] = {}

    async def save(self, id: str) -> dict[str, Any]:
        episode, events = await self._capture(id)
        self._check_size(len(encode(events)))
        return serialize_checkpoint(self.build_header(episode), events)

    async def fork(self, id: str, key: str | None, base_url: str | None) -> JsonDocument:
        episode, events = await self._capture(id)
        header = Header.model_construct(**_get_start_fields(episode))
        loaded = self._runtime.catalog.select_environment(episode.environment.name)
        return await self._start(SavedEpisode(loaded, episode.task, header, encode(events)), key, base_url)

    async def open(self, request: OpenRequest, key: str | None, base_url: str | None) -> JsonDocument:
        return await self._start(self.load(request), key, base_url)

    def load(self, request: CheckpointRequest) -> SavedEpisode:
        """Check the request's checkpoint against this runtime, and against its other fields."""
        checkpoint, environment = request.checkpoint, request.environment
        for name in ("task", "task_id", "episode_id"):
            if getattr(request, name, None) is not None:
                raise HostError(422, f"A checkpoint determines its episode's {name}, so leave that out.")
        self._check_size(len(encode(checkpoint)))
        header, events = parse_checkpoint(checkpoint)
        loaded, task = self.resolve_header(header)
        if environment is not None and self._runtime.catalog.select_environment(environment) is not loaded:
            raise HostError(409, f"The checkpoint is of the environment {loaded.name!r}, not of {environment!r}.")
        return SavedEpisode(loaded, task, header, encode(events))

    def resolve_header(self, header: Header) -> tuple[LoadedEnvironment, Task]:
        name = header.environment[:100]
        if (loaded := next((loaded for loaded in self._runtime.catalog if loaded.name == name), None)) is None:
            served = ", ".join(loaded.name for loaded in self._runtime.catalog)
            raise HostError(409, f"The checkpoint is of the environment {name!r}, but this host serves {served}.")
        if change := describe_version_change(header.environment_version, self._get_version(loaded)):
            raise HostError(409, f"The checkpoint is of another version of the environment {name!r}: {change}.")
        if not loaded.environment.restorable:
            raise HostError(409, f"The environment {name!r} declares restorable=False, so it opens no checkpoint.")
        task_id, row = header.task_id, header.task
        is_served = row is None or (task_id in loaded.tasks and loaded.is_same_task(task_id, row))
        return loaded, loaded.get_task(task_id, None if is_served else row)  # a served task may hold more than its row

    def build_header(self, episode: RunningEpisode) -> Header:
        loaded = self._runtime.catalog.select_environment(episode.environment.name)
        return Header(
            environment=loaded.name,
            environment_version=self._get_version(loaded),
            task_id=episode.task.task_id,
            task=to_task_row(episode.task),
            **_get_start_fields(episode),
        )

    def get_start_options(self, header: Header) -> dict[str, Any]:
        """Return the arguments of `EpisodePool.start` that `header` determines."""
        sampling = replace(self._runtime.pool.sampling, system_prompt=header.system_prompt)
        return {"episode_id": header.episode_id, "taskset": header.taskset, "sampling": sampling}

    async def _start(self, saved: SavedEpisode, key: str | None, base_url: str | None) -> JsonDocument:
        restorer = self._create_restorer(saved.create_events(), saved.header.random_seed, is_fork=True)
        options = self.get_start_options(saved.header)
        return await self._runtime.service.start(
            saved.loaded, saved.task, key, base_url=base_url, journal=restorer, **options
        )

    async def _capture(self, id: str) -> tuple[RunningEpisode, list[Event]]:
        """Return the episode's events once it waits for its caller and runs no call."""
        handle = self._runtime.service.find(id)
        while (episode := handle.episode) is not None:
            caller = get_caller_player(episode)
            await caller.wait_until_ready()
            if handle.episode is None:
                break
            episode.pool.idle_deadlines.renew(episode)  # a tree search may only fork a node for a long time
            if reason := get_refusal_reason(episode):
                raise HostError(409, f"The episode cannot be restored: {reason}.")
            try:
                async with episode.runner.pause_calls() if episode.runner else contextlib.nullcontext():
                    if caller.waiting:  # a turn may have been submitted while a call was running
                        events = EventCursor(episode).read_all()
                        events += await take_snapshots(episode, episode.history.stateful)
                        return episode, drop_superseded_snapshots(events)
            except EpisodeError as error:
                raise HostError(409, f"The episode cannot be saved: {error.reason}.") from None
        raise HostError(409, "The episode has ended, so there is no state to continue from.")

    def _get_version(self, loaded: LoadedEnvironment) -> dict[str, Any]:
        if loaded.name not in self._versions:
            runtime = self._runtime
            results = runtime.plugins.call("gym_builtin_describe_environment", runtime=runtime, loaded=loaded)
            self._versions[loaded.name] = extract_environment_version(results[0][1] if results else {})
        return self._versions[loaded.name]

    def _check_size(self, size: int) -> None:
        if size > (limit := self._runtime.setup.limits.max_body_bytes):
            raise HostError(413, f"The checkpoint has {size:,} bytes, which is more than max_body_bytes ({limit:,}).")


def _get_start_fields(episode: RunningEpisode) -> dict[str, Any]:
    return {
        "taskset": episode.task_id.taskset,
        "episode_id": episode.episode_id,
        "random_seed": episode.random_seed,
        "system_prompt": episode._sampling.system_prompt,
    }
