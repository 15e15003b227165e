"""Detects a tool that raises on every call, so that `eval` stops instead of grading episodes that cannot succeed."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gym_host.errors import ConfigurationError
from gym_host_eval.statistics.summary import Summary

log = logging.getLogger(__name__)


class ToolException(NamedTuple):
    environment: str
    tool: str
    type_name: str


@dataclass(frozen=True, slots=True)
class _Line:
    offset: int
    exceptions: list[ToolException]


class BrokenToolDetector:
    """Finds `threshold` consecutive rollouts of an environment with one exception type from tools that never ran.

    Rollouts are consecutive by start order, since those that meet an exception may finish earlier than the others.
    """

    def __init__(self, summary: Summary, threshold: int) -> None:
        self._summary = summary
        self._threshold = threshold
        self._indexes: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
        self._lines: defaultdict[str, dict[int, _Line]] = defaultdict(dict)
        """By environment and start index."""
        self._first_calls: dict[ToolException, Mapping[str, Any]] = {}
        self._detected: ToolException | None = None

    def allocate_index(self, environment: str) -> int:
        """Return the start index of the environment's next rollout."""
        return next(self._indexes[environment])

    def add_rollout(self, rollout: Mapping[str, Any], index: int, offset: int) -> None:
        """Record a rollout that `summary` already has. Raise `ConfigurationError` if it completes a streak."""
        environment, exceptions = rollout["environment"], []
        for call in rollout.get("tool_calls", ()):
            if "traceback" in call and not self._summary.has_tool_run(environment, call["name"]):
                exceptions.append(ToolException(environment, call["name"], call["exception"].partition(":")[0]))
                self._first_calls.setdefault(exceptions[-1], call)
        if exceptions:
            self._lines[environment][index] = _Line(offset, exceptions)
        for exception in exceptions:
            if self._detected is None and self._is_streak(exception, index):
                self._detected = exception
                log.error("The tool %s raised:\n%s", exception.tool, self._first_calls[exception]["traceback"])
                raise ConfigurationError(self._format_message(exception))

    def get_affected_offsets(self) -> set[int]:
        """Return the file offsets of all rollouts that met the detected exception, if there is one."""
        if (exception := self._detected) is None:
            return set()
        lines = self._lines[exception.environment].values()
        return {line.offset for line in lines if self._has_same_exception(line, exception)}

    def _is_streak(self, exception: ToolException, index: int) -> bool:
        lines, length = self._lines[exception.environment], 1
        if len(lines) < self._threshold:
            return False
        for step in (-1, 1):
            other = index + step
            while length < self._threshold and other in lines and self._has_same_exception(lines[other], exception):
                length, other = length + 1, other + step
        return length >= self._threshold

    def _has_same_exception(self, line: _Line, exception: ToolException) -> bool:
        return any(
            type_name == exception.type_name and not self._summary.has_tool_run(environment, tool)
            for environment, tool, type_name in line.exceptions
        )

    def _format_message(self, exception: ToolException) -> str:
        return (
            f"the run stopped: {self._threshold} rollouts in a row (--max-refusals) met the same exception, and the "
            f"tool {exception.tool} of {exception.environment} has never run without one: "
            f"{self._first_calls[exception]['exception'].rstrip('.')}. Correct the tool. To report an agent's "
            "mistake instead, raise ToolArgumentsError or return ToolResult(message, is_error=True)."
        )
