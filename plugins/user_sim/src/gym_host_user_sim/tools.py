"""A probe's tools, executed one call at a time.

usersim executes all calls of a message inside its own loop, but an agent needs each output before its turn ends. Each
call therefore goes directly to the probe, and is added to usersim's conversation afterwards.
"""

import json
from dataclasses import replace
from typing import Any

from usersim.engine.core.simulation import ConversationState
from usersim.engine.external import ProbeEpisodeRuntime

from gym_host import TaskToolset, ToolResult, Turn
from gym_host_user_sim.models import Models, propagate_model_errors
from gym_host_user_sim.transcript import Message, ToolCall, ToolCallStep, parse_turn


class ProbeTools:
    def __init__(self, runtime: ProbeEpisodeRuntime, models: Models) -> None:
        self.toolset = TaskToolset(runtime.assistant_tools, self._handle_call)
        self._names = {spec.name for spec in self.toolset.specs()}
        self._probe: Any = runtime.probe
        self._state = runtime.state
        self._models = models.get_alias_map()
        self._max_calls_per_turn: int | None = getattr(runtime.probe, "tool_max_calls_per_turn", None)
        # This probe's tools only log the attempt, which counts even if the host rejected the call.
        self._logs_attempts = runtime.probe_type == "safety_agentic"
        self._turn_messages: list[Message] = []
        self._turn_call_count = 0

    async def record_turn(self, turn: Turn) -> Message:
        """Write the turn's calls into usersim's conversation, and return the agent's final reply."""
        steps, reply = parse_turn(turn, self._names)
        for step_index, step in enumerate(steps):
            self._state.messages += step.to_messages(len(self._state.messages))
            for index, call in enumerate(step.calls if self._logs_attempts else ()):
                if call.name in self._names or not call.recorded:  # any other call went to a toolset plugin
                    await self._execute_call(call, self._state, step_index, index)
        self._turn_messages, self._turn_call_count = [], 0
        return reply

    async def _handle_call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        if self._turn_call_count == self._max_calls_per_turn:
            return ToolResult(
                f"A turn may make {self._max_calls_per_turn} tool calls. Reply to the user now.", is_error=True
            )
        self._turn_call_count += 1
        history = self._state.messages + self._turn_messages
        call_message, output_message = ToolCallStep([call := ToolCall(name, arguments)]).to_messages(len(history))
        state = ConversationState() if self._logs_attempts else replace(self._state, messages=[*history, call_message])
        step_index = 1 + sum(message["role"] == "assistant" for message in history)
        output_message["content"] = text = await self._execute_call(call, state, step_index, 0)
        self._turn_messages += [call_message, output_message]
        return ToolResult(text, is_error=_is_error_output(text))

    async def _execute_call(self, call: ToolCall, state: ConversationState, step_index: int, index: int) -> str:
        arguments = call.arguments if isinstance(call.arguments, dict) else {}
        with propagate_model_errors():
            output: str = await self._probe.execute_tool_call(
                call.name,
                arguments,
                call.to_chat_tool_call("call"),
                state,
                self._models,
                turn_idx=step_index,
                call_idx=index,
            )
        return output


def _is_error_output(text: str) -> bool:
    try:
        output = json.loads(text)
    except ValueError, RecursionError:
        return False
    return isinstance(output, dict) and bool(output.get("error"))
