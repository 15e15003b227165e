"""One episode of usersim's own loop, as a `SimulatedUser`."""

import asyncio
import json
from typing import Any, Self

from usersim.engine.core.probes import BankLoadError
from usersim.engine.external import ActivationRequest, ActivationResult, HostRoleModel, ProbeEpisodeRuntime

from gym_host import EpisodeError, Turn
from gym_host_user_sim.models import Models, propagate_model_errors
from gym_host_user_sim.settings import Settings
from gym_host_user_sim.tasks import UserSimTask
from gym_host_user_sim.tools import ProbeTools
from gym_host_user_sim.transcript import Message


class Simulation:
    """usersim suspends at every model call. The agent handles the assistant's calls, and this class all others."""

    def __init__(self, runtime: ProbeEpisodeRuntime, models: Models) -> None:
        self.tools = ProbeTools(runtime, models)
        self.max_turns = runtime.config.max_turns
        self.max_steps = self.max_turns if runtime.probe_type == "safety_agentic" else None
        self._runtime = runtime
        self._models = models.get_alias_map()
        self._pending_request: ActivationRequest | None = None
        self._last_turn: Turn | None = None

    @classmethod
    async def create(cls, task: UserSimTask, settings: Settings, models: Models) -> Self:
        models_by_alias: dict[str, Any] = models.get_alias_map()
        if settings.assistant_model:
            models_by_alias["assistant_model"] = HostRoleModel(settings.assistant_model)
        elif task.probe_type == "identity_disclosure":
            raise _make_invalid_task_error(task, "it must know the agent's model; give --set assistant_model=NAME")
        try:
            # A probe reads its bank from disk when it is first built.
            runtime = await asyncio.to_thread(
                lambda: ProbeEpisodeRuntime.from_resolved_row(task.build_row(settings), models=models_by_alias)
            )
        except KeyError as error:
            raise _make_invalid_task_error(task, f"it needs the field {error}") from None
        except (ValueError, BankLoadError) as error:
            raise _make_invalid_task_error(task, str(error)) from None
        if first_message := task.get_first_message():
            _set_first_user_message(runtime.probe, first_message)
        return cls(runtime, models)

    async def start(self) -> list[Message]:
        """Run until the agent's first turn, and return its input."""
        with propagate_model_errors():
            opening = await self._advance(None)
        if opening is None:
            await self._finalize_row()
            raise EpisodeError("usersim ended the episode before its first message", kind="simulation_failed")
        return opening

    async def reply(self, turn: Turn) -> list[Message] | None:
        self._last_turn = turn
        return await self._advance(await self.tools.record_turn(turn))

    async def finish(self, last_turn: Turn) -> dict[str, Any] | None:
        """Return usersim's episode row, or `None` if the agent stopped while the user waited for an answer.

        `converse` may end without passing the agent's last turn to `reply`, so it is passed here.
        """
        if last_turn is not self._last_turn:
            agent_reply = await self.tools.record_turn(last_turn)
            if last_turn.stopped and not agent_reply["content"].strip():
                return None
            await self._advance(agent_reply)
        return await self._finalize_row() if self._pending_request is None else None

    async def close(self) -> None:
        await self._runtime.close()

    async def _advance(self, agent_reply: Message | None) -> list[Message] | None:
        """Advance to the agent's next turn and return its new input, or `None` at the end of the episode."""
        pending_request, self._pending_request = self._pending_request, None
        event = await self._runtime.advance(
            ActivationResult(pending_request.activation_id, agent_reply) if pending_request and agent_reply else None
        )
        while isinstance(event, ActivationRequest):
            if event.role == "assistant":
                self._pending_request = event
                reply_indexes = [
                    index for index, message in enumerate(event.messages) if message["role"] == "assistant"
                ]
                return list(event.messages[max(reply_indexes, default=-1) + 1 :])
            model = self._models[event.model_alias]
            # The judge's checks in this loop decide what the user says next, so they are part of the simulation.
            answer = await model.generate_reply(
                event.messages, {**event.parameters, "tools": event.tools}, simulated=True
            )
            if calls := answer.get("tool_calls"):  # usersim raises on an unknown tool or a repeated call id
                valid_calls = {call["id"]: call for call in calls if call["function"]["name"] in event.tool_names}
                answer["tool_calls"] = list(valid_calls.values())
            event = await self._runtime.advance(ActivationResult(event.activation_id, answer))
        return None

    async def _finalize_row(self) -> dict[str, Any]:
        row = await self._runtime.finalize()
        if not row["conversation_status"]:
            detail = json.loads(row["simulation_outcome"])["failure_detail"]
            raise EpisodeError(f"usersim could not simulate the user: {detail}", kind="simulation_failed")
        ratings = self._runtime.state.metadata.get("assistant_judge_ratings", ())
        if any(rating.get("judge_parse_error") for rating in ratings):
            raise EpisodeError("judge_model: its answers have no <rating> that usersim can read", kind="model_error")
        return row


def _set_first_user_message(probe: Any, text: str) -> None:
    original_method = probe.get_verbatim_first_user_turn

    async def get_first_user_turn(state: Any) -> str:
        await original_method(state)  # some probes record their question here, for their scorer
        return text

    probe.get_verbatim_first_user_turn = get_first_user_turn


def _make_invalid_task_error(task: UserSimTask, reason: str) -> EpisodeError:
    return EpisodeError(f"{task.probe_type} cannot run this task: {reason}", kind="invalid_task", terminal=True)
