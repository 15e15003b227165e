"""Distinguishes a task-specific failure from one that affects every task."""

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any

from gym_host_eval.rollouts.attempts import has_agent_acted, is_excusable
from gym_host_eval.rollouts.keys import RolloutKey

_IDENTIFIER = re.compile(r"(?<!answered )\b[\w-]*\d[\w-]*")


@dataclass(frozen=True, slots=True)
class _FailedAttempt:
    time: float
    offset: int
    signature: str
    start_index: int | None
    had_acted: bool
    may_be_excused: bool


def get_failure_signature(failure: Mapping[str, Any]) -> str:
    """Return a key that ignores request ids and numbers. All retryable failures of one kind share a key."""
    reason = _IDENTIFIER.sub("", failure["failure_reason"]) if failure["terminal"] else ""
    return f"{failure.get('failure_kind')} {reason}"


class RecentFailures:
    """The failures since the start of the last graded attempt. Earlier failures are task-specific."""

    def __init__(self) -> None:
        self._attempts: deque[_FailedAttempt] = deque()
        self._final_failures: dict[int, tuple[RolloutKey, str]] = {}

    def add(self, key: RolloutKey, rollout: Mapping[str, Any], offset: int, start_index: int | None) -> None:
        """Record the failed attempt at `offset`. `start_index` is `None` unless it was the rollout's last attempt."""
        signature = get_failure_signature(rollout["failure"])
        attempt = _FailedAttempt(
            monotonic(), offset, signature, start_index, has_agent_acted(rollout), is_excusable(rollout)
        )
        self._attempts.append(attempt)
        if start_index is not None:
            self._final_failures[start_index] = (key, signature)

    def discard_before(self, started: float) -> None:
        """Discard the failures before `started`, the start time of an attempt that has been graded."""
        while self._attempts and self._attempts[0].time <= started:
            if (start_index := self._attempts.popleft().start_index) is not None:
                self._final_failures.pop(start_index, None)

    def find_streak(self, start_index: int, max_length: int) -> list[int]:
        """Return up to `max_length` consecutive start indexes around `start_index` that have its failure.

        Rollouts are ordered by their start, since failures end earlier than other rollouts and so arrive in clusters.
        """
        streak, signature = [start_index], self._final_failures[start_index][1]
        for step in (-1, 1):
            other = start_index + step
            while (
                len(streak) < max_length
                and other in self._final_failures
                and self._final_failures[other][1] == signature
            ):
                streak.append(other)
                other += step
        return streak

    def pop_matching(self, start_index: int) -> list[RolloutKey]:
        """Remove and return the other rollouts that have the same failure, so that they are retried."""
        signature = self._final_failures.pop(start_index)[1]
        matching = [
            other for other, (_, other_signature) in self._final_failures.items() if other_signature == signature
        ]
        return [self._final_failures.pop(other)[0] for other in matching]

    def find_excused_offsets(self, failure: Mapping[str, Any], *, is_general: bool) -> set[int]:
        """Return the offsets of attempts with this `failure`, if `is_general` or if one preceded any agent action."""
        matching = [attempt for attempt in self._attempts if attempt.signature == get_failure_signature(failure)]
        is_general = is_general or not all(attempt.had_acted for attempt in matching)
        return {attempt.offset for attempt in matching if is_general and attempt.may_be_excused}
