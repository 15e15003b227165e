"""MCP servers as toolsets: `MCPToolset` and `--mcp-config`."""
