"""`MCPToolset(url=)` against a server of the SDK."""

import socket
import subprocess
import sys

import pytest

import gym_host as gh
from gym_host.failures import classify_error
from helpers.mcp_configs import HTTP_SERVER_SCRIPT, write_mcp_config

pytestmark = pytest.mark.slow
HEADERS = {"Authorization": "Bearer right-key"}


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        process = subprocess.Popen([sys.executable, HTTP_SERVER_SCRIPT, str(descriptor)], pass_fds=[descriptor])
    yield f"http://127.0.0.1:{port}"
    process.kill()
    process.wait()


async def test_results_and_failed_requests_are_classified(url, monkeypatch):
    monkeypatch.setenv("all_proxy", url.replace("http", "socks5"))  # loopback is always direct
    with pytest.raises(gh.ConfigurationError, match="HTTP status 401") as caught:
        async with gh.MCPToolset(url=f"{url}/mcp?key=private"):
            pass
    assert "private" not in str(caught.value)
    with pytest.raises(gh.ConfigurationError, match="HTTP status 404"):
        async with gh.MCPToolset(url=f"{url}/wrong", headers=HEADERS):
            pass
    async with gh.MCPToolset(url=f"{url}/mcp", headers=HEADERS) as toolset:
        assert not toolset.restorable
        assert (await toolset.call("get_forecast", {"city": "Oslo"})).output == {"city": "Oslo", "degrees": 20}
        assert (await toolset.call("get_forecast", {"city": "Atlantis"})).is_error
        assert (await toolset.call("get_map", {})).output[0].media_type == "image/png"
        assert (await toolset.call("echo", {"text": "status:413"})).is_error
        for status in (200, 429, 503):
            with pytest.raises(gh.EpisodeError) as caught:
                await toolset.call("echo", {"text": f"status:{status}"})
            assert classify_error(caught.value).cause == "outage"
        assert (await toolset.call("echo", {"text": "a" * 40_000})).output == "a" * 40_000


@pytest.mark.parametrize("entry", [{"path": "/mcp"}, {"path": "/mcp", "shared": True}, {"path": "/sse"}], ids=str)
async def test_server_that_dies_is_an_outage_for_this_and_later_episodes(url, tmp_path, monkeypatch, entry):
    monkeypatch.setenv("WEATHER", "right-key")
    server = {
        "url": url + entry["path"],
        "headers": {"Authorization": "Bearer ${WEATHER}"},
        "shared": "shared" in entry,
    }
    async with gh.Host([], mcp_config=write_mcp_config(tmp_path, weather=server), tool_timeout=30) as host:
        episode = await host.open_episode()
        assert (await episode.call("echo", {"text": "a"})).text == "a"
        await episode.call("crash")
        assert (await episode.close()).failure.cause == "outage"
        with pytest.raises(gh.EpisodeError) as caught:
            later = await host.open_episode()  # only a shared session opens without a request
            await later.call("echo", {"text": "a"})
            raise (await later.close()).failure.to_error()
        assert classify_error(caught.value).cause == "outage"


async def test_address_that_never_answered_is_an_operator_error():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        with pytest.raises(gh.ConfigurationError, match="cannot be reached: ConnectError"):
            async with gh.MCPToolset(url=f"http://127.0.0.1:{unlistening.getsockname()[1]}/mcp"):
                pass
