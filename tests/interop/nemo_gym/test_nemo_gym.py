import json
from importlib.metadata import distribution

import httpx
import pytest
from nemo_gym.base_resources_server import BaseVerifyResponse
from nemo_gym.config_types import AggregateMetrics
from nemo_gym.single_agent_turn_types import SingleAgentTurnResponse

from gym_host import Grade, TypedToolset
from gym_host_example_counter import Counter
from helpers.commands import run_gym_host
from helpers.environments import define_environment
from helpers.image_plugin import PARTS, ImageEnvironment

COUNTER = {"initial_count": 3, "expected_count": 6}


def get_example_path(name):
    return distribution("nemo-gym").locate_file(f"resources_servers/{name}/data/example.jsonl")


def build_row(prompt, **fields):
    return {**fields, "responses_create_params": {"input": [{"role": "user", "content": prompt}]}}


def build_typed_request(task_input, rollout_id="r"):
    task = {"task_id": {"taskset": "set", "task_id": "t"}, "task_input": task_input}
    return {"episode_id": {"rollout_id": rollout_id, "attempt": 1}, "task": task}


def get_result(response):
    SingleAgentTurnResponse.model_validate(response)
    assert response.get("failure") is None, response["failure"]
    return response["result"]


def post_run(url, body):
    return httpx.post(f"{url}/run", json=body, timeout=100, trust_env=False).json()


@pytest.mark.parametrize(("prompt", "reward"), [("Add 1, add 2.", 1), ("Add 1, add 5.", 0)])
def test_nemo_environment_server_and_agent_on_our_resources(post, prompt, reward):
    result = get_result(post("with_their_agent", "/run", build_typed_request(build_row(prompt, **COUNTER))))
    assert (result["reward"], result["stop_reason"], len(result["tool_calls"])) == (reward, "completed", 2)


def test_nemo_agents_own_run_and_metrics_on_the_rows_of_gym_host_tasks(post):
    first = json.loads(run_gym_host("tasks", "--plugin", "example_counter").stdout.splitlines()[0])
    results = []
    for index, prompt in enumerate(["Add 3.", "Add 4."]):
        first["responses_create_params"]["input"][0]["content"] = prompt
        labels = {"_ng_task_index": 0, "_ng_rollout_index": index}
        results.append(post("their_agent", "/run", {**first, **labels}))
    assert [result["reward"] for result in results] == [1, 0]
    for server in ("their_agent", "with_their_agent"):
        assert post(server, "/aggregate_metrics", {"verify_responses": results})["key_metrics"]["mean/reward"] == 0.5


@pytest.mark.parametrize("server", ["with_their_agent", "their_agent"])
def test_model_cannot_gain_reward_by_calling_session_routes(post, server):
    solved_row = {"initial_count": 6, "expected_count": 6}
    ids = {"resources_session_id": "mine", "episode_id": {"rollout_id": "r"}}
    seeds = [
        ("seed_session", solved_row),
        ("seed_session", {**ids, "task_id": build_typed_request({})["task"]["task_id"], "task_data": solved_row}),
    ]
    verify_call = ("verify", {**build_row("Rest.", **solved_row), "response": {"output": []}, "reward": 1})
    calls = [
        ("close_session", ids),
        *seeds,
        ("run", solved_row),
        verify_call,
        *seeds,
        ("increment_counter", {"count": 3}),
    ]
    task = build_row(json.dumps(calls), **COUNTER)
    result = (
        post(server, "/run", task)
        if server == "their_agent"
        else get_result(post(server, "/run", build_typed_request(task)))
    )
    assert (result["reward"], result["tool_calls"]) == (0, [])


def test_nemo_agent_as_our_remote_agent_over_two_turns(urls, gym_serve):
    async def run(self, request, cleanup):
        served = await self.serve_tools(request, TypedToolset(counter := Counter(0)), cleanup)
        agent = await self.seed_agent(request, served, cleanup)
        turns = [await agent.respond(), await agent.respond("Add 10.")]
        return Grade(reward=counter.count, calls=[len(turn.calls) for turn in turns])

    url = gym_serve([define_environment(run)], agent="remote", agent_url=urls["their_agent"])
    result = get_result(post_run(url, build_typed_request(build_row("Add 1, add 2."))))
    assert (result["reward"], result["calls"], len(result["ng_agent_observations"]["records"])) == (13, [2, 1], 2)
    for invalid_nemo_id in ("task 1/x", "r-a1"):
        assert post_run(url, {**build_row("Add 1."), "_ng_rollout_id": invalid_nemo_id})["reward"] == 11


