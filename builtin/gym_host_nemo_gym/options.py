"""This plugin's flags, which are added to `AgentOptions` and `ServerOptions`."""

from pydantic import Field

from gym_host.declarations import declaration
from gym_host.http_client.pool import HttpAddress
from gym_host.limits import Options


class RemoteAgentOptions(Options):
    """Agent"""

    agent_url: HttpAddress | None = Field(None, description="The agent server that --agent remote drives.")


class VerifyOptions(Options):
    """Server"""

    first_turn_only: bool = Field(False, description="Let /verify grade a multi-turn task after its first turn.")


@declaration(tryfirst=True)
def gym_agent_options() -> type[Options]:
    return RemoteAgentOptions


@declaration
def gym_server_options() -> type[Options]:
    return VerifyOptions
