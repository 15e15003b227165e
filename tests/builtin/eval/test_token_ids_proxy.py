"""One `eval` and one `export` turn an agent program, with a subagent, into training sequences."""

import shlex
import sys

import pytest

from gym_host.testing import ScriptedModel
from helpers.token_server import END, TokenServer

PROGRAM = """
import json, os, urllib.request

def ask(history, text):
    history.append({"role": "user", "content": text})
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
    body = json.dumps({"model": "its own", "messages": history}).encode()
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    answer = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
    assert b"token_ids" not in answer
    history.append(json.loads(answer)["choices"][0]["message"])

main, helper = [], []
for history, text in [(main, "a"), (helper, "b"), (main, "c"), (helper, "d")]:
    ask(history, text)
"""


@pytest.fixture
def play(command, background, quiz, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    agent = ["--agent", "command", "--agent-command", f"{shlex.quote(sys.executable)} -S {tmp_path / 'program.py'}"]

    def run(server):
        run.model = background(ScriptedModel(server))
        flags = ["--model-proxy", "--model", "m", "--model-url", run.model.url, "--token-ids"]
        return command("eval", *quiz("t"), *agent, *flags, "-o", "out.jsonl", "--json")

    return run


@pytest.mark.parametrize("shape", ["vllm", "nemo"])
def test_each_of_a_programs_conversations_becomes_a_sequence(play, command, rows, shape):
    done = play(TokenServer(lambda messages: messages[-1]["content"].upper(), shape))
    assert done.json["token_ids"] == {"calls": 4, "sequences": 2, "breaks": 1}
    assert ("prompt_token_ids" in play.model.requests[-1]["messages"][1]) == (shape == "nemo")
    assert command("export", "out.jsonl", "--format", "tokens", "-o", "tokens.jsonl").status == 0
    lines = rows("tokens.jsonl")
    masked = (zip(line["completion_ids"], line["env_mask"], strict=True) for line in lines)
    sampled = [bytes(token for token, mask in pairs if mask).decode() for pairs in masked]
    assert sampled == [f"A{END}C{END}", f"B{END}D{END}"]


def test_a_secret_that_only_the_programs_model_saw_withholds_the_ids(play, rows, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", secret := "sk-9f8e7d6c5b4a39281706")
    play(TokenServer(lambda _: secret))
    (rollout,) = rows()
    assert rollout["response"]["token_ids_withheld"] and "token_ids" not in rollout["response"]


def test_a_server_without_ids_stops_the_run(play):
    done = play(lambda _: "Yes.")
    assert done.status == 2 and "has no token ids" in done.err
