"""`--mcp-config`, which is added to `PluginOptions`."""

import os
from typing import TYPE_CHECKING, Any

from pydantic import Field, field_validator

from gym_host.declarations import declaration
from gym_host.limits import Options, metavar

if TYPE_CHECKING:
    from gym_host.plugins.loading import Plugin


class McpOptions(Options):
    """Plugins"""

    mcp_config: list[str] = Field(
        [],
        description="An mcpServers file. Each of its servers is served as a toolset. Repeatable.",
        json_schema_extra=metavar("FILE"),
    )

    @field_validator("mcp_config", mode="before")
    @classmethod
    def _convert_paths(cls, value: Any) -> list[str]:
        paths = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            raise ValueError("each must be the path of a file")
        return list(dict.fromkeys(map(os.fspath, paths)))


@declaration
def gym_plugin_options() -> type[Options]:
    return McpOptions


@declaration
def gym_generated_plugins(options: McpOptions) -> list[Plugin]:
    if not options.mcp_config:
        return []
    from gym_host_mcp.client.plugins import load_server_plugins

    return load_server_plugins(options.mcp_config)
