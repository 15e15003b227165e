"""The remote agent: an agent server, gym-host's or NeMo Gym's, plays each turn through an agent session."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any
from urllib.parse import unquote

from gym_host.agents.base import AgentInput, AgentOutput, AgentSession, BaseAgent, get_tool_runner
from gym_host.agents.options import AgentOptions
from gym_host.agents.remote_tools import IMAGES_HEADER, find_direct_access
from gym_host.episodes.tasks import EpisodeId
from gym_host.errors import ConfigurationError, EpisodeError
from gym_host.models.chat import to_items
from gym_host.models.errors import get_relayed_kind
from gym_host.models.items import Item, get_incomplete_reason, new_id
from gym_host.tools.served import DirectHTTPToolAccess, ToolAccess
from gym_host_nemo_gym.peers import (
    AGENT_CLOSE_PATH,
    AGENT_SEED_PATH,
    MAX_STEPS_HEADER,
    SANDBOXED_HEADER,
    STOP_REASON_HEADER,
    Peer,
    to_wire_episode_id,
)

_SESSION_TIMEOUT = 600


@dataclass(slots=True)
class RemoteState:
    session: AgentSession
    episode_id: EpisodeId
    id: str | None = None
    """Set before the seed is sent, so that a session whose reply was lost is closed too."""
    cookies: dict[str, str] = field(default_factory=dict)


class RemoteAgent(BaseAgent[RemoteState]):
    """Seeds a session at `--agent-url` with the episode's tool accesses, and sends the whole history for each turn."""

    name = "remote"

    def __init__(self, options: AgentOptions) -> None:
        super().__init__(options)
        if options.agent_url is None:
            raise ConfigurationError("--agent remote has no server to drive: give --agent-url URL.")
        self._server = Peer("agent", options.agent_url)

    def lifespan(self) -> AbstractAsyncContextManager[Any]:
        return self._server

    async def seed_agent_session_state(self, session: AgentSession) -> RemoteState:
        return RemoteState(session, to_wire_episode_id(session.episode_id))

    async def close_agent_session_state(self, state: RemoteState) -> Any:
        if state.id is None:
            return None
        body = {"agent_session_id": state.id, "episode_id": state.episode_id}
        receipt, _ = await self._server.post(
            AGENT_CLOSE_PATH, body, state.cookies, timeout=_SESSION_TIMEOUT, retry_on_status=True
        )
        if receipt.get("agent_session_id") != state.id:
            raise self._server.build_error(AGENT_CLOSE_PATH, "with another agent_session_id")
        access, cookies = find_direct_access(state.session.tool_accesses), receipt.get("resources_cookies")
        if access is not None and isinstance(cookies, dict):
            access.cookies = {name: str(value) for name, value in cookies.items()}
        return receipt.get("agent_observations")

    async def respond(self, state: RemoteState, input: AgentInput) -> AgentOutput:
        if state.id is None:
            await self._seed(state)
        attempt = state.episode_id.attempt
        path = f"/ng-rollout/{state.episode_id.rollout_id}{f'-a{attempt}' if attempt else ''}/v1/responses"
        try:
            response, reply = await self._server.post(
                path,
                {**input.sampling, "input": input.history, "tools": input.tools},
                state.cookies,
                timeout=None,
                headers=None if input.max_steps is None else {MAX_STEPS_HEADER: str(input.max_steps)},
                retry_on_disconnect=False,  # a server that played the turn again would call its tools twice
            )
        except EpisodeError as error:
            # NeMo Gym's agents report a model error only as text.
            if error.kind == "agent_error" and (kind := get_relayed_kind(error.reason, input.sampling)):
                raise EpisodeError(error.reason, kind=kind, terminal=True) from None
            raise
        state.cookies.update(reply.cookies)
        try:
            if not isinstance(response.get("output"), list):
                raise ValueError("it has no list of output items")
            items = to_items(response["output"], "assistant")
        except ValueError as error:
            raise self._server.build_error(path, f"with an unusable response: {error}") from None
        stop_reason = unquote(reply.headers.get(STOP_REASON_HEADER, "")) or get_incomplete_reason(response)
        runner = get_tool_runner(state.session)
        if runner is not None and not runner.ended and items and _is_tool_output(items[-1]):
            stop_reason = stop_reason or "max_steps"  # nothing else ends a turn before the model has read a result
        earlier_steps = sum(not is_output for is_output, _ in groupby(items, _is_tool_output)) - 1
        return AgentOutput(items, [*({} for _ in range(earlier_steps)), response], stop_reason)

    async def _seed(self, state: RemoteState) -> None:
        session = state.session
        accesses = session.tool_accesses
        if get_tool_runner(session) is not None and not accesses:
            reason = "the remote agent cannot reach the tools, since this host has no socket"
            raise EpisodeError(reason, kind="no_tool_access", terminal=True)
        state.id = new_id("agent_session")
        body = {
            "agent_session_id": state.id,
            "episode_id": state.episode_id,
            "task_id": session.task_id,
            "tool_accesses": [_disable_images(access) for access in accesses],
            "sandbox_access": session.sandbox_access,
        }
        headers = None if session.sandbox is None else {SANDBOXED_HEADER: "true"}
        fields, reply = await self._server.post(AGENT_SEED_PATH, body, {}, timeout=_SESSION_TIMEOUT, headers=headers)
        state.cookies = reply.cookies
        if fields.get("agent_session_id") != state.id:
            raise self._server.build_error(AGENT_SEED_PATH, "with another agent_session_id")


def _disable_images(access: ToolAccess) -> ToolAccess:
    """NeMo Gym's agents would pass an image to the model as base64 text. An agent that supports images opts in."""
    if not isinstance(access, DirectHTTPToolAccess):
        return access
    return access.model_copy(update={"headers": {**access.headers, IMAGES_HEADER: "false"}})


def _is_tool_output(item: Item) -> bool:
    return item.get("type") == "function_call_output"
