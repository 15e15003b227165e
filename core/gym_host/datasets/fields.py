"""Field lookup by dotted path, such as `answers.text.0`, for `--map`, `--where` and `--group-by`."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

MISSING: Any = object()


def get_path_value(value: Any, path: str) -> Any:
    """Return the value at the dotted `path`, or `MISSING`."""
    if isinstance(value, Mapping) and path in value:
        return value[path]
    key, dot, rest = path.partition(".")
    if isinstance(value, Mapping) and key in value:
        child = value[key]
    elif isinstance(value, list | tuple) and key.isdecimal() and int(key) < len(value):
        child = value[int(key)]
    else:
        return None if value is None else MISSING  # tables write null for a whole object that a row lacks
    return get_path_value(child, rest) if dot else child


def iter_field_names(row: Mapping[str, Any], requested_path: str) -> Iterator[str]:
    """Yield the field names of `row`, and the nested paths along `requested_path`."""
    for name, value in row.items():
        yield str(name)
        if isinstance(value, Mapping) and requested_path.startswith(f"{name}."):
            yield from (
                f"{name}.{member}" for member in iter_field_names(value, requested_path.removeprefix(f"{name}."))
            )


def format_literal(value: Any) -> str:
    """Format `value` as in `FIELD=VALUE`: a string unchanged, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)
