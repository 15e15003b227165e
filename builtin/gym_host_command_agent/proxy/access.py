"""One episode's access to the model proxy: its key, its limits and the record of its calls."""

import asyncio
import contextvars
import functools
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from time import monotonic

from gym_host.agents.base import AgentInput
from gym_host.concurrency.context import EpisodeContext, current_episode
from gym_host.errors import EpisodeError
from gym_host.failures import classify_error
from gym_host.models.items import Item
from gym_host_command_agent.proxy.calls import Api, HistoryReader, ModelCall, ProxyError
from gym_host_command_agent.proxy.conversations import Conversations, Node
from gym_host_command_agent.proxy.translation import Translator, remove_unreachable_token_limit
from gym_host_command_agent.proxy.turn_result import (
    AbandonedCallError,
    TurnResult,
    build_turn_over_error,
    to_proxy_error,
)
from gym_host_command_agent.proxy.upstream import InvalidRequestError, Upstream
from gym_host_command_agent.proxy.variables import PATH, build_program_variables

log = logging.getLogger(__name__)


_MAX_REJECTIONS = 3
"""Rejected calls after which the turn ends. Until then, an agent that has reached a limit may still answer."""
_NORMAL_LATENCY_SECONDS = 2
"""A program that abandons a call sooner would have abandoned it with a working server too."""
_RESPONSE_FIELDS = ("id", "model", "usage")
_LIMIT_MESSAGES = {
    "max_steps": "The episode has used up its model calls.",
    "max_calls": "The episode's record has reached its size limit.",
}


@dataclass(frozen=True, slots=True)
class _PendingCall:
    call: ModelCall
    start_time: float
    outage_seconds: float
    """The episode's total at `start_time`."""


@dataclass(slots=True)
class _Turn:
    input: AgentInput
    remaining_steps: int
    context: contextvars.Context
    """The episode's context, since requests are handled in the server's tasks."""
    timeout: asyncio.Timeout
    result: TurnResult = field(default_factory=TurnResult)
    calls: dict[asyncio.Task[Item], _PendingCall] = field(default_factory=dict)
    rejection_count: int = 0

    @property
    def episode(self) -> EpisodeContext:
        return self.context.get(current_episode) or EpisodeContext("")


