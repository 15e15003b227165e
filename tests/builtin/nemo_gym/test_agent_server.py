import asyncio

import pytest

from gym_host import BaseAgent
from gym_host.testing import ScriptedModel
from helpers.session_helpers import (
    COUNTER,
    EPISODE,
    get_base_url,
    get_cookie_header,
    make_counter_script,
    make_json_response,
    serve_agent,
    serve_host,
    serve_stub,
)
from helpers.waiting import wait_until

CLOSE_REQUEST = {"agent_session_id": "s", "episode_id": EPISODE}
MCP_ACCESS = {"kind": "mcp", "name": "m", "required": True, "connection": {"url": "http://127.0.0.1:1/mcp"}}


def build_direct_access(url="http://127.0.0.1:1", name="d", **fields):
    return {"kind": "direct_http", "name": name, "required": True, "base_url": url, **fields}


async def seed_session(http, *accesses, **overrides):
    body = {**CLOSE_REQUEST, "task_id": {"taskset": "set", "task_id": "t"}, "tool_accesses": accesses, **overrides}
    return await http.post("/v1/agent_sessions", json=body)


def make_recording_agent(events, *, close_failures=0):
    class Recorder(BaseAgent):
        name = "recorder"

        async def _seed_agent_session_state(self, session):
            events.append("seed")
            await asyncio.sleep(0.01)
            return session

        async def _close_agent_session_state(self, state):
            events.append("close")
            if events.count("close") <= close_failures:
                raise OSError("still in use")
            return {"closes": events.count("close")}

        async def respond(self, state, input):
            events.append(input.text)
            await asyncio.sleep(60 if input.text == "Hang." else 0.01)
            return f"{len(input.items)} new of {len(input.history)}"

    return Recorder


@pytest.mark.parametrize("prefix", ["", "/ng-rollout/r", "/ng-rollout/r/training-token-capture"])
async def test_turn_sends_access_headers_and_receipt_has_latest_cookies(prefix):
    script = [ScriptedModel.call("look"), ScriptedModel.call("look"), "Done."]
    async with (
        serve_stub(lambda *_: make_json_response("broken", 500, cookie="a=new")) as (tools, received),
        ScriptedModel(script) as model,
        serve_agent(model_url=model.url) as http,
    ):
        access = build_direct_access(tools, headers={"X-Own": "1"}, cookies={"a": "old", "b": 'x; y="z"'})
        cookie_header = get_cookie_header(await seed_session(http, access, {**MCP_ACCESS, "required": False}))
        assert cookie_header["Cookie"].startswith("gym_host_agent_session=")
        response = (
            await http.post(f"{prefix}/v1/responses", json={"input": "Go.", "top_p": 0.5}, headers=cookie_header)
        ).json()
        assert get_cookie_header(await seed_session(http, access, {**MCP_ACCESS, "required": False})) == cookie_header
        receipt = (await http.post("/v1/agent_sessions/close", json=CLOSE_REQUEST, headers=cookie_header)).json()
    assert [item.get("output") for item in response["output"]] == [None, '"broken"', None, '"broken"', None]
    assert (response["usage"]["total_tokens"], model.requests[0]["top_p"]) == (45, 0.5)
    last = {"a": "new", "b": 'x; y="z"'}
    assert [(call.headers["x-own"], call.cookies) for call in received] == [("1", access["cookies"]), ("1", last)]
    assert receipt == {"agent_session_id": "s", "agent_observations": None, "resources_cookies": last}


async def test_simple_agent_rejects_unsupported_seeds():
    async with serve_agent(model="m", model_url="http://127.0.0.1:1", max_episodes=1, max_queued=0) as http:
        for accesses, overrides, message in (
            ([MCP_ACCESS], {}, "does not speak MCP"),
            ([build_direct_access(), build_direct_access(name="e")], {}, "at most one"),
            ([build_direct_access(), build_direct_access()], {}, "a name of its own"),
            ([], {"sandbox_access": {"id": "box"}}, "sandbox"),
        ):
            response = await seed_session(http, *accesses, **overrides)
            assert response.status_code == 422 and message in response.text
        assert (await seed_session(http, build_direct_access())).status_code == 200
        assert (await seed_session(http, build_direct_access(name="other"))).status_code == 409
        assert (await seed_session(http, agent_session_id="one too many")).status_code == 503


async def test_call_without_tool_access_fails_without_reaching_resources_server():
    async with (
        serve_stub(lambda *_: {}) as (resources, received),
        ScriptedModel(make_counter_script(1)) as model,
        serve_agent(model_url=model.url, resources_url=resources, observability=True) as http,
    ):
        response = await http.post(
            "/v1/responses", json={"input": "Go."}, headers=get_cookie_header(await seed_session(http))
        )
        assert (await http.post("/v1/responses", json={"input": "Go."})).status_code == 401
        (record,) = (await http.post("/v1/agent_sessions/close", json=CLOSE_REQUEST)).json()["agent_observations"][
            "records"
        ]
    assert response.status_code == 422 and "increment_counter" in response.text
    assert (received, record["status"], record["error_type"]) == ([], "failed", "no_tool_access")


