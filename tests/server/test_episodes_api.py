"""Episodes that the caller drives."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.servers import http_host, open_episode, submit_turn
from helpers.strategies import json_values


def call(name, call_id="c1", **arguments):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)}


@pytest.fixture
async def http():
    async with http_host("example_counter") as http:
        yield http


async def test_episode_is_opened_played_and_graded(http):
    state, token = await open_episode(http)
    assert state["status"] == "waiting"
    assert state["input"] == [{"type": "message", "role": "user", "content": "Add 1, then 2."}]
    assert [tool["name"] for tool in state["tools"]] == ["increment_counter", "get_counter_value"]
    direct, mcp = state["tool_accesses"]
    assert (direct["kind"], direct["base_url"], direct["required"]) == ("direct_http", str(http.base_url), True)
    assert mcp["connection"] == {"transport": "streamable_http", "url": f"{http.base_url}/mcp", "headers": token}
    assert direct["name"] != mcp["name"]
    assert (await http.get(f"/v1/episodes/{state['id']}")).json() == state
    for count in (1, 2):
        await http.post("/increment_counter", json={"count": count}, headers=token)
    final = await submit_turn(http, state, "It is 6.")
    result = final["result"]
    assert (final["status"], result["reward"], result["mask_sample"]) == ("finished", 1, False)
    assert result["responses_create_params"]["input"] == state["input"]
    assert result["response"]["output"][0]["content"][0]["text"] == "It is 6."
    assert [(c["arguments"], c["output"]) for c in result["tool_calls"]] == [({"count": 1}, 4), ({"count": 2}, 6)]
    assert await submit_turn(http, state) == (await http.get(f"/v1/episodes/{state['id']}")).json() == final


async def test_trainer_steps_an_episode_with_turns_alone(http):
    state, _ = await open_episode(http)
    step = await submit_turn(http, state, [call("increment_counter", count=1), call("nothing", "c2")])
    assert step["input"][0] == {"type": "function_call_output", "call_id": "c1", "output": "4"}
    assert "no tool named 'nothing'" in step["input"][1]["output"]
    function = {"name": "increment_counter", "arguments": '{"count": 2}'}
    step = await submit_turn(http, state, {"role": "assistant", "tool_calls": [{"id": "c3", "function": function}]})
    assert step["input"] == [{"type": "function_call_output", "call_id": "c3", "output": "6"}]
    assert (await submit_turn(http, state))["result"]["reward"] == 1


async def test_calls_that_have_an_output_and_calls_with_stop_are_not_run(http):
    call_output = {"type": "function_call_output", "call_id": "c1", "output": "6"}
    for output, stop, reason in [([call_output], False, "completed"), ([], True, "stopped")]:
        state, _ = await open_episode(http)
        result = (await submit_turn(http, state, [call("increment_counter", count=3), *output], stop=stop))["result"]
        assert (result["reward"], result["tool_calls"], result["stop_reason"]) == (0, [], reason)


async def test_both_posts_honour_an_idempotency_key(http):
    key = {"Idempotency-Key": "k"}
    first, second = await asyncio.gather(*(http.post("/v1/episodes", headers=key) for _ in range(2)))
    assert first.json() == second.json()
    body = {"output": [call("increment_counter", count=3)]}
    steps = [(await http.post(f"/v1/episodes/{first.json()['id']}/turns", json=body, headers=key)) for _ in range(2)]
    assert steps[0].json() == steps[1].json()
    assert (await submit_turn(http, first.json()))["result"]["reward"] == 1


async def test_delete_ends_an_episode_ungraded(http):
    state, token = await open_episode(http)
    ended = (await http.delete(f"/v1/episodes/{state['id']}")).json()
    assert (ended["status"], ended["failure"]["failure_kind"]) == ("failed", "cancelled")
    assert "result" not in ended
    assert (await http.post("/get_counter_value", headers=token)).status_code == 410


async def test_episode_token_is_not_accepted_as_handle(http):
    _, token = await open_episode(http)
    bearer = token["Authorization"].removeprefix("Bearer ")
    for guess in (bearer, bearer.replace("ghe_", "ghh_"), "1"):
        assert (await http.get(f"/v1/episodes/{guess}")).status_code == 404


async def test_memory_of_ended_episodes_is_bounded():
    async with http_host("example_counter", ended_bytes=1) as http:
        states = [(await open_episode(http))[0] for _ in range(2)]
        for state in states:
            await submit_turn(http, state)
        assert [(await http.get(f"/v1/episodes/{state['id']}")).status_code for state in states] == [410, 200]


@pytest.mark.parametrize(
    ("body", "status", "expected_text"),
    [
        ('{"task_id": "add3"}', 404, "did you mean 'add-3'"),
        ('{"environment": "example_countr"}', 422, "did you mean 'example_counter'"),
        ('{"task": {"prompt": "Hi", "initial_count": 1}}', 422, "expected_count: Field required"),
        ('{"taskid": "add-3"}', 422, "taskid"),
        ("[]", 422, "must be a JSON object"),
        ("{", 422, "not valid JSON"),
        ('{"task": {"x": NaN}}', 422, "NaN"),
        ("[" * 100_000, 422, "deeper than 200"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_invalid_request_error_names_the_cause(http, body, status, expected_text):
    response = await http.post("/v1/episodes", content=body)
    assert response.status_code == status
    assert expected_text in response.json()["detail"]


async def test_invalid_turn_leaves_episode_open(http):
    state, _ = await open_episode(http)
    for output in (7, [{"type": "function_call"}], {"role": "robot"}):
        assert (await http.post(f"/v1/episodes/{state['id']}/turns", json={"output": output})).status_code == 422
    response = await http.post(f"/v1/episodes/{state['id']}/turns", content=b'{"output": "a\\ud83d"}')
    assert response.json()["result"]["response"]["output"][0]["content"][0]["text"] == "a\ufffd"


async def test_oversized_body_returns_413():
    async with http_host("example_counter", max_body_bytes=50) as http:
        assert (await http.post("/v1/episodes", content=b" " * 51)).status_code == 413


async def test_several_environments_are_listed_paged_and_never_guessed():
    async with http_host("example_counter", "example_weather") as http:
        listed = (await http.get("/v1/environments")).json()["environments"]
        assert [(entry["name"], entry["tasks"]) for entry in listed] == [("example_counter", 4), ("example_weather", 5)]
        page = (await http.get("/v1/tasks", params={"offset": 3, "limit": 2})).json()
        assert ([task["task_id"] for task in page["tasks"]], page["next_offset"]) == (["reach-100", "paris"], 5)
        assert (await http.get("/v1/tasks", params={"limit": 0})).status_code == 422
        assert (await http.post("/v1/episodes")).status_code == 422
        for body in (
            {"environment": "Example-Weather"},
            {"task_id": {"taskset": "example_weather:train", "task_id": "trip"}},
            {"task": {"prompt": "Hi", "task_source": "example_weather"}},
        ):
            assert (await open_episode(http, **body))[0]["environment"] == "example_weather"


KEYS = ["type", "role", "content", "name", "arguments", "call_id", "tool_calls", "function", "output", "text", "input"]
STRINGS = ["message", "function_call", "function_call_output", "reasoning", "assistant", "user", "tool", "get_order"]
ITEMS = json_values(keys=st.sampled_from(KEYS), text=st.sampled_from(STRINGS))
FIELDS = ["prompt", "messages", "responses_create_params", "task_data", "task_id", "tools", "user_turns", "taskset"]


def test_no_request_gets_a_500():
    with asyncio.Runner() as runner:
        host = http_host("probe", agent="reference")
        http = runner.run(host.__aenter__())

        @given(st.dictionaries(st.sampled_from(FIELDS), ITEMS, max_size=2), ITEMS)
        def check_requests(row, output):
            state, _ = runner.run(open_episode(http))
            for path, body in [
                ("/v1/episodes", {"task": row}),
                ("/run", row),
                (f"/v1/episodes/{state['id']}/turns", {"output": output}),
            ]:
                assert runner.run(http.post(path, json=body)).status_code in (200, 201, 404, 422)

        try:
            check_requests()
        finally:
            runner.run(host.__aexit__(None, None, None))


async def test_idempotency_key_reused_for_another_task_returns_409():
    async with http_host("example_counter") as http:
        key = {"Idempotency-Key": "0"}
        responses = [
            await http.post("/v1/episodes", json={"task_id": name}, headers=key) for name in ("add-3", "double")
        ]
    assert [response.status_code for response in responses] == [201, 409]
    assert responses[0].json()["id"] not in responses[1].text


@pytest.mark.parametrize("invalid_input", [{}, 0, False])
async def test_falsy_input_of_wrong_type_returns_422_naming_the_field(invalid_input):
    async with http_host("probe") as http:
        response = await http.post("/v1/episodes", json={"task": {"responses_create_params": {"input": invalid_input}}})
    assert response.status_code == 422 and "responses_create_params" in response.text
