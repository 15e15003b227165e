"""When every task would fail, `eval` waits for an outage to end, or aborts on a configuration error."""

import asyncio
import itertools
import logging
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest
from fastapi import Request

from gym_host.models.chat import to_chat, to_items
from gym_host.testing import ScriptedModel, serve
from helpers.servers import serve_asgi_app
from helpers.waiting import wait_until

QUIZ = Path(__file__).with_name("quiz.py")
OUT = ("-o", "out.jsonl", "--json")
TASKS = [{"task_id": f"t{number}", "prompt": str(number)} for number in range(60)]
http = ScriptedModel.http


@pytest.fixture(autouse=True)
def shorten_retry_delays(monkeypatch):
    monkeypatch.setattr("gym_host.http_client.retries._INITIAL_BACKOFF", 0.002)
    monkeypatch.setattr("gym_host.models.endpoint._POLL_SECONDS", 0.05)
    monkeypatch.setattr("gym_host_eval.runner.runner.OUTAGE_POLL_SECONDS", 0.05)


def solve(body):
    return "Done." if len(body["messages"]) > 1 else ScriptedModel.call("add", {"amount": 1})


def get_task_number(body):
    """-1 for the request with which the host probes a server."""
    content = body["messages"][0]["content"]
    return int(content) if content.isdecimal() else -1


CONFIGURATION_ERRORS = {
    "402": (http(402, {"error": {"message": "Insufficient Balance"}}), "no credit"),
    "insufficient_quota": (http(429, {"error": {"type": "insufficient_quota"}}), "no credit"),
    "a wrong key at Gemini": (http(400, [{"error": {"message": "API key not valid."}}]), "OPENAI_API_KEY"),
    "an expired key": (http(401), "OPENAI_API_KEY"),
    "a disabled key": (http(403), "OPENAI_API_KEY"),
    "a token limit": (http(400, {"error": {"message": "max_tokens is too large: 99999."}}), "token limit"),
    "no explanation": (None, "--max-refusals"),
}


@pytest.mark.slow
@pytest.mark.parametrize("through", ["eval", "a host"])
@pytest.mark.parametrize(("refusal", "records"), CONFIGURATION_ERRORS.values(), ids=CONFIGURATION_ERRORS)
def test_configuration_error_in_mid_run_aborts_and_resumes_without_lost_attempts(
    command, quiz, background, rows, refusal, records, through
):
    broken, ids = True, itertools.count()

    def script(body):
        if broken and len(model.requests) > 13:
            return refusal or http(400, f"bad request (id req_{next(ids)}x)")
        return solve(body)

    model, tasks = background(ScriptedModel(script)), quiz(*TASKS)
    run = ("eval", *tasks, "--model-url", model.url)
    if through == "a host":
        run = ("eval", "--url", background(serve([QUIZ], tasks=tasks[3], model_url=model.url)))
    done = command(*run, *OUT, "--concurrency", 4)
    assert done.status == 2 and records in done.err
    assert 0 < len(rows()) < 7 and not any("failure" in row for row in rows())
    broken = False
    summary = command(*run, *OUT).json
    assert (summary["graded"], summary["mean_reward_floor"], len(rows())) == (60, 1, 60)


def test_exhausted_quota_aborts_the_run_even_at_the_last_task(command, quiz, background):
    model = background(ScriptedModel(lambda body: http(402) if get_task_number(body) == 3 else solve(body)))
    assert command("eval", *quiz(*TASKS[:4]), "--model-url", model.url).status == 2


def test_scattered_refusals_are_task_specific_even_if_they_finish_first(command, quiz, background):
    async def script(body):
        if get_task_number(body) % 2:
            return http(400, "bad schema")
        await asyncio.sleep(0.2)
        return solve(body)

    run = ("eval", *quiz(*TASKS), "--model-url", background(ScriptedModel(script)).url, "--concurrency", 60, *OUT)
    for again in ((), ("--retry-failed",)):
        done = command(*run, *again)
        assert (done.status, done.json["failures"], done.json["mean_reward_floor"]) == (0, 30, 0.5)


def test_raising_max_refusals_passes_a_block_of_refused_tasks(command, quiz, background):
    model = background(
        ScriptedModel(lambda body: http(400, "bad schema") if get_task_number(body) < 30 else solve(body))
    )
    assert command("eval", *quiz(*TASKS), "--model-url", model.url, "--max-refusals", 31, *OUT).json["failures"] == 30


@pytest.mark.parametrize("status", [400, 403])
def test_content_filter_on_the_first_task_ends_only_that_episode(command, quiz, background, status):
    flagged = http(status, {"error": {"message": "Your input was flagged by moderation."}})
    model = background(ScriptedModel(lambda body: solve(body) if get_task_number(body) else flagged))
    summary = command("eval", *quiz(*TASKS[:2]), "--model-url", model.url, "--concurrency", 1, *OUT).json
    assert (summary["mean_reward"], summary["stop_reasons"]) == (0.5, {"completed": 1, "content_filter": 1})


def test_configuration_error_raised_by_run_aborts_the_evaluation(command, tmp_path, rows):
    (tmp_path / "needy.py").write_text(
        "from gym_host import *\n"
        "class Needy(BaseEnvironmentServer):\n"
        "    name = 'needy'\n"
        "    def tasks(self): return [{'prompt': 'Go.'}]\n"
        "    async def run(self, request, cleanup): raise ConfigurationError('give --set judge=NAME.')\n"
        "    async def solve(self, task, turn): ...\n"
        "@hookimpl\n"
        "def gym_environments(): return [Needy]\n"
    )
    done = command("eval", "--plugin", "needy.py", "--agent", "reference", *OUT)
    assert (done.status, rows()) == (2, []) and "--set judge" in done.err


