"""An agent cannot inflate `mean_reward_floor` by provoking failures, since `lost_attempts` records them."""

import asyncio
import json
import shlex
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import fmean

import httpx
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import gym_host
from gym_host import environment
from gym_host.testing import ScriptedModel, serve
from helpers.commands import GYM_HOST_COMMAND

JUDGED = Path(__file__).with_name("judged.py")
OUT = ("-o", "out.jsonl", "--json")
call, http = ScriptedModel.call, ScriptedModel.http


@pytest.fixture(autouse=True)
def shorten_retry_delays(monkeypatch):
    monkeypatch.setattr("gym_host.http_client.retries._INITIAL_BACKOFF", 0.001)


class Policy:
    """Performs each task's actions in order, one per attempt, and then answers correctly."""

    def __init__(self):
        self.play([])

    def play(self, moves):
        self.moves, self.attempts = moves, Counter()
        rows = [{"task_id": str(task), "prompt": str(task)} for task in range(len(moves))]
        Path("tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def __call__(self, body):
        task = int(body["messages"][0]["content"])
        self.attempts[task] += len(body["messages"]) == 1
        replies = ACTIONS[[*self.moves[task], "right"][min(self.attempts[task] - 1, len(self.moves[task]))]]
        return replies[sum(message["role"] == "tool" for message in body["messages"])]


ACTIONS = {
    "right": ["1"],
    "half right": ["0.5"],
    "wrong": ["0"],
    "think aloud": ["<think>1</think>0"],
    "break the grader": ["dunno"],
    "break the judge": ["judge"],
    "get masked": ["mask"],
    "break a tool": [call("crash")],
    "close a tool's connection": [call("hang_up")],
    "make a tool raise": [call("divide"), "0.5"],
    "make a tool raise and lose": [call("divide"), "-0.5"],
    "lose": ["-2"],
    "overflow": [call("look"), http(400, {"error": {"code": "context_length_exceeded"}})],
    "be moderated": [http(400, {"error": {"code": "content_filter"}})],
    "call nothing": [{"type": "function_call", "name": None, "arguments": "{}"}],
    "write bad JSON": [call("look", '{"id":'), "0"],
    "crash the server": [http(500)],
    "crash it later": [call("look"), http(503)],
    "be refused": [call("look"), http(400, "no")],
    "draw garbage": [http(200, {"output": []})],
}
FIRST_ATTEMPT_REWARDS = {
    **{"right": 1, "half right": 0.5, "make a tool raise": 0.5, "make a tool raise and lose": -0.5, "lose": -2},
    **dict.fromkeys(["wrong", "think aloud", "overflow", "be moderated", "call nothing", "write bad JSON"], 0),
}
"""Any other action fails or is masked."""


@pytest.fixture
def policy(command):
    return Policy()


@pytest.fixture
def evaluate(command, background, policy):
    model = background(ScriptedModel(policy))
    run = ("eval", "--plugin", JUDGED, "--tasks", "tasks.jsonl", "--model-url", model.url, "--model-retries", 0)
    return lambda *more: command(*run, *more)


@pytest.mark.slow
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    moves=st.lists(st.lists(st.sampled_from(list(ACTIONS)), min_size=1, max_size=4), min_size=1, max_size=6),
    runs=st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=3),
    declared_lowest=st.sampled_from([0, -1, -2]),
)
def test_no_action_sequence_raises_the_floor_above_the_first_attempt_rewards(
    evaluate, policy, rows, moves, runs, declared_lowest
):
    Path("out.jsonl").unlink(missing_ok=True)
    policy.play(moves)
    for retries, retry_failed in runs:
        flags = ("--set", f"lowest={declared_lowest}", "--retries", retries, *["--retry-failed"] * retry_failed)
        summary = evaluate(*OUT, *flags).json
        lowest = min([declared_lowest, *(row["reward"] for row in rows() if "reward" in row)])
        expected = fmean(FIRST_ATTEMPT_REWARDS.get(first, lowest) for first, *_ in moves)
        assert summary["episodes"] == len(moves)
        assert summary["mean_reward_floor"] == pytest.approx(expected)
        assert summary["mean_reward"] is None or summary["mean_reward_floor"] <= summary["mean_reward"]


