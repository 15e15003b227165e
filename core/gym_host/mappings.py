"""Plain dicts from the mappings that an author may use, such as `frozendict` and `MappingProxyType`."""

from collections.abc import Mapping
from operator import is_
from typing import Any

_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})


def convert_mappings(value: Any) -> Any:
    """Return `value` with a `dict` in place of each mapping that is not one, within mappings, lists and tuples.

    A value that holds no such mapping is returned itself, not a copy.
    """
    if type(value) in _SCALAR_TYPES:
        return value
    if type(value) is list or type(value) is tuple:
        items = [convert_mappings(item) for item in value]
        return value if all(map(is_, items, value, strict=True)) else type(value)(items)
    if isinstance(value, Mapping):
        members = {key: convert_mappings(item) for key, item in value.items()}
        is_unchanged = isinstance(value, dict) and all(map(is_, members.values(), value.values(), strict=True))
        return value if is_unchanged else members
    return value