async def test_model_calls_cannot_reach_session_routes():
    names = ["seed_session", "verify", "close_session", "../verify", "ng-rollout/x/verify"]
    async with (
        serve_stub(lambda *_: {}) as (tools, received),
        ScriptedModel([[ScriptedModel.call(name) for name in names], "Done."]) as model,
        serve_agent(model_url=model.url) as http,
    ):
        response = await http.post(
            "/v1/responses",
            json={"input": "Go."},
            headers=get_cookie_header(await seed_session(http, build_direct_access(tools))),
        )
    assert (response.text.count("There is no tool named"), received) == (5, [])


async def test_custom_agent_seed_turn_and_close_are_idempotent():
    events = []
    async with serve_agent(make_recording_agent(events, close_failures=1)) as http:
        cookie_header, repeated_header = map(
            get_cookie_header, await asyncio.gather(seed_session(http), seed_session(http))
        )
        assert cookie_header == repeated_header

        async def turn(*items):
            return (await http.post("/v1/responses", json={"input": items}, headers=cookie_header)).json()["output"]

        one, two = ({"role": "user", "content": text} for text in ("One.", "Two."))
        first, resent = await asyncio.gather(turn(one), turn(one))
        assert first == resent == await turn(one)
        assert (await turn(one, *first, two))[0]["content"][0]["text"] == "1 new of 3"
        for invalid_body in ({}, {"input": [{"role": "nobody"}]}, {"input": "Go.", "stream": True}):
            assert (await http.post("/v1/responses", json=invalid_body, headers=cookie_header)).status_code == 422

        closes = [
            await http.post("/v1/agent_sessions/close", json=CLOSE_REQUEST, headers=cookie_header) for _ in range(3)
        ]
        assert [response.status_code for response in closes] == [500, 200, 200] and "still in use" in closes[0].text
        assert closes[1].json() == closes[2].json() and closes[2].json()["agent_observations"] == {"closes": 2}
    assert events == ["seed", "One.", "Two.", "close", "close"]


async def test_close_cancels_running_turn():
    events = []
    async with serve_agent(make_recording_agent(events)) as http:
        cookie_header = get_cookie_header(await seed_session(http))
        turn = asyncio.ensure_future(http.post("/v1/responses", json={"input": "Hang."}, headers=cookie_header))
        await wait_until(lambda: "Hang." in events)
        assert (await http.post("/v1/responses", json={"input": "More."}, headers=cookie_header)).status_code == 409
        assert (await http.post("/v1/agent_sessions/close", json=CLOSE_REQUEST)).status_code == 200
        assert (await turn).status_code == 503


@pytest.mark.parametrize("idle_timeout", [0.02, 60])
async def test_unclosed_session_is_released_when_idle_or_at_shutdown(idle_timeout):
    events = []
    async with serve_agent(make_recording_agent(events), idle_timeout=idle_timeout) as http:
        await seed_session(http)
        await wait_until(lambda: ("close" in events) == (idle_timeout < 1))
    assert events == ["seed", "close"]


async def test_agent_run_and_metrics_use_resources_server():
    row = {**COUNTER, "responses_create_params": {"input": "Add 3."}, "task_source": "anyone", "_ng_task_index": 7}
    async with (
        serve_host("example_counter") as resources,
        ScriptedModel(make_counter_script(1, 2)) as model,
        serve_agent(model_url=model.url, resources_url=get_base_url(resources)) as http,
    ):
        response = (await http.post("/run", json=row)).json()
        metrics = (await http.post("/aggregate_metrics", json={"verify_responses": [response]})).json()
    assert (response["reward"], response["_ng_task_index"], len(response["response"]["output"])) == (1, 7, 5)
    assert metrics["key_metrics"]["mean/reward"] == 1


async def test_run_and_metrics_require_resources_url_and_only_health_is_public(monkeypatch):
    monkeypatch.setenv("GYM_HOST_API_KEY", "k")
    async with serve_agent(make_recording_agent([])) as http:
        assert ((await seed_session(http)).status_code, (await http.get("/health")).status_code) == (401, 200)
        http.headers["Authorization"] = "Bearer k"
        assert (await seed_session(http)).status_code == 200
        for path in ("/run", "/aggregate_metrics"):
            response = await http.post(path, json={})
            assert response.status_code == 409 and "--resources-url" in response.text
        assert (await http.post("/run", headers={"Origin": "http://page.test"})).status_code == 403
