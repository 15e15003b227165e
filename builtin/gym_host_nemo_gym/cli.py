"""`gym-host agent`: serve an agent until a stop signal."""

import functools

from pydantic import Field

from gym_host.cli.options import with_options
from gym_host.cli.serve import run_server
from gym_host.http_client.pool import HttpAddress
from gym_host.limits import Options
from gym_host.runtime.runtime import Runtime, Setup
from gym_host.server.options import ServerOptions
from gym_host.workers.service import ServerConfig
from gym_host_nemo_gym import create_agent_server


class ResourcesOptions(Options):
    """Resources Server"""

    resources_url: HttpAddress | None = Field(
        None, description="The Resources Server of this agent's own /run and /aggregate_metrics."
    )


@with_options
def serve_agent(setup: Setup, options: ServerOptions, resources: ResourcesOptions) -> None:
    """Serve Simple Agent, or the one that --agent names, to NeMo Gym or to a host with --agent remote."""
    create_runtime = functools.partial(create_agent_server, resources_url=resources.resources_url)
    run_server(ServerConfig(setup, options, create_runtime, _format_banner))


def _format_banner(runtime: Runtime, url: str) -> str:
    return (
        f"gym-host serves the agent {runtime.agent.name} at {url}\n"
        f"Drive it with: gym-host eval --plugin NAME --agent remote --agent-url {url} -o rollouts.jsonl"
    )
