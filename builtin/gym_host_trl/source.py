"""The source of an adapter's episodes: one environment of a host, on an event loop in another thread."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, cast

from anyio.from_thread import BlockingPortal

from gym_host.errors import ConfigurationError, EpisodeError, HostError, suggest
from gym_host.failures import classify_error
from gym_host.plugins.discovery import normalize_name
from gym_host.runtime.connection import Connection, OpenEpisode

log = logging.getLogger(__name__)


TASK_COLUMN = "gym_host_task"
_MAX_CONCURRENT_OPENS = 16


class EpisodeSource:
    def __init__(
        self, portal: BlockingPortal, connection: Connection, environment: str | None, failure_reward: float | None
    ) -> None:
        self.portal = portal
        self.failure_reward = failure_reward
        self.first_turn_only = False
        """Whether `environment_factory` grades an episode that requests a user turn, instead of raising."""
        self.accepts_images = True
        """Whether the trainer can show a tool's images to its model. `episode_reward` learns this from the trainer."""
        self._connection = connection
        self._warned: set[str] = set()
        self._open_episodes: set[OpenEpisode] = set()
        self.environment = _select_environment(portal.call(connection.environments), environment)

    async def run_in_host_loop[T](self, function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """Run `function` in the host's event loop, and await it from another loop."""
        return await asyncio.wrap_future(self.portal.start_task_soon(function, *arguments))

    async def build_rows(self, check: Callable[[OpenEpisode], None] | None = None) -> list[dict[str, Any]]:
        semaphore = asyncio.Semaphore(_MAX_CONCURRENT_OPENS)

        async def build_row(task_id: str) -> dict[str, Any] | None:
            try:
                async with semaphore:
                    episode = await self.preview_episode(task_id)
            except EpisodeError as error:
                if classify_error(error).is_fatal:
                    raise ConfigurationError(str(error)) from None
                log.warning("The task %r is left out: %s", task_id, error)
                return None
            if check is not None:
                check(episode)
            return {"prompt": episode.messages, "environment": self.environment, TASK_COLUMN: task_id}

        tasks = await self._connection.tasks(self.environment)
        return [row for row in await gather_all(build_row(task["task_id"]) for task in tasks) if row is not None]

    async def preview_episode(self, task_id: str | None) -> OpenEpisode:
        """Open and close an episode, to read its initial messages and tools."""
        async with await self._connection.open_episode(environment=self.environment, task_id=task_id) as episode:
            return episode

    async def open_row(self, row: dict[str, Any]) -> OpenEpisode:
        """Open the episode for `row`. It stays open until `abandon`."""
        episode = await self._connection.open_episode(environment=self.environment, **_get_task_arguments(row))
        self._open_episodes.add(episode)
        return episode

    async def abandon(self, episode: OpenEpisode) -> None:
        """End the episode ungraded, unless it has ended."""
        if episode in self._open_episodes:
            self._open_episodes.remove(episode)
            with suppress(HostError, ConnectionError):  # it has expired, or will
                await episode.__aexit__()

    async def abandon_all(self) -> None:
        await gather_all(map(self.abandon, list(self._open_episodes)))

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning(text)


async def gather_all[T](awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but raise only after all awaitables finish, so that no episode is left half open."""
    results = await asyncio.gather(*awaitables, return_exceptions=True)
    for error in results:
        if isinstance(error, BaseException):
            raise error
    return cast(list[T], results)


def _get_task_arguments(row: dict[str, Any]) -> dict[str, Any]:
    if (task_id := row.get(TASK_COLUMN)) is not None:
        return {"task_id": task_id}
    task = {key: value for key, value in row.items() if value is not None}  # a dataset fills gaps with None
    if task in ({}, {"prompt": [{"role": "user", "content": ""}]}):  # TRL's placeholder row
        raise ConfigurationError("TRL names no task; give it train_dataset=Dataset.from_list(factory.rows()).")
    if isinstance(task.get("prompt"), str):
        raise ConfigurationError("TRL calls tools only when a row's prompt is a list of messages; make it one.")
    return {"task": task}


def _select_environment(loaded: list[dict[str, Any]], expected: str | None) -> str:
    names: list[str] = [entry["name"] for entry in loaded]
    matching_names = [name for name in names if expected is None or normalize_name(name) == normalize_name(expected)]
    if len(matching_names) != 1:
        raise ConfigurationError(f"environment= must name one that is served; {suggest(expected or '', names)}")
    return matching_names[0]
