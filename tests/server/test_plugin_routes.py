"""`gym_routes`: a plugin of one file adds HTTP and WebSocket routes."""

import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from fastapi import APIRouter, Request, WebSocket
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosedError, InvalidStatus

from gym_host import ConfigurationError, HostError, hookimpl
from helpers.servers import create_http_client, http_host, open_episode, submit_turn

PLUGIN = '''
import os
from fastapi import APIRouter, WebSocket
from gym_host import hookimpl

@hookimpl
def gym_routes(host):
    router = APIRouter()

    @router.post("/open/{task_id}")
    async def open_task(task_id: str, note: dict | None = None):
        """Open a task."""
        return {"id": (await host.open_episode(task_id=task_id)).id}

    @router.websocket("/play")
    async def play(socket: WebSocket):
        """Add each number that comes."""
        await socket.accept()
        async with await host.open_episode() as episode:
            async for count in socket.iter_json():
                await episode.call("increment_counter", {"count": count})
                await socket.send_json([(await episode.turn("Done.")).result.reward, os.getpid()])

    return router
'''
BASE = "/v1/plugins/my_routes"
KEY = {"Authorization": "Bearer key"}


@pytest.fixture
def plugin(tmp_path):
    (path := tmp_path / "my-routes.py").write_text(PLUGIN)
    return path


def socket(url, path=f"{BASE}/play", **options):
    return connect(str(url).rstrip("/").replace("http", "ws", 1) + path, proxy=None, **options)


async def play_episode(url, **options):
    async with socket(url, **options) as opened:
        await opened.send("3")
        return json.loads(await opened.recv())


async def get_handshake_status(url, **options):
    with pytest.raises(InvalidStatus) as raised:
        await play_episode(url, **options)
    return raised.value.response.status_code


def make_plugin(name, function):
    return SimpleNamespace(name=name, gym_routes=hookimpl(function))


async def test_episodes_of_plugin_routes_are_shared_with_the_host(plugin):
    async with http_host("example_counter", plugin) as http:
        assert (await play_episode(http.base_url))[0] == 1
        assert (await submit_turn(http, (await http.post(f"{BASE}/open/add-3")).json()))["result"]["reward"] == 0
        unknown = await http.post(f"{BASE}/open/add-4")
        assert unknown.status_code == 404 and "did you mean 'add-3'" in unknown.json()["detail"]
        assert 'outcome="graded"} 2' in (await http.get("/metrics")).text


async def test_http_and_websocket_routes_are_in_openapi_document(plugin):
    async with http_host("example_counter", plugin) as http:
        paths = (await http.get("/v1/openapi.json")).json()["paths"]
        assert paths[f"{BASE}/open/{{task_id}}"]["post"]["description"] == "Open a task."
        assert paths[f"{BASE}/play"]["get"]["description"] == "A WebSocket. Add each number that comes."
        assert (await http.get(f"{BASE}/play")).status_code == 426


async def test_nested_websocket_is_listed_and_host_error_closes_it_with_reason():
    inner, outer = APIRouter(), APIRouter()

    @inner.websocket("/play")
    async def refuse(socket: WebSocket):
        await socket.accept()
        raise HostError(422, "é" * 100)

    outer.include_router(inner, prefix="/inner")
    async with http_host("example_counter", make_plugin("my_routes", lambda: outer)) as http:
        assert (await http.get(f"{BASE}/inner/play")).status_code == 426
        async with socket(http.base_url, f"{BASE}/inner/play") as opened:
            await opened.wait_closed()
    assert (opened.close_code, opened.close_reason) == (1008, "é" * 61)


