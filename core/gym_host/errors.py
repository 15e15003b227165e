"""The errors that cross layers, and formatting of other libraries' errors."""

import difflib
import heapq
import itertools
import operator
import signal
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ValidationError

_MAX_REPORTED_ERRORS = 5
_MAX_CANDIDATES = 1000


class ConfigurationError(Exception):
    """An operator's mistake. The message is one sentence that says how to fix it."""

    _known_cause: str | None = "operator"


class EpisodeError(Exception):
    """Fails the episode, when raised in `run()` or in a tool. Unless `terminal`, a retry may succeed."""

    kind: str | None = None
    terminal: bool = False
    failure: Any = None
    """The episode's `Failure`, if `open_episode()` raised this error."""
    _known_cause: str | None = None
    """Overrides the cause that `kind` implies. Set by `gym_host.failures.set_cause`."""
    _unsent: bool = False
    """Whether it is about a request that never reached its server."""

    def __init__(self, reason: str, *, kind: str | None = None, terminal: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        self.kind = kind
        self.terminal = terminal


class HostError(Exception):
    """The host refused a request. `status` is the HTTP status, over every protocol."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return self.message


class DetailedError(HostError):
    """An error whose response body has `fields` beside its `detail`."""

    fields: dict[str, object]


def build_error_body(error: HostError) -> dict[str, object]:
    return {"detail": error.message, **(error.fields if isinstance(error, DetailedError) else {})}


def is_interrupt(error: BaseException) -> bool:
    """Return whether Python raised `error` for Ctrl-C or to close a coroutine, rather than a plugin."""
    if isinstance(error, GeneratorExit):
        return error.__traceback__ is None or error.__traceback__.tb_next is None
    return isinstance(error, KeyboardInterrupt) and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def unwrap_error(error: BaseException) -> BaseException:
    """Return the first `EpisodeError` or `ConfigurationError` in an exception group, or else `error`."""
    if isinstance(error, BaseExceptionGroup):
        inner = (unwrap_error(member) for member in error.exceptions)
        return next((member for member in inner if isinstance(member, EpisodeError | ConfigurationError)), error)
    return error


def get_message(error: BaseException) -> str:
    """Return `str(error)`, or an empty string if its `__str__` raises."""
    try:
        return str(error)
    except Exception:
        return ""


def describe_invalid(error: ValidationError) -> str:
    """Name each rejected field and its fault on one line, without echoing the values."""
    problems = []
    for problem in error.errors(include_url=False, include_input=False)[:_MAX_REPORTED_ERRORS]:
        field = ".".join(str(part) for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{field}: {message}" if field else message)
    if error.error_count() > _MAX_REPORTED_ERRORS:
        problems.append(f"and {error.error_count() - _MAX_REPORTED_ERRORS} more")
    return "; ".join(problems)


def parse_request[ModelT: BaseModel](model: type[ModelT], body: object) -> ModelT:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        raise HostError(422, f"The request is wrong: {describe_invalid(error)}.") from None


def describe(error: BaseException) -> str:
    """Return a one-line description of `error`."""
    if isinstance(error, ConfigurationError | EpisodeError | HostError):
        return get_message(error)
    if isinstance(error, ValidationError):
        return f"invalid {error.title}: {describe_invalid(error)}"
    text = " ".join(get_message(error).split())
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def find_closest_name(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the closest match for `name` in `known`. A long list is first filtered by shared prefix and suffix."""
    names, normalized, reversed_name = list(known), name.strip().casefold(), name[::-1]

    def count_shared_characters(other: str) -> int:
        return count_common_prefix(name, other) + count_common_prefix(reversed_name, other[::-1])

    if exact_match := next((member for member in names if member.casefold() == normalized), None):
        return exact_match
    candidates = heapq.nlargest(_MAX_CANDIDATES, names, key=count_shared_characters)
    return next(iter(difflib.get_close_matches(name, candidates, n=1, cutoff=cutoff)), None)


def count_common_prefix(first: str, second: str) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second, strict=False)))


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a hint for an unknown `name`: the closest match in `known`, or else all of `known`."""
    names = sorted(known)
    if match := find_closest_name(name, names):
        return f"did you mean {match!r}?"
    return f"choose from {', '.join(names)}." if names else "there are none."
