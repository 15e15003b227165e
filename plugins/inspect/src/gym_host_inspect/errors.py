"""Refusals, and the errors of a task's code that mean a missing prerequisite."""

import re
from collections.abc import Iterator

from inspect_ai._util.error import PrerequisiteError

from gym_host import ConfigurationError

_CREDENTIAL_NAME = re.compile(r"\b[A-Z][A-Z0-9_]*_(KEY|TOKEN)\b")
_OFFLINE_MESSAGE = re.compile(
    r"offline ?mode|HF_HUB_OFFLINE|outgoing traffic|local cache|on the (Hugging Face )?Hub|find cache for",
    re.IGNORECASE,
)
_RICH_MARKUP = re.compile(r"\[/?(bold|blue|red)\]")
_MAX_MESSAGE_LENGTH = 300


class UnsupportedTaskError(Exception):
    """The task cannot be played. The message continues a sentence whose subject is the task."""


class NetworkBlockedError(BaseException):
    """The task's code tried to reach the destination `args[0]`. Retry loops that catch `Exception` do not catch it."""


def to_refusal(task_name: str, error: BaseException, agent_text: str = "") -> ConfigurationError | None:
    """Return the error that refuses the task, if `error` shows that it is unsupported or lacks a prerequisite.

    An error's message may quote the agent, so a phrase that is also in `agent_text` is ignored.
    """
    for cause in _iter_causes(error):
        if reason := _get_refusal_reason(cause, agent_text):
            return ConfigurationError(f"the Inspect task {task_name!r} {reason.rstrip('.')}.")
    return None


def is_cache_miss(error: BaseException | None, agent_text: str = "") -> bool:
    """Return whether one of Hugging Face's libraries raised `error` because it is offline and lacks a file."""
    return isinstance(error, OSError | ValueError) and _find_phrase(_OFFLINE_MESSAGE, error, agent_text) is not None


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(_RICH_MARKUP.sub('', str(error)).split())[:_MAX_MESSAGE_LENGTH]}"


def _find_phrase(pattern: re.Pattern[str], error: BaseException, agent_text: str) -> str | None:
    match = pattern.search(str(error))
    return match[0] if match and match[0].casefold() not in agent_text.casefold() else None


def _get_refusal_reason(error: BaseException, agent_text: str) -> str | None:
    if isinstance(error, UnsupportedTaskError):
        return str(error)
    if isinstance(error, NetworkBlockedError):
        return f"needs a download or a connection ({error}); give --set allow_network=true"
    if is_cache_miss(error, agent_text):
        return "needs a download from Hugging Face; give --set allow_network=true"
    if isinstance(error, PrerequisiteError | KeyError | ValueError | OSError | RuntimeError) and (
        name := _find_phrase(_CREDENTIAL_NAME, error, agent_text)
    ):
        return f"needs the key {name} in an environment variable"
    if isinstance(error, ImportError) or (isinstance(error, AssertionError) and "optional" in str(error)):
        return f"needs a package that is not installed: {describe_error(error)}"
    if isinstance(error, PrerequisiteError):
        return f"lacks a prerequisite: {describe_error(error)}"
    return None


def _iter_causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _iter_causes(member)
    elif error.__cause__ is not None and error.__cause__ is not error:
        yield from _iter_causes(error.__cause__)
