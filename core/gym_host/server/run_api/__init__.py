"""Serves /run: a whole episode in one request, played by the agent of the host."""

from typing import TYPE_CHECKING

from gym_host.plugins.hookspecs import hookimpl

if TYPE_CHECKING:
    from gym_host.server.app import Routes


@hookimpl(tryfirst=True)  # routes are matched in order
def gym_builtin_routes(routes: Routes) -> None:
    from gym_host.server.run_api.routes import add_routes

    add_routes(routes)
