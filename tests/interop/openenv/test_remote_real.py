"""`openenv_remote` against servers that OpenEnv's own package runs."""

import asyncio
import json
import re
import subprocess
import sys

import pytest

import gym_host as gh
from gym_host.testing import ScriptedModel, check_plugin, check_resources_session_contract
from helpers.image_plugin import PHOTO

from .remote_servers import create_corridor_app, create_shop_app, run_server

PLUGINS = ["openenv_remote"]
KEY = "k3y-0f-the-s3rver-9f8e7d"


@pytest.fixture(scope="module")
def shop_url():
    with run_server(create_shop_app()) as url:
        yield url


@pytest.fixture(scope="module")
def corridor_url():
    with run_server(create_corridor_app()) as url:
        yield url


def make_host(url, **settings):
    return gh.Host(PLUGINS, settings={"url": url, **settings})


async def wait_for_end(episode):
    while (state := await episode.refresh()).status == "waiting":
        await asyncio.sleep(0.01)
    return state


async def run_cli(name, *arguments, url):
    argv = [sys.executable, "-m", "gym_host", name, "--plugin", "openenv_remote", "--set", f"url={url}", *arguments]
    process = await asyncio.to_thread(subprocess.run, argv, capture_output=True, text=True, timeout=100)
    assert process.returncode == 0, process.stderr
    return process.stdout


def reply_as_shopper(body):
    if price := re.search(r"price\W+(\d+)", json.dumps(body["messages"])):
        return ScriptedModel.call("verify_tool", {"price": int(price[1])})
    return ScriptedModel.call("look_up", {"item": "tea"})


async def test_server_tools_are_listed_and_callable(shop_url):
    async with make_host(shop_url) as host, await host.open_episode(task_id="seed-3") as episode:
        assert [tool["name"] for tool in episode.tools] == ["look_up", "photo", "queue", "verify_tool"]
        assert episode.messages[0]["content"].endswith("\n\nWhat does tea cost?")
        rejected = await episode.call("look_up", {"item": "coffee"})
        assert rejected.is_error
        assert "We sell only tea." in rejected.text
        assert json.loads((await episode.call("look_up", {"item": "tea"})).text) == {"price": 103}
        assert (await episode.call("photo", {})).output == [PHOTO]
        assert (await episode.call("verify_tool", {"price": 103})).ends == "episode"
        assert (await episode.turn("")).result.reward == 1


async def test_a_tool_that_the_server_times_out_is_a_retryable_failure(shop_url):
    async with make_host(shop_url) as host, await host.open_episode() as episode:
        await episode.call("queue", {"minutes": 60})
        failure = (await wait_for_end(episode)).failure
    assert (failure.failure_kind, failure.terminal) == ("openenv_timeout", False)


async def test_typed_actions_are_served_as_one_tool(corridor_url):
    async with (
        make_host(corridor_url, reward="sum", unfinished_reward=-9) as host,
        await host.open_episode(task={"goal": -1}) as episode,
    ):
        (tool,) = episode.tools
        assert list(tool["parameters"]["properties"]) == ["direction", "steps"]
        assert tool["parameters"]["properties"]["direction"]["enum"] == ["left", "right"]
        assert "too far" in (await episode.call("take_action", {"direction": "left", "steps": 6})).text
        assert (await episode.call("take_action", {"direction": "right"})).output == "position: 1"
        await episode.call("take_action", {"direction": "left", "steps": 2})
        result = (await episode.turn("")).result
    assert (result.reward, result.step_rewards, result.ending) == (0.75, [None, -0.25, 1], "done")


async def test_action_rejected_by_validator_gets_unfinished_reward(corridor_url):
    async with make_host(corridor_url, unfinished_reward=-9) as host, await host.open_episode() as episode:
        await episode.call("take_action", {"direction": "left"})
        assert (await episode.call("take_action", {"direction": "left", "steps": 0})).is_error
        result = (await episode.turn("")).result
    assert (result.reward, result.ending) == (-9, "session_ended")


async def test_an_action_that_is_too_large_is_graded():
    with run_server(create_shop_app(), ws_max_size=1000) as url:
        async with make_host(url) as host, await host.open_episode() as episode:
            assert (await episode.call("look_up", {"item": "t" * 2000})).is_error
            assert (await episode.turn("")).result.ending == "session_ended"


async def test_idle_session_answers_server_pings():
    with run_server(create_corridor_app(), ws_ping_interval=0.2, ws_ping_timeout=0.5) as url:
        async with make_host(url, unfinished_reward=-9) as host, await host.open_episode() as episode:
            await asyncio.sleep(2)
            assert (await episode.call("take_action", {"direction": "right"})).output == "position: 1"


async def test_server_at_capacity_is_retryable_failure(corridor_url):
    async with make_host(corridor_url) as other, await other.open_episode(), make_host(corridor_url, wait=0.3) as host:
        with pytest.raises(gh.EpisodeError, match=r"is full.*1/1") as caught:
            await host.open_episode()
    assert (caught.value.kind, caught.value.terminal) == ("unavailable", False)


async def test_a_server_that_stops_in_mid_episode_is_a_retryable_failure():
    server = run_server(create_corridor_app())
    async with make_host(server.__enter__()) as host, await host.open_episode() as episode:
        await asyncio.to_thread(server.__exit__, None, None, None)
        await episode.call("take_action", {"direction": "right"})
        failure = (await wait_for_end(episode)).failure
    assert (failure.failure_kind, failure.terminal) == ("resources_unreachable", False)


async def test_eval_needs_no_retries_on_single_session_server(corridor_url, tmp_path):
    async with ScriptedModel(lambda _: ScriptedModel.call("take_action", {"direction": "right"})) as model:
        options = ("--set", "unfinished_reward=-9", "--model", "m", "--model-url", model.url)
        await run_cli("eval", *options, "-o", tmp_path / "r.jsonl", url=corridor_url)
    rollouts = list(gh.read_rollouts(tmp_path / "r.jsonl"))
    assert [(rollout["reward"], rollout["run"]["episode_id"]["attempt"]) for rollout in rollouts] == [(1, 0)] * 10


async def test_tasks_output_can_be_evaluated_and_replayed(shop_url, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENENV_API_KEY", KEY)
    tasks, output = tmp_path / "tasks.jsonl", tmp_path / "rollouts.jsonl"
    tasks.write_text(await run_cli("tasks", "--set", "size=6", url=shop_url))
    async with ScriptedModel(reply_as_shopper) as model:
        await run_cli("eval", "--tasks", tasks, "--model", "m", "--model-url", model.url, "-o", output, url=shop_url)
    rollouts = list(gh.read_rollouts(output))
    assert [rollout["reward"] for rollout in rollouts] == [1] * 6
    assert {rollout["tool_calls"][-1]["arguments"]["price"] for rollout in rollouts} == set(range(100, 106))
    assert json.dumps(rollouts[0]["responses_create_params"]["input"]).count("What does tea cost?") == 1
    assert KEY not in output.read_text()
    await run_cli("replay", output, url=shop_url)


def test_plugin_passes_check(shop_url):
    assert "FAIL" not in check_plugin(PLUGINS, settings={"url": shop_url}, limit=2)


def test_resources_session_contract(corridor_url):
    check_resources_session_contract(PLUGINS, settings={"url": corridor_url, "unfinished_reward": -9})
