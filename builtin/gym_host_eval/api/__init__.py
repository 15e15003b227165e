"""Serves what `eval --url` needs from a host, and groups of rollouts for trainers."""

from typing import TYPE_CHECKING, Any

from gym_host.plugins.hookspecs import hookimpl

if TYPE_CHECKING:
    from gym_host.runtime.catalog import LoadedEnvironment
    from gym_host.runtime.runtime import Runtime
    from gym_host.server.app import Routes


@hookimpl(trylast=True)  # its description of `GET /v1/environments` replaces the core's
def gym_builtin_routes(routes: Routes) -> None:
    from gym_host_eval.api import routes as eval_routes
    from gym_host_eval.groups import routes as group_routes

    eval_routes.add_routes(routes)
    group_routes.add_routes(routes)


@hookimpl
def gym_builtin_describe_environment(runtime: Runtime, loaded: LoadedEnvironment) -> dict[str, Any]:
    from gym_host_eval.rollouts.provenance import describe_environment_setup

    return describe_environment_setup(runtime, loaded)
