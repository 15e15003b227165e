"""One episode's steps: sends each action, renders its result for the agent, and records its reward."""

import asyncio
import math
import sys
from typing import Literal

from gym_host import ConfigurationError, EpisodeError, Grade, ToolResult
from gym_host_openenv.remote.client import CapacityError, Json, ServerClient
from gym_host_openenv.remote.faults import OutageDetector
from gym_host_openenv.remote.observations import (
    ContentPart,
    ObservationRenderer,
    get_field,
    merge_fields,
    render_tool_output,
)
from gym_host_openenv.remote.session import RequestRejectedError, Session
from gym_host_openenv.remote.settings import RemoteSettings

Ending = Literal["done", "step_limit", "session_ended", "agent_stopped"]

_FAILURE_KINDS = {"timeout": "openenv_timeout", "transport_error": "openenv_error"}
_TOOL_CALL_FIELDS = ("tool_name", "result", "error", "metadata")
_END_MESSAGES = {"done": "The episode is over.", "step_limit": "The episode has reached its limit of steps."}


class StepRunner:
    def __init__(
        self,
        client: ServerClient,
        session: Session,
        renderer: ObservationRenderer,
        settings: RemoteSettings,
        *,
        is_gym_host: bool,
    ) -> None:
        self.ending: Ending | None = None
        self._client = client
        self._session = session
        self._renderer = renderer
        self._settings = settings
        self._failure_kinds = {} if is_gym_host else _FAILURE_KINDS
        # A gym-host grades an episode that the agent stops, so stopping avoids none of its costs.
        self._allows_negative_rewards = is_gym_host or settings.unfinished_reward is not None
        self._outage_detector = None if is_gym_host else OutageDetector()  # a gym-host reports its own outages
        self._rewards: list[float | None] = []
        self._error_count = 0
        self._is_masked = False
        self._step_task: asyncio.Task[ToolResult] | None = None

    async def step(self, action: Json, *, past_limit: bool = False) -> ToolResult:
        """Run one step. It completes even if the caller is cancelled, so that no reply or reward is lost."""
        await self.wait_for_step()
        if self.ending is not None and not (past_limit and self.ending == "step_limit"):
            return ToolResult(_END_MESSAGES["done"], is_error=True, ends="episode")
        self._step_task = asyncio.create_task(self._run_step(action))
        return await asyncio.shield(self._step_task)

    async def wait_for_step(self) -> None:
        """Wait for the last step, and re-raise its exception."""
        if self._step_task is not None:
            await asyncio.shield(self._step_task)

    async def cancel_step(self) -> None:
        if self._step_task is not None:
            self._step_task.cancel()
            await asyncio.gather(self._step_task, return_exceptions=True)

    def compute_grade(self) -> Grade:
        settings, ending = self._settings, self.ending or "agent_stopped"
        rewards = [reward for reward in self._rewards if reward is not None]
        if ending != "done" and settings.unfinished_reward is not None:
            reward = settings.unfinished_reward
        elif not rewards:  # not masked: many servers give a reward only for a win
            reward = settings.lowest_reward
        else:
            reward = math.fsum(rewards) if settings.reward == "sum" else rewards[-1]
        fields = {
            "ending": ending,
            "steps": len(self._rewards),
            "errors": self._error_count,
            "step_rewards": self._rewards,
        }
        return Grade(reward=reward, mask_sample=self._is_masked, **fields)

    async def _run_step(self, action: Json) -> ToolResult:
        if self._outage_detector is not None:
            self._outage_detector.add_action(action)
        try:
            result = await self._session.request("step", action)
            parts, is_error = self._render_result(result)
            self._record_reward(merge_fields(result))
        except RequestRejectedError as rejection:
            self._raise_for_outage(str(rejection))
            parts, is_error = [f"The action failed: {rejection}"], True
            self._rewards.append(None)
            if rejection.is_final:
                self.ending = "session_ended"
        except CapacityError as error:
            raise EpisodeError(f"{self._client.label} is full: {error}", kind="unavailable") from None
        self._error_count += is_error
        if self.ending is None and len(self._rewards) >= self._settings.max_steps:
            self.ending = "step_limit"
        parts = parts or [_END_MESSAGES.get(self.ending or "", "(no output)")]
        texts = [part for part in parts if isinstance(part, str)]
        output = "\n\n".join(texts) if len(texts) == len(parts) else parts
        return ToolResult(output, is_error, ends="episode" if self.ending else None)

    def _raise_for_outage(self, message: str) -> None:
        if self._outage_detector is not None and self._outage_detector.is_outage(message):
            reason = f"{self._client.label} had a connection error in a step: {message}"
            raise EpisodeError(reason, kind="openenv_error")

    def _render_result(self, result: Json) -> tuple[list[ContentPart], bool]:
        format_for_error, observation = self._client.format_for_error, result["observation"]
        match observation:
            case {"error": {"error_type": str(kind)} as error} if kind in self._failure_kinds:
                reason = f"a tool of {self._client.label} met a {kind}: {format_for_error(error.get('message'))}"
                raise EpisodeError(reason, kind=self._failure_kinds[kind])
            case {"tool_name": _, "error": {"message": str(message)}}:
                self._raise_for_outage(format_for_error(message))
                parts, is_error = render_tool_output(message), True
            case {"tool_name": _, "result": output} if not observation.get("error"):
                parts = render_tool_output(output)
                is_error = any(get_field(output, key) is True for key in ("is_error", "isError"))
            case _:
                return self._renderer.render_fields(self._renderer.select_fields(result)), False
        other_fields = {name: value for name, value in observation.items() if name not in _TOOL_CALL_FIELDS}
        visible_fields = self._renderer.select_fields({**result, "metadata": None, "observation": other_fields})
        return parts + self._renderer.render_fields(visible_fields), is_error

    def _record_reward(self, fields: Json) -> None:
        reward = fields["reward"]
        if reward is not None and not (isinstance(reward, int | float) and abs(reward) <= sys.float_info.max):
            reward_text = self._client.format_for_error(repr(reward))
            reason = f"{self._client.label} gave a reward that is not a number: {reward_text}"
            raise EpisodeError(reason, kind="openenv_error")
        if reward is not None and reward < 0 and not self._allows_negative_rewards:
            raise ConfigurationError(
                f"{self._client.label} gave a negative reward ({reward:g}), so an agent could raise its score by "
                "stopping early: add --set unfinished_reward=N, where N is at most the reward of the worst episode."
            )
        self._rewards.append(None if reward is None else float(reward))
        if fields["done"]:
            self.ending = "done"
            self._is_masked = get_field(fields, "metadata.mask_sample") is True
