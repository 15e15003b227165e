"""The Python API for episodes. `Host` and `Client` share it, and differ only in transport."""

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, TypeAdapter

from gym_host.episodes.outcomes import Grade
from gym_host.episodes.tasks import EpisodeId, Task, to_task_row
from gym_host.errors import ConfigurationError, HostError
from gym_host.failures import Failure, Stop, read_failure
from gym_host.models.chat import Input, to_chat_input, to_chat_tool
from gym_host.models.items import Item
from gym_host.runtime.groups import Group, GroupIterator, load_implementation
from gym_host.serialization import encode
from gym_host.tools.records import Arguments, ToolResponse, encode_arguments
from gym_host.tools.served import ToolAccess
from gym_host.tools.specs import ToolResult

_ACCESSES = TypeAdapter(list[ToolAccess], config=ConfigDict(defer_build=True))
TASK_PAGE_SIZE = 1000


class Result(Grade):
    """A finished episode. The grade's own fields are attributes too."""

    model_config = ConfigDict(defer_build=True)

    responses_create_params: dict[str, Any]
    response: dict[str, Any]
    tool_calls: list[dict[str, Any]]
    stop_reason: str = Field(description="Why the agent stopped, such as `completed` or `max_steps`.")
    # A grade may have its own field of this name, with any value.
    step_rewards: SkipValidation[list[float]] = Field(
        default_factory=list,
        exclude_if=lambda rewards: rewards == [],
        description="What `add_reward()` credited to each model call or turn. Absent if it was not called.",
    )


class EpisodeState(BaseModel):
    """An episode's state: `waiting` with new `input`, `finished` with a `result`, or `failed`."""

    model_config = ConfigDict(defer_build=True)

    status: Literal["waiting", "finished", "failed"]
    input: list[Item] = Field(default_factory=list)
    new_conversation: bool = Field(default=False, description="Whether `input` starts without the earlier items.")
    result: Result | None = None
    failure: Failure | None = None
    step_reward: float = 0
    """The sum of the step rewards that the environment has added since the previous state."""

    @property
    def messages(self) -> list[Item]:
        """`input` in Chat form."""
        return to_chat_input(self.input)


class Connection(ABC):
    """The interface of `Host` and `Client`."""

    async def environments(self) -> list[dict[str, Any]]:
        """Return each environment's `name`, `description` and number of `tasks`."""
        return await self._list_environments()

    async def tasks(self, environment: str | None = None) -> list[dict[str, Any]]:
        """Return the task rows of `environment`, or of all environments."""
        rows: list[dict[str, Any]] = []
        offset = 0
        while offset is not None:
            page = await self._get_task_page(environment, offset, TASK_PAGE_SIZE)
            rows += [entry["task"] for entry in page["tasks"]]
            offset = page["next_offset"]
        return rows

    async def task_ids(self, environment: str | None = None) -> list[str]:
        """Return the ids of the rows of `tasks()`. A `Host` does not copy the tasks."""
        return [row["task_id"] for row in await self.tasks(environment)]

    async def open_episode(
        self,
        *,
        task_id: str | None = None,
        task: Task | Mapping[str, Any] | None = None,
        environment: str | None = None,
        episode_id: EpisodeId | Mapping[str, Any] | str | None = None,
        checkpoint: Any = None,
    ) -> OpenEpisode:
        """Open the task of this id, a task of your own, or else the first task. Or continue from a `checkpoint`.

        Raises `HostError` if the host refuses, and `EpisodeError` if the environment fails to set up.
        """
        body = {"task_id": task_id, "task": _to_row(task), "environment": environment, "episode_id": episode_id}
        if checkpoint is not None:
            body["checkpoint"] = checkpoint
        return self._wrap_opened(await self._open(_encode_request(body)))

    def _wrap_opened(self, opened: dict[str, Any]) -> OpenEpisode:
        if failure := opened.get("failure"):
            raise read_failure(failure).to_error()
        return OpenEpisode(self, opened)

    async def run_group(
        self,
        *,
        task_id: str | None = None,
        task: Task | Mapping[str, Any] | None = None,
        environment: str | None = None,
        group_size: int = 8,
        model: str | None = None,
        sampling: Mapping[str, Any] | None = None,
        checkpoint: Any = None,
    ) -> Group:
        """Have the host's agent play one task `group_size` times at once. Cancelling the call ends the episodes.

        `model` names a checkpoint or an adapter on the host's model server, and `sampling` overrides the host's
        parameters. With an episode's `checkpoint`, every rollout continues from there. Raises `HostError` if the host
        refuses, and `ConfigurationError` for an operator's mistake.
        """
        body = {"task_id": task_id, "task": _to_row(task), "environment": environment, "group_size": group_size}
        policy = {"model": model, "sampling": sampling and dict(sampling)}
        if checkpoint is not None:
            body["checkpoint"] = checkpoint
        group = Group(await self._run_group(_encode_request(body | policy)))
        for failure in (read_failure(rollout["failure"]) for rollout in group.rollouts if "failure" in rollout):
            if failure.is_fatal:
                raise ConfigurationError(failure.failure_reason)
        return group

    def iter_groups(
        self,
        *,
        group_size: int = 8,
        concurrency: int = 64,
        weights: Mapping[str, float] | None = None,
        where: Mapping[str, Any] | Sequence[str] | str | None = None,
        seed: int | None = None,
        skip_uniform: bool = False,
        model: str | None = None,
        sampling: Mapping[str, Any] | None = None,
    ) -> GroupIterator:
        """Stream groups without end, as they finish. At most `concurrency` rollouts are ahead of the consumer.

        `weights` mixes environments, `where` selects tasks as `--where` does, and `seed` fixes their order.
        `skip_uniform` drops a group whose rewards are all equal, and draws its task less often.
        """
        iterator: GroupIterator = load_implementation("iterator")(
            self,
            group_size=group_size,
            concurrency=concurrency,
            weights=weights,
            where=where,
            seed=seed,
            skip_uniform=skip_uniform,
            model=model,
            sampling=sampling,
        )
        self._iterators.add(iterator)
        return iterator

    @functools.cached_property
    def _iterators(self) -> weakref.WeakSet[GroupIterator]:
        return weakref.WeakSet()

    async def _close_iterators(self) -> None:
        for iterator in list(self._iterators):
            await iterator.aclose()

    @abstractmethod
    async def _run_group(self, body: bytes) -> dict[str, Any]: ...

    @abstractmethod
    async def _list_environments(self) -> list[dict[str, Any]]: ...

    @abstractmethod
    async def _get_task_page(self, environment: str | None, offset: int, limit: int) -> dict[str, Any]: ...

    @abstractmethod
    async def _open(self, body: bytes) -> dict[str, Any]: ...

    @abstractmethod
    async def _submit_turn(self, episode: OpenEpisode, body: bytes, key: str | None) -> dict[str, Any]: ...

    @abstractmethod
    async def _get_state(self, episode: OpenEpisode) -> dict[str, Any]: ...

    @abstractmethod
    async def _fork(self, episode: OpenEpisode) -> dict[str, Any]: ...

    @abstractmethod
    async def _get_checkpoint(self, episode: OpenEpisode) -> dict[str, Any]: ...

    @abstractmethod
    async def _end(self, episode: OpenEpisode) -> dict[str, Any]: ...

    @abstractmethod
    async def _call(
        self, episode: OpenEpisode, name: str, body: bytes, key: str | None, shield: bool
    ) -> ToolResponse: ...


