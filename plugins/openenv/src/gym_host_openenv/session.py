"""One socket's session: one episode at a time, from a reset to the step that has `done` set."""

import contextlib
import uuid
from typing import Any

from gym_host import EpisodeState, Failure, HostError, OpenEpisode, ToolResult
from gym_host_openenv.environments import ServedEnvironment
from gym_host_openenv.observations import (
    format_tools,
    make_agent_input,
    make_failure_error,
    make_tool_observation,
    serialize_step_result,
    serialize_successful_call,
)
from gym_host_openenv.schemas import parse_action, parse_reset
from gym_host_openenv.wire import Json, ProtocolError, dump_json, serialize_reply

_CALL_KEYS = frozenset({"type", "tool_name", "arguments", "metadata"})
_CALL_CLOSED_STATUSES = (409, 410, 429)
"""The turn or the episode has ended, or the episode has reached its call limit."""
_POSSIBLY_FATAL_STATUSES = (500, 504)


class Session:
    """`reset` and `step` return a serialized reply, or raise `ProtocolError`."""

    __slots__ = ("_environment", "_episode", "_episode_id", "_step_count", "_task_id")

    def __init__(self, environment: ServedEnvironment) -> None:
        self._environment = environment
        self._episode: OpenEpisode | None = None
        self._episode_id: str | None = None
        self._task_id: str | None = None
        self._step_count = 0

    async def reset(self, data: Any) -> str:
        reset = parse_reset(data)
        await self.close()
        self._episode_id, self._task_id, self._step_count = None, None, 0
        episode_id = reset.episode_id or str(uuid.uuid4())
        self._task_id, episode = await self._environment.open(reset, episode_id)
        self._episode, self._episode_id = episode, episode_id
        metadata = {"task_id": self._task_id, **({"sampling": episode.sampling} if episode.sampling else {})}
        return self._serialize_observation(episode.state, make_agent_input(episode.messages), metadata)

    async def step(self, action: Any) -> str:
        is_call = type(action) is dict and action.get("type") == "call_tool" and action.keys() <= _CALL_KEYS
        if not is_call or type(action.get("tool_name")) is not str:  # a well-formed call skips Pydantic validation
            is_call = parse_action(action).type == "call_tool"
        episode = self._require_episode()
        self._step_count += 1
        try:
            if is_call:
                name = action["tool_name"]
                try:
                    result = await episode.call(name, _encode_arguments(action.get("arguments")), shield=False)
                except HostError as error:
                    result = _make_error_result(error)
                if result.ends is None and not result.is_error:
                    return serialize_successful_call(name, result.output)
                return await self._finish_call(episode, make_tool_observation(name, result), result)
            if action.get("type") == "list_tools":
                state = await episode.refresh()
                return self._serialize_observation(state, {"tools": format_tools(episode.tools, "input_schema")})
            state = await episode.turn(action["message"], stop=action.get("stop", False))
            return self._serialize_observation(state, make_agent_input(state.messages))
        except HostError as error:
            if error.status != 410:
                raise ProtocolError("VALIDATION_ERROR", error.message) from None
            self._episode = None
            raise make_failure_error(Failure(failure_reason=error.message, terminal=False)) from None

    def serialize_state(self) -> str:
        return serialize_reply(
            "state", {"episode_id": self._episode_id, "step_count": self._step_count, "task_id": self._task_id}
        )

    @property
    def tools(self) -> list[Json]:
        return self._require_episode().tools

    async def call(self, name: str, arguments: Any) -> ToolResult:
        """Call a tool without advancing the episode. If the call ends the turn or episode, the next step reports it."""
        try:
            return await self._require_episode().call(name, _encode_arguments(arguments))
        except HostError as error:
            return _make_error_result(error)

    async def close(self) -> None:
        """End the episode without a grade, and wait for its cleanups."""
        episode, self._episode = self._episode, None
        if episode is not None:
            with contextlib.suppress(HostError):  # the episode has already expired
                await episode.close()

    def _require_episode(self) -> OpenEpisode:
        if self._episode is None:
            reason = "The episode is over" if self._episode_id else "There is no episode on this socket"
            raise ProtocolError("EXECUTION_ERROR", f"{reason}; send a reset first.")
        return self._episode

    async def _finish_call(self, episode: OpenEpisode, observation: Json, result: ToolResult) -> str:
        if result.ends is not None or result.status in _CALL_CLOSED_STATUSES:
            state = await episode.turn()
            new_input = make_agent_input(state.messages) if state.status == "waiting" else {}
            # In the metadata too, since `MCPToolClient` drops a call's other fields.
            return self._serialize_observation(state, observation | new_input, new_input)
        return self._serialize_observation(
            await episode.refresh() if result.status in _POSSIBLY_FATAL_STATUSES else episode.state, observation
        )

    def _serialize_observation(self, state: EpisodeState, observation: Json, metadata: Json | None = None) -> str:
        """Serialize a reply. The result is reported only once, so a client that sums rewards counts it once."""
        if state.status != "waiting":
            self._episode = None
        if state.failure is not None:
            raise make_failure_error(state.failure)
        return serialize_step_result(observation, metadata, state.result)


def _encode_arguments(arguments: Any) -> str | bytes | None:
    """Encode `arguments` as JSON. A string is already JSON, as a model wrote it."""
    return arguments if arguments is None or type(arguments) is str else dump_json(arguments)


def _make_error_result(error: HostError) -> ToolResult:
    result = ToolResult(error.message, is_error=True)
    result.status = error.status
    return result
