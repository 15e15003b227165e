"""A call whose client stopped waiting is marked in the record, over each protocol and through another worker."""

import asyncio
import contextlib

import httpx
import pytest

from helpers.servers import create_http_client, http_host, open_episode, submit_turn
from helpers.waiting import wait_until

PLUGIN = """
import asyncio
from pathlib import Path
from gym_host import Grade, environment

DIRECTORY = Path(__file__).parent

async def wait() -> str:
    "Return once the test has created the file `proceed`."
    (DIRECTORY / "entered").touch()
    while not (DIRECTORY / "proceed").exists():
        await asyncio.sleep(0.01)
    return "done"

@environment(tasks=[{"prompt": "Wait."}])
async def waiter(episode):
    await (await episode.agent(tools=[wait])).respond()
    return Grade(reward=1)
"""
CALL = {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {"name": "wait"}}
CANCEL = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 7}}
ACCEPT = {"Accept": "application/json, text/event-stream"}


@pytest.fixture
def plugin(tmp_path):
    (path := tmp_path / "waiter.py").write_text(PLUGIN)
    return path


async def start_call(http, token, plugin, path):
    call = asyncio.create_task(http.post(path, json=CALL if path.endswith("/mcp") else {}, headers=token | ACCEPT))
    await wait_until(plugin.with_name("entered").exists)
    return call


async def disconnect(call):
    call.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await call


async def get_disconnect_flags(http, state, token, plugin):
    """End the waiting call, make one that is awaited, and return the `client_disconnected` of each."""
    await http.get("/health")
    plugin.with_name("proceed").touch()
    await http.post("/wait", headers=token)
    calls = (await submit_turn(http, state))["result"]["tool_calls"]
    assert [call["status"] for call in calls] == ["ran", "ran"]
    return [call.get("client_disconnected") for call in calls]


@pytest.mark.parametrize("path", ["/wait", "/mcp"])
async def test_call_is_marked_after_a_disconnect(plugin, path):
    async with http_host(plugin) as http:
        state, token = await open_episode(http)
        await disconnect(await start_call(http, token, plugin, path))
        assert await get_disconnect_flags(http, state, token, plugin) == [True, None]


@pytest.mark.parametrize("is_own_episode", [True, False])
async def test_call_is_marked_after_its_own_episodes_mcp_cancellation(plugin, is_own_episode):
    async with http_host(plugin) as http:
        (state, token), (_, other_token) = await open_episode(http), await open_episode(http)
        call = await start_call(http, token, plugin, "/mcp")
        headers = (token if is_own_episode else other_token) | ACCEPT
        assert (await http.post("/mcp", json=CANCEL, headers=headers)).status_code == 202
        assert await get_disconnect_flags(http, state, token, plugin) == [is_own_episode or None, None]
        await call


@pytest.mark.slow
async def test_forwarded_call_is_marked_after_a_disconnect(plugin, start_host):
    host = start_host("--plugin", plugin, "--workers", 2)
    async with create_http_client(host.url) as http:
        (state, token), (other, _) = await open_episode(http), await open_episode(http)
        owner_url, other_url = (httpx.URL(entry["tool_accesses"][0]["base_url"]) for entry in (state, other))
        assert owner_url.port != other_url.port
        await disconnect(await start_call(http, token, plugin, str(other_url.join("/wait"))))
        await asyncio.sleep(1.5)  # the forwarding worker polls for a disconnect
        assert await get_disconnect_flags(http, state, token, plugin) == [True, None]
    assert "Traceback" not in host.output
