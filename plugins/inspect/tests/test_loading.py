"""Tasks that load, and tasks that are refused."""

import http.server
import random
import threading

import numpy
import pytest

import gym_host as gh

from .inspect_helpers import TASK_FILE, create_host


async def list_tasks(name, **options):
    async with create_host(name, **options) as host:
        return await host.tasks()


@pytest.mark.parametrize(
    ("feature", "reason"),
    [
        ("rewrite", "rewrites its model's history"),
        ("critique", "starts another conversation"),
        ("vote", "several times at once"),
        ("forced_tool", "forces a tool call"),
        ("logprobs", "log-probabilities"),
        ("audio", "sends audio"),
        ("sandbox", "docker sandbox for 2 of its 2 samples"),
        ("sample_sandbox", "skip_sandbox_samples"),
        ("token_limit", "has a token limit"),
        ("read_key", "needs the key GYM_HOST_TEST_SEARCH_API_KEY"),
        ("skip", "never calls its model"),
        ("no_scorer", "has no scorer"),
    ],
)
async def test_unsupported_task_is_refused_at_start(feature, reason):
    with pytest.raises(gh.ConfigurationError, match=f"@unsupported' .*{reason}"):
        await list_tasks("unsupported", task_args={"feature": feature})


async def test_rewrite_in_later_sample_is_refused():
    async with create_host("unsupported", task_args={"feature": "rewrite_second_sample"}) as host:
        state = await (await host.open_episode(task_id="to-5")).turn("5")
    assert state.failure.cause == "operator"
    assert "rewrites its model's history" in state.failure.failure_reason


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("missing", {}, "'missing' not found"),
        ("missing/task", {}, "was not found"),
        (str(TASK_FILE), {}, "failed to load|choose one"),
        ("quiz", {"task_args": {"size": 1}}, "has no argument 'size'"),
        ("several_scores", {"settings": {"score": "tome"}}, "choose from constant.tone, constant.style, includes"),
        ("several_scores", {"task_args": {"value": "good"}}, "the value 'good'"),
    ],
)
async def test_wrong_setting_is_named(name, options, message):
    with pytest.raises(gh.ConfigurationError, match=message):
        await list_tasks(name, **options)


async def test_sandbox_samples_can_be_skipped():
    tasks = await list_tasks(
        "unsupported", task_args={"feature": "sample_sandbox"}, settings={"skip_sandbox_samples": True}
    )
    assert [task["task_id"] for task in tasks] == ["to-5"]


async def test_token_limit_applies_to_estimate():
    async with create_host(
        "unsupported", task_args={"feature": "token_limit"}, settings={"estimate_tokens": True}
    ) as host:
        state = await (await host.open_episode()).turn("word " * 50)
    assert state.result.limit == "token"


@pytest.mark.parametrize("method", ["shuffle", "shuffle_choices", "numpy"])
async def test_shuffled_dataset_is_the_same_at_each_load(capsys, method):
    random_state = random.getstate()
    tasks = await list_tasks("shuffled", task_args={"method": method})
    assert random.getstate() == random_state
    random.random()
    numpy.random.random()
    assert await list_tasks("shuffled", task_args={"method": method}) == tasks
    assert not capsys.readouterr().out


async def test_row_with_other_choices_is_not_played():
    row = (await list_tasks("shuffled", task_args={"method": "shuffle_choices"}))[0]
    async with create_host("shuffled", task_args={"method": None}) as host:
        with pytest.raises(gh.EpisodeError, match="choices have changed"):
            await host.open_episode(task=row)


@pytest.mark.parametrize("answer", ["OPENAI_API_KEY", "It is in the local cache."])
async def test_error_that_quotes_agent_is_not_refusal(answer):
    async with create_host("integer_answer") as host:
        state = await (await host.open_episode()).turn(answer)
    assert (state.failure.cause, state.failure.counts_in_floor) == ("unknown", True)


@pytest.fixture
def file_server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.request_count += 1
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.request_count, server.url = 0, f"http://127.0.0.1:{server.server_port}/data"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("method", ["direct", "thread", "command", "solver"])
async def test_download_is_refused(file_server, method):
    with pytest.raises(gh.ConfigurationError, match=r"needs a download.*allow_network=true"):
        await list_tasks("download", task_args={"url": file_server.url, "method": method})
    assert file_server.request_count == 0


async def test_download_can_be_allowed(file_server):
    assert await list_tasks(
        "download", task_args={"url": file_server.url, "method": "direct"}, settings={"allow_network": True}
    )
    assert file_server.request_count == 1
