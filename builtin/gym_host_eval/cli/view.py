"""`gym-host view FILE [B]`: look at rollouts in a browser."""

import asyncio
import socket
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer
from pydantic import Field

from gym_host.cli.options import with_options
from gym_host.cli.terminal import escape_unprintable, format_count, print_notice
from gym_host.concurrency import process
from gym_host.http_client.pool import HttpAddress
from gym_host.limits import Options
from gym_host.paths import expand_path
from gym_host.server.asgi import App
from gym_host.server.listener import bind_socket, serve_app
from gym_host.server.options import ServerOptions, format_url, get_api_key
from gym_host_eval.viewer.app import create_viewer_app
from gym_host_eval.viewer.files import Files
from gym_host_eval.viewer.index import FollowedFile, Index
from gym_host_eval.viewer.suite import Suite

_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class ViewerOptions(Options):
    """Server"""

    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(8100, ge=0, le=65535, description="The port to listen on; 0 takes a free one.")
    no_auth: bool = Field(False, description="Listen beyond loopback without GYM_HOST_API_KEY.")
    public_url: HttpAddress | None = Field(None, description="The address of a proxy in front of the page.")


@with_options
def view(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A rollouts file, or a suite's directory.")],
    options: ViewerOptions,
    other: Annotated[Path | None, typer.Argument(metavar="[B]", help="Another run, to compare with the first.")] = None,
) -> None:
    """Look at rollouts in a browser: their summary, each transcript, and how two runs differ."""
    server = ServerOptions(**options.model_dump())
    get_api_key(server)
    with bind_socket(options.host, options.port) as listening_socket, ExitStack() as stack:
        source, description = _open_source([expand_path(path) for path in (file, other) if path], stack)
        address, port = listening_socket.getsockname()[:2]
        url = format_url(_LOOPBACK_BY_WILDCARD.get(address, address), port)
        process.run(
            _serve(create_viewer_app(source, server), listening_socket, f"gym-host shows {description} at {url}")
        )


def _open_source(paths: list[Path], stack: ExitStack) -> tuple[Files | Suite, str]:
    """Return what the viewer shows, and its description for the banner."""
    if len(paths) == 1 and paths[0].is_dir():
        suite = stack.enter_context(closing(Suite(paths[0])))
        return suite, f"the report of {escape_unprintable(str(suite.directory))}"
    followed = [stack.enter_context(closing(FollowedFile(path))) for path in paths]
    files = Files(followed)
    for followed_file in followed:
        _print_skipped_lines(followed_file.index)
    return files, " and ".join(_describe_index(followed_file.index) for followed_file in followed)


def _describe_index(index: Index) -> str:
    return f"{format_count(len(index.table), 'rollout')} of {escape_unprintable(str(index.path))}"


def _print_skipped_lines(index: Index) -> None:
    skipped = index.skipped
    for line in skipped.first:
        print_notice(f"{index.path}, line {line['line']} {line['reason']}; it is left out.")
    if unlisted_count := skipped.truncated + skipped.stray - len(skipped.first):
        print_notice(f"{index.path} has {format_count(unlisted_count, 'more line')} with no rollout.")


async def _serve(app: App, listening_socket: socket.socket, banner: str) -> None:
    async with serve_app(app, [listening_socket]):
        stop = asyncio.Event()
        process.on_stop_signal(stop.set)
        typer.echo(banner)
        await stop.wait()
