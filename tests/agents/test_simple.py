"""Simple Agent behind `/run`, against a scripted model on a real socket."""

import asyncio
import time

import aiohttp
import pytest

from gym_host import ToolResult, episode_tool
from gym_host.testing import ScriptedModel
from helpers.environments import define_tool_environment
from helpers.servers import create_http_client, http_host

call = ScriptedModel.call
both_apis = pytest.mark.parametrize("api", ["responses", "chat"])
TOKEN_IDS = {"prompt_token_ids": [1, 2], "generation_token_ids": [3], "generation_log_probs": [-0.25]}


async def post_run(url, plugin="example_counter", task_id="add-3", row=None, **options):
    body = {"episode_id": {"rollout_id": "r"}, "task": {"task_id": {"taskset": "s", "task_id": task_id}}}
    body["task"]["task_input"] = row
    async with http_host(plugin, model="m", model_url=url, **options) as http:
        return (await http.post("/run", json=body)).json()


async def run_script(script, **options):
    """Return the response of `/run`, and the requests that the model received."""
    async with ScriptedModel(script) as model:
        return await post_run(model.url, **options), model.requests


@both_apis
async def test_agent_calls_tools_until_the_model_answers(api):
    script = [[call("increment_counter", {"count": 1}), call("increment_counter", {"count": 2})], "It is 6."]
    response, requests = await run_script(script, model_api=api)
    result = response["result"]
    assert (result["reward"], result["stop_reason"]) == (1, "completed")
    kinds = ["function_call"] * 2 + ["function_call_output"] * 2 + ["message"]
    assert [item["type"] for item in result["response"]["output"]] == kinds
    assert result["response"]["usage"]["total_tokens"] == 30
    assert requests[0]["model"] == "m"
    if api == "chat":
        assert [message["role"] for message in requests[1]["messages"]] == ["user", "assistant", "tool", "tool"]
        assert requests[0]["tools"][0]["function"]["name"] == "increment_counter"
    else:
        assert requests[1]["input"][1:] == result["response"]["output"][:4]


@both_apis
async def test_agent_adds_no_messages(api):
    response, requests = await run_script(["I would rather not."], model_api=api)
    assert [[item["content"] for item in r.get("input") or r["messages"]] for r in requests] == [["Add 1, then 2."]]
    assert (response["result"]["reward"], len(response["result"]["response"]["output"])) == (0, 1)


@both_apis
@pytest.mark.parametrize("arguments", ['{"n":', "null", "[1]", '{"n": NaN}'])
async def test_malformed_arguments_are_reported_to_the_model(api, arguments):
    response, requests = await run_script([call("get_counter_value", arguments), "Sorry."], model_api=api)
    assert [record["status"] for record in response["result"]["tool_calls"]] == ["rejected"]
    *_, sent, tool_output = requests[1].get("input") or requests[1]["messages"]
    assert "JSON object" in str(tool_output)
    assert (sent if api == "responses" else sent["tool_calls"][0]["function"])["arguments"] == "{}"
    assert response["result"]["response"]["output"][0]["arguments"] == arguments


@both_apis
async def test_token_ids_are_in_the_next_request_and_the_result(api):
    response, requests = await run_script([{**call("get_counter_value"), **TOKEN_IDS}, "Three."], model_api=api)
    assert TOKEN_IDS.items() <= (requests[1].get("input") or requests[1]["messages"])[1].items()
    assert TOKEN_IDS.items() <= response["result"]["response"]["output"][0].items()


async def test_unknown_items_and_fields_pass_through():
    unknown_items = [
        {"type": "hologram", "depth": [3]},
        {"type": "reasoning", "id": "r"},
        {**call("get_counter_value"), "x": 1},
    ]
    usage = {"input_tokens": 1, "input_tokens_details": None, "output_tokens_details": {"reasoning_tokens": None}}
    script = [ScriptedModel.http(200, {"output": unknown_items, "usage": usage}), "Three."]
    response, requests = await run_script(script, model_api="responses")
    assert requests[1]["input"][1:4] == response["result"]["response"]["output"][:3] == unknown_items
    assert response["result"]["response"]["usage"]["input_tokens"] == 11


@pytest.mark.parametrize(("api", "limit"), [("responses", "max_output_tokens"), ("chat", "max_tokens")])
async def test_sampling_fields_reach_the_model_and_the_rows_tools_do_not(api, limit):
    parameters = {"input": "Hi", "temperature": 0.5, "max_output_tokens": 9, "tools": [{"name": "stale"}]}
    row = {"responses_create_params": parameters, "initial_count": 0, "expected_count": 1}
    _, (request,) = await run_script(["Hello."], row=row, model_api=api)
    assert (request["temperature"], request[limit], len(request["tools"])) == (0.5, 9, 2)


