from contextlib import asynccontextmanager

import pytest

from gym_host import Client, EpisodeError, Host
from gym_host.failures import classify_error
from gym_host.models.items import get_last_text
from gym_host.testing import ScriptedModel, check_resources_session_contract
from helpers.session_helpers import (
    COUNTER,
    drop_first_responses,
    get_base_url,
    make_counter_script,
    make_json_response,
    serve_agent,
    serve_host,
    serve_stub,
)

ROW = {**COUNTER, "prompt": "A column.", "responses_create_params": {"input": "Add 3."}}
TYPED_REQUEST = {
    "episode_id": {"rollout_id": "r"},
    "task": {"task_id": {"taskset": "set", "task_id": "t"}, "task_input": ROW},
}


@asynccontextmanager
async def serve_single_agent_turn(url, *, remote=False, **settings):
    """The environment, with a model that adds 3."""
    settings = {"resources_url": url, **settings}
    async with ScriptedModel(make_counter_script(3)) as model:
        if remote:
            async with (
                serve_agent(model_url=model.url) as agent,
                serve_host(
                    "single_agent_turn", settings=settings, agent="remote", agent_url=get_base_url(agent)
                ) as http,
            ):
                yield http
        else:
            async with serve_host("single_agent_turn", settings=settings, model_url=model.url) as http:
                yield http


def fake_resources_server(**replies):
    """A Resources Server that keeps its state in the cookie."""

    def handle_request(path, body):
        defaults = {
            "seed_session": make_json_response(
                {"resources_session_id": body.get("resources_session_id")}, cookie="at=seeded"
            ),
            "increment_counter": make_json_response(6, cookie="at=called"),
            "verify": {**body, "reward": 0.5, "turns": 9, "own": "field"},
            "close_session": {},
        }
        return {**defaults, **replies}[path[1:]]

    return serve_stub(handle_request)


@pytest.mark.parametrize("remote", [False, True])
async def test_requests_follow_protocol_order_with_latest_cookies(remote):
    async with fake_resources_server() as (url, received), serve_single_agent_turn(url, remote=remote) as http:
        result = (await http.post("/run", json=TYPED_REQUEST)).json()["result"]
    assert [(request.path, request.cookies.get("at")) for request in received] == [
        ("/seed_session", None),
        ("/increment_counter", "seeded"),
        ("/verify", "called"),
        ("/close_session", "called"),
    ]
    seed, _, verify, close = (request.body for request in received)
    data = {**COUNTER, "prompt": "A column.", "task_id": "t"}
    assert seed == {**close, "task_id": TYPED_REQUEST["task"]["task_id"], "task_data": data}
    assert verify == {**data, **{key: result[key] for key in ("responses_create_params", "response")}}
    assert verify["responses_create_params"]["input"][0]["content"] == "Add 3."
    assert (result["reward"], result["own"], result["resources_turns"]) == (0.5, "field", 9)


async def test_requests_are_retried_after_lost_responses():
    async with (
        serve_host("example_counter") as counter,
        drop_first_responses(get_base_url(counter), "/seed_session", "/verify", "/close_session") as (
            url,
            undropped_paths,
        ),
        serve_single_agent_turn(url) as http,
    ):
        result = (await http.post("/run", json=ROW)).json()
        metrics = (await http.post("/aggregate_metrics", json={"verify_responses": [result]})).json()
    assert (result["reward"], len(result["resources_tool_calls"]), undropped_paths) == (1, 1, set())
    assert metrics["key_metrics"]["mean/reward"] == 1


async def test_task_source_must_match_resources_agent_or_environment_name():
    async with (
        fake_resources_server() as (url, received),
        serve_single_agent_turn(url, resources_name="counter", agent_name="agent") as http,
    ):
        rejected = (await http.post("/run", json={**ROW, "task_source": "weather"})).json()
        assert rejected["_ng_failure_terminal"] and "'weather'" in rejected["_ng_failure_message"] and not received
        for source in ("counter", "agent", "single_agent_turn"):
            assert (await http.post("/run", json={**ROW, "task_source": source})).json()["reward"] == 0.5
            assert received[-4].body["task_id"]["taskset"] == source


@pytest.mark.parametrize(
    ("replies", "stage", "terminal"),
    [
        *(({"seed_session": make_json_response({}, status)}, "seed", False) for status in (408, 425, 429, 503)),
        ({"seed_session": make_json_response({}, 409)}, "seed", True),
        ({"seed_session": {}}, "seed", True),
        ({"verify": make_json_response({}, 500)}, "verification", False),
        ({"verify": {"reward": None}}, "verification", True),
    ],
)
async def test_resources_error_fails_episode_and_closes_session(replies, stage, terminal):
    async with fake_resources_server(**replies) as (url, received), serve_single_agent_turn(url) as http:
        failure = (await http.post("/run", json=TYPED_REQUEST)).json()["failure"]
    assert (failure["stage"], failure["terminal"], received[-1].path) == (stage, terminal, "/close_session")


