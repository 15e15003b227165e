"""Forks and checkpoints, and the journals with which an episode outlives its process."""

from typing import TYPE_CHECKING

from gym_host.plugins.hookspecs import hookimpl

if TYPE_CHECKING:
    from gym_host.runtime.episode_service import Checkpoints
    from gym_host.runtime.runtime import Runtime
    from gym_host.server.app import Routes
    from gym_host.server.gateway import GatewayConfig


@hookimpl
def gym_builtin_create_checkpoints(runtime: Runtime) -> Checkpoints:
    from gym_host_checkpoints.service import CheckpointService

    return CheckpointService(runtime)


@hookimpl(tryfirst=True)  # before another plugin keeps the service that this replaces
def gym_builtin_configure_gateway(config: GatewayConfig) -> None:
    if config.router.address.is_durable:
        from gym_host_checkpoints.durable_service import install_durable_service

        install_durable_service(config)


@hookimpl
def gym_builtin_routes(routes: Routes) -> None:
    from gym_host_checkpoints.routes import add_routes

    add_routes(routes)
