"""The environment variables that `--agent-env` names, and those that tell `--agent command` the host's limits."""

import math
import os
import re
from collections.abc import Iterable

from gym_host.errors import ConfigurationError
from gym_host.limits import Limits

_NAME = re.compile("[A-Za-z_][A-Za-z0-9_]*")
_MAX_TIMEOUT_MS = 2**30 - 1
"""The sum of two timeouts must fit a JavaScript timer."""


def get_limit_variables(limits: Limits, model_timeout: float, context_length: int | None) -> dict[str, str]:
    """Return the variables that report the limits. None has a setting's name, which a nested gym-host would read."""
    timeouts = {"TOOL": limits.tool_timeout, "MODEL": model_timeout, "EPISODE": limits.episode_timeout}
    variables = {
        f"GYM_HOST_{name}_TIMEOUT_MS": str(math.ceil(min(seconds * 1000, _MAX_TIMEOUT_MS)))
        for name, seconds in timeouts.items()
    }
    return variables | ({"GYM_HOST_CONTEXT_TOKENS": str(context_length)} if context_length else {})


def get_named_variables(names: Iterable[str]) -> dict[str, str]:
    """Return the variables that `--agent-env` names. An error never quotes a value."""
    variables = {}
    for argument in names:
        name, separator, _ = argument.partition("=")
        if not _NAME.fullmatch(name):
            raise ConfigurationError("--agent-env takes the name of one variable; repeat the flag for several.")
        if separator:
            raise ConfigurationError(f"--agent-env takes no value: export {name}, and give --agent-env {name}.")
        if name.startswith("GYM_HOST_"):
            raise ConfigurationError(f"--agent-env cannot name {name}: GYM_HOST_* variables are the host's own.")
        if name not in os.environ:
            raise ConfigurationError(f"--agent-env names {name}, which is not set; export it, or leave it out.")
        variables[name] = os.environ[name]
    return variables