async def test_failed_agent_close_skips_verify():
    def agent(path, body):
        if path.endswith("close"):
            return make_json_response({}, 409)
        return {"output": []} if path.endswith("responses") else {"agent_session_id": body["agent_session_id"]}

    async with (
        fake_resources_server() as (url, received),
        serve_stub(agent) as (agent_url, _),
        serve_host("single_agent_turn", settings={"resources_url": url}, agent="remote", agent_url=agent_url) as http,
    ):
        failure = (await http.post("/run", json=TYPED_REQUEST)).json()["failure"]
    assert (failure["stage"], failure["terminal"]) == ("cleanup", True)
    assert [request.path for request in received] == ["/seed_session", "/close_session"]


async def test_mcp_transport_uses_seed_metadata():
    async with (
        serve_host("example_counter") as counter,
        serve_host(
            "single_agent_turn", settings={"resources_url": get_base_url(counter), "resources_tool_transports": "mcp"}
        ) as http,
        Client(get_base_url(http)) as client,
    ):
        episode = await client.open_episode(task=ROW)
        (access,) = episode.tool_accesses
        params = {"name": "increment_counter", "arguments": {"count": 3}}
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        headers = {**access.connection.headers, "Accept": "application/json, text/event-stream"}
        await http.post(access.connection.url, json=call, headers=headers)
        assert access.required and (await episode.turn("Done.")).result.reward == 1
    async with (
        fake_resources_server() as (url, _),
        serve_single_agent_turn(url, resources_tool_transports="mcp") as http,
    ):
        assert "MCP metadata" in (await http.post("/run", json=ROW)).json()["_ng_failure_message"]


async def test_flat_seed_sends_whole_row_and_no_close():
    async with fake_resources_server() as (url, received), serve_single_agent_turn(url, resources_seed="flat") as http:
        assert (await http.post("/run", json=ROW)).json()["reward"] == 0.5
    assert received[0].body.items() >= ROW.items() and received[-1].path == "/verify"


def test_single_agent_turn_satisfies_resources_contract(gym_serve):
    settings = {"resources_url": gym_serve(["example_counter"])}
    check_resources_session_contract(["single_agent_turn"], settings=settings, tasks=[ROW])


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("resources_seed", ["typed", "flat"])
@pytest.mark.parametrize(
    ("observation", "mode", "expected"),
    [
        ("The counter is at 3.", "append_to_input", ["Add 3.", "The counter is at 3."]),
        ("The counter is at 3.", "replace_input", ["The counter is at 3."]),
        (None, "replace_input", ["Add 3."]),
    ],
)
async def test_seed_observation_reaches_the_model_but_not_verify(remote, resources_seed, observation, mode, expected):
    def handle_request(path, body):
        seed_reply = {"resources_session_id": body.get("resources_session_id"), "observation": observation}
        return make_json_response(seed_reply, cookie="at=seeded") if path == "/seed_session" else {"reward": 1}

    def echo_prompt(body):
        return "|".join(message["content"] for message in body["messages"])

    async with serve_stub(handle_request) as (url, requests), ScriptedModel(echo_prompt) as model:
        settings = {"resources_url": url, "resources_seed": resources_seed, "seed_observation": mode}
        options = {"model_url": model.url, "model_api": "chat"}
        async with serve_agent(**options) as agent:
            options = {"agent": "remote", "agent_url": get_base_url(agent)} if remote else options
            async with serve_host("single_agent_turn", settings=settings, **options) as http:
                result = (await http.post("/run", json=TYPED_REQUEST)).json()["result"]
    assert get_last_text(result["response"]["output"]).split("|") == expected
    assert [item["content"] for item in result["responses_create_params"]["input"]] == expected
    assert [item["content"] for item in requests[1].body["responses_create_params"]["input"]] == ["Add 3."]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"sandbox_access": {}}, "operator"),
        ({"sandbox_group": {}}, "operator"),
        ({"verifier_group": {}}, "operator"),
        ({"verifier_mode": "shared"}, "operator"),
        ({"observation": {"board": []}}, "unknown"),
    ],
)
async def test_unsupported_seed_reply_is_never_graded(fields, cause):
    async with fake_resources_server(seed_session=fields) as (url, requests):
        settings = {"resources_url": url, "resources_seed": "flat"}
        async with Host(["single_agent_turn"], settings=settings) as gym:
            with pytest.raises(EpisodeError, match=next(iter(fields))) as raised:
                await gym.open_episode(task=ROW)
    assert classify_error(raised.value).cause == cause
    assert [request.path for request in requests] == ["/seed_session"]
