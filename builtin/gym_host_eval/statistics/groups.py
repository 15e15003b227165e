"""`--group-by`: the group that a rollout belongs to, and the order in which groups are listed."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from gym_host.datasets.fields import MISSING, format_literal, get_path_value, iter_field_names
from gym_host.episodes.outcomes import HOST_FIELDS
from gym_host.errors import ConfigurationError, suggest

NO_VALUE = "(none)"
_ROLLOUT_FIELDS = frozenset({"environment", "task_id", "stop_reason"})
_EXCLUDED_FIELDS = HOST_FIELDS - _ROLLOUT_FIELDS
_NUMBER = re.compile(r"((?:^-)?[0-9]+(?:\.[0-9]+)?)")


class Grouping:
    """Groups rollouts by a field of the task, or else of the grade, or by one of `_ROLLOUT_FIELDS`."""

    def __init__(self, field: str) -> None:
        self._field = field
        self._other_fields: set[str] | None = set(_ROLLOUT_FIELDS)
        """Field names to suggest in the error of `check`. `None` once a rollout has had a value."""

    def get_group(self, rollout: Mapping[str, Any]) -> str:
        task = rollout.get("task")
        row = {name: value for name, value in rollout.items() if name not in _EXCLUDED_FIELDS}
        row |= task if isinstance(task, Mapping) else {}
        if (value := get_path_value(row, self._field)) is not MISSING and value not in (None, ""):
            self._other_fields = None
            return format_literal(value)
        if self._other_fields is not None:
            self._other_fields.update(iter_field_names(row, self._field))
        return NO_VALUE

    def check(self) -> None:
        """Raises `ConfigurationError` if no rollout so far has had a value."""
        if self._other_fields is not None:
            advice = suggest(self._field, self._other_fields - {self._field})
            raise ConfigurationError(f"no task or grade has a value for --group-by {self._field}; {advice}")


def sort_groups(groups: Iterable[str]) -> list[str]:
    """Sort in natural order, so that `level 2` precedes `level 10`. `NO_VALUE` is last."""

    def get_sort_key(group: str) -> tuple[Any, ...]:
        parts = [float(part) if index % 2 else part for index, part in enumerate(_NUMBER.split(group))]
        return group == NO_VALUE, parts, group

    return sorted(groups, key=get_sort_key)