class OpenEpisode:
    """An episode that the caller drives. As an async context manager, it is closed on exit."""

    def __init__(self, connection: Connection, opened: dict[str, Any]) -> None:
        self._connection = connection
        self.id: str = opened["id"]
        self.input: list[Item] = opened.get("history") or opened.get("input", [])
        """The opening input. For a fork, the whole conversation up to the step at which it starts."""
        self.tools: list[Item] = opened.get("tools", [])
        self.sampling: dict[str, Any] = opened.get("sampling", {})
        self._accesses = opened.get("tool_accesses", [])
        self.state = EpisodeState.model_validate(opened)
        """The most recent state that this object received."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self.state.status == "waiting":
            await self.close()

    @property
    def messages(self) -> list[Item]:
        """The opening input in Chat form, after the task's `instructions` if it has any."""
        instructions = self.sampling.get("instructions")
        return ([{"role": "system", "content": instructions}] if instructions else []) + to_chat_input(self.input)

    @functools.cached_property
    def tool_accesses(self) -> list[ToolAccess]:
        return _ACCESSES.validate_python(self._accesses)

    @property
    def chat_tools(self) -> list[Item]:
        """`tools` in Chat form."""
        return [to_chat_tool(tool) for tool in self.tools]

    async def call(
        self, name: str, arguments: Arguments = None, *, idempotency_key: str | None = None, shield: bool = True
    ) -> ToolResult:
        """Call a tool. An error that a model could fix is an error result; an ended episode raises `HostError`.

        Without `shield`, a `Host` runs the tool in your task. That is faster, but cancelling the task interrupts it.
        """
        answer = await self._connection._call(self, name, encode_arguments(arguments), idempotency_key, shield)
        if answer.status in (401, 403, 410, 421, 502, 503):
            raise HostError(answer.status, answer.text)
        result = answer.result()
        result.status = answer.status
        return result

    async def turn(self, output: Input = (), *, stop: Stop = False, idempotency_key: str | None = None) -> EpisodeState:
        """Submit text, Responses items or a Chat message. The host runs the function calls among them.

        With `stop`, which is true or a stop reason, it runs none, and the agent takes no more turns.
        """
        body = _encode_request({"output": output, "stop": stop})
        return self._update_state(await self._connection._submit_turn(self, body, idempotency_key))

    async def fork(self) -> OpenEpisode:
        """Return an independent episode at the same state. Raises as `open_episode(checkpoint=)` does."""
        return self._connection._wrap_opened(await self._connection._fork(self))

    async def checkpoint(self) -> dict[str, Any]:
        """Return a JSON value from which `open_episode(checkpoint=)` continues. It holds the whole task."""
        return await self._connection._get_checkpoint(self)

    async def refresh(self) -> EpisodeState:
        return self._update_state(await self._connection._get_state(self))

    async def close(self) -> EpisodeState:
        """End the episode ungraded, unless it has already ended."""
        return self._update_state(await self._connection._end(self))

    def _update_state(self, state: dict[str, Any]) -> EpisodeState:
        self.state = EpisodeState.model_validate(state)
        self.tools = state.get("tools", self.tools)
        return self.state


def _to_row(task: Task | Mapping[str, Any] | None) -> dict[str, Any] | None:
    if task is None:
        return None
    return to_task_row(task) if isinstance(task, Task) else dict(task)


def _encode_request(body: dict[str, Any]) -> bytes:
    try:
        return encode(body)
    except ValueError as error:
        raise HostError(422, f"The request is not JSON: {error}.") from None
