"""A tool that raises: a connection error is an outage, and a tool that always raises stops `eval`."""

import json
from pathlib import Path

import httpx
import pytest

import gym_host
from gym_host.testing import ScriptedModel, serve

PLUGIN = '''
import os, socket, sqlite3
from gym_host import EpisodeError, environment

@environment
async def orders(episode):
    database = sqlite3.connect(":memory:", check_same_thread="IS_FIXED" not in os.environ)
    episode.cleanup.register_cleanup("database", database.close)

    def query(limit: int = 1) -> int:
        """Uses the connection from another thread."""
        return database.execute("select 1").fetchone()[0]

    async def look_up(key: str) -> int:
        """Raises for an unknown key."""
        if key == "address":
            raise ValueError("cannot use postgres://admin:%s@database/?api_key=%s" % ("hunter" + "2", "k" * 9))
        if key == "long":
            raise ValueError(" ".join([os.environ["VENDOR_API_KEY"]] * 500))
        if key == "back end":
            raise ConnectionError("cannot connect with hunter2")
        return {"known": 1}[key]

    async def serialize() -> object:
        """Returns something that is not JSON."""
        return object()

    def send() -> None:
        """Writes to a socket whose peer has closed."""
        ours, theirs = socket.socketpair()
        with ours:
            theirs.close()
            ours.sendall(b"x")

    agent = await episode.agent([query, look_up, serialize, send])
    await agent.respond()
    if episode.task.prompt.startswith("flaky") and "IS_DOWN" in os.environ:
        raise EpisodeError("the judge is down")
    return any(call.status == "ran" for call in episode.calls)
'''
CALLS = {
    "query": ("query", {}),
    "flaky query": ("query", {}),
    "invalid": ("query", {"limit": "many"}),
    "known": ("look_up", {"key": "known"}),
    "unknown": ("look_up", {"key": "unknown"}),
    "provoke": ("look_up", {"key": "Connection refused: broken pipe, I/O operation on closed file"}),
    "address": ("look_up", {"key": "address"}),
    "back end": ("look_up", {"key": "back end"}),
    "long": ("look_up", {"key": "long"}),
    "serialize": ("serialize", {}),
    "send": ("send", {}),
}


def call_prompted_tool(body):
    items = body.get("messages") or body["input"]
    if len(items) > 1:
        return "Done."
    name, arguments = CALLS[items[0]["content"]]
    return ScriptedModel.call(name, json.dumps(arguments))


@pytest.fixture
def model_url(background, command, monkeypatch):
    monkeypatch.setattr("gym_host.http_client.retries._INITIAL_BACKOFF", 0.001)
    Path("raising_tools.py").write_text(PLUGIN)
    return background(ScriptedModel(call_prompted_tool)).url