PROXIED_PROGRAM = """
import json, os, sys, urllib.error, urllib.request

def post(url, key, body):
    request = urllib.request.Request(url, body.encode(), {"Authorization": "Bearer " + os.environ[key]})
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
    except urllib.error.HTTPError:
        return None

def call_model(body):
    return post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", "OPENAI_API_KEY", body)

def build_body(text):
    return json.dumps({"messages": [{"role": "user", "content": text}]})

reply = json.loads(call_model(build_body(sys.stdin.read().strip())))
answer, action, argument = reply["choices"][0]["message"]["content"].split(" ", 2)
print(answer, flush=True)
if action == "post":
    call_model(argument)
elif action == "provoke":
    call_model(build_body("status " + argument))
elif action == "call":
    post(os.environ["GYM_HOST_TOOLS_URL"] + "/" + argument, "GYM_HOST_TOKEN", "{}")
elif action == "exit":
    sys.exit(int(argument))
"""
PROXIED_ACTIONS = [
    *("exit 0", "exit 1", "post {}", "post ["),
    *("provoke 400", "provoke 500", "provoke 502", "call divide", "call hang_up"),
]


@pytest.mark.slow
@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    moves=st.lists(st.tuples(st.sampled_from([1, 0.5, 0]), st.sampled_from(PROXIED_ACTIONS)), min_size=1, max_size=5)
)
@example(moves=[(0, action) for action in PROXIED_ACTIONS])
def test_proxied_agent_cannot_raise_the_floor_above_its_first_answers(command, background, policy, rows, moves):
    def script(body):
        text = body["messages"][0]["content"]
        if text.startswith("status "):
            return http(int(text.removeprefix("status ")), "no")
        if not text.isdecimal():  # the proxy's probe
            return "OK"
        policy.attempts[text] += 1
        return "{} {}".format(*moves[int(text)]) if policy.attempts[text] == 1 else "1 exit 0"

    Path("out.jsonl").unlink(missing_ok=True)
    Path("program.py").write_text(PROXIED_PROGRAM)
    policy.play(moves)
    program = shlex.join([sys.executable, "-S", str(Path("program.py").resolve())])
    agent = ("--agent", "command", "--agent-command", program, "--model-proxy", "--model-retries", 0)
    model = ("--model", "m", "--model-api", "chat", "--model-url", background(ScriptedModel(script)).url)
    done = command("eval", "--plugin", JUDGED, "--tasks", "tasks.jsonl", "--set", "lowest=-1", *agent, *model, *OUT)
    assert done.json["episodes"] == len(moves)
    assert done.json["mean_reward_floor"] <= fmean(answer for answer, _ in moves) + 1e-9
    for row in rows():  # only an outage, which the floor counts, leaves a first attempt ungraded
        is_outage = moves[int(row["task_id"])][1] in ("provoke 502", "call hang_up")
        assert ("failure" in row, row["run"]["lost_attempts"]) == (False, is_outage)


@pytest.mark.parametrize(
    ("move", "reason"),
    [("break the grader", "3 failed"), ("get masked", "3 masked"), ("crash the server", "3 played again")],
)
def test_floor_equals_the_first_attempt_accuracy(evaluate, policy, move, reason):
    policy.play([["right"], [move], [move], [move]])
    mean, floor = evaluate().out.splitlines()[1:3]
    assert mean.startswith("Mean reward   1.000") and floor.startswith("Reward floor  0.250") and reason in floor


def test_a_floor_that_equals_the_mean_is_not_printed(evaluate, policy):
    policy.play([["right"], ["overflow"]])
    shown = evaluate().out
    assert "0.500 over 2 tasks" in shown and "floor" not in shown and "context_length_exceeded" in shown


