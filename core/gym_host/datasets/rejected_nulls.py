"""Removal of the nulls that a task class rejects, since tabular formats store a missing value as null."""

import copy
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError


def remove_rejected_nulls(row: dict[str, Any], error: ValidationError) -> dict[str, Any] | None:
    """Return a copy of `row` without the null members that `error` reports, or `None` if there are none."""
    locations = [detail["loc"] for detail in error.errors() if detail["input"] is None]
    if not locations:
        return None
    row = copy.deepcopy(row)
    removed = [_remove_null(row, location) or _remove_null(row.get("task_data"), location) for location in locations]
    return row if any(removed) else None


def _remove_null(node: Any, location: Sequence[int | str]) -> bool:
    """Delete the null at `location`. A key that is not in `node` is Pydantic's label for a union member."""
    for key in location:
        if isinstance(node, dict) and key in node:
            if node[key] is None:
                del node[key]
                return True
            node = node[key]
        elif isinstance(node, list) and isinstance(key, int) and key < len(node):
            node = node[key]
    return False
