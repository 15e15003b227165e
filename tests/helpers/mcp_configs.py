"""Commands and `mcpServers` files for the MCP servers in this directory."""

import json
import sys
from pathlib import Path

SERVER_COMMAND = [sys.executable, "-I", "-S", str(Path(__file__).with_name("mcp_stdio_server.py"))]
SERVER_ENTRY = {"command": SERVER_COMMAND[0], "args": SERVER_COMMAND[1:]}
HTTP_SERVER_SCRIPT = Path(__file__).with_name("mcp_http_server.py")


def write_mcp_config(directory, **servers):
    path = directory / "mcp.json"
    path.write_text(json.dumps({"mcpServers": servers}))
    return path
