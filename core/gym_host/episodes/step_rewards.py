"""The rewards that an environment credits to single steps of its agent.

A step is one model call, one submission of a caller, or a whole turn of an agent that reports no model calls.
"""

import math
from contextlib import suppress
from typing import Any, SupportsFloat


class StepRewards:
    __slots__ = ("_turn_starts", "by_step", "step_count", "unreported")

    def __init__(self) -> None:
        self.step_count = 0
        self._turn_starts: list[int] = []
        """The index of each turn's first step."""
        self.by_step: dict[int, float] = {}
        self.unreported = 0.0

    def begin_turn(self) -> None:
        self._turn_starts.append(self.step_count)

    def end_turn(self, *, has_acted: bool) -> None:
        """Count the turn as one step if it has none, unless the agent did nothing in it."""
        if self.step_count == self._turn_starts[-1] and (has_acted or self.step_count in self.by_step):
            self.step_count += 1

    def get_latest_step(self, uncounted_steps: int | None) -> int:
        """Return the latest step's index. `uncounted_steps` are those of the open turn, or `None` between turns."""
        if uncounted_steps is None:
            return max(self.step_count - 1, 0)
        return max(self.step_count + uncounted_steps - 1, self._turn_starts[-1])

    def add(self, step: int, value: object) -> None:
        """Raises `ValueError` unless `value` and the step's total are finite numbers."""
        with suppress(TypeError, OverflowError):
            if isinstance(value, SupportsFloat) and math.isfinite(total := self.by_step.get(step, 0) + float(value)):
                self.by_step[step] = total
                self.unreported += float(value)
                return
        description = value if isinstance(value, float) else f"this {type(value).__name__}"
        raise ValueError(f"add_reward() takes a finite number or a bool, not {description}")

    def pop_unreported(self) -> float | None:
        """Return the sum of the rewards added since the last call, or `None` if the episode has had none."""
        reward, self.unreported = self.unreported, 0.0
        return reward if self.by_step else None

    def add_to_transcript(self, transcript: dict[str, Any]) -> None:
        """Add `step_rewards`, and each turn's number of `steps`, if the episode has step rewards."""
        if not self.by_step:
            return
        step_count = max(self.step_count, max(self.by_step) + 1)
        transcript["step_rewards"] = [self.by_step.get(step, 0.0) for step in range(step_count)]
        turn_ends = [*self._turn_starts[1:], step_count]
        for turn, start, end in zip(transcript["turns"], self._turn_starts, turn_ends, strict=False):  # one may be open
            turn["steps"] = end - start
