"""A real model plays through Simple Agent: it calls a tool, overflows its context, and reads a repaired history.

Set the URL of an OpenAI-compatible server whose model can call tools, and whose context holds at most 16,000
tokens. With llama.cpp, and a GGUF model whose chat template knows tools (or one given by `--chat-template-file`):

    llama-server -m model.gguf --host 127.0.0.1 --port 8080 -c 1024 -np 1 --jinja
    REAL_MODEL_URL=http://127.0.0.1:8080/v1 tox -e model

`REAL_MODEL` is the model's name and `REAL_MODEL_KEY` its key, where the server wants them. SmolLM2-135M-Instruct
is enough for all but the first test (`-k 'not weather'`), which needs a model such as SmolLM2-1.7B-Instruct.
For vLLM, `tiny_model.py` makes a model that passes every test; see `tests/README.md`.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from gym_host import ModelClient, ModelSettings
from helpers.commands import GYM_HOST_COMMAND
from helpers.servers import http_host

pytestmark = [pytest.mark.timeout(600), pytest.mark.parametrize("api", ["responses", "chat"])]

MODEL = os.environ.get("REAL_MODEL")
QUESTION = "What is the weather in Paris?"
SAMPLING = {"temperature": 0, "max_output_tokens": 200}
TOO_MANY_WORDS = 20_000


async def test_a_real_model_looks_up_the_weather_and_answers_from_it(api, url):
    parameters = {"input": QUESTION, **SAMPLING}
    async with http_host("example_weather", max_steps=4, model=MODEL, model_url=url, model_api=api) as http:
        answer = await http.post("/run", json={"responses_create_params": parameters, "cities": ["Paris"]}, timeout=600)
    result = answer.json()
    assert result.get("reward") == 1, result
    assert result["tool_calls"][0]["output"]["sky"] in json.dumps(result["response"]["output"][-1]).lower()


def build_exchange(city):
    """Build an earlier exchange, from which even a very small model learns to call the tool."""
    return [
        {"role": "user", "content": QUESTION.replace("Paris", city)},
        {"type": "function_call", "call_id": city, "name": "get_weather", "arguments": json.dumps({"city": city})},
        {"type": "function_call_output", "call_id": city, "output": "rainy"},
        {"role": "assistant", "content": "It is rainy."},
    ]


def test_overflows_are_graded_and_lower_the_mean(api, url, tmp_path):
    tasks = {
        "fits": {"input": QUESTION},
        "fits-too": {"input": "What is the weather in Oslo?"},
        "long-prompt": {"input": QUESTION + " please" * TOO_MANY_WORDS},
        "long-output": {
            "input": [*build_exchange("Lima"), *build_exchange("Rome"), {"role": "user", "content": QUESTION}]
        },
    }
    word_counts = {"long-output": TOO_MANY_WORDS}
    rows = [
        {
            "task_id": name,
            "responses_create_params": {**parameters, **SAMPLING},
            "report_words": word_counts.get(name, 0),
        }
        for name, parameters in tasks.items()
    ]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = ["--plugin", Path(__file__).with_name("reports.py"), "--tasks", "tasks.jsonl", "-o", "out.jsonl"]
    model = ["--model-url", url, "--model-api", api, *(["--model", MODEL] if MODEL else [])]
    command = [*GYM_HOST_COMMAND, "eval", *files, *model, "--max-steps", "4", "--json"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    summary = json.loads(process.stdout)
    rollouts = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert summary["graded"] == len(rollouts) == 4
    assert 0 < summary["mean_reward_floor"] == summary["mean_reward"] <= 0.5
    overflowed = {
        rollout["task_id"]: (rollout["reward"], len(rollout["tool_calls"]))
        for rollout in rollouts
        if rollout["stop_reason"] == "context_length_exceeded"
    }
    assert overflowed == {"long-prompt": (0, 0), "long-output": (0, 1)}


@pytest.mark.parametrize("arguments", ['{"city":', "", "[1]", '{"city": "\\ud800"}', '{"city": 1e999}'])
async def test_the_server_accepts_the_history_after_malformed_arguments(api, url, arguments):
    history = [
        {"role": "user", "content": QUESTION},
        {"type": "function_call", "call_id": "call_1", "name": "get_weather", "arguments": arguments},
        {"type": "function_call_output", "call_id": "call_1", "output": "The arguments must be a JSON object."},
    ]
    tool = {"type": "function", "name": "get_weather", "parameters": {"type": "object", "properties": {}}}
    async with ModelClient(ModelSettings(model=MODEL, url=url, api=api, retries=0)) as client:
        response = await client.create(history, tools=[tool], temperature=0, max_output_tokens=16)
    assert response["usage"]["output_tokens"] > 0
    assert history[1]["arguments"] == arguments


async def test_truncated_response_reports_max_output_tokens(api, url):
    async with ModelClient(ModelSettings(model=MODEL, url=url, api=api)) as client:
        response = await client.create("Tell a long story.", temperature=0, max_output_tokens=16)
    assert response["incomplete_details"]["reason"] == "max_output_tokens"
