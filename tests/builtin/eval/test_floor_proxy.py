"""A program behind the model proxy cannot provoke an error to get a retry that the floor does not count."""

import shlex
import sys

import pytest

from gym_host.testing import ScriptedModel

PROGRAM = """
import json, os, sys, urllib.request

headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
for text in sys.stdin.read().split():
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
"""
WITHOUT_USAGE = ScriptedModel.http(200, {"choices": [{"message": {"content": "Yes."}, "finish_reason": "stop"}]})


@pytest.fixture
def play(command, background, quiz, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    agent = ["--agent", "command", "--agent-command", f"{shlex.quote(sys.executable)} -S {tmp_path / 'program.py'}"]

    def run(script, *prompts):
        tasks = quiz(*({"task_id": f"t{at}", "prompt": prompt, "target": 0} for at, prompt in enumerate(prompts)))
        flags = ["--model-proxy", "--model", "m", "--model-url", background(ScriptedModel(script)).url]
        limits = ["--concurrency", 1, "--max-refusals", 2]
        return command("eval", *tasks, *agent, *flags, "--model-api", "chat", *limits, "-o", "out.jsonl", "--json")

    return run


@pytest.mark.parametrize("status", [400, 401, 404])
def test_a_provoked_error_is_graded(play, status):
    def script(body):
        return ScriptedModel.http(status, "no") if body["messages"][0]["content"] == "provoke" else WITHOUT_USAGE

    summary = play(script, "think provoke").json
    assert (summary["mean_reward"], summary["mean_reward_floor"]) == (1, 1)


@pytest.mark.parametrize("status", [401, 404])
def test_configuration_error_records_no_lost_attempt(play, status):
    replies = iter(["Yes."])
    assert play(lambda _: next(replies, ScriptedModel.http(status, "no")), "think again").status == 2
    assert play(lambda _: "Yes.", "think again").json["mean_reward_floor"] == 1
