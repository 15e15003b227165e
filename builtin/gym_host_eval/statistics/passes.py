"""`--pass-threshold` and `--pass-field`: whether a graded rollout counts as a pass."""

from collections.abc import Mapping
from typing import Any

from gym_host.errors import ConfigurationError, suggest
from gym_host_eval.statistics.means import MAX_NAMES, iter_numeric_fields
from gym_host_eval.statistics.options import SummaryOptions


class PassCriterion:
    def __init__(self, options: SummaryOptions) -> None:
        self._threshold = options.pass_threshold
        self._field = options.pass_field or "reward"
        self._is_field_found = False
        self._other_fields: set[str] = set()
        """Names to suggest in the error of `check`. Empty until a rollout has lacked the field."""

    def is_passed(self, rollout: Mapping[str, Any]) -> bool:
        """A field of the grade hides a score of the same name. A rollout with neither does not pass."""
        if self._field == "reward":
            return bool(rollout["reward"] >= self._threshold)
        names = {"reward"}
        for (name, is_score), value in iter_numeric_fields(rollout):
            if self._field == name or (is_score and self._field == f"scores.{name}"):
                self._is_field_found = True
                return value >= self._threshold
            names.add(name)
        if len(self._other_fields) < MAX_NAMES:
            self._other_fields |= names
        return False

    def check(self) -> None:
        """Raises `ConfigurationError` if there are graded rollouts, and none has had the field."""
        if self._other_fields and not self._is_field_found:
            advice = suggest(self._field, self._other_fields)
            raise ConfigurationError(f"no grade has a number or a bool for --pass-field {self._field}; {advice}")
