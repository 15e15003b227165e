"""Serves the playground at /ui and the API reference at /docs."""

from typing import TYPE_CHECKING

from gym_host.plugins.hookspecs import hookimpl

if TYPE_CHECKING:
    from gym_host.server.app import Routes


@hookimpl
def gym_builtin_routes(routes: Routes) -> None:
    from gym_host_web.routes import add_routes

    add_routes(routes)


@hookimpl
def gym_builtin_banner_lines(url: str) -> list[str]:
    return [f"Play a task in your browser: {url}/ui", f"Read about the routes:       {url}/docs"]
