"""Compares recorded task rows by hash, without storing the rows or loading the task class."""

from array import array
from collections.abc import Mapping
from functools import lru_cache
from typing import Any


class TaskContent:
    """A hash of each field. A field that is null is taken as absent."""

    __slots__ = ("_hashes", "_names")

    def __init__(self, row: Mapping[str, Any]) -> None:
        self._names = _intern_names(tuple(name for name, value in row.items() if value is not None))
        self._hashes = array("q", [_hash_value(row[name]) for name in self._names])

    def find_changed_fields(self, other: TaskContent, *, shared_only: bool = False) -> list[str]:
        """Return the fields that differ. Unless `shared_only`, that includes fields that only one row has."""
        if (self._names, self._hashes) == (other._names, other._hashes):
            return []
        own_hashes, other_hashes = (
            dict(zip(content._names, content._hashes, strict=True)) for content in (self, other)
        )
        names = own_hashes.keys() & other_hashes.keys() if shared_only else own_hashes.keys() | other_hashes.keys()
        return sorted(name for name in names if own_hashes.get(name) != other_hashes.get(name))


@lru_cache(maxsize=256)
def _intern_names(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return one shared tuple for all tasks with these field names."""
    return names


def _hash_value(value: Any) -> int:
    if isinstance(value, str):
        return hash(value)
    if isinstance(value, dict):
        return hash(frozenset((key, _hash_value(item)) for key, item in value.items() if item is not None))
    if isinstance(value, list):
        is_string_list = all(isinstance(item, str) for item in value)  # a set's order differs between runs
        return hash(tuple(map(_hash_value, sorted(value) if is_string_list else value)))
    return hash((None, repr(int(value) if isinstance(value, float) and value.is_integer() else value)))