def write_tasks(prompts):
    rows = [{"task_id": f"t{index}", "prompt": prompt} for index, prompt in enumerate(prompts)]
    Path("tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def evaluate(command, model_url):
    def run(prompts, *flags):
        write_tasks(prompts)
        source = ("--plugin", "raising_tools.py", "--tasks", "tasks.jsonl", "--model-url", model_url)
        return command("eval", *source, "-o", "out.jsonl", *flags)

    return run


def test_connection_error_is_a_retried_outage_that_counts_in_the_floor(evaluate, rows):
    summary = evaluate(["known", "send"], "--json").json
    assert (summary["mean_reward"], summary["mean_reward_floor"]) == (1, 0.5)
    (row,) = [row for row in rows() if "failure" in row]
    failure = gym_host.Failure(**row["failure"])
    assert (failure.failure_kind, failure.cause, failure.is_retryable) == ("tool_unreachable", "outage", True)
    assert row["run"]["lost_attempts"] == 2 and "BrokenPipeError" in failure.failure_reason


def test_arguments_that_resemble_a_connection_error_are_graded(evaluate):
    summary = evaluate(["known", "provoke"], "--json").json
    assert (summary["mean_reward"], summary["failures"]) == (0.5, 0)


@pytest.mark.parametrize("worker_count", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_tool_that_always_raises_stops_the_run_and_leaves_no_score(evaluate, rows, monkeypatch, worker_count):
    prompts = ["known", *["query"] * 39]
    stopped = evaluate(prompts, "--eval-workers", worker_count)
    assert stopped.status == 2
    traceback, _, message = stopped.err.rpartition("The tool query raised:\n")[2].partition("gym-host: the run stopped")
    assert "Traceback" in traceback and 'database.execute("select 1")' in traceback
    assert all(text in message for text in ("20 rollouts", "ProgrammingError", "ToolArgumentsError", "is_error=True"))
    assert [row["task_id"] for row in rows()] == ["t0"]
    monkeypatch.setenv("IS_FIXED", "1")
    summary = evaluate(prompts, "--json").json
    assert (summary["graded"], summary["mean_reward_floor"]) == (40, 1)


def test_removing_a_graded_rollout_keeps_its_earlier_lost_attempt(evaluate, monkeypatch):
    prompts = ["flaky query", "query"]
    with monkeypatch.context() as patch:
        patch.setenv("IS_DOWN", "1")
        evaluate(prompts[:1], "--retries", 0)
    assert evaluate(prompts, "--max-refusals", 2).status == 2
    monkeypatch.setenv("IS_FIXED", "1")
    assert evaluate(prompts, "--json").json["mean_reward_floor"] == 0.5


def test_result_that_is_never_json_stops_the_run(evaluate):
    assert evaluate(["serialize"] * 2, "--max-refusals", 2).status == 2


@pytest.mark.parametrize(
    "prompts",
    [["known", "unknown", "unknown", "unknown"], ["query", "query", "unknown", "query", "query"], ["invalid"] * 3],
    ids=["the tool has run", "another exception intervenes", "the arguments are rejected"],
)
def test_run_continues_unless_a_tool_always_raises(evaluate, prompts):
    summary = evaluate(prompts, "--max-refusals", 3, "--concurrency", 1, "--json").json
    assert summary["graded"] == len(prompts)


def test_tool_that_ran_before_a_resume_does_not_stop_the_run(evaluate):
    evaluate(["known"])
    assert evaluate(["known", "unknown", "unknown"], "--max-refusals", 2).status == 0


def test_tool_that_always_raises_stops_a_run_on_a_remote_host(command, background, model_url):
    write_tasks(["query"] * 2)
    url = background(serve(["raising_tools.py"], tasks="tasks.jsonl", model_url=model_url))
    stopped = command("eval", "--url", url, "--max-refusals", 2)
    assert stopped.status == 2 and "ProgrammingError" in stopped.err


def test_credentials_in_a_recorded_exception_are_redacted(evaluate, rows):
    evaluate(["address"])
    (call,) = rows()[0]["tool_calls"]
    assert call["exception"] == "ValueError: cannot use postgres://admin:[secret]@database/?api_key=[secret]"
    assert "hunter2" not in call["traceback"]


@pytest.mark.parametrize(("prompt", "type_name"), [("address", "ValueError"), ("back end", "ConnectionError")])
def test_run_endpoint_returns_no_exception_message_or_source(background, model_url, prompt, type_name):
    write_tasks([prompt])
    url = background(serve(["raising_tools.py"], tasks="tasks.jsonl", model_url=model_url))
    body = httpx.post(f"{url}/run", json={"task_id": "t0"}).text
    assert type_name in body and "hunter" not in body


def test_truncating_an_exception_leaves_no_part_of_a_secret(evaluate, rows, monkeypatch):
    monkeypatch.setenv("VENDOR_API_KEY", "Zq7" * 12)
    evaluate(["long"])
    (call,) = rows()[0]["tool_calls"]
    assert " ... " in call["exception"] and "Zq7" not in json.dumps(call)


def test_summary_counts_raised_and_rejected_calls_separately(evaluate, command, rows):
    assert "query  3 calls, 3 errors (2 raised, 1 rejected)" in evaluate(["query", "query", "invalid"]).out
    tools = command("summary", "out.jsonl", "--json").json["tools"]
    assert tools == {"query": {"calls": 3, "errors": 3, "raised": 2, "rejected": 1}}
    assert not any("ProgrammingError" in json.dumps(row["response"]) for row in rows())
