"""Model calls wait for a server that is down, under every interface, and the wait counts towards no time limit."""

import asyncio
from time import monotonic

import pytest

import gym_host as gh
from gym_host.testing import ScriptedModel
from helpers.servers import http_host
from helpers.session_helpers import serve_agent
from helpers.waiting import wait_until

PAUSED = ScriptedModel.http(503, {"error": {"message": "Generation is paused. Please retry after it resumes."}})
NO_WORKERS = ScriptedModel.http(503, "No available workers")
TIME_LIMIT = 1.5


@pytest.fixture(autouse=True)
def shorten_delays(monkeypatch):
    monkeypatch.setattr("gym_host.http_client.retries._INITIAL_BACKOFF", 0.001)
    monkeypatch.setattr("gym_host.models.endpoint._POLL_SECONDS", 0.05)
    monkeypatch.setattr("gym_host.models.outages._UNVERIFIED_URL_SECONDS", 0.5)


def make_model(error=PAUSED, down_seconds=0.3, reply="Yes.", context_length=4096):
    """Build a server that returns `error` for `down_seconds` from its first request, while `/models` works."""
    request_times = []

    def script(body):
        request_times.append(monotonic())
        return error if monotonic() - request_times[0] < down_seconds else reply

    return ScriptedModel(script, context_length=context_length)


@gh.environment(tasks=[{"task_id": "t", "prompt": "Go."}])
async def single_turn(episode):
    return (await (await episode.agent()).respond(timeout=TIME_LIMIT)).text == "Yes."


@gh.environment(tasks=[{"task_id": "t", "prompt": "Go."}])
async def judged(episode):
    async def ask() -> str:
        """Ask the user."""
        return await episode.model("user").simulate("Well?")

    turn = await (await episode.agent(ask)).respond()
    return await episode.model("judge").text("Right?") == "Yes." and [call.output for call in turn.calls] == ["Yes."]


async def post_run(http):
    return (await http.post("/run", json={"task_id": "t", "prompt": "Go."})).json()


@pytest.mark.parametrize("error", [PAUSED, NO_WORKERS], ids=["vLLM", "router"])
async def test_served_episodes_wait_for_the_model(error):
    async with make_model(error) as model, http_host(single_turn, model_url=model.url) as http:
        results = await asyncio.gather(*(post_run(http) for _ in range(5)))
    assert [result.get("reward") for result in results] == [1] * 5


async def test_the_first_call_waits_for_a_server_without_a_model_list():
    async with (
        make_model(NO_WORKERS, context_length=None) as model,
        http_host(single_turn, model_url=model.url) as http,
    ):
        assert (await post_run(http)).get("reward") == 1


async def test_a_roles_first_call_waits_for_a_server_without_a_model_list():
    async with (
        make_model(NO_WORKERS, context_length=None) as user,
        make_model(NO_WORKERS, context_length=None) as judge,
    ):
        roles = {"user": {"url": user.url}, "judge": {"url": judge.url}}
        async with gh.Host([judged], roles=roles) as host:
            episode = await host.open_episode(task_id="t")
            await episode.call("ask")
            await episode.turn("Done.")
    assert episode.state.result.reward == 1


async def test_a_url_that_has_never_worked_fails_before_the_outage_timeout():
    async with (
        make_model(NO_WORKERS, down_seconds=60, context_length=None) as model,
        http_host(single_turn, model_url=model.url) as http,
        asyncio.timeout(20),
    ):
        assert "answered 503" in str(await post_run(http))
    assert len(model.requests) == 4  # the first try and three retries


async def test_a_503_on_every_route_fails_before_the_outage_timeout():
    async def reject(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        await reader.read()
        writer.close()

    async with await asyncio.start_server(reject, "127.0.0.1", 0) as server, asyncio.timeout(20):
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with http_host(single_turn, model_url=url) as http:
            assert "its URL is wrong" in str(await post_run(http))


async def test_the_wait_counts_towards_neither_the_turn_nor_the_episode():
    async with (
        make_model(down_seconds=TIME_LIMIT + 0.5) as model,
        http_host(single_turn, model_url=model.url, episode_timeout=TIME_LIMIT) as http,
    ):
        result = await post_run(http)
    assert (result.get("reward"), result.get("stop_reason")) == (1, "completed"), result


async def test_an_agent_server_waits_past_its_episode_timeout():
    async with (
        make_model(down_seconds=TIME_LIMIT + 0.5) as model,
        serve_agent(model_url=model.url, episode_timeout=TIME_LIMIT) as agent,
        http_host("probe", agent="remote", agent_url=str(agent.base_url)) as http,
    ):
        result = await post_run(http)
    assert (result.get("stop_reason"), result["response"]["output"][0]["content"][0]["text"]) == ("completed", "Yes.")


async def test_roles_wait_under_host_past_the_tool_timeout(monkeypatch):
    monkeypatch.setattr("gym_host.tools.runner._MAX_DELAY_FACTOR", 1)
    monkeypatch.setattr("gym_host.tools.runner._MIN_DELAY_LIMIT", 0)
    async with make_model(down_seconds=2.5) as user, make_model(NO_WORKERS) as judge:
        roles = {"user": {"url": user.url}, "judge": {"url": judge.url}}
        async with gh.Host([judged], roles=roles, tool_timeout=1) as host:
            episode = await host.open_episode(task_id="t")
            await episode.call("ask")
            await episode.turn("Done.")
    assert episode.state.result.reward == 1


async def test_a_server_that_stays_down_fails_the_episode_after_the_timeout():
    async with (
        make_model(down_seconds=60) as model,
        http_host(single_turn, model_url=model.url, outage_timeout=0.2) as http,
    ):
        assert "--outage-timeout" in str(await post_run(http))


async def test_a_503_for_one_prompt_alone_is_not_waited_for():
    async with (
        ScriptedModel(lambda body: NO_WORKERS if "Go." in str(body) else "OK.", context_length=4096) as model,
        http_host(single_turn, model_url=model.url, model_retries=1) as http,
    ):
        assert "answered 503" in str(await post_run(http))
    assert len(model.requests) == 3  # two tries and the probe


async def test_the_wait_ends_when_the_caller_disconnects():
    async with make_model(down_seconds=60) as model, http_host(single_turn, model_url=model.url) as http:
        request = asyncio.create_task(post_run(http))
        await wait_until(lambda: len(model.requests) > 5)
        open_gauge = 'episodes_open{environment="single_turn"} 1'
        assert open_gauge in (await http.get("/metrics")).text
        request.cancel()
        async with asyncio.timeout(10):
            while open_gauge in (await http.get("/metrics")).text:
                await asyncio.sleep(0.01)
        request_count = len(model.requests)
        await asyncio.sleep(0.2)
    assert len(model.requests) <= request_count + 1


async def test_the_wait_ends_at_shutdown():
    async with make_model(down_seconds=60) as model, asyncio.timeout(20):
        async with gh.Host([judged], roles={"user": {"url": model.url}}) as host:
            call = asyncio.create_task((await host.open_episode(task_id="t")).call("ask"))
            await wait_until(lambda: len(model.requests) > 5)
        await asyncio.gather(call, return_exceptions=True)