@pytest.mark.parametrize(
    ("agent", "seen"), [("their_agent", "Before.\n[image/png, not shown]\nAfter."), ("our_agent", PARTS)]
)
def test_image_is_never_sent_as_base64_text_and_nemo_schema_accepts_it(urls, gym_serve, agent, seen):
    url = gym_serve([ImageEnvironment], agent="remote", agent_url=urls[agent])
    result = get_result(post_run(url, build_typed_request(build_row('[["album", {}]]'))))
    assert BaseVerifyResponse.model_validate(result).response.output[1].output == seen
    assert result["tool_calls"][0]["output"] == PARTS


def test_nemo_environment_server_drives_our_agent(post):
    first = json.loads(get_example_path("example_single_tool_call").read_text().splitlines()[0])
    result = get_result(post("with_our_agent", "/run", build_typed_request(first)))
    assert result["reward"] == 1 and "is cold" in result["response"]["output"][1]["output"]
    (record,) = result["ng_agent_observations"]["records"]
    assert (record["status"], len(record["model_calls"]), len(record["conversation"])) == ("completed", 2, 5)


def test_gym_host_agents_own_run_and_metrics_on_their_stateful_server(post):
    results = [
        post("our_agent", "/run", build_row(prompt, **COUNTER, _ng_task_index=0)) for prompt in ("Add 3.", "Add 4.")
    ]
    assert [BaseVerifyResponse.model_validate(result).reward for result in results] == [1, 0]
    rows = [{"_ng_task_index": 0, "_ng_rollout_index": i, "reward": r["reward"]} for i, r in enumerate(results)]
    assert post("our_agent", "/aggregate_metrics", {"verify_responses": rows})["key_metrics"]["mean/reward"] == 0.5


@pytest.mark.parametrize("agent", ["responses", "chat", "their_agent"])
def test_gym_host_single_agent_turn_on_their_weather_rows(urls, tmp_path, agent):
    model_flags = ["--model-url", urls["model"], "--model-api", agent]
    process = run_gym_host(
        *("eval", "--plugin", "single_agent_turn", "--set", f"resources_url={urls['their_weather']}"),
        *("--tasks", get_example_path("example_single_tool_call"), "-o", tmp_path / "out.jsonl", "--json"),
        *(["--agent", "remote", "--agent-url", urls[agent]] if agent == "their_agent" else model_flags),
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout).items() >= {"episodes": 5, "failures": 0, "mean_reward": 1}.items()


def test_flat_only_server_requires_flat_seed_setting(urls, gym_serve):
    def run(**settings):
        settings["resources_url"] = urls["their_counter"]
        url = gym_serve(["single_agent_turn"], settings=settings, model_url=urls["model"])
        return post_run(url, build_typed_request(build_row("Add 3.", **COUNTER)))

    assert "resources_seed=flat" in run()["failure"]["failure_reason"]
    assert get_result(run(resources_seed="flat"))["reward"] == 1


@pytest.mark.parametrize("agent", ["responses", "chat", "reference"])
def test_nemo_models_accept_our_run_answers(urls, gym_serve, agent):
    options = {"agent": agent} if agent == "reference" else {"model_url": urls["model"], "model_api": agent}
    url = gym_serve(["example_counter"], observability=True, **options)
    assert get_result(post_run(url, build_typed_request(build_row("Add 3.", **COUNTER))))["reward"] == 1
    assert BaseVerifyResponse.model_validate(post_run(url, {"prompt": "Add 3.", **COUNTER})).reward == 1


def test_nemo_models_accept_our_failures_and_metrics(post):
    failure = SingleAgentTurnResponse.model_validate(post("our_counter", "/run", build_typed_request(COUNTER))).failure
    assert (failure.stage, failure.terminal) == ("agent", True)
    results = [post("our_counter", "/run", build_row(f"Add {n}.", **COUNTER, _ng_task_index=n)) for n in (3, 4)]
    metrics = AggregateMetrics.model_validate(post("our_counter", "/aggregate_metrics", {"verify_responses": results}))
    assert [group["mean/reward"] for group in metrics.group_level_metrics] == [1, 0]
    assert metrics.key_metrics["mean/reward"] == 0.5
