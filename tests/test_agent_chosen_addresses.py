"""A connection error is the agent's mistake, not an outage, if the call's arguments hold the address."""

import asyncio
import socket
import urllib.request
from urllib.parse import urlsplit

import aiohttp
import httpx
import pytest

from gym_host.failures import classify_tool_error


async def fetch_with_aiohttp(url):
    async with aiohttp.ClientSession() as session:
        await session.get(url)


async def fetch_with_httpx(url):
    async with httpx.AsyncClient(trust_env=False) as client:
        await client.get(url)


CLIENTS = {
    "aiohttp": lambda url: asyncio.run(fetch_with_aiohttp(url)),
    "httpx": lambda url: asyncio.run(fetch_with_httpx(url)),
    "urllib": lambda url: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url),
    "socket": lambda url: socket.create_connection(("127.0.0.1", urlsplit(url).port)),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_refused_connection_is_an_outage_unless_the_arguments_hold_its_address(client):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        port = unlistening.getsockname()[1]
        url = f"http://127.0.0.1:{port}/page"
        with pytest.raises((OSError, httpx.ConnectError)) as raised:
            CLIENTS[client](url)
    for arguments in ({"url": url}, {"host": "127.0.0.1", "port": port}):
        assert classify_tool_error(raised.value, "fetch", arguments) is None
    for arguments in ({}, {"url": "http://127.0.0.1/page"}, {"url": f"http://127.0.0.10:{port}"}, {"count": port}):
        assert classify_tool_error(raised.value, "fetch", arguments).kind == "tool_unreachable"


@pytest.mark.parametrize(
    ("arguments", "is_outage"),
    [({"url": "https://Search/a"}, False), ({"search": "a"}, True), ({"query": "search for a"}, True)],
)
def test_host_on_a_default_port_matches_only_in_an_address(arguments, is_outage):
    error = httpx.ConnectError("Name or service not known", request=httpx.Request("GET", "https://search/a"))
    assert (classify_tool_error(error, "fetch", arguments) is not None) == is_outage
