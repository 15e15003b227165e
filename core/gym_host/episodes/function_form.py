"""`@environment`: an environment written as one function. It builds an ordinary environment class."""

import inspect
import math
import os
import random
import types
from annotationlib import Format
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, SupportsFloat, overload

from pydantic import BaseModel

from gym_host.episodes.agent_sandbox import AgentSandbox
from gym_host.episodes.cleanup import Cleanup
from gym_host.episodes.conversation import Agent
from gym_host.episodes.environment import Environment, EpisodeRequest, ReferenceTurn
from gym_host.episodes.outcomes import Grade
from gym_host.episodes.tasks import Task
from gym_host.errors import ConfigurationError, EpisodeError
from gym_host.models.client import ModelClient
from gym_host.models.settings import ModelSettings
from gym_host.paths import expand_path
from gym_host.tools.records import ToolCallRecord
from gym_host.tools.typed import ToolSources

Rows = Iterable[Task | Mapping[str, Any]]
Tasks = Rows | Callable[..., Rows] | str | os.PathLike[str]
Play = Callable[[Any], Awaitable[SupportsFloat | Grade]]


class Episode[TaskT: Task = Task]:
    """The argument of an `@environment` function. `task` is this episode's own copy."""

    __slots__ = ("_environment", "_request", "cleanup", "settings", "task")

    def __init__(self, _environment: Environment[Any, Any], _request: EpisodeRequest[TaskT], _cleanup: Cleanup) -> None:
        self.task: TaskT = _request.task
        self.settings: Any = _environment.settings
        self.cleanup = _cleanup
        self._environment, self._request = _environment, _request

    @property
    def calls(self) -> list[ToolCallRecord]:
        """Every recorded tool call so far, in arrival order."""
        return self._request._services.calls

    @property
    def is_preview(self) -> bool:
        """As for `EpisodeRequest.is_preview`."""
        return self._request.is_preview

    @property
    def random(self) -> random.Random:
        """As for `EpisodeRequest.random`."""
        return self._request.random

    def add_reward(self, value: SupportsFloat) -> None:
        """Credit `value` to the agent's latest model call or turn, like `EpisodeRequest.add_reward`."""
        self._request.add_reward(value)

    @overload
    def model(
        self, role: str, *, required: Literal[True] = True, default: ModelSettings | None = None
    ) -> ModelClient: ...

    @overload
    def model(self, role: str, *, required: bool, default: ModelSettings | None = None) -> ModelClient | None: ...

    def model(self, role: str, *, required: bool = True, default: ModelSettings | None = None) -> ModelClient | None:
        """Return the client for `role`, like `EpisodeRequest.model`."""
        return self._request.model(role, required=required, default=default)

    async def agent(
        self,
        tools: ToolSources | None = None,
        *,
        instructions: str | None = None,
        max_steps: int | None = None,
        sandbox: AgentSandbox | None = None,
    ) -> Agent:
        """The episode's agent, with these tools. A command agent runs in `sandbox`. Call it once."""
        environment, request = self._environment, self._request
        if request._services.conversation is not None:
            raise ConfigurationError("episode.agent() is called once per episode; keep the agent that it returns.")
        is_empty = tools is None or (isinstance(tools, list | tuple) and not tools)
        served = None if is_empty else await environment.serve_tools(request, tools, self.cleanup)
        return await environment.seed_agent(
            request, served, self.cleanup, max_steps=max_steps, instructions=instructions, sandbox=sandbox
        )


