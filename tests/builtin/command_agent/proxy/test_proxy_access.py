"""Authentication at the model proxy, the command's variables, and the validation of `--model-proxy`."""

import asyncio
import json
import shlex
import sys

import pytest

from gym_host import ConfigurationError, read_rollouts
from gym_host.agents.options import AgentOptions
from gym_host.testing import ScriptedModel
from gym_host_eval.rollouts.provenance import describe_agent_setup
from gym_host_eval.rollouts.setup_changes import describe_changes
from helpers.commands import run_gym_host
from helpers.environments import define_tool_environment
from helpers.proxied_agent import Program, Tools, build_waiting_command, start_proxied_program, user
from helpers.servers import create_http_client, http_host, open_episode

REAL_KEY = "sk-real-0123456789abcdefghij"
CLIENT_SCRIPT = """
import json, os, sys, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": os.environ["GYM_HOST_TRACE_ID"]}]}).encode()
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key)
print(json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))["choices"][0]["message"])
"""


async def test_the_command_gets_its_own_key_and_no_variable_with_the_real_one(tmp_path, monkeypatch):
    copies = {"OPENAI_API_KEY": REAL_KEY, "COPY": REAL_KEY, "HEADERS": f"Authorization: Bearer {REAL_KEY}"}
    others = {"ANTHROPIC_API_KEY": "another", "OPENAI_API_BASE": "http://127.0.0.1:9", "ITS_OWN_KEY": "passed"}
    for name, value in {**copies, **others}.items():
        monkeypatch.setenv(name, value)
    async with start_proxied_program(tmp_path, ["Hello."], agent_env=[*copies, *others]) as program:
        variables = program.variables
        await program.chat(user(f"My keys are {variables['OPENAI_API_KEY']} and {variables['GYM_HOST_TOKEN']}."))
        result = await program.exit(printed=variables["OPENAI_API_KEY"])
    assert REAL_KEY not in json.dumps(variables) and variables.keys() & others.keys() == {"ITS_OWN_KEY"}
    assert variables["OPENAI_API_KEY"] == variables["ANTHROPIC_AUTH_TOKEN"] != variables["GYM_HOST_TOKEN"]
    assert (variables["OPENAI_BASE_URL"], variables["GYM_HOST_MODEL"]) == (
        variables["ANTHROPIC_BASE_URL"] + "/v1",
        "ours",
    )
    assert result["response"]["agent_conversations"][0]["items"][0]["content"] == "My keys are [token] and [token]."
    assert "ghm_" not in json.dumps(result) and result["response"]["trace_id"] == variables["GYM_HOST_TRACE_ID"]


async def test_short_key_does_not_remove_unrelated_variables(tmp_path, monkeypatch):
    for name, value in {"OPENAI_API_KEY": "b", "VLLM_API_KEY": "b", "COLOUR": "blue"}.items():
        monkeypatch.setenv(name, value)
    async with start_proxied_program(tmp_path, [], agent_env=["VLLM_API_KEY", "COLOUR"]) as program:
        assert program.variables.keys() & {"VLLM_API_KEY", "COLOUR", "PATH"} == {"COLOUR", "PATH"}


async def test_each_credential_authorizes_only_its_routes_until_the_episode_ends(tmp_path):
    async with start_proxied_program(tmp_path, lambda _: "Hello.") as program:
        http, key, body = program.http, program.variables["OPENAI_API_KEY"], {"messages": [user("Go.")]}
        for method, path in [("POST", "/finish"), ("POST", "/mcp"), ("POST", "/run"), ("GET", "/v1/tasks")]:
            assert (await http.request(method, path, headers=program.key)).status_code == 404
        for credential, status in [(program.variables["GYM_HOST_TOKEN"], 404), (key[:-2], 401), ("other", 401)]:
            headers = {"Authorization": f"Bearer {credential}"}
            assert (await program.post("chat", body, headers=headers)).status_code == status
        assert program.requests == []
        assert (await program.post("messages", body, headers={"x-api-key": key})).status_code == 200
        assert (await program.post("/v1/messages/count_tokens", body)).json()["input_tokens"] > 0
        listing = await http.get(program.variables["OPENAI_BASE_URL"] + "/models", headers=program.key)
        assert [model["id"] for model in listing.json()["data"]] == ["ours"]
        assert (await program.exit())["tool_calls"] == []
        assert ((await program.chat()).status_code, len(program.requests)) == (410, 1)


