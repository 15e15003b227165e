"""Agent sessions: any `BaseAgent`, seeded, activated and closed by an outside caller."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator

from gym_host.agents.base import AgentInput, AgentOutput, AgentSession
from gym_host.agents.remote_tools import RemoteTools, find_direct_access
from gym_host.agents.seeded import SeededAgent
from gym_host.concurrency.context import EpisodeContext, current_episode
from gym_host.concurrency.timeouts import Deadlines, TimeLimit
from gym_host.concurrency.waiting import run_shielded
from gym_host.episodes.pool import EpisodePool
from gym_host.episodes.tasks import EpisodeId, TaskId
from gym_host.errors import EpisodeError, HostError, describe, parse_request
from gym_host.failures import classify_error
from gym_host.models.chat import to_items
from gym_host.models.items import Item, add_usage, build_response_object
from gym_host.models.usage_context import get_current_usage
from gym_host.runtime.runtime import Runtime
from gym_host.serialization import encode
from gym_host.tools.served import ToolAccess
from gym_host_command_agent.model_access import ProxiedAgent
from gym_host_nemo_gym.sessions import SessionEntry, SessionFailedError, SessionStore

log = logging.getLogger(__name__)


class AgentCloseRequest(BaseModel):
    agent_session_id: str = Field(min_length=1)
    episode_id: EpisodeId


class AgentSeedRequest(AgentCloseRequest):
    task_id: TaskId
    tool_accesses: list[ToolAccess] = Field(default_factory=list)
    sandbox_access: dict[str, Any] | None = None

    @field_validator("tool_accesses")
    @classmethod
    def _check_unique_names(cls, accesses: list[ToolAccess]) -> list[ToolAccess]:
        if len({access.name for access in accesses}) < len(accesses):
            raise ValueError("each tool access needs a name of its own")
        return accesses


class ResponsesRequest(BaseModel):
    """Responses parameters. `input` is the whole conversation so far, and sampling fields go on to the model."""

    model_config = ConfigDict(extra="allow")

    input: str | list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True, slots=True)
class TurnResult:
    response: bytes
    stop_reason: str | None


class ServedSession:
    """Runs one session's turns sequentially. Each runs in its own task, so it survives a client disconnect."""

    def __init__(
        self,
        seed: AgentSeedRequest,
        agent: SeededAgent,
        pool: EpisodePool,
        on_release: Callable[[ServedSession], None],
    ) -> None:
        self.id = seed.agent_session_id
        self._accesses = seed.tool_accesses
        self._agent = agent
        self._limits, self._sampling = pool.limits, pool.sampling
        self._on_release = on_release
        self._last_request: dict[str, Any] | None = None
        self._turn: asyncio.Task[TurnResult] | None = None
        self._history_length = 0

    @property
    def is_busy(self) -> bool:
        return self._turn is not None and not self._turn.done()

    async def respond(self, body: dict[str, Any], max_steps: int | None) -> TurnResult:
        """Play a turn. A `body` equal to the last is a retry and gets the same result, so tools do not run twice."""
        if self._turn is None or body != self._last_request:
            if self.is_busy:
                raise HostError(409, "The session is still working on the previous turn; wait for its answer.")
            self._turn = asyncio.create_task(self._play_turn(self._build_input(body, max_steps)))
            self._last_request = body
        turn = self._turn
        await asyncio.wait([turn])
        if turn.cancelled():
            raise HostError(503, "The session was closed before the turn ended.")
        return turn.result()

    async def release(self) -> bytes:
        async with asyncio.timeout(self._limits.cleanup_timeout):
            if self._turn is not None and self._turn.cancel():
                await asyncio.wait([self._turn])
            observations = await self._agent.close()
        self._on_release(self)
        access = find_direct_access(self._accesses)
        cookies = access.cookies if access else None
        try:
            return encode_receipt(self.id, observations, cookies)
        except ValueError as error:
            log.error("the agent's observations are left out, since they are not JSON: %s", error)
            return encode_receipt(self.id, None, cookies)

    def _build_input(self, body: dict[str, Any], max_steps: int | None) -> AgentInput:
        request = parse_request(ResponsesRequest, body)
        if body.get("stream"):
            raise HostError(422, "The request is wrong: stream: a turn is answered whole.")
        try:
            history = self._sampling.apply_prompts(to_items(request.input, "user"), body)
        except ValueError as error:
            raise HostError(422, f"The request is wrong: input: {error}.") from None
        new_items = history[self._history_length :] if len(history) >= self._history_length else history
        return AgentInput(history, new_items, request.tools or [], self._sampling.apply_parameters(body), max_steps)

    async def _play_turn(self, input: AgentInput) -> TurnResult:
        try:
            output = await self._respond_with_timeout(input)
            usage: Item | None = None
            for response in output.responses:
                usage = add_usage(usage, response.get("usage"))
            last = output.responses[-1] if output.responses else {}
            fields = {key: value for key, value in last.items() if value is not None}
            if (context := get_current_usage()) and context.agent_fields:
                fields |= context.agent_fields()
            response_body = encode(build_response_object(output.items, input.tools, {**fields, "usage": usage}))
        except Exception as error:
            raise _to_host_error(error) from None
        self._history_length = len(input.history) + len(output.items)
        return TurnResult(response_body, output.stop_reason)

    async def _respond_with_timeout(self, input: AgentInput) -> AgentOutput:
        limit = self._limits.episode_timeout
        current_episode.set(context := EpisodeContext("", outage_timeout=self._limits.outage_timeout))
        time_limit = TimeLimit(limit)
        try:
            with time_limit:
                return await self._agent.respond(input)
        except TimeoutError:
            if not (time_limit.has_expired and input.progress.items) or context.has_excessive_outages(limit):
                raise
            return replace(input.progress, stop_reason="episode_timeout")