class FunctionEnvironment[TaskT: Task = Task](Environment[TaskT]):
    _play: ClassVar[Play]
    _tasks: ClassVar[Rows | Callable[..., Rows] | Path]

    def tasks(self) -> Any:
        source = type(self)._tasks
        if not callable(source):
            return source
        parameters = inspect.signature(source, annotation_format=Format.FORWARDREF).parameters.values()
        takes_settings = any(
            parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
            for parameter in parameters
        )
        return source(self.settings) if takes_settings else source()

    async def run(self, request: EpisodeRequest[TaskT], cleanup: Cleanup) -> Grade:
        returned = await type(self)._play(Episode(self, request, cleanup))
        if isinstance(returned, Grade):
            return returned
        if not hasattr(returned, "__float__"):
            reason = f"{self.name}() must return a bool, a number or a Grade, not {type(returned).__name__}"
        elif math.isfinite(reward := float(returned)):
            return Grade(reward=reward)
        else:
            reason = f"{self.name}() returned {reward}, but a reward must be finite"
        raise EpisodeError(f"invalid grade: {reason}", kind="invalid_grade", terminal=True)

    @classmethod
    def solution[SolutionT: Callable[..., Any]](cls, function: SolutionT) -> SolutionT:
        """Mark `function(task, turn)` as the reference solution. It is called once per turn, and returns the answer."""
        _check_arguments(function, "task", "turn")

        async def solve(self: object, task: TaskT, turn: ReferenceTurn) -> Any:
            answer = function(task, turn)
            return await answer if inspect.isawaitable(answer) else answer

        cls.solve = solve  # type: ignore[method-assign]
        return function


@overload
def environment(function: Play, /) -> type[FunctionEnvironment[Any]]: ...


@overload
def environment(
    *,
    tasks: Tasks = (),
    settings: type[BaseModel] | None = None,
    task_type: type[Task] = Task,
    name: str | None = None,
    lowest_reward: float = 0,
    restorable: bool = True,
) -> Callable[[Play], type[FunctionEnvironment[Any]]]: ...


def environment(
    function: Play | None = None,
    /,
    *,
    tasks: Tasks = (),
    settings: type[BaseModel] | None = None,
    task_type: type[Task] = Task,
    name: str | None = None,
    lowest_reward: float = 0,
    restorable: bool = True,
) -> Any:
    """Make an environment from `async def play(episode)`, which returns a bool, a number or a `Grade`.

    `tasks` is a list, a function that yields them and may take the settings, or a path beside the function's module.
    `lowest_reward` is the most that a failed or masked rollout counts as in `mean_reward_floor`.
    With `restorable=False`, its episodes have no forks or checkpoints.
    """
    if settings is not None and not (isinstance(settings, type) and issubclass(settings, BaseModel)):
        raise ConfigurationError("@environment takes a Pydantic model's class as settings=.")
    if not (isinstance(task_type, type) and issubclass(task_type, Task)):
        raise ConfigurationError("@environment takes a subclass of gym_host.Task as task_type=.")
    if not isinstance(lowest_reward, int | float) or not math.isfinite(lowest_reward):
        raise ConfigurationError(f"@environment takes a finite number as lowest_reward=, not {lowest_reward!r}.")

    def build(play: Play) -> type:
        if not callable(play):
            raise ConfigurationError("@environment takes keywords, such as @environment(tasks=[...]).")
        if not inspect.iscoroutinefunction(inspect.unwrap(play)):
            raise ConfigurationError(f"the environment {play.__name__} must be a function written with async def.")
        _check_arguments(play, "episode")
        members = {
            **{key: getattr(play, key) for key in ("__module__", "__qualname__", "__doc__")},
            **{
                "name": name or play.__name__,
                "Settings": settings,
                "_play": play,
                "_tasks": _resolve_task_source(tasks, play),
            },
            "lowest_reward": lowest_reward,
            "restorable": restorable,
        }
        base = FunctionEnvironment[task_type]  # type: ignore[valid-type]
        return types.new_class(play.__name__, (base,), exec_body=lambda namespace: namespace.update(members))

    return build if function is None else build(function)


def _resolve_task_source(tasks: Tasks, play: Play) -> Rows | Callable[..., Rows] | Path:
    if isinstance(tasks, str | os.PathLike):
        module = inspect.unwrap(play).__globals__.get("__file__")  # a notebook has none
        return (Path(module).parent if module else Path.cwd()) / expand_path(tasks)
    if isinstance(tasks, Mapping | Task) or inspect.isasyncgenfunction(tasks) or inspect.iscoroutinefunction(tasks):
        raise ConfigurationError("@environment takes a list, a plain def that yields, or a path as tasks=.")
    return list(tasks) if isinstance(tasks, Iterable) and iter(tasks) is tasks else tasks


def _check_arguments(function: Callable[..., Any], *names: str) -> None:
    try:
        inspect.signature(function, annotation_format=Format.FORWARDREF).bind(*names)
    except TypeError:
        raise ConfigurationError(f"{function.__name__} must take ({', '.join(names)}) as its arguments.") from None