class EpisodeAccess:
    """The `ModelAccess` of one episode."""

    def __init__(self, upstream: Upstream, url: str, key: str, revoke_key: Callable[[], object]) -> None:
        self.key = key
        self._upstream = upstream
        self._url = url
        self._revoke_key = revoke_key
        self._remaining_steps = upstream.options.max_steps
        self._conversations = Conversations()
        self._history = HistoryReader()
        self._translator = Translator(upstream.options.model_api)
        self._turn: _Turn | None = None
        self._turn_result = TurnResult()
        self._has_model_response = False
        self._context_length: int | None = None

    def build_variables(self, inherited: Mapping[str, str], base_url: str | None = None) -> dict[str, str]:
        url = (base_url or self._url) + PATH
        return build_program_variables(inherited, self._upstream.model.settings, url, self.key, self._upstream.name)

    def get_conversations(self) -> list[Item]:
        return self._conversations.to_records()

    def close(self) -> None:
        self._revoke_key()

    async def get_context_length(self) -> int | None:
        upstream = self._upstream
        self._context_length = upstream.options.context_length or await upstream.model.get_context_length()
        return self._context_length

    async def get_stop_reason(self, *, has_failed: bool, has_acted: bool, is_over: bool) -> str | None:
        turn_result = self._turn_result
        if turn_result.fatal_error is not None:
            raise turn_result.fatal_error
        if is_over:
            return turn_result.limit
        turn_result.raise_failure(has_acted=has_acted)
        for error in turn_result.list_errors(AbandonedCallError):
            if error.was_retried or error.waited_seconds >= _NORMAL_LATENCY_SECONDS:
                await self._check_abandoned_call(error)
        return turn_result.get_stop_reason(has_failed=has_failed)

    async def _check_abandoned_call(self, error: AbandonedCallError) -> None:
        """Raise `error` unless the agent abandoned the call while the server was working."""
        try:
            if error.was_retried:
                is_caused_by_agent = await self._upstream.has_caused_errors(error.call)
            else:
                is_caused_by_agent = await self._upstream.probe() is None
        except asyncio.CancelledError:
            raise error from None  # the turn timed out while the probe was pending too
        if not is_caused_by_agent:
            raise error

    async def serve_calls[T](self, input: AgentInput, program: Awaitable[T]) -> T | None:
        step_limit = self._remaining_steps if input.max_steps is None else min(self._remaining_steps, input.max_steps)
        turn = self._turn = _Turn(input, step_limit, contextvars.copy_context(), asyncio.timeout(None))
        self._turn_result = turn.result
        try:
            async with turn.timeout:
                result = await program
        except TimeoutError:
            if not turn.timeout.expired():
                raise
            return None
        except asyncio.CancelledError:
            turn.result.raise_outage()  # the timeout was caused by the outage, not by the agent
            raise
        finally:
            self._turn = None
            self._remaining_steps -= step_limit - turn.remaining_steps
            for task in turn.calls:
                _abandon_call(turn, task)
        if not self._conversations.size:
            _warn_of_no_calls()
        return result

    def start_call(self, api: Api, read: Callable[[], Item]) -> asyncio.Task[Item]:
        """Start a task that answers the request that `read` returns, in `api`. Both raise `ProxyError`."""
        if (turn := self._turn) is None or turn.timeout.expired():
            raise build_turn_over_error()
        if turn.result.fatal_error is not None:
            raise self._count_rejection(turn, to_proxy_error(turn.result.fatal_error))
        try:
            call = api.read(read(), self._history)
            items = self._translator.prepare(call, api.name)
            remove_unreachable_token_limit(call, self._context_length)
            is_full = self._conversations.size > self._upstream.max_record_bytes
            prompt = None if is_full else self._conversations.add_prompt(items, call.tools)
        except ProxyError as proxy_error:
            turn.result.record_error(EpisodeError(proxy_error.text, kind=proxy_error.code), has_tools=False)
            raise
        except Exception as error:  # any field of the request may have any JSON type
            reason = f"the model proxy cannot read the agent's request: {error}"
            turn.result.record_error(InvalidRequestError(reason, "agent_error"), has_tools=False)
            raise ProxyError(400, "invalid_request", f"The request is wrong: {error}.") from None
        if prompt is None or turn.remaining_steps <= 0:
            limit = turn.result.limit = "max_calls" if prompt is None else "max_steps"
            raise self._count_rejection(turn, ProxyError(400, limit, _LIMIT_MESSAGES[limit]))
        turn.remaining_steps -= 1
        turn.result.record_request(has_tools=bool(call.tools))
        task = asyncio.create_task(self._call_model(turn, api, call, prompt), context=turn.context.copy())
        turn.calls[task] = _PendingCall(call, monotonic(), turn.episode.outage_seconds)
        task.add_done_callback(turn.calls.pop)
        return task

    def rename_answer(self, answer: Item, response_id: str) -> Item:
        """Return `answer` under the id that its stream has already announced."""
        self._translator.add_alias(answer["id"], response_id)
        return {**answer, "id": response_id}

    def handle_disconnect(self, task: asyncio.Task[Item]) -> None:
        """Cancel `task`, whose client has disconnected, and refund its step."""
        if (turn := self._turn) is not None and task in turn.calls and _abandon_call(turn, task):
            turn.remaining_steps += 1

    async def _call_model(self, turn: _Turn, api: Api, call: ModelCall, prompt: Node) -> Item:
        upstream, started = self._upstream, monotonic()
        try:
            response = await upstream.create_response(call, has_model_response=self._has_model_response)
            response["model"] = str(response.get("model") or upstream.name)
            self._translator.assign_unique_ids(response)
            answer = api.write(response, call)
            self._translator.record_answer(answer, self._conversations.add_answer(prompt, response), call)
        except Exception as error:
            raise self._record_failure(turn, error, call) from None
        turn.input.progress.responses.append({name: response.get(name) for name in _RESPONSE_FIELDS})
        self._has_model_response = True
        turn.result.record_answer(response, call.tools, started)
        return answer

    def _record_failure(self, turn: _Turn, error: Exception, call: ModelCall) -> ProxyError:
        if classify_error(error).is_fatal:
            turn.result.fatal_error = error
        else:
            turn.result.record_error(error, has_tools=bool(call.tools))
        proxy_error = to_proxy_error(error)
        if proxy_error.status >= 500:  # an outage must not use up the agent's steps
            turn.remaining_steps += 1
        return proxy_error

    def _count_rejection(self, turn: _Turn, proxy_error: ProxyError) -> ProxyError:
        turn.rejection_count += 1
        if turn.rejection_count == _MAX_REJECTIONS:
            turn.timeout.reschedule(0)
        return proxy_error


def _abandon_call(turn: _Turn, task: asyncio.Task[Item]) -> bool:
    """Cancel `task`, and return whether it was still in flight."""
    if task.cancelling() or not task.cancel():
        return False
    pending = turn.calls[task]
    seconds = monotonic() - pending.start_time
    was_retried = turn.episode.outage_seconds > pending.outage_seconds or turn.episode.get_outage_wait(seconds) > 0
    error = AbandonedCallError(pending.call, seconds, was_retried=was_retried)
    turn.result.record_error(error, has_tools=bool(pending.call.tools))
    return True


@functools.cache
def _warn_of_no_calls() -> None:
    log.warning("The agent's command made no call to the model proxy. Does it read OPENAI_BASE_URL or the like?")
