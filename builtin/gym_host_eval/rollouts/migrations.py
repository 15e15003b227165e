"""Everything that reading a rollouts file of an earlier release requires.

`parse_rollout` fills in a failure's `cause` and `unknown_tool_calls`. The other fallbacks leave a line unchanged.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from gym_host.failures import read_failure
from gym_host.models.errors import diagnose
from gym_host.models.items import pair_calls
from gym_host.runtime.auto_settings import AUTO
from gym_host.serialization import encode
from gym_host.tools.padding import strip_nulls
from gym_host_eval.redaction.secrets import REDACTED, is_redacted_form

FORMER_VALUES = "former_values"
"""A setup key. By setting, it maps a value that an earlier plugin version recorded to the equivalent current values."""

_MODEL_ERROR_REASON = re.compile(r"the model at \S+ answered (\d{3}): (.*)")
_UNKNOWN_TOOL_PREFIX = "There is no tool named"
_SETUP_DEFAULTS: dict[str, Any] = {
    "roles": {},
    "toolset": {},
    "mcp_config": {},
    "sampling": {},
    "system_prompt": None,
    "token_ids": False,
    "model_proxy": False,
    "agent_bind": None,
    "reasoning_gym.spread_seeds": False,
    "harbor.backend": "bubblewrap",
    "GYM_HOST_SANDBOX_BACKEND": "bubblewrap",
}


def add_model_error_cause(failure: dict[str, Any]) -> None:
    """Derive a missing `cause` from the status in `failure_reason`, since the kind is `model_error` for any."""
    if "cause" in failure or failure.get("failure_kind") != "model_error":
        return
    if match := _MODEL_ERROR_REASON.match(failure["failure_reason"]):
        failure["cause"] = read_failure({**failure, "failure_kind": diagnose(int(match[1]), match[2]).kind}).cause


def add_unknown_tool_calls(response: Any) -> None:
    """In a `response` without `unknown_tool_calls`, only the text of a call's output shows that its tool is unknown."""
    if not isinstance(response, dict) or "unknown_tool_calls" in response:
        return
    items = response["output"] if isinstance(response.get("output"), list) else []
    rejections = {
        id(item)
        for item in items
        if isinstance(item, dict)
        and isinstance(text := item.get("output"), str)
        and text.startswith(_UNKNOWN_TOOL_PREFIX)
    }
    if rejections:
        pairs = pair_calls([item for item in items if isinstance(item, dict)])[0]
        calls = {id(call) for call, output in pairs if id(output) in rejections}
        response["unknown_tool_calls"] = [index for index, item in enumerate(items) if id(item) in calls]


def has_agent_begun(rollout: Mapping[str, Any]) -> bool:
    """Return `run.agent_began` of a failed rollout, or infer it from the failure's stage."""
    is_after_seed = rollout["failure"].get("stage") not in ("admission", "seed")
    return bool(rollout.get("run", {}).get("agent_began", is_after_seed))


def count_lost_attempts(rollout: Mapping[str, Any]) -> int:
    """Return `run.lost_attempts`. If it is missing, every earlier attempt counts as lost."""
    run = rollout.get("run")
    count = run.get("lost_attempts", get_attempt_number(rollout)) if isinstance(run, dict) else 0
    return count if type(count) is int else 0


def get_attempt_number(rollout: Mapping[str, Any]) -> int:
    match rollout.get("run"):
        case {"episode_id": {"attempt": int(attempt)}}:
            return max(attempt, 0)
    return 0


def get_turn_sizes(rollout: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return `turns`. A rollout without that field is a single turn."""
    single_turn = {
        "input_items": len(rollout["responses_create_params"]["input"]),
        "output_items": len(rollout["response"]["output"]),
        "tool_calls": len(rollout["tool_calls"]),
    }
    return list(rollout.get("turns", [single_turn]))


def add_setup_defaults(setup: Mapping[str, Any]) -> dict[str, Any]:
    """Return `setup` with the implied value of each key that did not exist when it was recorded."""
    # A release that recorded no `sources` had other rewards for `textarena.fixes`, and no flag restores them.
    sources = {"sources": {"textarena": "unrecorded"}} if setup.get("textarena.fixes") is True else {}
    return {**_SETUP_DEFAULTS, **sources, **_migrate_sandbox_settings(setup)}


def _migrate_sandbox_settings(setup: Mapping[str, Any]) -> Mapping[str, Any]:
    """A release without back ends used today's default one. Its 256 `processes` may be a default, so is ignored."""
    if "sandbox.processes" not in setup or "sandbox.backend" in setup:
        return setup
    compared = {key: value for key, value in setup.items() if (key, value) != ("sandbox.processes", 256)}
    return compared | {"sandbox.backend": "default"}


def is_former_value(setup: Mapping[str, Any], key: str, recorded: Any) -> bool:
    """Return whether an earlier version of the plugin recorded the value of `key` in `setup` as `recorded`."""
    match setup.get(FORMER_VALUES):
        case dict(settings) if isinstance(values := settings.get(key), dict) and isinstance(recorded, str):
            return isinstance(values.get(recorded), list) and setup[key] in values[recorded]
    return False


def has_unresolved_auto_settings(setup: Mapping[str, Any], environment: str, names: Iterable[str]) -> bool:
    """Return whether `setup` records `auto` for one of the settings `names`, instead of the resolved value."""
    return FORMER_VALUES not in setup and any(setup.get(f"{environment}.{name}") == AUTO for name in names)


def has_unredacted_token_ids(rollout: Mapping[str, Any]) -> bool:
    """Return whether a release that did not withhold token ids has redacted a secret in the transcript."""
    response = rollout.get("response") or {}
    # A release that records `sources` withholds the ids, so there a remaining `[secret]` is literal text.
    if "token_ids" not in response or "run" not in rollout or "sources" in rollout["run"].get("setup", {}):
        return False
    transcript = [rollout.get("responses_create_params"), {**response, "token_ids": None}]
    return REDACTED.encode() in encode(transcript, nan_as_null=True)


def is_legacy_form(recorded: Any, replayed: Any, setup: Mapping[str, Any]) -> bool:
    """Return whether the release that recorded `setup` may have stored the input or output `replayed` as `recorded`.

    Earlier releases put a long table of `bird_interact` on one line, redacted more than credentials, and kept a table's
    null padding in the outputs of `probe`.
    """
    if "sampling" not in setup and _is_flattened(recorded, replayed):
        return True
    if REDACTED.encode() in encode(recorded) and is_redacted_form(recorded, replayed):
        return True
    return bool(recorded != replayed and strip_nulls(recorded) == replayed)


def _is_flattened(recorded: Any, replayed: Any) -> bool:
    """Return whether the texts differ only in the whitespace of a part that was truncated with "..."."""
    if not (isinstance(recorded, str) and isinstance(replayed, str)):
        return False
    return recorded.partition("\n")[0].endswith("...") and recorded.split() == replayed.split()
