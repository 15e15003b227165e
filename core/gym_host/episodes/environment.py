"""The classes that an environment's author subclasses."""

import contextlib
import math
import random
import typing
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, SupportsFloat, overload

from gym_host.episodes.agent_sandbox import AgentSandbox
from gym_host.episodes.cleanup import Cleanup
from gym_host.episodes.conversation import Agent, Conversation
from gym_host.episodes.outcomes import Grade
from gym_host.episodes.tasks import EpisodeId, Task, TaskId
from gym_host.errors import ConfigurationError, EpisodeError
from gym_host.models.client import ModelClient
from gym_host.models.items import Item, get_last_text
from gym_host.models.roles import Roles
from gym_host.models.settings import ModelSettings
from gym_host.tools.records import Arguments, ToolCallRecord
from gym_host.tools.served import ServedTools, ToolAccess
from gym_host.tools.specs import ToolResult
from gym_host.tools.typed import ToolSources

Tools = ServedTools | Sequence[ToolAccess] | None


class EpisodeServices(Protocol):
    """The running episode's interface to its environment."""

    is_preview: bool

    @property
    def roles(self) -> Roles: ...

    @property
    def conversation(self) -> Conversation | None: ...

    @property
    def calls(self) -> list[ToolCallRecord]: ...

    @property
    def random(self) -> random.Random: ...

    async def serve_tools(self, tools: ToolSources | None, cleanup: Cleanup) -> ServedTools: ...

    async def seed_agent(
        self,
        tools: Tools,
        cleanup: Cleanup,
        max_steps: int | None,
        instructions: str | None,
        sandbox: AgentSandbox | None,
    ) -> Agent: ...


@dataclass(frozen=True, slots=True)
class EpisodeRequest[TaskT: Task = Task]:
    """The `request` argument of `run()`. The task is this episode's own copy."""

    episode_id: EpisodeId
    task_id: TaskId
    task: TaskT
    _services: EpisodeServices = field(repr=False, compare=False)

    @property
    def is_preview(self) -> bool:
        """Whether only the opening input and the tools are needed, so that the first `respond()` ends the episode."""
        return self._services.is_preview

    @property
    def random(self) -> random.Random:
        """This episode's generator. Its seed is recorded, so a fork or a replay draws the same values."""
        return self._services.random

    def add_reward(self, value: SupportsFloat) -> None:
        """Credit `value` to the agent's latest model call or turn, in `step_rewards`. It does not change `reward`."""
        conversation = self._services.conversation
        if conversation is None or conversation.stage == "seed":
            raise ConfigurationError("add_reward() credits the agent's latest step, so call it after respond() starts.")
        conversation.add_reward(value)

    @overload
    def model(
        self, role: str, *, required: Literal[True] = True, default: ModelSettings | None = None
    ) -> ModelClient: ...

    @overload
    def model(self, role: str, *, required: bool, default: ModelSettings | None = None) -> ModelClient | None: ...

    def model(self, role: str, *, required: bool = True, default: ModelSettings | None = None) -> ModelClient | None:
        """Return the client that `--role` configures for `role`, such as "judge". The host opens and closes it.

        The operator's fields override those of `default`. If neither has a model or a URL, the run stops, or with
        `required=False` this returns `None`.
        """
        return self._services.roles.get_client(role, required, default)


class ReferenceTurn:
    """The `turn` argument of `solve()`: the turn's input, and a method to call tools."""

    def __init__(self, input: list[Item], index: int, call: Callable[[str, Arguments], Awaitable[ToolResult]]) -> None:
        self.input = input
        self.index = index
        self._call = call

    @property
    def text(self) -> str:
        """The last user message of `input`."""
        return get_last_text(self.input, "user")

    async def call(self, name: str, arguments: Arguments = None) -> ToolResult:
        return await self._call(name, arguments)


