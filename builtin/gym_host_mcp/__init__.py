"""Serves each episode's tools over MCP, at /mcp."""

from typing import TYPE_CHECKING

from gym_host.plugins.hookspecs import hookimpl
from gym_host.tools.served import MCPConnection, MCPToolAccess

if TYPE_CHECKING:
    from gym_host.server.app import Routes
    from gym_host.server.gateway import GatewayConfig


@hookimpl
def gym_builtin_configure_gateway(config: GatewayConfig) -> None:
    from gym_host_mcp.endpoint import McpEndpoint

    endpoint = McpEndpoint(config.runtime.pool.limits)
    config.exit_stack.push_async_callback(endpoint.close)
    config.tool_routes.update({"/mcp": endpoint, "/mcp/": endpoint})
    config.runtime.pool.tool_protocols.append(_build_tool_access)


@hookimpl
def gym_builtin_routes(routes: Routes) -> None:
    routes.references.append("gym_host_mcp.reference")


def _build_tool_access(base_url: str, headers: dict[str, str]) -> MCPToolAccess:
    return MCPToolAccess(name="episode_mcp", connection=MCPConnection(url=f"{base_url}/mcp", headers=headers))
