"""A running sample, which suspends at each call of the agent's model."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import replace
from typing import Never

from inspect_ai.dataset import Sample
from inspect_ai.event import ToolEvent
from inspect_ai.log import EvalSample
from inspect_ai.log._samples import ActiveSample, sample_active
from inspect_ai.model import ChatMessage, ChatMessageAssistant, ModelOutput, ModelUsage
from inspect_ai.util import LimitExceededError
from inspect_ai.util._limit import token_limit_tree, under_cost_limit

from gym_host import EpisodeError
from gym_host_inspect.errors import NetworkBlockedError, UnsupportedTaskError, to_refusal
from gym_host_inspect.loading import LoadedTask
from gym_host_inspect.messages import get_fingerprint
from gym_host_inspect.models import GRADER_ROLE, ModelCall, estimate_token_count, model_handler
from gym_host_inspect.network import set_network_access
from gym_host_inspect.runner import is_scoring, run_sample

type RoleHandler = Callable[[ModelCall, bool], Awaitable[ModelOutput]]
"""Answers a role's call. The second argument is whether the solver made the call, as opposed to a scorer."""


class SampleSession:
    """Runs the sample in a child task of the episode. Call `close()` to end it."""

    def __init__(self, loaded: LoadedTask, sample: Sample, role_handler: RoleHandler) -> None:
        self.new_messages: list[ChatMessage] = []
        """The messages that the solver added between the agent's last output and the pending call."""
        self._settings = loaded.settings
        self._role_handler = role_handler
        self._pending_call: ModelCall | None = None
        self._reply: asyncio.Future[ModelOutput] | None = None
        self._replies: list[ChatMessageAssistant] = []
        self._fingerprints: list[Hashable] = []
        self._active_sample: ActiveSample | None = None
        self._is_solver_done = False
        self._error: BaseException | None = None
        self._changed = asyncio.Event()
        self._task = asyncio.create_task(self._run(loaded, sample))

    async def wait_for_call(self) -> ModelCall | None:
        """Return the solver's next call of the agent, or `None` once the solver has ended."""
        while self._error is None and self._pending_call is None and not self._is_solver_done:
            self._changed.clear()
            await self._changed.wait()
        self._raise_error()
        return self._pending_call

    def reply(self, output: ModelOutput) -> None:
        """Answer the pending call."""
        if self._reply is not None and not self._reply.done():
            self._fingerprints.append(get_fingerprint(output.message))
            self._replies.append(output.message)
            self._reply.set_result(output)
        self._pending_call = None

    def stop_solver(self) -> None:
        """End the solver as one of Inspect's limits does, so that the sample is scored as it stands."""
        if self._active_sample is not None and not self._is_solver_done:
            self._active_sample.limit_exceeded(
                LimitExceededError("custom", value=1, limit=1, message="The agent stopped.")
            )

    def get_tool_events(self) -> list[ToolEvent]:
        """Return the events of the tool calls in the last reply."""
        if self._active_sample is None or not self._replies:
            return []
        events, reply_id = self._active_sample.transcript.events, self._replies[-1].id
        return [event for event in events if isinstance(event, ToolEvent) and event.call_message_id == reply_id]

    async def wait_for_result(self) -> EvalSample:
        """Return the scored sample, or raise its error."""
        await asyncio.wait([self._task])
        self._raise_error()
        result = self._task.result()
        assert result is not None
        return result

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _run(self, loaded: LoadedTask, sample: Sample) -> EvalSample | None:
        model_handler.set(self._generate)
        try:
            with set_network_access(self._settings.allow_network):
                return await run_sample(loaded.task, sample, self._mark_solver_done)
        except (Exception, NetworkBlockedError, SystemExit, BaseExceptionGroup) as error:
            self._error = self._error or error
            return None
        finally:
            self._mark_solver_done()

    def _mark_solver_done(self) -> None:
        self._is_solver_done = True
        self._pending_call = None
        self._changed.set()

    def _raise_error(self) -> None:
        if self._error is not None:
            agent_text = "\n".join(f"{message.text}\n{message.tool_calls}" for message in self._replies)
            raise to_refusal(self._settings.task, self._error, agent_text) or self._error

    async def _generate(self, call: ModelCall) -> ModelOutput:
        is_solving = not (is_scoring.get() or self._is_solver_done)
        try:
            if is_solving:
                self._check_limits()
            if call.roles or not is_solving:
                with set_network_access(True):
                    output = await self._role_handler(replace(call, roles=call.roles or (GRADER_ROLE,)), is_solving)
            else:
                output = await self._call_agent(call)
        except Exception as error:
            await self._abort(error)
        if self._settings.estimate_tokens:
            output.usage = _estimate_usage(call, output)
        return output

    async def _abort(self, error: Exception) -> Never:
        """Cancel the sample. If `error` were raised, the task's code could catch it and give a score."""
        self._error = self._error or error
        self._changed.set()
        self._task.cancel()
        while True:
            await asyncio.Event().wait()

    async def _call_agent(self, call: ModelCall) -> ModelOutput:
        if self._reply is not None:
            raise UnsupportedTaskError("calls its model several times at once, and an episode is one conversation")
        _check_call_options(call)
        known_count = len(self._fingerprints)
        fingerprints = [get_fingerprint(message) for message in call.messages]
        if fingerprints[:known_count] != self._fingerprints:
            # tau2 catches a tool's exception and discards the turn. The agent may provoke that, so it is no refusal.
            if event := next((event for event in self.get_tool_events() if event.failed), None):
                reason = f"the tool {event.function} raised an error, and the solver discarded the agent's turn"
                raise EpisodeError(reason, kind="environment_error", terminal=True)
            raise UnsupportedTaskError(
                "rewrites its model's history or starts another conversation, and an episode's history can only grow"
            )
        self._fingerprints, self.new_messages = fingerprints, call.messages[known_count:]
        self._active_sample = sample_active()
        self._pending_call, self._reply = call, asyncio.get_running_loop().create_future()
        self._changed.set()
        try:
            return await self._reply
        finally:
            self._pending_call = self._reply = None

    def _check_limits(self) -> None:
        """An environment does not get its agent's token usage, and an external agent may not report any."""
        if under_cost_limit():
            raise UnsupportedTaskError("has a cost limit, and an episode does not know its agent's cost")
        node = None if self._settings.estimate_tokens else token_limit_tree.get()
        while node is not None:
            if node.limit is not None:
                raise UnsupportedTaskError(
                    "has a token limit, and an episode does not know its agent's token usage; "
                    "give --set estimate_tokens=true to apply the limit to an estimate"
                )
            node = node.parent


def _check_call_options(call: ModelCall) -> None:
    if call.tools and call.tool_choice not in ("auto", "none"):
        raise UnsupportedTaskError("forces a tool call with tool_choice, and an episode's agent chooses for itself")
    if (call.config.num_choices or 1) > 1 or call.config.logprobs or call.config.prompt_logprobs:
        raise UnsupportedTaskError("needs several choices or log-probabilities, which an episode's agent does not give")


def _estimate_usage(call: ModelCall, output: ModelOutput) -> ModelUsage:
    input_tokens, output_tokens = (
        sum(
            estimate_token_count(f"{message.content}{getattr(message, 'tool_calls', None) or ''}")
            for message in messages
        )
        for messages in (call.messages, [output.message])
    )
    return ModelUsage(input_tokens=input_tokens, output_tokens=output_tokens, total_tokens=input_tokens + output_tokens)
