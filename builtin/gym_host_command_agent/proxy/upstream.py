"""Calls the host's model for an agent, and determines whether the agent's request caused an error.

The agent controls its requests, so it can trigger errors that look like an outage or a configuration error, which
would exclude its attempt from the score. A probe call, which contains no agent input, distinguishes the two.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gym_host.agents.options import AgentOptions
from gym_host.concurrency.context import EpisodeContext, current_episode
from gym_host.episodes.sampling import Sampling
from gym_host.errors import EpisodeError
from gym_host.failures import classify_error, get_stop_reason, set_cause
from gym_host.models.client import ModelClient
from gym_host.models.errors import strip_echo
from gym_host.models.items import Item
from gym_host.models.policy_client import current_policy
from gym_host_command_agent.proxy.calls import ModelCall

_TOKEN_LIMITS = ("max_output_tokens", "max_tokens", "max_completion_tokens")
_PROBE_PROMPT = "Reply with OK."
_OVERLOADED = re.compile(
    "context size has been exceeded|out ?of ?memory|overload|capacity|rate.?limit|timed? ?out", re.IGNORECASE
)
"""Under load, a server can fail every long request and still answer the probe."""


class InvalidRequestError(EpisodeError):
    """The agent's request caused this error. It is a failure only if the agent has not acted yet."""

    def __init__(self, reason: str, kind: str | None) -> None:
        super().__init__(reason, kind=kind, terminal=True)
        set_cause(self, "unknown")


@dataclass(frozen=True, slots=True)
class Upstream:
    """The model client and settings that all of a worker's episodes share."""

    model: ModelClient
    options: AgentOptions
    sampling: Sampling
    max_record_bytes: int

    @property
    def name(self) -> str:
        return self.options.model or "default"

    async def create_response(self, call: ModelCall, *, has_model_response: bool) -> Item:
        """Return the model's response. `has_model_response` is whether the model has responded in this episode.

        Raises `InvalidRequestError` only if the probe succeeds.
        """
        episode = current_episode.get() or EpisodeContext("")
        outage_seconds = episode.outage_seconds
        try:
            return await self._send(call)
        except Exception as error:
            if _is_rejection(error):
                raise await self._attribute_rejection(error) from None
            if not (has_model_response and await self._may_be_request_error(error)):
                raise
        try:
            return await self._send(call)  # an outage may have ended just before the probe
        except Exception as error:
            if _is_rejection(error):
                raise await self._attribute_rejection(error) from None
            if not await self._may_be_request_error(error):
                raise
            episode.outage_seconds = outage_seconds  # the retries count against the agent's time
            raise InvalidRequestError(
                f"this request fails each time, while others work: {error}", "model_error"
            ) from None

    async def has_caused_errors(self, call: ModelCall) -> bool:
        """Return whether `call`, which the agent abandoned during its retries, is the cause of those."""
        if await self.probe() is not None:
            return False
        try:
            with _use_separate_context():
                await self._send(call)
        except EpisodeError as error:
            return await self._may_be_request_error(error)
        return False

    async def probe(self) -> EpisodeError | None:
        """Make a call with only the host's own settings. Return its error, or `None` if it needed no retry."""
        with _use_separate_context() as context:
            try:
                await self.model.create(_PROBE_PROMPT, **self._get_sampling().apply_parameters(None))
            except EpisodeError as error:
                return set_cause(error, "operator") if classify_error(error).may_be_fatal else error
        if context.outage_seconds or context.outage_waits:
            return EpisodeError("the model's server had an outage", kind="model_error")
        return None

    async def _send(self, call: ModelCall) -> Item:
        parameters = self._get_sampling().apply_parameters(call.parameters)
        return await self.model.create(call.items, tools=call.tools, **parameters)

    def _get_sampling(self) -> Sampling:
        """Return the parameters of the current episode's group, or else the host's."""
        return self.sampling if (policy := current_policy.get()) is None else Sampling(policy.parameters)

    async def _may_be_request_error(self, error: Exception) -> bool:
        """Return whether the request may have caused `error`. Of the retryable errors, only a 500 can be so caused."""
        if getattr(error, "status", None) != 500 or get_stop_reason(error) is not None:
            return False
        return not _OVERLOADED.search(strip_echo(str(error))) and await self.probe() is None

    async def _attribute_rejection(self, error: Exception) -> Exception:
        """Return the error to report for a request that was rejected with `error`."""
        if (probe_error := await self.probe()) is not None:
            if classify_error(probe_error).is_retryable:
                return probe_error
            return set_cause(error, "unknown") if isinstance(error, EpisodeError) else error
        failure = classify_error(error)
        reason = failure.failure_reason.rstrip(".")
        reason += ". The host's own call works, so the agent's request may be the cause."
        if failure.failure_kind == "model_settings" and not self._get_sampling().parameters.keys() & _TOKEN_LIMITS:
            reason += " The agent's own limit holds unless you give --max-tokens."
        if getattr(error, "status", None) == 402:  # the remaining credit covers only a short call
            return set_cause(EpisodeError(reason, kind=failure.failure_kind, terminal=True), "unknown")
        return InvalidRequestError(reason, failure.failure_kind if isinstance(error, EpisodeError) else "agent_error")


def _is_rejection(error: Exception) -> bool:
    return get_stop_reason(error) is None and classify_error(error).terminal


@contextmanager
def _use_separate_context() -> Iterator[EpisodeContext]:
    """Model calls within the block are not part of the episode's record."""
    token = current_episode.set(context := EpisodeContext(""))
    try:
        yield context
    finally:
        current_episode.reset(token)