class AgentSessions:
    """One worker's agent sessions. Each counts toward `max_episodes`, and is closed after `idle_timeout`."""

    def __init__(self, runtime: Runtime) -> None:
        self.sessions: SessionStore[ServedSession] = SessionStore(runtime.pool, "gha_")
        self.open_sessions: set[ServedSession] = set()
        self._runtime = runtime
        self._limits = runtime.setup.limits
        self._idle_deadlines = Deadlines(self._limits.idle_timeout, self._expire)

    async def seed(self, body: dict[str, Any], cookie: str) -> tuple[dict[str, Any], str]:
        """Return the response body and the session's cookie."""
        request = parse_request(AgentSeedRequest, body)

        async def start(entry: SessionEntry[ServedSession]) -> ServedSession:
            return await self._start(request)

        seed = request.model_dump()
        entry, _ = await self.sessions.seed(request.agent_session_id, request.episode_id, seed, cookie, start)
        return {"agent_session_id": request.agent_session_id}, entry.cookie

    def reject_command_agent(self) -> None:
        """Raise if the agent runs a command, which would be outside the episode's sandbox on another host."""
        if isinstance(self._runtime.agent, ProxiedAgent):
            reason = (
                "the environment gives its agent a sandbox, and this server's command would run outside it; "
                "give --agent command to the environment's own host"
            )
            raise _to_host_error(EpisodeError(reason, kind="no_agent", terminal=True))

    async def respond(self, body: dict[str, Any], cookie: str, max_steps: int | None) -> TurnResult:
        entry = self.sessions.find(cookie)
        if (session := entry.session) is None or entry.is_closing:
            raise HostError(409, "This session has been closed.")
        try:
            return await session.respond(body, max_steps)
        finally:
            self._idle_deadlines.renew(session)

    async def close(self, body: dict[str, Any], cookie: str) -> bytes:
        request = parse_request(AgentCloseRequest, body)
        receipt_body = await self.sessions.close(request.agent_session_id, request.episode_id, cookie)
        return receipt_body or encode_receipt(request.agent_session_id, None, None)

    async def close_all(self) -> None:
        await asyncio.gather(*map(self._force_close, list(self.open_sessions)))
        self._idle_deadlines.close()

    async def _start(self, seed: AgentSeedRequest) -> ServedSession:
        runtime, accesses = self._runtime, seed.tool_accesses
        tools = RemoteTools(runtime.http, accesses)
        agent_session = AgentSession(
            seed.episode_id, seed.task_id, lambda: accesses, tools.call, sandbox_access=seed.sandbox_access
        )
        await runtime.pool.admission.acquire_slot()
        try:
            async with asyncio.timeout(self._limits.episode_timeout):
                state = await runtime.agent.seed_agent_session(agent_session)
        except Exception as error:
            runtime.pool.admission.release_slot()
            raise _to_host_error(error) from None
        session = ServedSession(seed, SeededAgent(runtime.agent, state), runtime.pool, self._on_released)
        self.open_sessions.add(session)
        self._idle_deadlines.start(session)
        return session

    def _on_released(self, session: ServedSession) -> None:
        self.open_sessions.remove(session)
        self._idle_deadlines.stop(session)
        self._runtime.pool.admission.release_slot()

    def _expire(self, session: ServedSession) -> None:
        self._idle_deadlines.start(session)  # a release that fails is tried again
        if not session.is_busy:
            log.warning("an agent session is closed: no request within idle_timeout (%g s)", self._limits.idle_timeout)
            run_shielded(self._force_close(session))

    async def _force_close(self, session: ServedSession) -> None:
        try:
            await self.sessions.close(session.id, None)
        except HostError as error:
            log.error("an agent session could not be released", exc_info=error.__cause__)


def encode_receipt(session_id: str, observations: Any, cookies: dict[str, str] | None) -> bytes:
    return encode({"agent_session_id": session_id, "agent_observations": observations, "resources_cookies": cookies})


def _to_host_error(error: Exception) -> HostError:
    is_unexpected = not isinstance(error, EpisodeError)
    log.warning("the agent failed: %s", describe(error), exc_info=error if is_unexpected else None)
    failure = classify_error(error, "agent")
    if is_unexpected:
        failure.failure_kind = "agent_error"
    return SessionFailedError("agent", failure)
