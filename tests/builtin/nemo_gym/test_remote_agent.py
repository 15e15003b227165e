import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host import ConfigurationError, EpisodeId, Host, ToolResult, episode_tool
from gym_host.testing import ScriptedModel
from gym_host_nemo_gym.peers import to_wire_episode_id
from helpers.environments import define_tool_environment
from helpers.session_helpers import (
    drop_first_responses,
    get_base_url,
    make_counter_script,
    make_json_response,
    serve_agent,
    serve_host,
    serve_stub,
)

LOOK_CALL = ScriptedModel.call("look")


class Tools:
    @episode_tool
    async def look(self) -> str:
        """Look around."""
        return "A room."

    @episode_tool
    async def submit(self) -> ToolResult:
        """End the turn."""
        return ToolResult("Taken.", ends="turn")


async def run_remotely(plugin, url, task_id="t"):
    async with serve_host(plugin, agent="remote", agent_url=url) as http:
        return (await http.post("/run", json={"task_id": task_id, "_ng_rollout_id": "a b/c"})).json()


async def test_several_turns_share_one_session_and_its_record():
    script = [LOOK_CALL, "One.", ScriptedModel.call("submit"), "Three."]
    async with (
        ScriptedModel(script) as model,
        serve_agent(model_url=model.url, model_api="responses", observability=True) as agent,
    ):
        result = await run_remotely(define_tool_environment(Tools, turns=3), get_base_url(agent))
    assert (result["reward"], result["stopped"], result["stop_reason"]) == (1, [False] * 3, "completed")
    assert [call["name"] for call in result["tool_calls"]] == ["look", "submit"]
    assert model.requests[-1]["input"][1:] == result["response"]["output"][:-1]
    assert result["response"]["usage"]["total_tokens"] == 60
    records = result["ng_agent_observations"]["records"]
    assert [(record["invocation_id"], len(record["model_calls"])) for record in records] == [
        ("root", 2),
        ("activation-2", 1),
        ("activation-3", 1),
    ]


async def test_max_steps_applies_across_turns():
    async with (
        ScriptedModel([LOOK_CALL, "One.", LOOK_CALL, LOOK_CALL]) as model,
        serve_agent(model_url=model.url) as agent,
    ):
        result = await run_remotely(define_tool_environment(Tools, turns=3, max_steps=3), get_base_url(agent))
    assert (len(model.requests), result["stop_reason"], result["stopped"]) == (3, "max_steps", [False, True, True])


async def test_seed_and_close_are_retried_after_lost_responses():
    async with (
        ScriptedModel(make_counter_script(3)) as model,
        serve_agent(model_url=model.url, observability=True) as agent,
        drop_first_responses(get_base_url(agent), "/v1/agent_sessions", "/v1/agent_sessions/close") as (
            url,
            undropped_paths,
        ),
    ):
        result = await run_remotely("example_counter", url, "add-3")
    assert (result["reward"], len(result["ng_agent_observations"]["records"]), undropped_paths) == (1, 1, set())


@pytest.mark.parametrize(
    ("seed", "turn", "terminal", "message"),
    [
        (make_json_response({"detail": "busy"}, 429), None, False, "429: busy"),
        (make_json_response({"agent_session_id": "other"}), None, True, "another agent_session_id"),
        (None, make_json_response({"output": "text"}), True, "no list of output items"),
        (None, make_json_response([]), True, "JSON object"),
    ],
)
async def test_invalid_agent_response_fails_episode_and_closes_session(seed, turn, terminal, message):
    def handle_request(path, body):
        faulty_response = turn if path.endswith("responses") else seed if path.endswith("sessions") else None
        return faulty_response or {"agent_session_id": body["agent_session_id"]}

    async with serve_stub(handle_request) as (url, received):
        result = await run_remotely(define_tool_environment(Tools), url)
    assert (result["_ng_failure_stage"], result["_ng_failure_terminal"]) == ("agent", terminal)
    assert message in result["_ng_failure_message"] and received[-1].path == "/v1/agent_sessions/close"


async def test_agent_and_model_auth_failures_have_distinct_kinds(monkeypatch):
    typed = {"episode_id": {"rollout_id": "r"}, "task": {"task_id": {"taskset": "s", "task_id": "add-3"}}}
    monkeypatch.setenv("GYM_HOST_API_KEY", "secret")
    async with ScriptedModel([ScriptedModel.http(401)]) as model, serve_agent(model_url=model.url) as agent:
        monkeypatch.delenv("GYM_HOST_API_KEY")
        for key, kind in (("", "agent_auth"), ("secret", "model_auth")):
            monkeypatch.setenv("GYM_HOST_AGENT_KEY", key)
            async with serve_host("example_counter", agent="remote", agent_url=get_base_url(agent)) as http:
                assert (await http.post("/run", json=typed)).json()["failure"]["failure_kind"] == kind


async def test_remote_agent_requires_agent_url():
    with pytest.raises(ConfigurationError, match="--agent-url"):
        await Host(["example_counter"], agent="remote").__aenter__()


@given(st.sets(st.text(min_size=1, max_size=6) | st.sampled_from(["x-a1", "x_a1", "x\n", "-", "a:0"]), max_size=4))
def test_wire_rollout_ids_are_unique_and_valid_for_nemo_gym(names):
    wire_ids = {to_wire_episode_id(EpisodeId(rollout_id=name)).rollout_id for name in names}
    assert len(wire_ids) == len(names)
    assert all(
        re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", name) and not re.search(r"-a\d+$", name) for name in wire_ids
    )


@pytest.mark.parametrize(("statuses", "is_recovered"), [([502, 503, 200], True), ([502] * 4, False), ([504], False)])
async def test_tool_call_lost_by_proxy_is_retried_or_fails_episode(statuses, is_recovered):
    status_codes = iter(statuses)
    async with (
        serve_stub(lambda path, body: make_json_response("Seen.", next(status_codes))) as (proxy, received),
        ScriptedModel([LOOK_CALL, "Done."]) as model,
        serve_agent(model_url=model.url) as agent,
        serve_host(
            define_tool_environment(Tools), agent="remote", agent_url=get_base_url(agent), public_url=proxy
        ) as http,
    ):
        result = (await http.post("/run", json={"task_id": "t"})).json()
    assert (len(received), len({request.headers["idempotency-key"] for request in received})) == (len(statuses), 1)
    assert result["reward"] == 1 if is_recovered else result["_ng_failure_terminal"] is False
