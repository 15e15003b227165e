"""Hosts and ASGI apps on loopback, and requests to them."""

from contextlib import asynccontextmanager

import httpx
import uvicorn

from gym_host.testing import serve


@asynccontextmanager
async def http_host(*plugins, **options):
    """Yield an HTTP client for a host that runs on a real socket in this event loop."""
    async with serve(plugins, **options) as url, create_http_client(url) as http:
        yield http


@asynccontextmanager
async def serve_asgi_app(app, port=0):
    """Serve `app` on loopback and yield its URL. The server stops accepting requests immediately on exit."""
    log_options = {"log_config": None, "log_level": "warning", "access_log": False}
    timeouts = {"timeout_keep_alive": 75, "timeout_graceful_shutdown": 2}
    config = uvicorn.Config(app, port=port, interface="asgi3", lifespan="off", ws="none", **log_options, **timeouts)
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup()
    try:
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        await server.shutdown()


def create_http_client(url, **options):
    return httpx.AsyncClient(base_url=url, timeout=60, trust_env=False, verify=False, **options)


async def open_episode(http, **body):
    """Open an episode, and return its state and the headers that authorize its tool calls."""
    response = await http.post("/v1/episodes", json=body)
    assert response.status_code == 201, response.text
    state = response.json()
    accesses = state.get("tool_accesses")
    return state, accesses[0]["headers"] if accesses else {}


async def submit_turn(http, state, output="Done.", **fields):
    response = await http.post(f"/v1/episodes/{state['id']}/turns", json={"output": output, **fields})
    assert response.status_code == 200, response.text
    return response.json()
