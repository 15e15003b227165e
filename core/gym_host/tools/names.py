"""Validation of tool names."""

import re
import shlex
import unicodedata
from collections.abc import Iterable
from typing import Self

from gym_host.errors import ConfigurationError
from gym_host.serialization import compute_digest

RESERVED_NAMES = frozenset(
    {
        "aggregate_metrics",
        "close_session",
        "docs",
        "health",
        "healthz",
        "livez",
        "mcp",
        "metrics",
        "ng-rollout",
        "readyz",
        "reverify_mode",
        "run",
        "seed_session",
        "ui",
        "v1",
        "verify",
    }
)
"""The first segments of the host's routes. New routes go under `/v1/`, so this never grows."""

_VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_INVALID_CHARACTER = re.compile(r"[^A-Za-z0-9_-]")


class ToolNameError(ConfigurationError):
    """A tool's name is not allowed, or is taken."""

    _known_cause = "unknown"  # it may come from one task, so it must not stop the run


class ToolsetNameError(ToolNameError):
    """The name belongs to a toolset that the operator has added to every episode, and can rename."""

    _known_cause = "operator"


class ToolsetOwner(str):
    """The label of an owner whose toolset `--toolset` configures, under `name`."""

    name: str
    has_task_tools: bool

    def __new__(cls, label: str, name: str, *, has_task_tools: bool) -> Self:
        owner = super().__new__(cls, label)
        owner.name, owner.has_task_tools = name, has_task_tools
        return owner


def is_well_formed(name: object) -> bool:
    return isinstance(name, str) and _VALID_NAME.fullmatch(name) is not None


def to_served_name(name: str) -> str:
    """Return the valid name under which a task's tool is served. It depends only on `name`, and keeps a valid one."""
    if _VALID_NAME.fullmatch(name):
        return name
    sanitized = _INVALID_CHARACTER.sub("_", name)
    if name.isascii() and len(name) <= 64 and sanitized.strip("_"):
        return sanitized
    # Sanitizing loses too much of such a name, so a hash prevents collisions.
    ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return f"{_INVALID_CHARACTER.sub('_', ascii_name).strip('_')[:55] or 'tool'}_{compute_digest(name)[:8]}"


def check_name(name: str, owner: str) -> None:
    """Raise `ToolNameError` if `name` cannot be served. `owner` is for the message."""
    if not is_well_formed(name):
        raise ToolNameError(f"tool {name!r} of {owner} needs another name: 1 to 64 letters, digits, '_' or '-'.")
    if name in RESERVED_NAMES:
        advice = _suggest_flags(name, owner) or "rename it"
        raise _get_error_class(owner)(f"tool {name!r} of {owner} clashes with the host's route /{name}; {advice}.")


def check_names(tools: Iterable[tuple[str, str]]) -> None:
    """Reject invalid and duplicate names among the `(name, owner)` pairs of tools served together."""
    owners: dict[str, str] = {}
    for name, owner in tools:
        check_name(name, owner)
        if name in owners:
            other = owners[name]
            advice = owner != other and (_suggest_flags(name, owner) or _suggest_flags(name, other))
            raise _get_error_class(owner, other)(
                f"tool {name!r} of {owner} clashes with the tool of that name of {other}; {advice or 'rename one'}."
            )
        owners[name] = owner


def _get_error_class(*owners: str) -> type[ToolNameError]:
    added = [owner for owner in owners if isinstance(owner, ToolsetOwner)]
    return ToolsetNameError if added and not any(owner.has_task_tools for owner in added) else ToolNameError


def _suggest_flags(tool: str, owner: str) -> str | None:
    if not isinstance(owner, ToolsetOwner):
        return None
    prefix = shlex.quote(f"{owner.name}.prefix={to_served_name(owner.name)[:31]}_")
    return f"give --toolset {prefix} to rename its tools, or --toolset {shlex.quote(f'{owner.name}.exclude={tool}')}"
