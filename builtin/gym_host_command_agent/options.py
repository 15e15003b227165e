"""The command agent's flags, which are added to `AgentOptions`."""

import os
from typing import TYPE_CHECKING, Any

from pydantic import Field, field_validator

from gym_host.declarations import declaration
from gym_host.errors import ConfigurationError
from gym_host.limits import Options, metavar
from gym_host.paths import expand_path

if TYPE_CHECKING:
    from gym_host.agents.options import AgentOptions


class CommandAgentOptions(Options):
    """Agent"""

    agent_command: str | None = Field(None, description="The command that --agent command runs for each turn.")
    agent_bind: list[str] = Field(
        [],
        description="Show the command's program, read-only, in the environment's sandbox. Repeatable.",
        json_schema_extra=metavar("PATH"),
    )
    agent_env: list[str] = Field(
        [], description="A variable that --agent command inherits. Repeatable.", json_schema_extra=metavar("NAME")
    )
    model_proxy: bool = Field(False, description="Give --agent command the host's model, and record its calls.")
    context_length: int | None = Field(
        None, ge=1, description="The model's context length, for --agent command. Default: what its /models reports."
    )

    @field_validator("agent_bind", mode="before")
    @classmethod
    def _make_paths_absolute(cls, value: Any) -> list[str]:
        paths = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(path, str | os.PathLike) and os.fspath(path) and "\0" not in str(path) for path in paths):
            raise ValueError("each must be the path of a file or a directory")
        return [os.path.abspath(expand_path(path)) for path in paths]  # noqa: PTH100

    @field_validator("agent_env", mode="before")
    @classmethod
    def _wrap_single_name(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names


@declaration
def gym_agent_options() -> type[Options]:
    return CommandAgentOptions


@declaration
def gym_implied_plugin(options: AgentOptions) -> str | None:
    return "model_proxy" if options.model_proxy else None


@declaration
def gym_check_agent(options: AgentOptions, agent_class: Any) -> None:
    from gym_host_command_agent.model_access import ProxiedAgent

    if options.model_proxy and not issubclass(agent_class, ProxiedAgent):
        raise ConfigurationError(f"--model-proxy is for --agent command, and the agent is {agent_class.name!r}.")
    if options.token_ids and not options.model_proxy and issubclass(agent_class, ProxiedAgent):
        raise ConfigurationError(
            f"the host does not see the model calls of agent {agent_class.name!r}, so it cannot record --token-ids; "
            "give --model-proxy."
        )


@declaration
def gym_check_keyless_server(options: AgentOptions) -> None:
    from gym_host.plugins.discovery import normalize_name

    if normalize_name(options.agent) == "command":
        raise ConfigurationError(
            "--agent command could call this server's routes, and read the tasks' answers there: "
            "set GYM_HOST_API_KEY, or give --no-auth."
        )
