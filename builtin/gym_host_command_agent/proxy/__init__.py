"""The `--model-proxy` plugin, which serves the host's model to a command agent and records its calls."""

from typing import TYPE_CHECKING

from gym_host.plugins.hookspecs import hookimpl
from gym_host_command_agent.model_access import ProxiedAgent

if TYPE_CHECKING:
    from gym_host.server.gateway import GatewayConfig


@hookimpl
def gym_builtin_configure_gateway(config: GatewayConfig) -> None:
    from gym_host.server.middleware import Layer, Middleware
    from gym_host_command_agent.proxy.routes import ModelProxy

    runtime = config.runtime
    if runtime.setup.agent.model_proxy and isinstance(agent := runtime.agent, ProxiedAgent):
        proxy = ModelProxy(agent.options, runtime.pool, config.router)
        config.exit_stack.push_async_exit(proxy.model)
        config.middleware.append(Middleware(Layer.HEADER_AUTH, proxy.dispatch))
        agent.open_model_access = proxy.open
