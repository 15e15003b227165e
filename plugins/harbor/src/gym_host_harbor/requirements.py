"""Checks a task's declared requirements against what the sandbox supports."""

import os
import re
from collections.abc import Collection, Iterator, Mapping

from gym_host_harbor.config import MAIN_SERVICE
from gym_host_harbor.errors import TaskRefusedError
from gym_host_harbor.task_loader import HarborTask

_COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")
_TEMPLATE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")


def check_requirements(task: HarborTask) -> None:
    if requirements := list(dict.fromkeys(_iter_unsupported_requirements(task))):
        raise TaskRefusedError(f"it needs {' and '.join(requirements)}, which the sandbox does not have")


def check_user(user: str | None) -> None:
    """Refuse a user other than root, for bubblewrap."""
    if (user or "").partition(":")[0] not in ("", "0", "root"):
        raise TaskRefusedError(f"it needs another user ({user!r}), which requires an image and a container engine")


def resolve_variables(variables: Mapping[str, str], allowed_names: Collection[str]) -> dict[str, str]:
    """Expand `${NAME}` and `${NAME:-default}`. Only the host's variables in `allowed_names` are read."""

    def resolve(value: str) -> str:
        if not (template := _TEMPLATE.fullmatch(value)):
            return value
        name, default = template.groups()
        if (resolved := os.environ.get(name, default) if name in allowed_names else default) is None:
            raise TaskRefusedError(f"it needs the host's variable {name!r}; set it, and name it in --set pass_env=")
        return resolved

    return {name: resolve(value) for name, value in variables.items()}


def _iter_unsupported_requirements(task: HarborTask) -> Iterator[str]:
    for definition in task.environments:
        environment = definition.config
        if any((definition.context / name).exists() for name in _COMPOSE_FILES):
            yield "compose"
        if environment.gpus:
            yield "a GPU"
        if environment.tpu is not None:
            yield "a TPU"
        if environment.mcp_servers:
            yield "MCP servers"
        if environment.os.lower() != "linux":
            yield f"another system ({environment.os!r})"
    for step in task.steps:
        services = [*(entry.service for entry in step.collect_commands), *(entry.service for entry in step.artifacts)]
        if not set(services) <= {None, MAIN_SERVICE}:
            yield "compose"
    if len({step.agent_user for step in task.steps}) > 1:
        yield "another agent user in each step"
