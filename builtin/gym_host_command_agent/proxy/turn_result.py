"""A turn's result as derived from its model calls, and the error responses for failed calls."""

import logging
import re
from dataclasses import dataclass
from enum import Enum, auto
from time import monotonic

from gym_host.errors import EpisodeError
from gym_host.failures import classify_error, get_stop_reason
from gym_host.models.items import Item, get_incomplete_reason
from gym_host.serialization import is_object
from gym_host_command_agent.proxy.calls import ModelCall, ProxyError
from gym_host_command_agent.proxy.upstream import InvalidRequestError

log = logging.getLogger(__name__)

_URL = re.compile(r"https?://\S+")
_CONTEXT_OVERFLOW_MESSAGE = (
    "This model's maximum context length is exceeded: prompt is too long. Reduce the length of the messages."
)
"""Contains the phrases that OpenAI's and Anthropic's clients match before they compact their history."""


class AbandonedCallError(EpisodeError):
    """The program disconnected or exited during `call`."""

    def __init__(self, call: ModelCall, waited_seconds: float, *, was_retried: bool) -> None:
        super().__init__("the agent stopped waiting for a model server that was not working", kind="model_timeout")
        self.call = call
        self.waited_seconds = waited_seconds
        self.was_retried = was_retried


class _Category(Enum):
    FAILURE = auto()
    ABANDONED = auto()
    INVALID_REQUEST = auto()
    STOP_REASON = auto()


@dataclass(frozen=True, slots=True)
class _FailedCall:
    error: Exception
    time: float


class TurnResult:
    """Tracks a turn's failed calls. The agent has recovered from one once the model answers a later call.

    If the failed call had tools, the later one must too, since agents make auxiliary calls, such as for a title.
    """

    def __init__(self) -> None:
        self.fatal_error: Exception | None = None
        """An error after which all calls are rejected."""
        self.limit: str | None = None
        """The `stop_reason` of a limit for which a call was refused."""
        self._failed_calls: dict[tuple[bool, _Category], _FailedCall] = {}
        """The latest ones, by whether the call had tools and by the category of its error."""
        self._has_malformed_call = False
        self._has_final_answer = False
        self._uses_tools = False

    def record_request(self, *, has_tools: bool) -> None:
        self._uses_tools |= has_tools
        if has_tools == self._uses_tools:
            self._has_final_answer = False

    def record_error(self, error: Exception, *, has_tools: bool) -> None:
        category = _get_category(error)
        if not (category is _Category.ABANDONED and self._has_final_answer):  # else it is an auxiliary call
            self._failed_calls[has_tools, category] = _FailedCall(error, monotonic())

    def record_answer(self, response: Item, tools: list[Item], started: float) -> None:
        for key, failed_call in list(self._failed_calls.items()):
            if (tools or not key[0]) and failed_call.time <= started:
                del self._failed_calls[key]
        if bool(tools) == self._uses_tools:
            calls = [item for item in response["output"] if item.get("type") == "function_call"]
            self._has_final_answer = not calls
            self._has_malformed_call = not all(_is_runnable(call, tools) for call in calls)
        if reason := get_incomplete_reason(response):
            self.record_error(EpisodeError("the model did not finish", kind=reason), has_tools=bool(tools))

    def list_errors[E: Exception](self, error_type: type[E]) -> list[E]:
        """Return the errors of `error_type` from which the agent has not recovered."""
        return [call.error for call in self._failed_calls.values() if isinstance(call.error, error_type)]

    def raise_outage(self) -> None:
        """Raise the error of an outage from which the agent has not recovered. Called when the turn times out."""
        for error in self.list_errors(Exception):
            if classify_error(error).cause == "outage":
                raise error

    def raise_failure(self, *, has_acted: bool) -> None:
        """Raise an error that the agent did not cause. An invalid request is one unless `has_acted`."""
        for (_, category), failed_call in self._failed_calls.items():
            if category is _Category.FAILURE or (category is _Category.INVALID_REQUEST and not has_acted):
                raise failed_call.error

    def get_stop_reason(self, *, has_failed: bool) -> str | None:
        if self.limit is not None:
            return self.limit
        for has_tools in (True, False):
            if has_tools != self._uses_tools and self._has_final_answer and not has_failed:
                continue  # an auxiliary call
            if failed_call := self._failed_calls.get((has_tools, _Category.STOP_REASON)):
                return getattr(failed_call.error, "kind", None)
        if (errors := self.list_errors(InvalidRequestError)) and (has_failed or not self._has_final_answer):
            log.warning("the agent stops: %s", errors[-1].reason)
            return "invalid_request"
        return "malformed_function_call" if has_failed and self._has_malformed_call else None


def _get_category(error: Exception) -> _Category:
    if isinstance(error, AbandonedCallError):
        return _Category.ABANDONED
    if isinstance(error, InvalidRequestError):
        return _Category.INVALID_REQUEST
    return _Category.FAILURE if get_stop_reason(error) is None else _Category.STOP_REASON


def to_proxy_error(error: Exception) -> ProxyError:
    """Convert `error` to a response for the agent that reveals neither the model's URL nor its account."""
    kind = getattr(error, "kind", None) or "model_error"
    if kind == "context_length_exceeded":
        return ProxyError(400, kind, _CONTEXT_OVERFLOW_MESSAGE)
    if not isinstance(error, EpisodeError) or classify_error(error).may_be_fatal:
        return ProxyError(400, kind, "The host cannot use its model. The rollout's failure says why.")
    if get_stop_reason(error) or error.terminal:
        return ProxyError(400, kind, _URL.sub("[address]", error.reason))
    return ProxyError(503, kind, "The model's server is unavailable.")


def build_turn_over_error() -> ProxyError:
    return ProxyError(409, "turn_over", "The agent's turn is over.")


def _is_runnable(call: Item, tools: list[Item]) -> bool:
    return any(tool.get("name") == call["name"] for tool in tools) and is_object(call["arguments"].strip() or "{}")