@pytest.fixture
def is_run_waiting():
    """Return a predicate that is true once the run has logged that it is waiting."""
    records, create = [], logging.getLogRecordFactory()

    def record_warning(*arguments, **fields):
        records.append(record := create(*arguments, **fields))
        return record

    logging.setLogRecordFactory(record_warning)
    yield lambda: any("waiting" in record.getMessage() for record in records)
    logging.setLogRecordFactory(create)


@asynccontextmanager
async def run_restarting_server(how, until):
    """A model server that goes down after some requests, and comes back once `until()` holds."""
    answered, crashed, is_down = itertools.count(1), asyncio.Event(), False

    async def reply_to(request):
        if is_down and how == "it loads":
            return http(503, {"error": {"message": "Loading model"}})
        if request.method != "POST":
            return http(502 if is_down and how != "completions fail" else 404)
        if is_down and how != "it is gone":
            return http(502, "Bad Gateway")
        records = solve(await request.json())
        if next(answered) == 25:
            crashed.set()
        [message] = to_chat(to_items(records, "assistant"))
        return http(200, {"choices": [{"finish_reason": "stop", "message": message}]})

    async def app(scope, receive, send):
        await (await reply_to(Request(scope, receive)))(scope, receive, send)

    async def restart_server():
        nonlocal is_down
        await crashed.wait()
        is_down = True
        if how == "it is gone":
            await servers.aclose()
        await wait_until(until, timeout=None)
        is_down = False
        if how == "it is gone":
            await servers.enter_async_context(serve_asgi_app(app, int(url.rpartition(":")[2])))

    async with AsyncExitStack() as servers:
        url = await servers.enter_async_context(serve_asgi_app(app))
        outage = asyncio.create_task(restart_server())
        yield f"{url}/v1"
        outage.cancel()
        await asyncio.wait([outage])


@pytest.mark.parametrize("how", ["it is gone", "it loads", "a proxy answers"])
def test_model_server_restart_fails_no_episode(command, quiz, background, rows, is_run_waiting, how):
    url = background(run_restarting_server(how, until=is_run_waiting))
    done = command("eval", *quiz(*TASKS), "--model-url", url, "--concurrency", 4, *OUT)
    assert (done.status, done.json["graded"], done.json["mean_reward_floor"]) == (0, 60, 1)
    assert "waiting" in done.err and {row["run"]["episode_id"]["attempt"] for row in rows()} == {0}


def test_model_server_restart_behind_a_host_fails_no_episode(command, quiz, background, rows, is_run_waiting):
    model_url = background(run_restarting_server("it is gone", until=is_run_waiting))
    host_url = background(serve([QUIZ], tasks=quiz(*TASKS)[3], model_url=model_url))
    done = command("eval", "--url", host_url, "--concurrency", 4, *OUT)
    assert (done.status, done.json["graded"], done.json["mean_reward_floor"]) == (0, 60, 1)
    assert {row["run"]["episode_id"]["attempt"] for row in rows()} == {0}


def test_run_waits_for_an_outage_if_the_model_call_cannot(command, quiz, background, rows, is_run_waiting):
    url = background(run_restarting_server("completions fail", until=is_run_waiting))
    done = command("eval", *quiz(*TASKS), "--model-url", url, "--concurrency", 4, *OUT)
    assert (done.status, done.json["graded"], done.json["mean_reward"], len(rows())) == (0, 60, 1, 60)
    assert "waiting" in done.err


@pytest.mark.parametrize("how", ["it is gone", "completions fail"])
def test_persistent_outage_aborts_the_run_without_lost_attempts(command, quiz, background, rows, how):
    run = ("eval", *quiz(*TASKS), "--model", "m", "--concurrency", 4, *OUT, "--model-url")
    done = command(*run, background(run_restarting_server(how, until=lambda: False)), "--outage-timeout", 0.3)
    assert done.status == 2 and "--outage-timeout" in done.err
    summary = command(*run, background(ScriptedModel(solve)).url).json
    assert (summary["graded"], summary["mean_reward_floor"]) == (60, 1)


def test_task_specific_outages_are_failures_and_the_run_does_not_wait(command, quiz, background):
    model = background(ScriptedModel(lambda body: http(503) if get_task_number(body) > 2 else solve(body)))
    done = command("eval", *quiz(*TASKS[:6]), "--model-url", model.url, *OUT)
    assert (done.status, done.json["failures"], done.err.count("waiting")) == (0, 3, 0)


@pytest.mark.parametrize("status", [403, 500])
def test_stopping_the_run_does_not_excuse_errors_that_only_follow_the_agents_call(command, quiz, background, status):
    broken = True

    def script(body):
        return http(status) if broken and get_task_number(body) > 1 and len(body["messages"]) > 1 else solve(body)

    model = background(ScriptedModel(script))
    run = ("eval", *quiz(*TASKS[:10]), "--model-url", model.url, *OUT, "--concurrency", 1, "--model-retries", 0)
    assert command(*run, "--outage-timeout", 0.1).status == 2
    broken = False
    summary = command(*run).json
    assert (summary["mean_reward"], summary["mean_reward_floor"]) == (1, 0.2)


@pytest.mark.parametrize("task", [0, 2])
def test_command_error_that_mentions_credit_is_an_ordinary_failure(command, quiz, task):
    script = f'read n; if [ "$n" = {task} ] && [ ! -e fixed ]; then echo insufficient funds; exit 1; fi'
    run = ("eval", *quiz(*TASKS[:4]), "--agent", "command", "--agent-command", script, *OUT, "--concurrency", 1)
    assert command(*run).status == (0 if task else 2)
    assert command(*run).json["graded"] == 3
    Path("fixed").touch()
    assert command(*run).json["played_again"] == 1
