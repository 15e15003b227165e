"""OpenEnv's own clients, and its validator, against a host with `--plugin openenv`."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from openenv import GenericEnvClient
from openenv.core import Action, MCPToolClient
from openenv.core.env_server.mcp_types import CallToolAction, ListToolsAction

import gym_host as gh
from helpers.waiting import wait_until

COUNTER = "/v1/plugins/openenv/example_counter"
PLUGINS = ["example_counter", "openenv"]


class MessageAction(Action):
    message: str


def make_increment_action(count):
    return {"type": "call_tool", "tool_name": "increment_counter", "arguments": {"count": count}}


def test_the_manuals_examples(gym_serve, capsys):
    url = gym_serve(PLUGINS)
    page = (Path(__file__).parents[3] / "plugins/openenv/README.md").read_text()
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example.replace("http://127.0.0.1:8000", url), {"__name__": "example"})
    assert capsys.readouterr().out == "Add 1, then 2.\nTrue 1.0\n1.0\n"


def test_validate_passes(gym_serve):
    command = [Path(sys.executable).with_name("openenv"), "validate", "--json", "--url", gym_serve(PLUGINS) + COUNTER]
    process = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert process.returncode == 0, process.stdout + process.stderr
    report = json.loads(process.stdout)
    assert [criterion["passed"] for criterion in report["criteria"]] == [True] * 6
    assert report["standard_profile"] == "openenv-http/1.x"


async def test_generic_clients_on_several_workers_with_a_key(start_host):
    host = start_host("--plugin", PLUGINS[0], "--plugin", "openenv", "--workers", 2, env={"GYM_HOST_API_KEY": "sesame"})
    url, key = host.url + COUNTER, {"Authorization": "Bearer sesame"}

    async def play(count):
        async with GenericEnvClient(url, headers=key) as env:
            await env.reset(seed=0, episode_id=f"e{count}")
            assert (await env.step(make_increment_action(count))).observation["result"]["data"] == 3 + count
            assert (await env.state())["episode_id"] == f"e{count}"
            return (await env.step(MessageAction(message="Done."))).reward

    assert await asyncio.gather(*map(play, range(12))) == [count == 3 for count in range(12)]
    with pytest.raises(ConnectionError, match="401"):
        await GenericEnvClient(url).connect()
    with pytest.raises(RuntimeError, match="needs a host of one worker"):
        await MCPToolClient(url, headers=key).connect()


async def test_mcp_tool_client_lists_and_calls_tools(gym_serve, monkeypatch):
    monkeypatch.setenv("GYM_HOST_API_KEY", "sesame")
    async with MCPToolClient(gym_serve(PLUGINS) + COUNTER, headers={"Authorization": "Bearer sesame"}) as env:
        with pytest.raises(RuntimeError, match="send a reset first"):
            await env.call_tool("get_counter_value")
        assert (await env.reset()).observation.prompt == "Add 1, then 2."
        tools = await env.list_tools()
        assert tools == (await env.step(ListToolsAction())).observation.tools
        assert (tools[0].name, tools[0].input_schema["required"]) == ("increment_counter", ["count"])
        assert await env.call_tool("increment_counter", count=1) == 4
        step = await env.step(CallToolAction(tool_name="increment_counter", arguments={"count": 2}))
        assert (step.observation.result["data"], step.observation.error, step.reward) == (6, None, None)
        with pytest.raises(RuntimeError, match="were rejected"):
            await env.call_tool("increment_counter", count="many")
        step = await env.step(CallToolAction(tool_name="nothing"))
        assert step.observation.error.error_type == "tool_not_found"
        step = await env.step(MessageAction(message="Done."))
        assert (step.done, step.reward, step.observation.metadata["stop_reason"]) == (True, 1, "completed")


async def test_errors_reach_the_caller_with_their_reasons(gym_serve):
    url = gym_serve(PLUGINS, max_episodes=1, queue_timeout=0) + COUNTER
    async with GenericEnvClient(url) as first, GenericEnvClient(url) as second:
        await first.reset()
        with pytest.raises(RuntimeError, match="CAPACITY_REACHED"):
            await second.reset()
    async with GenericEnvClient(url + "s") as env:
        with pytest.raises(RuntimeError, match="with one of: example_counter"):
            await env.reset()


@pytest.mark.parametrize("client", [GenericEnvClient, MCPToolClient])
async def test_client_timeout_releases_episode_and_allows_reset(gym_serve, client):
    cleaned = []

    @gh.environment(tasks=[{"prompt": "Wait."}])
    async def slow(episode):
        async def wait() -> None:
            """Take ten minutes."""
            await asyncio.sleep(600)

        episode.cleanup.register_cleanup("note", lambda: cleaned.append(True))
        await (await episode.agent(tools=[wait])).respond()
        return 0.5

    async with client(gym_serve([slow, "openenv"]) + "/v1/plugins/openenv/slow", message_timeout_s=2) as env:
        await env.reset()
        with pytest.raises(TimeoutError):
            await env.step(CallToolAction(tool_name="wait"))
        await wait_until(lambda: cleaned)
        with pytest.raises(RuntimeError, match="send a reset first"):
            await env.step(MessageAction(message="Done."))
        await env.reset()
        assert (await env.step(MessageAction(message="Done."))).reward == 0.5
