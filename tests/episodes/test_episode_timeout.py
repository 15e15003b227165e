"""Whether an episode that reaches `--episode-timeout` is graded or fails."""

import asyncio

import pytest

from gym_host import Grade, Host, ModelClient, ModelSettings, TypedToolset, episode_tool
from gym_host.testing import ScriptedModel
from helpers.environments import define_environment, define_tool_environment
from helpers.fake_clock import LIMIT
from helpers.servers import http_host

call = ScriptedModel.call


class Tools:
    reward = 0

    def __init__(self, clock):
        self._clock = clock

    @episode_tool
    async def earn(self):
        self.reward = 0.5

    @episode_tool
    async def dawdle(self):
        await hang(self._clock)


async def hang(clock, seconds=LIMIT):
    clock.advance(seconds)
    await asyncio.Event().wait()


@pytest.fixture
def tools(clock):
    return lambda: Tools(clock)


async def post_run(plugin, script, **options):
    async with (
        ScriptedModel(script) as model,
        http_host(plugin, model_url=model.url, episode_timeout=LIMIT, **options) as http,
    ):
        return (await http.post("/run", json={"task_id": "t"})).json()


async def test_agent_is_graded_when_a_slow_call_exceeds_episode_timeout(tools):
    result = await post_run(define_tool_environment(tools, turns=2), [call("earn"), call("dawdle")])
    assert (result["reward"], result["stop_reason"], result["stopped"]) == (0.5, "episode_timeout", [True, True])
    assert [record["status"] for record in result["tool_calls"]] == ["ran", "timed_out"]
    assert (len(result["response"]["output"]), result["response"]["usage"]["total_tokens"]) == (3, 30)


async def test_agent_is_graded_when_slow_generations_exceed_episode_timeout(tools, clock):
    async def script(body):
        clock.advance(LIMIT / 5)
        return call("earn")

    result = await post_run(define_tool_environment(tools), script)
    assert (result["reward"], result["stop_reason"]) == (0.5, "episode_timeout")


async def test_caller_is_graded_when_a_slow_call_exceeds_episode_timeout(tools):
    async with Host([define_tool_environment(tools)], episode_timeout=LIMIT) as host:
        episode = await host.open_episode()
        await episode.call("earn")
        assert "time limit" in (await episode.call("dawdle")).text
        result = (await episode.turn("Done.")).result
    assert (result.reward, result.stop_reason) == (0.5, "episode_timeout")


async def test_episode_timeout_caused_by_an_outage_is_a_failure(tools, clock):
    replies = [call("earn"), ScriptedModel.http(503)]

    def script(body):
        if not replies:
            clock.advance(LIMIT)
            return ScriptedModel.http(429)
        clock.advance(LIMIT / 4)
        return replies.pop(0)

    response = await post_run(define_tool_environment(tools), script)
    assert "time limit" in response["_ng_failure_message"]
    assert "reward" not in response and response["_ng_failure_terminal"] is False


async def test_episode_timeout_caused_by_the_environment_is_a_failure(clock):
    async def grade_slowly(self, request, cleanup):
        await (await self.seed_agent(request, None, cleanup)).respond()
        await hang(clock)

    assert "time limit" in (await post_run(define_environment(grade_slowly), ["Done."]))["_ng_failure_message"]


async def test_grading_after_episode_timeout_has_its_own_timeout(clock):
    async def grade_slowly(self, request, cleanup):
        served = await self.serve_tools(request, TypedToolset(Tools(clock)), cleanup)
        await (await self.seed_agent(request, served, cleanup)).respond()
        await hang(clock)

    response = await post_run(define_environment(grade_slowly), [call("dawdle")])
    assert response["_ng_failure_stage"] == "verification"


@pytest.mark.parametrize("path", ["in process", "over HTTP"])
async def test_tool_timeout_while_waiting_for_a_model_is_a_failure(clock, path):
    def respond_overloaded(body):
        clock.advance(LIMIT / 2)
        return ScriptedModel.http(429)

    async with (
        ScriptedModel(respond_overloaded) as model,
        ModelClient(ModelSettings(url=model.url)) as client,
    ):

        class Simulated:
            @episode_tool
            async def ask(self):
                return await client.simulate("Well?")

        async def play(self, request, cleanup):
            served = await self.serve_tools(request, TypedToolset(Simulated()), cleanup)
            tools = served if path == "in process" else served.tool_accesses[:1]
            await (await self.seed_agent(request, tools, cleanup)).respond()
            return Grade(reward=0)

        response = await post_run(define_environment(play), [call("ask"), "Done."], tool_timeout=LIMIT / 2)
    assert "waited for a model" in response["_ng_failure_message"] and response["_ng_failure_terminal"] is False


async def test_max_calls_stops_the_agent(tools):
    result = await post_run(define_tool_environment(tools, turns=2), [call("earn"), call("earn"), "Done."], max_calls=1)
    assert (result["reward"], result["stop_reason"], result["stopped"]) == (0.5, "max_calls", [True, True])
