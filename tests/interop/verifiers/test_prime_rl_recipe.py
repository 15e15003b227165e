"""verifiers' own `nemo_gym` taskset plays a real host with the settings of examples/prime_rl, all on loopback."""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

from gym_host.testing import serve
from helpers.servers import serve_asgi_app

ROOT = Path(__file__).parents[3]
RECIPE = ROOT / "examples/prime_rl"
PLUGIN = str(ROOT / "tests/helpers/trainer_plugin.py")
TASK_IDS = ["tools", "masked", "broken", "down", "dialogue"]


def build_call(arguments):
    return {"tool_calls": [{"index": 0, "type": "function", "function": {"name": "add", "arguments": arguments}}]}


CALL = (build_call('{"amount": 3}'), "tool_calls")
DONE = ({"content": "Done."}, "stop")
OVERFLOW = {"message": "This model's maximum context length is 4096 tokens.", "code": "context_length_exceeded"}


def build_model_app(replies, requests):
    """A Chat server. A reply is a message and its finish reason, or an error and its status. The last one repeats."""

    async def complete(request):
        requests.append(body := await request.json())
        message, reason = replies[min(len(requests), len(replies)) - 1]
        if isinstance(reason, int):
            return JSONResponse({"error": message}, reason, headers={"retry-after-ms": "1"})
        message = {"role": "assistant", **message}
        if "tool_calls" in message:
            message["tool_calls"] = [call | {"id": f"call{len(requests)}"} for call in message["tool_calls"]]
        usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
        fields = {"id": f"chat{len(requests)}", "created": 0, "model": "scripted", "usage": usage}
        choice = {"index": 0, "finish_reason": reason}
        if not body.get("stream"):
            return JSONResponse({**fields, "object": "chat.completion", "choices": [choice | {"message": message}]})
        chunk = {**fields, "object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
        return Response(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", media_type="text/event-stream")

    return Starlette(routes=[Route("/v1/chat/completions", complete, methods=["POST"])])


@pytest.fixture(scope="module")
def recipe_directory(tmp_path_factory):
    directory = shutil.copytree(RECIPE, tmp_path_factory.mktemp("prime_rl"), dirs_exist_ok=True)
    selection = [f"--task-id={task_id}" for task_id in TASK_IDS]
    rows = subprocess.check_output([sys.executable, "-m", "gym_host", "tasks", "--plugin", PLUGIN, *selection])
    (directory / "tasks.jsonl").write_bytes(rows)
    return directory


@pytest.fixture
def play(recipe_directory, monkeypatch):
    assert shutil.which("uv"), "without uv on PATH, verifiers downloads an installer"
    monkeypatch.chdir(recipe_directory)

    async def play(scripts):
        """Play each task id with its replies, and return each trace with the model's requests."""
        config = tomllib.loads(Path("rl.toml").read_text())["orchestrator"]["train"]["source"][0]["env"]
        config["agent"]["max_turns"] = 4
        outcomes = []
        async with serve([PLUGIN]) as url:
            config["taskset"]["task"]["resources_url"] = url
            resolved = resolve_env_config(config)
            assert resolved.agent.runtime.type == resolved.taskset.tools.runtime.type == "subprocess"
            environment = load_environment(resolved)
            tasks = {task.data.row["task_id"]: task for task in environment.taskset.load()}
            async with environment.serving():
                for task_id, replies in scripts:
                    async with serve_asgi_app(build_model_app(replies, requests := [])) as model_url:
                        client = EvalClientConfig(base_url=f"{model_url}/v1", api_key_var="SCRIPTED_API_KEY")
                        context = ModelContext(model="scripted", client=client)
                        episode = await environment.run_episode(tasks[task_id], context)
                    outcomes.append((episode.traces[0], requests))
        return outcomes

    return play


async def test_host_grades_every_episode_that_the_model_ends(play):
    cases = [
        ([CALL, DONE], "completed", 1),
        ([(build_call("{oops"), "tool_calls"), DONE], "completed", 0.25),
        ([CALL, ({"content": "Do"}, "length")], "max_output_tokens", 1),
        ([CALL, (OVERFLOW, 400)], "context_length_exceeded", 1),
        ([CALL], "max_steps", 0.25),
    ]
    outcomes = await play([("tools", replies) for replies, *_ in cases])
    assert [trace.last_error for trace, _ in outcomes] == [None] * len(cases)
    grades = [(trace.info["nemo_gym"]["stop_reason"], trace.reward) for trace, _ in outcomes]
    assert grades == [case[1:] for case in cases]
    trace, requests = outcomes[0]
    assert [message["content"] for message in requests[1]["messages"] if message["role"] != "assistant"] == [
        "You add numbers.",
        "Add 3. (tools)",
        "total=3",
    ]
    assert [node.message.role for node in trace.nodes if node.sampled] == ["assistant", "assistant"]
    assert (trace.metrics["is_answer_exact"], sum(trace.info["nemo_gym"]["step_rewards"])) == (1, 0.5)


async def test_failed_or_masked_episode_is_an_error(play):
    """prime-rl excludes a trace that `has_error` from the loss and the group's baseline."""
    cases = [
        ("masked", [DONE], "masked"),
        ("broken", [DONE], "/verify"),
        ("down", [CALL, DONE], "/verify"),
        ("tools", [CALL, ({"message": "overloaded"}, 503)], "overloaded"),
        ("dialogue", [DONE], "422"),  # last, because the host then rejects the environment's other tasks
    ]
    outcomes = await play([case[:2] for case in cases])
    for (trace, _), (task_id, _, message) in zip(outcomes, cases, strict=True):
        assert trace.has_error and message in trace.last_error.message, task_id
