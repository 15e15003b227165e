"""`gym-host eval`: a run from start to summary, in process and against a host."""

import asyncio
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from gym_host.testing import ScriptedModel, serve
from helpers.commands import GYM_HOST_COMMAND

REFERENCE = ("--agent", "reference")
OUT = ("-o", "out.jsonl", "--json")
QUIZ = Path(__file__).with_name("quiz.py")


def add_then_answer(body):
    return "Done." if body["messages"][-1]["role"] == "tool" else ScriptedModel.call("add", {"amount": 1})


def test_the_reference_scores_one_and_leaves_no_file(command, tmp_path):
    done = command("eval", "--plugin", "example_counter", *REFERENCE)
    assert (done.status, done.err) == (0, "")
    assert "Mean reward   1.000 over 4 tasks" in done.out
    assert list(tmp_path.iterdir()) == []


def test_output_with_a_gzip_suffix_logs_a_warning(command, rows):
    done = command("eval", "--plugin", "example_counter", *REFERENCE, "-o", "out.jsonl.gz")
    assert "will hold plain text" in done.err and len(rows("out.jsonl.gz")) == 4


def test_eval_prints_the_summary_and_writes_the_rollouts_file(command, quiz, rows):
    tasks = quiz(
        {"task_id": "a", "passes": 4},
        {"task_id": "b", "passes": 1, "target": 7},
        {"task_id": "c", "fault": "masked"},
        "d",
    )
    done = command("eval", *tasks, *REFERENCE, *OUT, "--repeats", 4, "--limit", 3)
    summary = done.json
    assert [summary[key] for key in ("episodes", "graded", "masked", "failures", "tasks")] == [12, 8, 4, 0, 2]
    assert summary["mean_reward"] == 0.625
    assert summary["pass_at_k"] == {"1": 0.625, "2": 0.75, "3": 0.875, "4": 1}
    assert summary["pass_all_k"] == {"1": 0.625, "2": 0.5, "3": 0.5, "4": 0.5}
    assert summary["tools"] == {"add": {"calls": 12, "errors": 0, "raised": 0, "rejected": 0}}
    assert summary["metrics"] == {"counted": 8, "largest": 7}
    assert [json.loads(file.read_text()) for file in Path(".gym-host").iterdir()] == [{"quiz": summary["metrics"]}]
    assert "a plugin's own chatter" in done.err
    assert sorted((row["task_id"], row["rollout_index"]) for row in rows()) == [(t, i) for t in "abc" for i in range(4)]
    assert {(row["format_version"], row["environment"], row["task"]["prompt"]) for row in rows()} == {
        (1, "quiz", "Go.")
    }


def test_tasks_of_several_environments_are_counted_separately(command, quiz):
    _, plugin, _, tasks = quiz({"task_id": "add-3", "passes": 0})
    plugins = ("--plugin", plugin, "--plugin", "example_counter", "--tasks", f"quiz={tasks}")
    summary = command("eval", *plugins, *REFERENCE, *OUT).json
    assert (summary["tasks"], summary["mean_reward"]) == (5, 0.8)
    assert {name: part["mean_reward"] for name, part in summary["environments"].items()} == {
        "quiz": 0,
        "example_counter": 1,
    }
    assert summary["metrics"] == {"quiz/counted": 1, "quiz/largest": 1}


def test_a_grader_that_raises_is_a_failure_and_not_a_wrong_answer(command, quiz, rows):
    tasks = quiz("a", "b", "c", {"task_id": "d", "fault": "raises"})
    done = command("eval", *tasks, *REFERENCE, *OUT)
    assert (done.status, done.json["mean_reward"], done.json["graded"], done.json["failures"]) == (0, 1, 3, 1)
    (failed,) = [row for row in rows() if "failure" in row]
    assert "reward" not in failed and failed["run"]["episode_id"]["attempt"] == 0
    shown = command("eval", *tasks, *REFERENCE, "-o", "out.jsonl")
    assert r"RuntimeError: the grader \x1b[31mbroke" in shown.out
    assert "\x1b" not in shown.out + done.err


def test_a_reward_of_nan_is_a_failure_and_another_field_is_null_whether_fresh_or_resumed(command, quiz, rows):
    tasks = quiz({"task_id": "nan", "fault": "nan"}, {"task_id": "inf", "fault": "infinite"})
    fresh = command("eval", *tasks, *REFERENCE, "--json").json
    assert command("eval", *tasks, *REFERENCE, *OUT, "--limit", 1).status == 1  # nothing was graded
    assert command("eval", *tasks, *REFERENCE, *OUT).json == fresh
    assert (fresh["mean_reward"], fresh["failures"]) == (1, 1)
    assert "finite" in rows()[0]["failure"]["failure_reason"] and rows()[1]["parts"] == {"total": None}


