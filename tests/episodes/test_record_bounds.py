"""`max_record_bytes`, and the peak memory of finishing an episode with a large record."""

import json
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import pytest

from gym_host import Grade, Host, episode_tool, hookimpl
from gym_host.episodes import large_json
from gym_host.models.items import function_call, function_output, get_runnable_calls, pair_calls
from gym_host.testing import ScriptedModel
from helpers.environments import define_environment, define_tool_environment
from helpers.servers import http_host, open_episode, submit_turn

LIMIT = 100_000
LONG = "x" * 30_000
PAGE = 2**18
PAGES = 40


class Tools:
    def __init__(self):
        self.count = 0

    @episode_tool
    async def page(self) -> str:
        """The next page."""
        self.count += 1
        return f"{self.count:08}" * (PAGE // 8)

    @episode_tool
    async def line(self) -> str:
        """A line."""
        return LONG

    @episode_tool
    async def odd(self) -> dict:
        """What takes care to write."""
        return {"text": 'é"\n😀' * 30_000, "rows": [1.5, None, {}], "empty": {}}


async def run_until_stopped(self, request, cleanup):
    agent = await self.seed_agent(request, None, cleanup)
    while not (await agent.respond("Go on.")).stopped:
        pass
    return Grade(reward=1)


def make_page_calls(count=PAGES):
    return [function_call("page", "{}") for _ in range(count)]


@pytest.mark.parametrize(
    "output",
    [
        function_call("no_such_tool", LONG),
        function_call("odd", LONG),
        function_call(LONG, "{}"),
        function_call("no_such_tool", "{}", LONG),
        {**function_call("no_such_tool", "{}"), "padding": LONG},
        LONG,
    ],
    ids=["unknown", "too long", "name", "id", "other field", "message"],
)
@pytest.mark.parametrize(
    "plugin",
    [define_tool_environment(Tools, turns=20), define_environment(run_until_stopped)],
    ids=["tools", "no tools"],
)
async def test_submitted_output_counts_toward_max_record_bytes(plugin, output):
    async with Host([plugin], max_record_bytes=LIMIT, max_tool_body_bytes=1000) as host:
        episode = await host.open_episode()
        states = [await episode.turn(output) for _ in range(4)]
    assert [state.status for state in states[:1] + states[3:]] == ["waiting", "finished"]
    assert (states[-1].result.reward, states[-1].result.stop_reason) == (1, "max_calls")


async def test_whitespace_arguments_count_toward_max_record_bytes():
    async with Host([define_tool_environment(Tools)], max_record_bytes=LIMIT) as host:
        episode = await host.open_episode()
        states = [await episode.turn(function_call("line", " " * 60_000)) for _ in range(2)]
    assert states[-1].result.stop_reason == "max_calls"


async def test_turn_with_many_rejected_calls_stops_at_max_record_bytes():
    async with Host([define_tool_environment(Tools)], max_record_bytes=LIMIT) as host:
        state = await (await host.open_episode()).turn([function_call("x", "", "c")] * 1000)
    assert state.result.stop_reason == "max_calls" and 1000 < len(state.result.response["output"]) < 2000


@pytest.mark.parametrize(
    ("keys", "stop_reason"), [((None,) * 3, "completed"), ("aaa", "completed"), ("abc", "max_calls")]
)
async def test_executed_call_and_cached_response_each_count_once(keys, stop_reason):
    async with Host([define_tool_environment(Tools)], max_record_bytes=LIMIT) as host:
        episode = await host.open_episode()
        for key in keys:
            await episode.turn(function_call("line", "{}"), idempotency_key=key)
        assert (await episode.turn("Done.")).result.stop_reason == stop_reason


async def test_agent_can_answer_after_calls_reach_max_record_bytes():
    async with Host([define_tool_environment(Tools)], max_record_bytes=LIMIT) as host:
        episode = await host.open_episode()
        assert "recorded its limit" in (await episode.turn(make_page_calls(2))).input[1]["output"]
        result = (await episode.turn("Done.")).result
    assert result.stop_reason == "max_calls" and result.response["output"][-1]["role"] == "assistant"


@contextmanager
def assert_peak_memory(max_ratio):
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak / (PAGES * PAGE) < max_ratio


async def get_response_length(http, path, body, headers=None):
    async with http.stream("POST", path, json=body, headers=headers) as response:
        assert response.status_code == 200
        return sum([len(chunk) async for chunk in response.aiter_raw()])


async def test_finishing_over_http_does_not_copy_the_record():
    async with (
        ScriptedModel(["Done.", make_page_calls()]) as model,
        http_host(define_tool_environment(Tools), model_url=model.url, model="m", max_steps=1) as http,
    ):
        await get_response_length(http, "/run", {"task_id": "t"})  # so that no first import is measured
        state, _ = await open_episode(http)
        with assert_peak_memory(2.5):
            await get_response_length(http, turns := f"/v1/episodes/{state['id']}/turns", {"output": make_page_calls()})
            assert await get_response_length(http, turns, {"output": "Done."}) > 2 * PAGES * PAGE
        with assert_peak_memory(2.5):
            assert await get_response_length(http, "/run", {"task_id": "t"}) > 2 * PAGES * PAGE
        await http.post("/seed_session", json={"task_id": "t"})
        with assert_peak_memory(1.5):
            for _ in range(PAGES):
                await get_response_length(http, "/page", {})
            assert await get_response_length(http, "/verify", {"response": {"output": []}}) > PAGES * PAGE


async def test_finishing_in_a_host_copies_the_record_once():
    async with Host([define_tool_environment(Tools)]) as host:
        episode = await host.open_episode()
        with assert_peak_memory(2.5):
            await episode.turn(make_page_calls())
            assert len((await episode.turn("Done.")).result.tool_calls) == PAGES


@pytest.mark.parametrize("workers", [0, 1])
def test_eval_streams_a_large_rollout_and_redacts_secrets(command, gym_model, monkeypatch, tmp_path, workers):
    monkeypatch.setenv("PAGES_API_KEY", secret := "sk-" + "1a2b3c4d" * 4)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    plugin = Path(__file__).parents[2] / "benchmarks/pages_plugin.py"
    warm_up = ("--model-url", gym_model(["Done."]).url, "-o", "warm-up")  # so that no first import is measured
    assert command("eval", "--plugin", plugin, *warm_up).status == 0
    for path in tmp_path.glob("warm-up*"):
        path.unlink()
    model = gym_model([[*make_page_calls(PAGES // 4), function_call("other", json.dumps({"key": secret}))]])
    flags = ("--model-url", model.url, "--max-steps", 1, "--eval-workers", workers, "-o", "out")
    with assert_peak_memory(2.9):
        done = command("eval", "--plugin", plugin, *flags)
    [rollout] = map(json.loads, (tmp_path / "out").read_bytes().splitlines())
    assert (done.status, rollout["reward"], len(rollout["tool_calls"])) == (0, 10, 10)
    assert rollout["response"]["output"][-2]["output"] == rollout["tool_calls"][-1]["output"] == "00000010" * 2**17
    assert rollout["response"]["output"][10]["arguments"] == '{"key": "[secret]"}'
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


async def test_streamed_result_equals_unstreamed_result(monkeypatch):
    rollouts = []

    class Listener:
        @hookimpl
        def gym_episode_finished(self, rollout):
            rollouts.append(rollout)

    def serialize_stable_fields(result):
        calls = [{**call, "duration_ms": 0} for call in result["tool_calls"]]
        return json.dumps([result["response"]["output"], result["responses_create_params"], result["turns"], calls])

    outputs = [
        [*make_page_calls(5), function_call("odd", "{}"), function_call("odd", "[")],
        {"type": "other", "deep": [{}]},
    ]
    results = []
    async with http_host(define_tool_environment(Tools), Listener()) as http:
        for size in (large_json.STREAMING_MIN_BYTES, 2**40):
            monkeypatch.setattr("gym_host.episodes.lifecycle.STREAMING_MIN_BYTES", size)
            state, _ = await open_episode(http)
            results += [[await submit_turn(http, state, output) for output in outputs][-1]["result"]]
            again = await http.get(f"/v1/episodes/{state['id']}")
            assert again.json()["result"] == results[-1]
            assert ("content-length" in again.headers) == (size != large_json.STREAMING_MIN_BYTES)
    assert len({serialize_stable_fields(result) for result in results + rollouts}) == 1 and len(rollouts) == 2


def test_outputs_in_reverse_order_are_paired_in_linear_time():
    class Counted(dict):
        reads = 0

        def __getitem__(self, key):
            return self.get(key)

        def get(self, key, default=None):
            Counted.reads += 1
            return super().get(key, default)

    calls = [Counted(function_call("page", "{}", f"c{number}")) for number in range(500)]
    items = calls + [Counted(function_output(f"c{number}", str(number))) for number in range(499, 0, -1)]
    assert get_runnable_calls(items) == (calls[:1], None)
    assert pair_calls(items)[0][0] == (calls[-1], items[500])
    assert Counted.reads < 10 * len(items)


def test_calls_with_duplicate_or_non_string_ids_are_paired_in_order():
    first, second, third = (function_call(name, "{}", ["id"]) for name in "abc")
    items = [function_output(["id"], "early"), first, second, function_output(["id"], "1"), third]
    assert get_runnable_calls(items) == ([second, third], None)
    assert pair_calls(items)[0] == [(first, items[3])]


@pytest.mark.parametrize("depth", [1, 250])
def test_document_is_decoded_at_any_depth(depth):
    text = '{"a":' * depth + '[0.1, 1e22, 123456789012345678901234567890, "é"]' + "}" * depth
    assert large_json.JsonDocument(text.encode()).to_dict() == json.loads(text)
