"""Shared helpers for the tests of Resources sessions and agent sessions."""

import asyncio
import json
from contextlib import asynccontextmanager
from http.cookiejar import CookieJar, DefaultCookiePolicy
from types import SimpleNamespace

from fastapi import Request, Response

from gym_host import hookimpl
from gym_host.runtime.host import build_setup
from gym_host.server.listener import serve_runtime
from gym_host.server.options import ServerOptions
from gym_host.testing import ScriptedModel, serve
from gym_host_nemo_gym import create_agent_server
from helpers.servers import create_http_client, serve_asgi_app

EPISODE = {"rollout_id": "r", "attempt": 0}
COUNTER = {"initial_count": 3, "expected_count": 6}


def create_cookieless_client(url):
    """Create a client that, like NeMo Gym's, stores no cookies and sends only explicit ones."""
    return create_http_client(url, cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])))


def get_cookie_header(response):
    """Return request headers with the cookie that `response` set."""
    assert response.status_code == 200, response.text
    return {"Cookie": response.headers["set-cookie"].partition(";")[0]}


def make_counter_script(*counts):
    """Return a stateless model script that calls `increment_counter` once for each of `counts`."""

    def script(body):
        step = sum(message["role"] == "tool" for message in body["messages"])
        return ScriptedModel.call("increment_counter", {"count": counts[step]}) if step < len(counts) else "Done."

    return script


@asynccontextmanager
async def serve_host(*plugins, **options):
    async with serve(plugins, **options) as url, create_cookieless_client(url) as http:
        yield http


def get_base_url(http):
    return str(http.base_url).rstrip("/")


@asynccontextmanager
async def serve_agent(agent=None, *, resources_url=None, **options):
    """Yield a client for `gym-host agent` in this event loop, with Simple Agent or an agent class."""
    plugins = [SimpleNamespace(name="own", gym_agents=hookimpl(lambda: [agent]))] if agent else []
    setup = build_setup(plugins, None, None, {**options, "agent": agent.name if agent else "simple"})
    async with (
        create_agent_server(setup, resources_url) as agent_runtime,
        serve_runtime(agent_runtime, ServerOptions(port=0)) as url,
        create_cookieless_client(url) as http,
    ):
        yield http


@asynccontextmanager
async def serve_stub(handler):
    """Yield a URL and a list of received requests. `handler(path, body)` returns a `Response` or a JSON body."""
    requests = []

    async def app(scope, receive, send):
        request = Request(scope, receive)
        body = await request.json()
        requests.append(
            SimpleNamespace(path=scope["path"], body=body, cookies=request.cookies, headers=request.headers)
        )
        response = handler(scope["path"], body)
        await (response if isinstance(response, Response) else make_json_response(response))(scope, receive, send)

    async with serve_asgi_app(app) as url:
        yield url, requests


def make_json_response(fields, status=200, cookie=None):
    return Response(json.dumps(fields), status, cookie and {"Set-Cookie": cookie}, "application/json")


@asynccontextmanager
async def drop_first_responses(url, *paths):
    """Run a proxy that closes the connection instead of forwarding the first response on each of `paths`.

    Yields its URL and the set of paths whose response has not been dropped yet.
    """
    pending_paths, writers = set(paths), []

    async def read_message(reader):
        head = await reader.readuntil(b"\r\n\r\n")
        length = int(head.lower().partition(b"content-length:")[2].partition(b"\r")[0])
        return head + await reader.readexactly(length)

    async def relay(reader, writer):
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
        writers.append(writer)
        try:
            while True:
                upstream_writer.write(request := await read_message(reader))
                response = await read_message(upstream_reader)
                if (path := request.split()[1].decode()) in pending_paths:
                    return pending_paths.remove(path)
                writer.write(response)
        except asyncio.IncompleteReadError, ConnectionError:
            return None
        finally:
            writer.close()
            upstream_writer.close()

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        try:
            yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", pending_paths
        finally:
            for writer in writers:
                writer.close()
