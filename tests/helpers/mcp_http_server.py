"""An MCP server on the installed SDK: `python mcp_http_server.py SOCKET_FD`. It is at /mcp, and over SSE at /sse."""

import asyncio
import os
import sys

import uvicorn
from pydantic import BaseModel
from starlette.responses import Response

try:
    from mcp.server.mcpserver import Image, MCPServer
except ImportError:
    from mcp.server.fastmcp import FastMCP as MCPServer
    from mcp.server.fastmcp import Image

server = MCPServer("weather", log_level="ERROR")


class Forecast(BaseModel):
    city: str
    degrees: int


@server.tool()
def get_forecast(city: str) -> Forecast:
    """Return a city's forecast."""
    if city == "Atlantis":
        raise ValueError("no such city")
    return Forecast(city=city, degrees=20)


@server.tool()
def get_map() -> Image:
    """Return the weather map."""
    return Image(data=b"\x89PNG\r\n\x1a\n pixels", format="png")


@server.tool()
def echo(text: str) -> str:
    """Return the text."""
    return text


@server.tool()
async def crash() -> str:
    """Exit after the response headers are sent."""
    await asyncio.sleep(0.1)
    os._exit(1)


def build_app():
    """A request whose body has `status:N` gets that HTTP status."""
    streamable_app, sse_app = server.streamable_http_app(), server.sse_app()

    async def app(scope, receive, send):
        if scope["type"] != "http":
            return await streamable_app(scope, receive, send)
        if (b"authorization", b"Bearer right-key") not in scope["headers"]:
            return await Response(status_code=401)(scope, receive, send)
        unread = [await receive()]
        if status := unread[0].get("body", b"").partition(b"status:")[2][:3]:
            return await Response("<html>", status_code=int(status))(scope, receive, send)

        async def receive_again():
            return unread.pop() if unread else await receive()

        return await (streamable_app if scope["path"] == "/mcp" else sse_app)(scope, receive_again, send)

    return app


if __name__ == "__main__":
    uvicorn.run(build_app(), fd=int(sys.argv[1]), log_level="critical")
