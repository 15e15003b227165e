"""`respond(timeout=)` with each kind of player, and time that is excluded from timeouts."""

import asyncio
import json
import math
import shlex
import sys
from pathlib import Path

import pytest

import gym_host as gh
from gym_host.testing import ScriptedModel
from helpers.fake_clock import LIMIT
from helpers.proxied_agent import start_proxied_program
from helpers.servers import http_host
from helpers.session_helpers import get_base_url, serve_agent

call = ScriptedModel.call

PROGRAM = """
import os, urllib.request as web
for name in "earn", "dawdle":
    headers = {"Authorization": "Bearer " + os.environ["GYM_HOST_TOKEN"]}
    web.urlopen(web.Request(os.environ["GYM_HOST_TOOLS_URL"] + "/" + name, b"{}", headers))
"""


def make_timed_environment(clock, timeout=LIMIT):
    @gh.environment(tasks=[{"task_id": "t", "prompt": "Go."}], name="limited")
    async def play(episode):
        earned = []

        async def earn():
            earned.append(0.5)

        async def dawdle():
            clock.advance(LIMIT)
            await asyncio.Event().wait()

        agent = await episode.agent(tools=[earn, dawdle])
        turns = [await agent.respond(timeout=timeout), await agent.respond("More.", timeout=timeout)]
        return gh.Grade(reward=sum(earned), reasons=[turn.stop_reason for turn in turns])

    @play.solution
    async def solve(task, turn):
        await turn.call("earn")
        await turn.call("dawdle")

    return play


async def post_run(plugin, script=(), **options):
    async with ScriptedModel(script) as model, http_host(plugin, model_url=model.url, **options) as http:
        return (await http.post("/run", json={"task_id": "t"})).json()


def assert_graded(result):
    assert (result["reward"], result["stop_reason"]) == (0.5, "turn_timeout")
    assert result["reasons"] == ["turn_timeout", "turn_timeout"]


@pytest.mark.parametrize("agent", ["simple", "reference", "command"])
async def test_builtin_agents_are_graded_after_turn_timeout(clock, agent):
    options = {"agent_command": shlex.join([sys.executable, "-c", PROGRAM])} if agent == "command" else {}
    result = await post_run(make_timed_environment(clock), [call("earn"), call("dawdle")], agent=agent, **options)
    assert_graded(result)
    assert [record["status"] for record in result["tool_calls"]] == ["ran", "timed_out"]
    assert agent == "command" or result["response"]["output"][0]["name"] == "earn"


async def test_remote_agent_is_graded_after_turn_timeout(clock):
    async with (
        ScriptedModel([call("earn"), call("dawdle"), "Late."]) as model,
        serve_agent(model_url=model.url) as agent,
    ):
        assert_graded(await post_run(make_timed_environment(clock), agent="remote", agent_url=get_base_url(agent)))


async def test_command_agent_with_only_proxy_calls_is_graded_after_turn_timeout(clock, tmp_path):
    async with start_proxied_program(tmp_path, [call("own_tool")], make_timed_environment(clock)) as program:
        await program.chat()
        clock.advance(LIMIT)
        outcome = await program.wait_for_outcome()
    assert (outcome["reward"], outcome["stop_reason"]) == (0, "turn_timeout")
    assert outcome["response"]["agent_conversations"]


async def test_late_caller_is_graded_after_turn_timeout(clock):
    async with gh.Host([make_timed_environment(clock)]) as host:
        episode = await host.open_episode()
        await episode.call("earn")
        clock.advance(LIMIT)
        await asyncio.sleep(0)
        assert_graded((await episode.turn("Done.")).result.model_dump())


async def test_resources_session_is_graded_after_turn_timeout(clock):
    async with http_host(make_timed_environment(clock)) as http:
        await http.post("/seed_session", json={"task_id": "t", "prompt": "Go."})
        await http.post("/earn", json={})
        assert (await http.post("/dawdle", json={})).status_code == 504
        assert_graded((await http.post("/verify", json={"response": {"output": []}})).json())


def test_rollout_with_turn_timeout_replays_unchanged(clock, command):
    gh.evaluate([make_timed_environment(clock)], agent="reference", output="out.jsonl")
    (rollout,) = gh.read_rollouts("out.jsonl")
    rollout["tool_calls"][1]["duration_ms"] = 50  # the replay waits this long by the real clock
    Path("out.jsonl").write_text(json.dumps(rollout) + "\n")
    Path("limited.py").write_text(
        "import asyncio, gym_host as gh\n"
        "@gh.environment(tasks=[{'task_id': 't', 'prompt': 'Go.'}])\n"
        "async def limited(episode):\n"
        "    async def earn(): pass\n"
        "    async def dawdle(): await asyncio.Event().wait()\n"
        "    await (await episode.agent(tools=[earn, dawdle])).respond(timeout=200)\n"
        "    return 0.5\n"
    )
    assert command("replay", "out.jsonl", "--plugin", "limited.py", "--json").json["changed"] == 0


async def test_turn_timeout_is_cancelled_when_the_turn_ends(clock):
    @gh.environment(tasks=[{"task_id": "t", "prompt": "Go."}])
    async def slow_grader(episode):
        agent = await episode.agent()
        await agent.respond(timeout=LIMIT)
        clock.advance(LIMIT)
        await asyncio.sleep(0)
        return (await agent.respond("More.")).text == "Two."

    result = await post_run(slow_grader, ["One.", "Two."])
    assert (result["reward"], result["stop_reason"]) == (1, "completed")


async def test_turn_timeout_before_any_model_response_is_a_failure(clock):
    answered = asyncio.Event()

    async def hang(body):
        clock.advance(LIMIT)
        await answered.wait()
        return "Late."

    async with ScriptedModel(hang) as model, http_host(make_timed_environment(clock), model_url=model.url) as http:
        response = (await http.post("/run", json={"task_id": "t"})).json()
        answered.set()
    assert "before the agent said or called anything" in response["_ng_failure_message"]
    assert "reward" not in response and response["_ng_failure_terminal"] is False


async def test_turn_timeout_caused_by_an_outage_is_a_failure(clock):
    replies = [call("earn"), ScriptedModel.http(503), call("dawdle")]

    def script(body):
        clock.advance(LIMIT / 4)
        return replies.pop(0)

    assert "outages took part of it" in (await post_run(make_timed_environment(clock), script))["_ng_failure_message"]


@pytest.mark.parametrize("timeout", [0, -1, math.nan, math.inf, "60"])
async def test_invalid_turn_timeout_is_rejected(clock, timeout):
    assert "more than 0 seconds" in (await post_run(make_timed_environment(clock, timeout)))["_ng_failure_message"]


async def test_time_in_waiting_block_is_excluded_from_episode_timeout():
    @gh.environment(tasks=[{"task_id": "t", "prompt": "Go."}])
    async def builds(episode):
        with gh.waiting():
            await asyncio.sleep(0.8)
        return 1

    assert (await post_run(builds, episode_timeout=0.5))["reward"] == 1


def test_is_preview_is_true_only_for_the_tasks_command(command):
    Path("seen.py").write_text(
        "import gym_host as gh\n"
        "@gh.environment(tasks=[{'task_id': 't'}])\n"
        "async def seen(episode):\n"
        "    await (await episode.agent()).respond(f'Preview: {episode.is_preview}')\n"
        "    return 1\n"
    )
    assert "Preview: True" in command("tasks", "--plugin", "seen.py").out
    command("eval", "--plugin", "seen.py", "--agent", "command", "--agent-command", "cat", "-o", "out.jsonl")
    assert "Preview: False" in Path("out.jsonl").read_text()