class Game:
    @episode_tool
    async def look(self):
        return "a room"

    @episode_tool
    async def resign(self):
        return ToolResult("resigned", ends="episode")


@pytest.mark.parametrize(("agent_limit", "environment_limit"), [(3, None), (100, 3)])
async def test_episode_is_graded_after_max_steps(agent_limit, environment_limit):
    plugin = define_tool_environment(Game, turns=2, max_steps=environment_limit)
    response, requests = await run_script(lambda body: call("look"), plugin=plugin, task_id="t", max_steps=agent_limit)
    assert (len(requests), response["result"]["stop_reason"], response["result"]["reward"]) == (3, "max_steps", 1)


async def test_an_ending_tool_stops_the_model_and_the_calls_after_it():
    response, requests = await run_script(
        [[call("resign"), call("look")]], plugin=define_tool_environment(Game, turns=2), task_id="t"
    )
    assert (len(requests), response["result"]["stop_reason"]) == (1, "ended_by_tool")
    assert [record["name"] for record in response["result"]["tool_calls"]] == ["resign"]


async def test_retry_honours_retry_after():
    times = []

    def script(body):
        times.append(time.monotonic())
        return "Hello." if times[1:] else ScriptedModel.http(429, "slow down", {"Retry-After": "1"})

    response, _ = await run_script(script)
    assert "result" in response
    assert times[1] - times[0] > 0.99


@pytest.mark.parametrize(
    ("reply", "attempts", "kind", "terminal"),
    [
        (ScriptedModel.http(503), 2, "model_error", False),
        (ScriptedModel.http(400, "too long"), 1, "model_error", True),
        (ScriptedModel.http(401, "sk-secret is wrong"), 1, "model_auth", True),
        (ScriptedModel.http(404), 1, "model_not_found", True),
        (ScriptedModel.http(200, "<html>"), 2, "model_error", False),
    ],
)
async def test_retries_are_bounded_and_a_refusal_is_not_retried(reply, attempts, kind, terminal, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    response, requests = await run_script(lambda body: reply, model_retries=1)
    failure = response["failure"]
    assert (len(requests), failure["failure_kind"], failure["terminal"]) == (attempts, kind, terminal)
    assert "sk-secret" not in failure["failure_reason"]


async def test_unreachable_model_failure_names_its_url():
    async with ScriptedModel([]) as model:
        pass
    failure = (await post_run(model.url, model_retries=1))["failure"]
    assert (failure["failure_kind"], failure["terminal"], failure["stage"]) == ("model_unreachable", False, "agent")
    assert model.url in failure["failure_reason"]


async def test_a_model_that_never_answers_times_out():
    connections = []
    async with await asyncio.start_server(lambda *streams: connections.append(streams), "127.0.0.1", 0) as server:
        response = await post_run(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", model_timeout=0.3)
        for _, writer in connections:
            writer.close()
    assert (response["failure"]["failure_kind"], response["failure"]["terminal"]) == ("model_timeout", False)


@pytest.mark.slow
async def test_a_thousand_episodes_run_under_a_limit_of_256_open_files(start_host):
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 4096:
        pytest.skip("this process may not open enough files to be the caller and the model")
    if 0 <= soft < 4096:
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096, hard))
    barrier = asyncio.Barrier(1000)

    async def script(body):
        await barrier.wait()
        return "Hello."

    async with ScriptedModel(script) as model:
        host = start_host(
            *("--plugin", "example_counter", "--model-url", model.url),
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard)),
        )
        async with aiohttp.ClientSession(host.url, connector=aiohttp.TCPConnector(limit=0)) as session:

            async def reward():
                async with session.post("/run", json={"task_id": "add-3"}) as reply:
                    return (await reply.json())["reward"]

            assert await asyncio.gather(*(reward() for _ in range(1000))) == [0] * 1000
    async with create_http_client(host.url) as http:
        assert (await http.get("/readyz")).status_code == 200


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("chat", {"choices": [{"message": {"content": "I w"}, "finish_reason": "abort"}]}),
        ("chat", {"choices": [{"message": {"content": ""}, "finish_reason": "error", "error": {"code": 502}}]}),
        ("responses", {"status": "failed", "error": None, "output": []}),
        ("responses", {"status": "cancelled", "output": []}),
    ],
)
async def test_aborted_model_response_is_a_retryable_failure(api, body):
    response, _ = await run_script([ScriptedModel.http(200, body)], model_api=api, model_retries=0)
    assert (response["failure"]["failure_kind"], response["failure"]["terminal"]) == ("model_error", False)
