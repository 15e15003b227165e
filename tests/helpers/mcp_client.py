"""A client for version 1 or 2 of the official MCP SDK."""

from contextlib import asynccontextmanager
from importlib.metadata import version

from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client

SDK_MAJOR_VERSION = int(version("mcp").partition(".")[0])
MODES = ("legacy",) if SDK_MAJOR_VERSION == 1 else ("legacy", "auto")
"""`legacy` uses the `initialize` handshake; `auto` selects the newest protocol version that the server supports."""


@asynccontextmanager
async def connect(url, headers, mode):
    if SDK_MAJOR_VERSION == 1:
        from httpx import AsyncClient
    else:
        from httpx2 import AsyncClient
        from mcp import Client

    async with AsyncClient(headers=headers, timeout=60, trust_env=False, verify=False) as http:
        transport = streamable_http_client(url, http_client=http)
        if SDK_MAJOR_VERSION == 1:
            async with transport as (read, write, _), ClientSession(read, write) as session:
                await session.initialize()
                yield session
        else:
            async with Client(transport, mode=mode) as client:
                yield client


def dump_wire_format(model):
    """Dump `model` with the protocol's field names, which are the same in both SDK versions."""
    return model.model_dump(by_alias=True, exclude_none=True)
