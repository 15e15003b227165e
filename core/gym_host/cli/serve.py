"""`gym-host --plugin NAME`: serve until a stop signal."""

__lazy_modules__ = ["gym_host.workers.supervisor"]

import functools

import typer

from gym_host.cli.banner import format_banner
from gym_host.cli.options import with_options
from gym_host.concurrency import process
from gym_host.declarations import get_option_hooks
from gym_host.runtime.runtime import Runtime, Setup
from gym_host.server.options import ServerOptions, get_api_key
from gym_host.workers.service import ServerConfig, serve_in_process
from gym_host.workers.supervisor import supervise


@with_options
def serve(setup: Setup, options: ServerOptions) -> None:
    """Serve plugins over HTTP. This is what gym-host does when no command is given."""
    run_server(
        ServerConfig(
            setup, options, Runtime, functools.partial(format_banner, has_api_key=get_api_key(options) is not None)
        )
    )


def run_server(plan: ServerConfig) -> None:
    """Serve `plan` in this process or in workers, and exit with the server's status."""
    if not (get_api_key(plan.options) or plan.options.no_auth):
        get_option_hooks().gym_check_keyless_server(options=plan.setup.agent)
    if plan.options.workers == 1:
        raise typer.Exit(process.run(serve_in_process(plan)))
    raise typer.Exit(process.run(supervise(plan)))