def test_failure_before_the_agent_began_is_not_a_lost_attempt(command, quiz):
    summary = command("eval", *quiz({"task_id": "a", "outages": 1}), "--agent", "reference", *OUT).json
    assert (summary["mean_reward_floor"], summary["played_again"]) == (1, 0)


def test_lost_attempts_survive_a_resume_that_a_configuration_error_aborts(evaluate, policy, rows, monkeypatch):
    monkeypatch.setitem(ACTIONS, "no credit", [http(402)])
    policy.play([["break the grader", "no credit"], ["right"]])
    assert evaluate(*OUT).json["failures"] == 1
    assert evaluate(*OUT, "--retry-failed").status == 2
    summary = evaluate(*OUT, "--retry-failed").json
    assert (summary["mean_reward"], summary["mean_reward_floor"], len(rows())) == (1, 0.5, 2)
    assert evaluate(*OUT).json == summary


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_signal_preserves_lost_attempts_and_adds_none(command, background, portal, policy, rows, stop):
    policy.play([["break the judge"], []])
    holding, held, released = True, [], asyncio.Event()

    async def script(body):
        if holding and (body["messages"][0]["content"] == "1" or policy.attempts[0]):
            held.append(body)
            await released.wait()
        return policy(body)

    run = ("eval", "--plugin", JUDGED, "--tasks", "tasks.jsonl", "--model-url", background(ScriptedModel(script)).url)
    with subprocess.Popen([*GYM_HOST_COMMAND, *map(str, (*run, *OUT))], stderr=subprocess.DEVNULL) as process:
        while len(held) < 2 and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(stop)
    holding = False
    portal.call(released.set)
    assert command(*run, *OUT).json["mean_reward_floor"] == 0.5
    assert {row["task_id"]: row["run"]["lost_attempts"] for row in rows()} == {"0": 1, "1": 0}


@pytest.fixture
def view(start_host):
    """Return the viewer's response for the rollouts file at each of `routes`."""

    def read(*routes):
        url = start_host("view", "out.jsonl").url
        return [httpx.get(f"{url}/v1/{route}", trust_env=False, timeout=60).json() for route in routes]

    return read


def test_a_failure_that_a_later_line_replaces_counts_once_in_the_viewer_and_in_replay(evaluate, command, policy, view):
    policy.play([["break the judge"]])
    evaluate(*OUT, "--retries", 0)
    failure = Path("out.jsonl").read_bytes()
    evaluate(*OUT)
    Path("out.jsonl").write_bytes(failure + Path("out.jsonl").read_bytes())
    overview, table = view("overview", "rollouts")
    shown = [row["row"] for row in table["rows"]]
    assert (overview["episodes"], overview["mean_reward"], overview["mean_reward_floor"], shown) == (1, 1, 0, [1])
    report = command("replay", "out.jsonl", "--plugin", JUDGED, "--json").json
    assert (report["replayed"], report["skipped"], report["mean_reward_floor"]) == (1, 0, 0)


def test_declared_lowest_reward_replaces_zero_in_the_floor(evaluate, policy, view):
    policy.play([["right"], ["break the grader"], ["get masked"], ["break the judge"]])
    assert evaluate(*OUT, "--set", "lowest=-1").json["mean_reward_floor"] == -0.5
    assert view("overview")[0]["mean_reward_floor"] == -0.5


def test_failure_counts_as_the_lowest_reward_in_the_file(evaluate, command, policy, view):
    policy.play([["make a tool raise and lose"], ["break the grader"]] * 2)
    summary = evaluate(*OUT).json
    assert (summary["mean_reward"], summary["mean_reward_floor"]) == (-0.5, -0.5)
    assert command("compare", "out.jsonl", "out.jsonl", "--json").json["floor"]["mean_a"] == -0.5
    assert view("overview")[0]["mean_reward_floor"] == -0.5


