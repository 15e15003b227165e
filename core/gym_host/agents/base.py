"""`BaseAgent`, and the types that it exchanges with the host."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, final

from gym_host.agents.options import AgentOptions
from gym_host.episodes.agent_sandbox import AgentSandbox
from gym_host.episodes.environment import ReferenceTurn
from gym_host.episodes.tasks import EpisodeId, TaskId
from gym_host.models.chat import Input
from gym_host.models.items import Item, function_call, function_output, get_last_text, message
from gym_host.tools.records import Arguments, encode_arguments
from gym_host.tools.runner import ToolRunner
from gym_host.tools.served import ToolAccess
from gym_host.tools.specs import ToolResult, to_output_content

Solve = Callable[[ReferenceTurn], Awaitable[str | None]]

_SESSION_HOOKS = ("seed_agent_session_state", "close_agent_session_state")


@dataclass(frozen=True, slots=True)
class AgentSession:
    """An agent's access to one episode."""

    episode_id: EpisodeId
    task_id: TaskId
    _accesses: Callable[[], list[ToolAccess]] = field(repr=False)
    _call: Callable[[str, Arguments], Awaitable[ToolResult]] = field(repr=False)
    sandbox_access: dict[str, Any] | None = field(default=None, repr=False)
    """The sandbox that the session's caller offers, unmodified."""
    sandbox: AgentSandbox | None = field(default=None, repr=False)
    """The sandbox that the environment gave. An agent that starts programs must start them there."""

    @property
    def tool_accesses(self) -> list[ToolAccess]:
        """The tool accesses, for an agent that reaches the tools by itself."""
        return self._accesses()

    async def call(self, name: str, arguments: Arguments = None) -> ToolResult:
        """Call a tool with a dict, or with the JSON text that a model wrote. A refusal is an error result."""
        return await self._call(name, arguments)


@dataclass(frozen=True, slots=True, kw_only=True)
class LocalSession(AgentSession):
    """The session of an agent that runs in the same process as its environment."""

    runner: ToolRunner | None = field(repr=False)
    solve: Solve = field(repr=False)


def get_tool_runner(session: AgentSession) -> ToolRunner | None:
    """Return the session's tool runner, if this process serves the tools."""
    return session.runner if isinstance(session, LocalSession) else None


@dataclass(slots=True)
class AgentOutput:
    """A turn's output, for an agent that reports more than text or items."""

    items: list[Item] = field(default_factory=list)
    responses: list[Item] = field(default_factory=list)
    """The Responses object of each model call: they are the turn's steps, and hold its token usage."""
    stop_reason: str | None = None
    """Set when the agent can take no more turns."""


@dataclass(frozen=True, slots=True)
class AgentInput:
    """The input of one turn. `items` are the new items at the end of `history`."""

    history: list[Item]
    items: list[Item]
    tools: list[Item]
    sampling: dict[str, Any]
    max_steps: int | None = None
    """The model calls that the environment still allows."""
    progress: AgentOutput = field(default_factory=AgentOutput, repr=False, compare=False)
    """Output that is added here stays in the rollout, even if the turn then fails or times out."""

    @property
    def text(self) -> str:
        """The last user message of this turn."""
        return get_last_text(self.items, "user")


class BaseAgent[StateT = AgentSession](ABC):
    """An agent, chosen with `--agent NAME`. One instance serves all the episodes of a worker.

    Write `respond`. To keep state of your own through an episode, write both session hooks as well; without
    them the state is the `AgentSession`. A nested Pydantic model named `Settings` is read as `self.settings`.
    """

    name: ClassVar[str]
    settings: Any = None
    _uses_agent_model = False
    """Whether all its model calls go through `create_agent_model()`, which `--token-ids` needs."""

    def __init__(self, options: AgentOptions) -> None:
        self.options = options

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for public in ("seed_agent_session", "close_agent_session"):
            if getattr(cls, public) is not getattr(BaseAgent, public):
                raise TypeError(
                    f"{cls.__name__} overrides {public}, which belongs to the host; write {public}_state instead."
                )
        for name in _SESSION_HOOKS:  # each may be written with or without a leading underscore
            nearest = next(vars(base) for base in cls.__mro__ if name in vars(base) or f"_{name}" in vars(base))
            if (name in nearest) != (f"_{name}" in nearest):
                for alias in (name, f"_{name}"):
                    setattr(cls, alias, nearest.get(name) or nearest[f"_{name}"])
        seeds, closes = (getattr(cls, name) is not getattr(BaseAgent, name) for name in _SESSION_HOOKS)
        if seeds and not closes:
            seed = getattr(cls.seed_agent_session_state, "__name__", "seed_agent_session_state")  # with any leading `_`
            close = seed.replace("seed", "close")
            raise TypeError(f"{cls.__name__} has {seed} but no {close}; write it, even if it releases nothing.")

    def lifespan(self) -> AbstractAsyncContextManager[Any]:
        """Entered once per worker, around all its episodes."""
        return contextlib.nullcontext()

    @abstractmethod
    async def respond(self, state: StateT, input: AgentInput) -> Input | AgentOutput:
        """Play one turn. Return its answer as text, as the new items, or as an `AgentOutput`."""

    async def seed_agent_session_state(self, session: AgentSession) -> StateT:
        """Make the state that `respond` gets throughout one episode."""
        return session  # type: ignore[return-value]

    async def close_agent_session_state(self, state: StateT) -> Any:
        """Release the state. What this returns is the result's `ng_agent_observations`."""
        return None

    _seed_agent_session_state = seed_agent_session_state
    _close_agent_session_state = close_agent_session_state

    @final
    async def seed_agent_session(self, session: AgentSession) -> StateT:
        return await self.seed_agent_session_state(session)

    @final
    async def close_agent_session(self, state: StateT) -> Any:
        return await self.close_agent_session_state(state)


async def play_solution(solve: Solve, session: AgentSession, input: AgentInput, index: int) -> list[Item]:
    """Run `solve` for one turn, and return its tool calls and its answer as items."""
    items = input.progress.items

    async def call(name: str, arguments: Arguments) -> ToolResult:
        item = function_call(name, encode_arguments(arguments).decode() or "{}")
        result = await session.call(name, item["arguments"])
        items.extend((item, function_output(item["call_id"], to_output_content(result))))
        return result

    answer = await solve(ReferenceTurn(input.items, index, call))
    return [*items, message("assistant", "" if answer is None else str(answer))]