async def test_without_the_flag_a_command_gets_only_a_trace_id():
    async with http_host(define_tool_environment(Tools), agent="command", agent_command="env") as http:
        first, second = [(await http.post("/run", json={"task_id": "t"})).json()["response"] for _ in range(2)]
        assert (await http.post("/v1/model-proxy/v1/responses", json={})).status_code == 404
    printed = first["output"][0]["content"][0]["text"]
    assert f"GYM_HOST_TRACE_ID={first['trace_id']}\n" in f"{printed}\n" and first["trace_id"] != second["trace_id"]
    assert "GYM_HOST_MODEL=" not in printed and "agent_conversations" not in first


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"model": "ours"}, "is for --agent command"), ({"agent": "command", "agent_command": "cat"}, "has no model")],
)
async def test_invalid_use_of_model_proxy_fails_at_startup(options, expected):
    with pytest.raises(ConfigurationError, match=expected):
        async with http_host(define_tool_environment(Tools), model_proxy=True, **options):
            pass


def test_a_resume_compares_the_proxy_and_its_model():
    def build_setup(**options):
        return describe_agent_setup(AgentOptions(agent="command", agent_command="cat", **options))

    old_setup = {key: value for key, value in build_setup().items() if key != "model_proxy"}
    with_proxy = build_setup(model_proxy=True, model="a", model_api="chat")
    assert describe_changes(old_setup, build_setup(model="unused")) == []
    assert describe_changes(old_setup, with_proxy) == ["model_proxy was false and is now true"]
    assert describe_changes(with_proxy, build_setup()) == ["model_proxy was true and is now false"]
    changed = describe_changes(with_proxy, build_setup(model_proxy=True, model="b", model_api="responses", max_steps=5))
    assert [change.split()[0] for change in changed] == ["model", "model_api", "max_steps"]


@pytest.mark.slow
async def test_any_worker_accepts_a_call_for_any_episode(start_host, tmp_path):
    async with ScriptedModel(lambda _: "Hello.") as model:
        agent = ("--agent", "command", "--agent-command", build_waiting_command(tmp_path), "--model-proxy")
        flags = ("--plugin", "example_counter", "--workers", 2, "--no-auth", *agent, "--model-url", model.url)
        host = await asyncio.to_thread(start_host, *flags)
        async with create_http_client(host.url) as http:
            workers = {(await open_episode(http))[0]["tool_accesses"][0]["base_url"] for _ in range(2)}
            running = asyncio.create_task(http.post("/run", json={"task_id": "add-3"}))
            program = await Program(tmp_path, http, running).wait_until_started()
            addresses = [f"{worker.rstrip('/')}/v1/model-proxy" for worker in workers]
            assert len(addresses) == 2 and program.variables["ANTHROPIC_BASE_URL"] in addresses
            for address in addresses:
                program.variables["ANTHROPIC_BASE_URL"] = address
                answer = await program.chat(user("x" * 100_000), stream=True)
                assert "Hello." in answer.text and answer.text.endswith("data: [DONE]\n\n")
            program.end_turn("true")
            assert (await running).json()["response"]["usage"]["total_tokens"] == 30
            for address in addresses:
                program.variables["ANTHROPIC_BASE_URL"] = address
                assert (await program.chat()).status_code == 410


@pytest.mark.slow
async def test_agent_server_returns_the_conversations_to_its_caller(start_host):
    async with ScriptedModel(["Hello."]) as model:
        agent = (
            "--agent",
            "command",
            "--agent-command",
            shlex.join([sys.executable, "-c", CLIENT_SCRIPT]),
            "--model-proxy",
        )
        server = await asyncio.to_thread(start_host, "agent", "--no-auth", *agent, "--model-url", model.url)
        async with http_host(define_tool_environment(Tools), agent="remote", agent_url=server.url) as http:
            response = (await http.post("/run", json={"task_id": "t"})).json()["response"]
    assert response["agent_conversations"][0]["items"][0]["content"] == response["trace_id"]
    assert response["usage"]["total_tokens"] == 15


@pytest.mark.slow
async def test_eval_workers_isolate_their_episodes(tmp_path):
    async with ScriptedModel(lambda body: body["messages"][0]["content"]) as model:
        agent = (
            "--agent",
            "command",
            "--agent-command",
            shlex.join([sys.executable, "-c", CLIENT_SCRIPT]),
            "--model-proxy",
        )
        flags = (*agent, "--model-url", model.url, "--model-api", "chat", "--eval-workers", 2, "--repeats", 3)
        process = await asyncio.to_thread(
            run_gym_host, "eval", "--plugin", "example_counter", *flags, "-o", tmp_path / "o"
        )
    assert process.returncode == 0, process.stderr
    responses = [rollout["response"] for rollout in read_rollouts(tmp_path / "o")]
    assert len({response["trace_id"] for response in responses}) == 12
    for response in responses:
        ((question, answer),) = (conversation["items"] for conversation in response["agent_conversations"])
        assert question["content"] == answer["content"][0]["text"] == response["trace_id"]
