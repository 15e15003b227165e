"""Serves /v1/episodes, /v1/tasks and /v1/environments: episodes that the client drives."""

from typing import TYPE_CHECKING

from gym_host.plugins.hookspecs import hookimpl

if TYPE_CHECKING:
    from gym_host.server.app import Routes


@hookimpl
def gym_builtin_routes(routes: Routes) -> None:
    from gym_host.server.episodes_api.routes import add_routes

    add_routes(routes)