class BaseEnvironmentServer[TaskT: Task = Task, GradeT: Grade = Grade](ABC):
    """An environment: `run()` sets up one episode, talks to an agent and grades it.

    One instance serves all the episodes of a worker, so keep an episode's state in `run()`'s own variables.
    A nested Pydantic model named `Settings` is filled from `--set` and read as `self.settings`.
    """

    name: ClassVar[str]
    settings: Any = None
    example_calls: Sequence[tuple[str, Mapping[str, Any]]] = ()
    """Calls that solve the first task. The host prints them as `curl` lines when it starts."""
    lowest_reward: float = 0
    """The reward of a failed or masked rollout in `mean_reward_floor`."""
    restorable: bool = True
    """False if its calls act on an outside system, so that running them again would not give an independent copy."""

    def tasks(self) -> Iterable[TaskT | Mapping[str, Any]] | Path:
        """Return the environment's tasks, or the `Path` of a task file. `--tasks FILE` replaces them."""
        return ()

    def resolve_settings(self, tasks: Iterable[TaskT]) -> Mapping[str, Any]:
        """Return values for the settings that are `"auto"`. Called once, before the first episode, if there are any.

        `tasks` can be iterated once. It yields every task of the source, whichever of them are selected.
        """
        return {}

    def get_task_files(self, task: TaskT) -> Iterable[Path]:
        """Return the files and directories that belong to `task`. `eval` refuses to resume after they change."""
        return ()

    @abstractmethod
    async def run(self, request: EpisodeRequest[TaskT], cleanup: Cleanup) -> GradeT:
        """Play one episode and return its grade."""

    def lifespan(self) -> AbstractAsyncContextManager[Any]:
        """Return a context manager that each worker enters once, around its episodes. Open pools and clients in it."""
        return contextlib.nullcontext()

    async def solve(self, task: TaskT, turn: ReferenceTurn) -> str | None:
        """The reference solution, called once per turn. Returns the turn's answer."""
        raise EpisodeError(
            f"environment {self.name!r} has no reference solution; give it a solve(task, turn) method",
            kind="no_reference",
            terminal=True,
        )

    def metrics(self, rollouts: Iterable[Mapping[str, Any]]) -> Mapping[str, Any]:
        """Return the environment's own metrics over graded `rollouts`, for the summary."""
        return {}

    async def seed_agent(
        self,
        request: EpisodeRequest[TaskT],
        tools: Tools,
        cleanup: Cleanup,
        *,
        max_steps: int | None = None,
        instructions: str | None = None,
        sandbox: AgentSandbox | None = None,
    ) -> Agent:
        """The episode's agent, with these tools.

        `max_steps` bounds its model calls over all turns. `instructions` are a system message before its first input.
        An agent that starts a program starts it in `sandbox`.
        """
        return await request._services.seed_agent(tools, cleanup, max_steps, instructions, sandbox)


class BaseEnvironmentServerWithTools[TaskT: Task = Task, GradeT: Grade = Grade](BaseEnvironmentServer[TaskT, GradeT]):
    """An environment that serves tools of its own."""

    async def serve_tools(self, request: EpisodeRequest[TaskT], toolset: ToolSources, cleanup: Cleanup) -> ServedTools:
        """Put a toolset, or a list of functions, objects and toolsets, behind this episode's token. Call it once."""
        return await request._services.serve_tools(toolset, cleanup)


Environment = BaseEnvironmentServerWithTools
AnyEnvironment = BaseEnvironmentServer[Any, Any]


def has_reference(environment: AnyEnvironment) -> bool:
    return type(environment).solve is not BaseEnvironmentServer.solve


def get_lowest_reward(environment: AnyEnvironment) -> float:
    reward = environment.lowest_reward
    if not isinstance(reward, int | float) or not math.isfinite(reward):
        raise ConfigurationError(f"the lowest_reward of environment {environment.name!r} must be a finite number.")
    return reward


def get_task_type(environment: type[AnyEnvironment]) -> type[Task]:
    """Return the `Task` subclass that `environment`, or its nearest base class, has as a type argument."""
    for cls in environment.__mro__:
        for base in vars(cls).get("__orig_bases__", ()):
            for argument in typing.get_args(base):
                if isinstance(argument, type) and issubclass(argument, Task):
                    return argument
    return Task
