"""Connects an episode's agent, which runs its own tool loop, to a solver, which expects one model call at a time.

A step is the output of one model call. When the agent calls a tool, the solver's pending call is answered with that
step. Inspect runs the step's tool calls and calls the model again, and that call's new messages hold their results.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4

from inspect_ai.model import ChatMessageAssistant, ChatMessageTool
from inspect_ai.tool import ToolCall

from gym_host import Agent, ServedTools, TaskToolset, ToolResult, Turn
from gym_host_inspect.errors import UnsupportedTaskError
from gym_host_inspect.messages import (
    Item,
    to_function_tool,
    to_items,
    to_model_output,
    to_sampling,
    to_tool_call,
    to_tool_result,
)
from gym_host_inspect.models import ModelCall
from gym_host_inspect.session import SampleSession

_NOT_RUN_MESSAGE = "The call was not run."


@dataclass(slots=True)
class _Step:
    items: list[Item] = field(default_factory=list)
    has_outputs: bool = False

    @property
    def call_items(self) -> list[Item]:
        return [item for item in self.items if item.get("type") == "function_call"]


class AgentBridge:
    def __init__(self, session: SampleSession, first_call: ModelCall, later_tools: Iterable[Item]) -> None:
        """`later_tools` are served with the tools of `first_call`, but hidden until the solver offers them."""
        self._definitions = {tool["name"]: tool for tool in (*later_tools, *map(to_function_tool, first_call.tools))}
        self.toolset = TaskToolset(list(self._definitions.values()), self._handle_call, validate=False)
        self.has_unrecorded_calls = False
        """Whether Inspect ran a call of a step that the host then refused, because it exceeded a limit."""
        self._original_names = dict(zip((spec.name for spec in self.toolset.specs()), self._definitions, strict=True))
        self._session = session
        self._agent: Agent
        self._turn_call = first_call
        """The solver's call that opened the current turn."""
        self._is_turn_open = False
        """Whether the solver accepts more output without a new turn."""
        self._has_direct_calls = False
        """Whether the agent has called a tool in this turn without first reporting the step, as over MCP."""
        self._history_index = 0
        """The index in the agent's history of the first item that the solver has not received."""
        self._running_message: ChatMessageAssistant | None = None
        self._results: list[ChatMessageTool | None] = []
        self._expected_calls: dict[int, ToolCall] = {}
        """The calls of the last step, by index, that the agent has not yet made through the host."""

    async def play_turn(self, agent: Agent, served: ServedTools, call: ModelCall, timeout: float | None) -> Turn:
        """Send the new messages of `call` to the agent, and pass its output to the solver."""
        self._show_tools(served, call)
        self._agent, self._turn_call = agent, call
        self._is_turn_open, self._has_direct_calls = True, False
        items = to_items(self._session.new_messages)
        self._history_index = len(agent.history) + len(items)
        turn = await agent.respond(items, timeout=timeout, sampling=to_sampling(call.config))
        await self._finish_step()
        steps = self._parse_new_steps()
        # A call without an output was not run, as in a truncated reply. Its text is the turn's answer.
        final_items = steps.pop().items if steps and not steps[-1].has_outputs else []
        # Any other call went to a tool of the agent's own, such as a coding agent's shell.
        known_names = self._original_names.keys() | {item["name"] for item in turn.unknown_tool_calls}
        await self._submit_rejected_steps(
            step for step in steps if all(item["name"] in known_names for item in step.call_items)
        )
        if self._is_turn_open:
            self._session.reply(to_model_output(final_items, [], turn.stop_reason))
        return turn

    def _show_tools(self, served: ServedTools, call: ModelCall) -> None:
        for tool in call.tools:
            if self._definitions.get(tool.name) != to_function_tool(tool):
                raise UnsupportedTaskError(f"adds or changes the tool {tool.name!r} after the episode has started")
        offered_names = {tool.name for tool in call.tools}
        served.hide([name for name, original in self._original_names.items() if original not in offered_names])

    async def _handle_call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        try:
            index = _find_call(self._expected_calls.items(), name, arguments)
            if index is None:
                index = await self._start_step(name, arguments)
            if index is not None:
                del self._expected_calls[index]
                await self._wait_for_results()
        except asyncio.CancelledError:  # the host's tool_timeout has expired
            for event in self._session.get_tool_events():
                if event.pending:
                    event._cancel()
            raise
        if index is None:
            result = ToolResult(_NOT_RUN_MESSAGE, is_error=True)
        else:  # a solver that only reads the calls, with tool_calls="none", gives no result
            result = to_tool_result(message) if (message := self._results[index]) else ToolResult("")
        if not (self._is_turn_open or self._expected_calls):
            result.ends = "turn" if await self._session.wait_for_call() else "episode"
        return result

    async def _start_step(self, name: str, arguments: dict[str, Any]) -> int | None:
        """Submit the step that has this call, and return the call's index, or `None` if the turn is closed."""
        await self._finish_step()
        *earlier_steps, step = self._parse_new_steps() or [_Step()]
        calls = self._parse_calls(step)
        if (index := _find_call(enumerate(calls), name, arguments)) is None:
            self._has_direct_calls = True
            step, calls, index = _Step(), [ToolCall(f"call_{uuid4().hex}", name, arguments)], 0
        else:
            self._history_index = len(self._agent.history)
            await self._submit_rejected_steps(earlier_steps)
        if not self._is_turn_open:
            return None
        calls[:index] = map(self._reject_call, calls[:index])
        self._expected_calls = {index: call for index, call in enumerate(calls) if self._is_runnable(call)}
        self._submit_step(step, calls)
        return index

    async def _submit_rejected_steps(self, steps: Iterable[_Step]) -> None:
        """Submit steps whose calls the host has answered with errors, so that the scorers and limits see them."""
        for step in steps:
            if self._is_turn_open and not self._has_direct_calls:
                self._submit_step(step, [self._reject_call(call) for call in self._parse_calls(step)])
                await self._wait_for_results()

    def _submit_step(self, step: _Step, calls: list[ToolCall]) -> None:
        output = to_model_output(step.items, calls)
        self._running_message = output.message
        self._session.reply(output)

    async def _finish_step(self) -> None:
        await self._wait_for_results()
        self.has_unrecorded_calls |= bool(self._expected_calls)
        self._expected_calls = {}

    async def _wait_for_results(self) -> None:
        """Wait until the solver has processed the last step. Close the turn if it added more than the results."""
        if (message := self._running_message) is None:
            return
        next_call = await self._session.wait_for_call()
        self._running_message, calls = None, message.tool_calls or []
        if next_call is None:
            results = {
                event.id: ChatMessageTool(content=_get_content(event.result), error=event.error)
                for event in self._session.get_tool_events()
            }
            self._results, self._is_turn_open = [results.get(call.id) for call in calls], False
            return
        new_messages = self._session.new_messages
        self._results = [result for result in new_messages[: len(calls)] if result.role == "tool"]
        if len(self._results) < len(calls):
            raise UnsupportedTaskError("continues a conversation without the results of its tool calls")
        del new_messages[: len(calls)]
        self._is_turn_open = (
            not new_messages and next_call.tools == self._turn_call.tools and next_call.config == self._turn_call.config
        )

    def _parse_new_steps(self) -> list[_Step]:
        steps: list[_Step] = []
        for item in self._agent.history[self._history_index :]:
            if item.get("type") == "function_call_output":
                if steps:
                    steps[-1].has_outputs = True
            elif item.get("role", "assistant") == "assistant":
                if not steps or steps[-1].has_outputs:
                    steps.append(_Step())
                steps[-1].items.append(item)
        return steps

    def _parse_calls(self, step: _Step) -> list[ToolCall]:
        return [
            to_tool_call({**item, "name": self._original_names.get(item["name"], item["name"])})
            for item in step.call_items
        ]

    def _is_runnable(self, call: ToolCall) -> bool:
        return call.function in self._definitions and call.parse_error is None

    def _reject_call(self, call: ToolCall) -> ToolCall:
        """Return `call` in a form that Inspect does not run. Some scorers read the arguments, so they are removed."""
        return replace(call, arguments={}, parse_error=_NOT_RUN_MESSAGE) if self._is_runnable(call) else call


def _find_call(calls: Iterable[tuple[int, ToolCall]], name: str, arguments: dict[str, Any]) -> int | None:
    matches = (
        index for index, call in calls if (call.function, call.arguments, call.parse_error) == (name, arguments, None)
    )
    return next(matches, None)


def _get_content(result: Any) -> Any:
    return result if isinstance(result, str | list) else [result] if hasattr(result, "type") else str(result)