def test_retries_are_bounded(command, quiz, rows):
    tasks = quiz({"task_id": "once", "outages": 1}, {"task_id": "always", "outages": 99})
    summary = command("eval", *tasks, *REFERENCE, *OUT, "--retries", 1).json
    assert (summary["graded"], summary["failure_kinds"]) == (1, {"judge_down": 1})
    assert [row["run"]["episode_id"]["attempt"] for row in rows()] == [1, 1]


def test_concurrency_limit_is_reached_and_not_exceeded(command, quiz, background):
    waiting, max_active, full = 0, 0, asyncio.Event()

    async def script(body):
        nonlocal waiting, max_active
        waiting += 1
        max_active = max(max_active, waiting)
        if waiting == 3:
            full.set()
        await full.wait()
        waiting -= 1
        return "Done."

    model = background(ScriptedModel(script))
    summary = command("eval", *quiz("a"), "--model-url", model.url, "--repeats", 9, "--concurrency", 3, "--json").json
    tokens = {"input_tokens": 90, "output_tokens": 45, "total_tokens": 135, "cached_tokens": 0, "reasoning_tokens": 0}
    assert (max_active, summary["tokens"]) == (3, tokens)


@pytest.mark.parametrize(("status", "advice"), [(401, "OPENAI_API_KEY"), (404, "model's name")])
def test_wrong_key_or_path_stops_the_run_immediately(command, quiz, background, rows, monkeypatch, status, advice):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-hidden")
    model = background(ScriptedModel(lambda body: ScriptedModel.http(status, "no sk-hidden \x1b[2J")))
    done = command("eval", *quiz("a"), "--model-url", model.url, "--repeats", 100, "--concurrency", 2, *OUT)
    assert (done.status, done.err.count("\n"), rows()) == (2, 1, [])
    assert model.url in done.err and advice in done.err
    assert "sk-hidden" not in done.err and "\x1b" not in done.err
    assert len(model.requests) <= 2


def test_model_that_rejects_every_request_stops_the_run_and_another_model_resumes_it(command, quiz, background, rows):
    model = background(
        ScriptedModel(lambda body: "Done." if body["model"] == "right" else ScriptedModel.http(400, "bad name"))
    )
    run = ("eval", *quiz("a"), "--model-url", model.url, "--repeats", 30, "--concurrency", 1, *OUT)
    done = command(*run, "--model", "wrong")
    assert (done.status, len(model.requests)) == (2, 20) and "bad name" in done.err
    assert command(*run, "--model", "right").json["graded"] == len(rows()) == 30


def test_a_model_that_is_stopped_ends_the_run_and_is_named(command, quiz, portal, rows):
    run = ("eval", *quiz("a"), "--model", "m", "--model-retries", 0, *OUT)
    with portal.wrap_async_context_manager(ScriptedModel(add_then_answer)) as model:
        assert command(*run, "--model-url", model.url).json["mean_reward"] == 1
    done = command(*run, "--model-url", model.url, "--repeats", 1000)
    assert (done.status, len(rows())) == (2, 1)
    assert model.url in done.err.splitlines()[-1]


def test_a_key_that_expires_ends_the_run_and_keeps_what_finished(command, quiz, background, rows):
    model = background(ScriptedModel(lambda body: "Done." if len(model.requests) <= 3 else ScriptedModel.http(401)))
    done = command(
        "eval", *quiz("a"), "--model-url", model.url, "--repeats", 99, "--concurrency", 1, "--retries", 1, *OUT
    )
    assert (done.status, len(rows()), len(model.requests)) == (2, 3, 5)


def test_a_refusal_of_one_task_does_not_end_the_run(command, quiz, background):
    refused = asyncio.Event()

    async def script(body):
        if body["messages"][0]["content"] == "Rude.":
            refused.set()
            return ScriptedModel.http(403)
        if body["messages"][0]["content"] == "Later.":
            await refused.wait()
            await asyncio.sleep(0.05)
        return "Done."

    model = background(ScriptedModel(script))
    tasks = quiz("a", {"task_id": "b", "prompt": "Later."}, {"task_id": "c", "prompt": "Rude."})
    done = command("eval", *tasks, "--model-url", model.url, "--concurrency", 2, *OUT)
    assert (done.status, done.json["graded"], done.json["failure_kinds"]) == (0, 2, {"model_auth": 1})


def test_a_request_that_is_never_answered_times_out_and_the_run_ends(command, quiz, background, portal, rows):
    released = asyncio.Event()

    async def script(body):
        await released.wait()
        return "Too late."

    model = background(ScriptedModel(script))
    done = command("eval", *quiz("a"), "--model-url", model.url, "--model-timeout", 0.2, "--retries", 0, *OUT)
    portal.call(released.set)
    assert done.json["failure_kinds"] == {"model_timeout": 1}
    assert model.url in rows()[0]["failure"]["failure_reason"]