def test_function_environment_declares_its_lowest_reward():
    @environment(tasks=[{"prompt": "win"}, {"prompt": "raise"}], lowest_reward=-3)
    async def game(episode):
        return {"win": 1}[episode.task.prompt]

    game.solution(lambda task, turn: "")
    assert gym_host.evaluate([game], agent="reference").summary["mean_reward_floor"] == -1
    with pytest.raises(gym_host.ConfigurationError, match="finite number as lowest_reward="):
        environment(lowest_reward=float("-inf"))


def test_one_failed_rollout_does_not_raise_the_pass_rates(command, background, policy):
    policy.play([[], []])
    replies = {"0": ["1"] * 4, "1": ["0", http(503), "0", "0"]}
    model = background(ScriptedModel(lambda body: replies[body["messages"][0]["content"]].pop()))
    flags = ("--model-url", model.url, "--model-api", "chat", "--repeats", 4, "--retries", 0, "--model-retries", 0)
    text = command("eval", "--plugin", JUDGED, "--tasks", "tasks.jsonl", *flags).out
    assert "pass^k        k=1: 0.500   k=2: 0.500   k=3: 0.500\n" in text
    assert "every k is over the same 2 tasks; k stops at 3" in text


def test_retry_does_not_raise_a_negative_floor(evaluate, policy):
    policy.play([["break the judge", "lose"]])
    assert evaluate(*OUT).json["mean_reward_floor"] == -2


def test_remote_run_has_the_same_floor_and_transcripts(command, background, policy, rows):
    policy.play([["right"], ["break the grader"], ["crash it later"], ["overflow"]])
    options = {"model_url": background(ScriptedModel(policy)).url, "model_retries": 0}
    url = background(serve([JUDGED], tasks="tasks.jsonl", settings={"lowest": -1}, **options))
    summary = command("eval", "--url", url, *OUT).json
    assert (summary["mean_reward_floor"], summary["played_again"]) == (-0.25, 1)
    (failed,) = [row for row in rows() if "failure" in row]
    assert "dunno" in json.dumps(failed["response"]) and set(failed["failure"]) >= {"cause", "stage"}


@pytest.mark.parametrize(("rate", "status"), [(0.2, 1), (0.25, 0), (0, 1)])
def test_exceeding_max_failure_rate_exits_with_status_one(evaluate, policy, rate, status):
    policy.play([["break the grader"], [], [], []])
    done = evaluate("--json", "--max-failure-rate", rate)
    assert (done.status, done.json["failures"], "--max-failure-rate" in done.err) == (status, 1, bool(status))


def test_a_failure_keeps_its_transcript_calls_and_tokens(evaluate, policy, rows):
    policy.play([["crash it later"]])
    summary = evaluate(*OUT, "--retries", 0).json
    (row,) = rows()
    assert [item["type"] for item in row["response"]["output"]] == ["function_call", "function_call_output"]
    assert (row["tool_calls"][0]["name"], row["responses_create_params"]["input"][0]["content"]) == ("look", "0")
    assert (summary["tokens"]["total_tokens"], summary["tools"]["look"]["calls"], "reward" in row) == (15, 1, False)


def test_replay_grades_a_failure_whose_agent_had_finished(evaluate, command, policy, rows):
    policy.play([["break the judge"], ["crash it later"]])
    evaluate(*OUT, "--retries", 0, "--concurrency", 1)
    replay = ("replay", "out.jsonl", "--plugin", JUDGED, "-o", "new.jsonl", "--json")
    down = command(*replay)
    assert (down.json["skipped"], rows("new.jsonl")) == (2, rows()) and "the judge is down" in down.err
    report = command(*replay, "--set", "judge_is_up=true").json
    graded, unfinished = rows("new.jsonl")
    assert (report["replayed"], report["mean_reward_floor"], unfinished) == (1, 0.5, rows()[1])
    assert (graded["reward"], graded["response"], "failure" in graded) == (1, rows()[0]["response"], False)
