"""One of the host's environments, and the selection of a task for each reset."""

import itertools

from gym_host import EpisodeError, Failure, Host, HostError, OpenEpisode
from gym_host_openenv.observations import make_failure_error
from gym_host_openenv.schemas import Reset
from gym_host_openenv.wire import ProtocolError


class ServedEnvironment:
    """All sockets of a worker share one round-robin position in the task list."""

    def __init__(self, host: Host, name: str, description: str, task_ids: list[str]) -> None:
        self.name = name
        self.description = description
        self._host = host
        self._task_ids = task_ids
        self._task_counter = itertools.count()
        self._deferred_task_ids: list[str] = []
        """Tasks selected while the host was at capacity. They are selected first, so that none is skipped."""

    async def open(self, reset: Reset, episode_id: str) -> tuple[str | None, OpenEpisode]:
        """Open an episode for `reset`, and return its task id and the episode."""
        task_id, is_round_robin = reset.task_id, False
        if reset.task is not None:
            task_id = task_id or (str(reset.task["task_id"]) if reset.task.get("task_id") is not None else None)
        elif task_id is None and self._task_ids:
            is_round_robin = reset.seed is None
            task_id = self._get_next_task_id() if reset.seed is None else self._get_task_id(reset.seed)
        try:
            episode = await self._host.open_episode(
                environment=self.name, task_id=task_id, task=reset.task, episode_id=episode_id
            )
        except HostError as error:
            if error.status != 503:
                raise ProtocolError("VALIDATION_ERROR", error.message) from None
            if is_round_robin and task_id is not None:
                self._deferred_task_ids.append(task_id)
            raise ProtocolError("CAPACITY_REACHED", error.message) from None
        except EpisodeError as error:
            failure = Failure(failure_reason=error.reason, terminal=error.terminal, failure_kind=error.kind)
            raise make_failure_error(failure) from None
        return task_id, episode

    def _get_next_task_id(self) -> str:
        return (
            self._deferred_task_ids.pop(0) if self._deferred_task_ids else self._get_task_id(next(self._task_counter))
        )

    def _get_task_id(self, index: int) -> str:
        return self._task_ids[index % len(self._task_ids)]