def test_a_command_agent_reaches_the_tools(command, quiz, tmp_path, rows):
    (tmp_path / "agent.py").write_text(
        "import os, urllib.request as http\n"
        "headers = {'Authorization': 'Bearer ' + os.environ['GYM_HOST_TOKEN']}\n"
        "request = http.Request(os.environ['GYM_HOST_TOOLS_URL'] + '/add', b'{\"amount\": 1}', headers)\n"
        "print(http.build_opener(http.ProxyHandler({})).open(request).read().decode())\n"
    )
    tasks = quiz("a")
    agent = ("--agent", "command", "--agent-command", f"{sys.executable} {tmp_path / 'agent.py'}")
    assert command("eval", *tasks, *agent, *OUT).json["mean_reward"] == 1, rows()
    assert command("replay", "out.jsonl", *tasks, "--json").json["changed"] == 0


def test_remote_and_local_runs_have_equal_summaries_and_resume_each_other(command, quiz, background, rows):
    tasks = quiz({"task_id": "a", "passes": 1}, {"task_id": "b", "fault": "raises"}, "c")
    url = background(serve([QUIZ], tasks=tasks[3], agent="reference"))
    local_result = command("eval", *tasks, *REFERENCE, "--repeats", 2, "--json").json
    assert command("eval", *tasks, *REFERENCE, *OUT).status == 0
    assert command("eval", "--url", url, "--repeats", 2, *OUT).json == local_result
    assert len(rows()) == 6


def test_a_host_runs_the_chosen_environment_and_the_callers_tasks(command, quiz, background, rows):
    url = background(serve([QUIZ, "example_counter"], agent="reference"))
    assert command("eval", "--url", url, "--plugin", "example-counter", *REFERENCE, "--json").json["episodes"] == 4
    summary = command(
        "eval", "--url", url, *quiz({"task_id": "mine", "target": 5}, {"task_id": "bad", "target": "x"}), *OUT
    ).json
    assert (summary["mean_reward"], summary["failure_kinds"]) == (1, {"invalid_task": 1})
    assert summary["metrics"] == {"counted": 1, "largest": 5}


def test_a_file_is_refused_by_a_host_with_another_model(command, background):
    model = background(ScriptedModel(lambda body: "Done."))
    first, second = (background(serve(["example_counter"], model=name, model_url=model.url)) for name in "ab")
    assert command("eval", "--url", first, *OUT).json["graded"] == 4
    done = command("eval", "--url", second, *OUT)
    assert done.status == 2 and 'model was "a" and is now "b"' in done.err


def test_invalid_options_with_url_are_rejected(command, background, portal, monkeypatch):
    monkeypatch.setenv("GYM_HOST_API_KEY", "right-key-of-some-length")
    url = background(serve(["example_counter"]))
    other = background(ScriptedModel([])).url
    with portal.wrap_async_context_manager(ScriptedModel([])) as stopped:
        pass
    for arguments, expected_message in [
        ((url,), "options of the host"),
        ((url, *REFERENCE), "give --agent to the host"),
        ((url, "--model-url", other), "give --model to the host"),
        ((url, "--set", "a=1"), "give --set to the host"),
        ((url, "--plugin", "example_countr"), "did you mean 'example_counter'"),
        ((other,), "check that --url names a gym-host"),
        ((stopped.url,), "start the host"),
        (("localhost",), "must be an address"),
    ]:
        done = command("eval", "--url", *arguments)
        assert (done.status, done.err.count("\n")) == (2, 1) and expected_message in done.err
    monkeypatch.setenv("GYM_HOST_API_KEY", "wrong")
    assert "set GYM_HOST_API_KEY" in command("eval", "--url", url).err


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("--plugin", "example_counter"), "--agent reference"),
        (("--plugin", QUIZ, *REFERENCE), "give --tasks FILE"),
        (("--plugin", "example_counter", *REFERENCE, "--repeats", 0), "--repeats is wrong"),
        (("--plugin", "example_counter", *REFERENCE, "-o", "."), "not a regular file"),
    ],
)
def test_configuration_error_is_one_sentence(command, arguments, expected_message):
    done = command("eval", *arguments)
    assert (done.status, done.err.count("\n")) == (2, 1) and expected_message in done.err


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_and_a_pipe_the_summary():
    screen, terminal = pty.openpty()
    arguments = [*GYM_HOST_COMMAND, "eval", "--plugin", "example_counter", *REFERENCE, "--json"]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=terminal, env={**os.environ, "TERM": "xterm"}
    ) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while more := os.read(screen, 4096):
                shown += more
        os.close(screen)
        assert json.load(process.stdout)["mean_reward"] == 1
    assert b"4/4" in shown and b"reward 1.000" in shown
