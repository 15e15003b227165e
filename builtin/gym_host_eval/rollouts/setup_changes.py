"""Describes how a recorded `run.setup` differs from the current one, and which flags restore it."""

import json
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from gym_host.agents.options import AgentOptions
from gym_host.limits import Limits
from gym_host_eval.rollouts.migrations import FORMER_VALUES
from gym_host_eval.rollouts.provenance import SOURCE_KEYS, diff_setups, format_value, is_stored_plainly

_SAMPLING_FLAGS = {
    "temperature": "--temperature",
    "top_p": "--top-p",
    "max_output_tokens": "--max-tokens",
}
_OTHER_FLAGS = {
    "roles": "--role",
    "map": "--map",
    "columns": "--columns",
    "rows_key": "--rows-key",
    "toolset": "--toolset",
    "mcp_config": "--mcp-config",
}
_MAX_FLAG_VALUE_LENGTH = 200


def describe_changes(recorded: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Describe each difference in a key of `current`."""
    return [
        f"{SOURCE_KEYS[key.partition('.')[0]]} of plugin {key.partition('.')[2]!r} has changed"
        if key.partition(".")[0] in SOURCE_KEYS and key not in current
        else f"{key} was {format_value(before)} and is now {format_value(after)}"
        for key, (before, after) in _find_changes(recorded, current).items()
    ]


def suggest_flags(recorded: Mapping[str, Any], environment: str, setups: Mapping[str, Mapping[str, Any]]) -> str | None:
    """Return the flags with which `environment` runs as `recorded`, or `None` if no flag undoes some difference.

    `setups` holds the current setup of every environment.
    """
    current = setups[environment]
    keys = {key for setup in setups.values() for key in setup}
    flags, conditions, parameters = [], [], {}
    for key, (value, _) in _find_changes(recorded, current).items():
        group, _, name = key.partition(".")
        if key in current and name:
            former_values = current.get(FORMER_VALUES, {}).get(key, {})
            value = former_values[value][0] if isinstance(value, str) and value in former_values else value
            flag = f"--set {_shorten_setting_key(key, environment, keys)}"
            prefix = f"{flag}="
        elif group == "sampling" and name not in _SAMPLING_FLAGS:
            parameters = {name: value for name, value in recorded.get(group, {}).items() if name not in _SAMPLING_FLAGS}
            if name not in parameters:
                conditions.append(f"without the sampling parameter {name}")
            continue
        elif group == "sampling" or key in AgentOptions.model_fields or key in Limits.model_fields:
            flag = _SAMPLING_FLAGS[name] if name else f"--{key.replace('_', '-')}"
            prefix = f"{flag} "
            if isinstance(value, bool):
                flags += [flag] if value else []
                conditions += [] if value else [f"without {flag}"]
                continue
        elif key in _OTHER_FLAGS:
            conditions.append(f"with the earlier value of {_OTHER_FLAGS[key]}, {format_value(value)}")
            continue
        else:
            return None
        text = value if isinstance(value, str) else json.dumps(value)
        text = f"@{text}" if key == "system_prompt" and text.startswith("@") else text
        if value is None or (value == "default" and name):
            conditions.append(f"without {flag}")
        elif is_stored_plainly(value) and len(text) <= _MAX_FLAG_VALUE_LENGTH and text.isprintable():
            flags.append(prefix + shlex.quote(text))
        else:
            conditions.append(f"with the earlier value of {flag}")
    if parameters:
        flags.append(f"--sampling {shlex.quote(json.dumps(parameters))}")
    return " and ".join([f"with {' '.join(flags)}", *conditions] if flags else conditions)


def _find_changes(recorded: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    changes = diff_setups(recorded, current)
    return {key: values for key, values in changes.items() if key in current or key.partition(".")[0] in current}


def _shorten_setting_key(key: str, environment: str, all_keys: Collection[str]) -> str:
    """Return `key` without its plugin's name, unless another plugin has a setting of that name."""
    owner = environment if key.startswith(f"{environment}.") else key.partition(".")[0]
    short_key = key.removeprefix(f"{owner}.")
    field = short_key.partition(".")[0]
    is_shared = any(field in other.split(".")[1:] for other in all_keys if not other.startswith(f"{owner}."))
    return key if is_shared else short_key
