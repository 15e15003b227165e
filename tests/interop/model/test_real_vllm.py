"""What only vLLM has: token ids, `/pause`, and the context length in `/models`. Other servers skip these tests.

Start vLLM with `VLLM_SERVER_DEV_MODE=1`, which enables `/pause`. See `tests/README.md` for the command.
"""

import asyncio
import itertools
import json
import os
from pathlib import Path

import httpx
import pytest

from gym_host import ModelClient, ModelSettings, evaluate
from helpers.commands import run_gym_host
from helpers.servers import http_host
from helpers.waiting import wait_until

pytestmark = pytest.mark.timeout(600)

PLUGIN = Path(__file__).with_name("reports.py")
QUESTION = "What is the weather in Paris?"


@pytest.fixture
def vllm(url):
    """An HTTP client for the server's root, with `model` as its entry in `/models`."""
    with httpx.Client(base_url=url.removesuffix("/v1"), trust_env=False, timeout=60) as client:
        client.model = client.get("/v1/models").json()["data"][0]
        if client.model.get("owned_by") != "vllm":
            pytest.skip("the server is not vLLM")
        yield client


def run_tasks(url, tasks, **options):
    model = {"model": os.environ.get("REAL_MODEL"), "model_url": url, "temperature": 0}
    return evaluate(PLUGIN, tasks=tasks, progress=False, **model, **options)


def get_running_count(vllm):
    lines = vllm.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:num_requests_running"))


async def test_the_context_length_comes_from_the_server(url, vllm):
    async with ModelClient(ModelSettings(url=url)) as client:
        assert await client.get_context_length() == vllm.model["max_model_len"]


def test_token_ids_cover_several_turns_with_tool_calls(url, vllm, tmp_path):
    task = {"prompt": QUESTION, "follow_ups": ["What is the weather in Oslo?", "What is the weather in Lima?"]}
    [rollout] = run_tasks(url, [task], token_ids=True, output=tmp_path / "out.jsonl").rollouts
    assert [call["arguments"]["city"] for call in rollout["tool_calls"]] == ["Paris", "Oslo", "Lima"]
    assert (rollout["reward"], rollout["stop_reason"]) == (1, "completed")

    exported = run_gym_host("export", "out.jsonl", "--format", "tokens", "-o", "tokens.jsonl", cwd=tmp_path)
    assert exported.returncode == 0, exported.stderr
    [sequence] = map(json.loads, (tmp_path / "tokens.jsonl").read_text().splitlines())
    sampled_ids = list(itertools.compress(sequence["completion_ids"], sequence["env_mask"]))
    assert len(sampled_ids) == rollout["response"]["usage"]["output_tokens"]
    text = vllm.post("/detokenize", json={"tokens": sampled_ids}).json()["prompt"]
    assert text.count("get_weather") == 3 and "What is" not in text


def test_an_overflow_is_graded_when_the_token_limit_equals_the_context(url, vllm):
    tasks = [{"task_id": "fits", "prompt": QUESTION}, {"task_id": "long", "prompt": QUESTION, "report_words": 20_000}]
    run = run_tasks(url, tasks, max_tokens=vllm.model["max_model_len"], token_ids=True)
    stop_reasons = {rollout["task_id"]: rollout["stop_reason"] for rollout in run.rollouts}
    assert stop_reasons == {"fits": "completed", "long": "context_length_exceeded"}
    assert run.summary["mean_reward"] == run.summary["mean_reward_floor"] == 0.5


def test_a_token_limit_above_the_context_exits_with_status_2(url, vllm):
    process = run_gym_host("eval", "--plugin", "example_weather", "--model-url", url, "--max-tokens", 10**7)
    assert process.returncode == 2 and "token limit" in process.stderr


async def test_a_generation_that_a_pause_aborts_is_sampled_again(url, vllm):
    parameters = {"input": "Tell a long story.", "max_output_tokens": 400, "ignore_eos": True}
    async with http_host(PLUGIN, model_url=url) as http:
        episode = asyncio.create_task(http.post("/run", json={"responses_create_params": parameters}, timeout=600))
        await wait_until(lambda: get_running_count(vllm), timeout=60)
        try:
            vllm.post("/pause").raise_for_status()
            finished, _ = await asyncio.wait([episode], timeout=20)
        finally:
            vllm.post("/resume")
        result = (await episode).json()
    assert not finished
    assert (result["stop_reason"], result["response"]["usage"]["output_tokens"]) == ("max_output_tokens", 400)
