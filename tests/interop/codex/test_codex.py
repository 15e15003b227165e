"""The real Codex CLI, found on PATH, plays through `examples/codex` against a scripted model on loopback."""

import asyncio
import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from gym_host.testing import ScriptedModel
from gym_host_bird_interact.data.dataset import SAMPLE, Dataset
from helpers.commands import run_gym_host
from helpers.servers import http_host, open_episode, submit_turn

EXAMPLE = Path(__file__).parents[3] / "examples/codex"
PROVIDER = """
[model_providers.scripted]
name = "scripted"
base_url = "{url}"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0
"""


def build_stream(step):
    """Build a streamed response for `step`. Codex requires streaming, and a namespace on MCP tool calls."""
    if isinstance(step, str):
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": step}]}
    else:
        item = {**ScriptedModel.call(*step), "namespace": "mcp__gym"}
    events = [
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "r"}},
    ]
    body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return ScriptedModel.http(200, body, {"content-type": "text/event-stream"})


def build_config(model):
    model_settings = 'model = "scripted"\nmodel_provider = "scripted"\n'
    return model_settings + (EXAMPLE / "config.toml").read_text() + PROVIDER.format(url=model.url)


@pytest.fixture
def run_codex(tmp_path):
    async def run_codex(steps, *arguments):
        """Return the first task's rollout and the model's requests."""
        config, output = tmp_path / "config.toml", tmp_path / "out.jsonl"
        async with ScriptedModel(map(build_stream, steps)) as model:
            config.write_text(build_config(model))
            agent = ("--agent", "command", "--agent-command", shlex.join(map(str, [EXAMPLE / "play.sh", config])))
            process = await asyncio.to_thread(run_gym_host, "eval", *arguments, *agent, "--limit", 1, "-o", output)
        assert process.returncode == 0, process.stderr
        assert "ghe_" not in output.read_text()
        return json.loads(output.read_text()), model.requests

    return run_codex


@pytest.mark.parametrize(("second", "reward"), [(2, 1), (5, 0)])
async def test_codex_plays_the_counter(run_codex, second, reward):
    steps = [("increment_counter", {"count": 1}), ("increment_counter", {"count": second}), "Added."]
    rollout, requests = await run_codex(steps, "--plugin", "example_counter")
    assert (rollout["reward"], [call["output"] for call in rollout["tool_calls"]]) == (reward, [4, 4 + second])
    assert rollout["response"]["output"][-1]["content"][0]["text"] == "Added."
    (served,) = (tool for tool in requests[0]["tools"] if tool.get("name") == "mcp__gym")
    assert {tool["name"] for tool in served["tools"]} == {"increment_counter", "get_counter_value"}
    assert "Add 1, then 2." in json.dumps(requests[0]["input"])


async def test_codex_plays_with_the_settings_that_the_playground_copies(tmp_path):
    """The page adds the address and the token to this file, as its own test shows."""
    steps = map(build_stream, [("increment_counter", {"count": 3}), "Added."])
    async with ScriptedModel(steps) as model, http_host("example_counter") as http:
        state, token = await open_episode(http)
        server = (await http.get("/ui/codex.toml")).text
        connection_settings = (
            f'url = "{http.base_url}/mcp"\nhttp_headers = {{ "Authorization" = "{token["Authorization"]}" }}\n'
        )
        (tmp_path / "config.toml").write_text(build_config(model) + server + connection_settings)
        command = ["codex", "exec", "--strict-config", "--skip-git-repo-check", "--ephemeral"]
        options = {"input": "Go.", "text": True, "cwd": tmp_path, "env": {**os.environ, "CODEX_HOME": str(tmp_path)}}
        await asyncio.to_thread(subprocess.run, command, check=True, **options)
        assert (await submit_turn(http, state))["result"]["reward"] == 1


@pytest.mark.parametrize("mode", ["a-interact", "c-interact"])
async def test_codex_plays_the_bird_interact_sample(run_codex, mode):
    first, follow_up = (phase.gold_submission for phase in Dataset(SAMPLE).records["sample_1"].phases)
    end_of_turn = ["Submitted."] if mode == "c-interact" else []
    steps = [
        ("ask_user", {"question": "What are long trips?"}),
        ("submit_sql", {"sql": first}),
        *end_of_turn,
        ("submit_sql", {"sql": follow_up}),
        "Submitted.",
    ]
    rollout, requests = await run_codex(steps, "--plugin", "bird_interact", "--set", f"mode={mode}")
    assert [call["name"] for call in rollout["tool_calls"]] == ["ask_user", "submit_sql", "submit_sql"]
    assert rollout["reward"] == 1
    assert "2700" in json.dumps(requests[-1]["input"])  # the user's answer, in the last turn too