async def test_key_and_the_origin_are_checked(plugin, monkeypatch):
    monkeypatch.setenv("GYM_HOST_API_KEY", "key")
    async with http_host("example_counter", plugin) as http:
        for headers, status in (
            ({}, 401),
            ({"Authorization": "Bearer no"}, 401),
            (KEY | {"Origin": "http://a.b"}, 403),
        ):
            assert (await http.post(f"{BASE}/open/add-3", headers=headers)).status_code == status
            assert await get_handshake_status(http.base_url, additional_headers=headers) == status
        assert (await play_episode(http.base_url, additional_headers=KEY, origin=str(http.base_url).rstrip("/")))[
            0
        ] == 1


async def test_episode_token_is_rejected_by_plugin_routes(plugin):
    async with http_host("example_counter", plugin) as http:
        state, token = await open_episode(http)
        for http_status in (404, 410):
            assert (await http.post(f"{BASE}/open/add-3", headers=token)).status_code == http_status
            assert await get_handshake_status(http.base_url, additional_headers=token) == 404
            await submit_turn(http, state)


async def test_body_limit_applies_to_requests_and_websocket_messages(plugin):
    async def iter_chunks():
        yield b" " * 1001

    async with http_host("example_counter", plugin, max_body_bytes=1000) as http:
        for body in (b" " * 1001, iter_chunks()):
            assert (await http.post(f"{BASE}/open/add-3", content=body)).status_code == 413
        assert (await http.post(f"{BASE}/open/add-3", json={"a": 1})).status_code == 200
        async with socket(http.base_url) as opened:
            await opened.send(" " * 1001)
            with pytest.raises(ConnectionClosedError, match="1009"):
                await opened.recv()


async def test_plugin_routes_work_on_several_workers_without_logging_api_key(plugin, start_host):
    variables = {"GYM_HOST_API_KEY": "a-key-to-keep", "GYM_HOST_LOG_LEVEL": "debug"}
    host = start_host("--plugin", "example_counter", "--plugin", plugin, "--workers", 2, env=variables)
    key = {"Authorization": "Bearer a-key-to-keep"}
    async with create_http_client(host.url, headers=key) as http:
        workers = {(await open_episode(http))[0]["tool_accesses"][0]["base_url"] for _ in range(2)}
        results = [await play_episode(url, additional_headers=key) for url in (host.url, *workers)]
        assert [reward for reward, _ in results] == [1, 1, 1] and len({pid for _, pid in results}) == 2
        for url in workers:  # whichever worker opened it, any other finds the episode
            assert (await submit_turn(http, (await http.post(f"{url}{BASE}/open/add-3")).json()))[
                "status"
            ] == "finished"
    async with socket(host.url, additional_headers=key) as opened:
        host.process.terminate()
        await opened.wait_closed()
    assert host.process.wait(60) == 0 and "a-key-to-keep" not in host.output


async def test_hook_may_be_async_and_its_router_may_have_a_lifespan():
    events = []

    @asynccontextmanager
    async def lifespan(app):
        events.append("started")
        yield {"pool": "open"}
        events.append("stopped")

    async def gym_routes(host):
        router, names = APIRouter(lifespan=lifespan), [item["name"] for item in await host.environments()]

        @router.get("/")
        async def index(request: Request):
            return [*names, request.state.pool]

        return router

    async with http_host(make_plugin("alone", gym_routes), make_plugin("none", lambda: None)) as http:
        assert (await http.get("/v1/plugins/alone/")).json() == ["probe", "open"]
    assert events == ["started", "stopped"]


async def raise_key_error(host):
    raise KeyError("oops")


@pytest.mark.parametrize(
    ("functions", "expected_text"),
    [
        ([lambda: 5], "APIRouter, not int"),
        ([lambda: 1 / 0], "ZeroDivision"),
        ([raise_key_error], "oops"),
        ([APIRouter] * 2, ""),
    ],
)
async def test_gym_routes_error_names_the_plugin(functions, expected_text):
    plugins = [make_plugin("mine", (lambda: APIRouter()) if item is APIRouter else item) for item in functions]
    with pytest.raises(ConfigurationError, match=f"plugin 'mine'.*{expected_text or 'rename one'}"):
        await http_host("probe", *plugins).__aenter__()
