"""The responses of `POST /<tool>`, over real sockets while `run()` is in progress."""

import asyncio
import logging
import threading

import pytest
from pydantic import BaseModel

from gym_host import EpisodeError, ToolArgumentsError, ToolResult, episode_tool
from helpers.environments import define_tool_environment
from helpers.fake_clock import LIMIT
from helpers.servers import create_http_client, http_host, open_episode, submit_turn

OUTPUTS = {
    "text": "héllo",
    "object": {"a": [1, None]},
    "null": None,
    "error": ToolResult("no such order", is_error=True),
    "surrogate": {"\ud83d": "a\ud83d"},
    "nan": {"value": float("nan")},
    "infinity": [float("inf")],
    "opaque": object(),
    "ends turn": ToolResult("bye", ends="turn"),
    "ends episode": ToolResult("bye", ends="episode"),
}


class Choice(BaseModel):
    key: str


class Amount(BaseModel):
    amount: int


class Tools:
    def __init__(self):
        self.total = 0
        self.entered = asyncio.Event()
        self.proceed = asyncio.Event()
        self.thread_entered = threading.Event()
        self.thread_proceed = threading.Event()

    @property
    def reward(self):
        return self.total

    @episode_tool
    async def give(self, arguments: Choice):
        return OUTPUTS[arguments.key]

    @episode_tool
    async def add(self, arguments: Amount):
        """Loses updates unless calls run one at a time."""
        before = self.total
        await asyncio.sleep(0.002)
        self.total = before + arguments.amount
        return self.total

    @episode_tool
    async def wait(self):
        self.entered.set()
        await self.proceed.wait()
        self.total += 1
        return self.total

    @episode_tool
    def block(self):
        self.thread_entered.set()
        self.thread_proceed.wait(100)
        return "unblocked"

    @episode_tool
    async def crash(self):
        raise KeyError("the secret answer")

    @episode_tool
    async def picky(self):
        raise ToolArgumentsError("pick an even number")

    @episode_tool
    async def outage(self):
        raise EpisodeError("the judge is down", kind="judge")


@pytest.fixture
def tools():
    tools = Tools()
    yield tools
    tools.thread_proceed.set()


@pytest.fixture
async def http():
    async with http_host(define_tool_environment(Tools)) as http:
        yield http


async def get_tool_calls(http, state):
    return (await submit_turn(http, state))["result"]["tool_calls"]


async def test_string_output_is_plain_text_and_other_output_is_json(http):
    state, token = await open_episode(http)
    text, obj, null, error = [
        await http.post("/give", json={"key": key}, headers=token) for key in ("text", "object", "null", "error")
    ]
    assert (text.status_code, text.text, text.headers["content-type"]) == (200, "héllo", "text/plain; charset=utf-8")
    assert (obj.json(), obj.headers["content-type"]) == ({"a": [1, None]}, "application/json")
    assert null.text == "null"
    assert "x-tool-error" not in text.headers
    assert (error.status_code, error.headers["x-tool-error"]) == (200, "true")
    assert [(call["output"], call["is_error"], call["status"]) for call in await get_tool_calls(http, state)] == [
        ("héllo", False, "ran"),
        ({"a": [1, None]}, False, "ran"),
        (None, False, "ran"),
        ("no such order", True, "ran"),
    ]


async def test_rollout_path_prefix_is_ignored(http):
    first, token = await open_episode(http, episode_id="same")
    second, _ = await open_episode(http, episode_id="same")
    assert (await http.post("/ng-rollout/other/add", json={"amount": 2}, headers=token)).json() == 2
    assert (await http.get("/ng-rollout/other/health")).status_code == 200
    assert [(await submit_turn(http, state))["result"]["reward"] for state in (first, second)] == [2, 0]


@pytest.mark.parametrize("path", ["/nothing", "/run", "/verify", "/close_session", "/v1/episodes", "/health", "/"])
async def test_episode_token_authorizes_only_its_tools(http, path):
    state, token = await open_episode(http)
    response = await http.post(path, json={}, headers=token)
    assert response.status_code == 404
    assert "give, add, wait" in response.text
    assert (await http.get("/v1/tasks", headers=token)).status_code == 404
    assert await get_tool_calls(http, state) == []


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        (b'{"amount": "many"}', "amount: Input should be a valid integer"),
        (b"", "amount: Field required"),
        (b'{"amount":', "valid JSON object"),
        (b"null", "must be a JSON object"),
        (b"[1]", "must be a JSON object"),
        (b'{"amount": NaN}', "NaN"),
        (b'{"amount": 1, "x": 1e999}', "infinite"),
        (b'{"amount": 1, "x": "\\ud83d"}', "lone surrogate"),
        (b'{"amount": 1, "\\ud83d": 1}', "lone surrogate"),
        (b'{"amount": 1, "x": "\xff"}', "valid JSON object"),
        (b'{"amount": 1, "x": ' + b"[" * 5000 + b"]" * 5000 + b"}", "deeper than 200"),
    ],
    ids=lambda value: ascii(value)[:30],
)
async def test_rejected_arguments_are_explained_and_recorded(http, body, expected_text):
    state, token = await open_episode(http)
    response = await http.post("/add", content=body, headers=token)
    assert response.status_code == 422
    assert expected_text in response.text
    result = (await submit_turn(http, state))["result"]
    assert result["reward"] == 0
    assert [(call["status"], call["output"]) for call in result["tool_calls"]] == [("rejected", response.text)]


async def test_tool_can_reject_its_own_arguments(http):
    _, token = await open_episode(http)
    response = await http.post("/picky", headers=token)
    assert (response.status_code, response.text) == (422, "The arguments for picky were rejected: pick an even number")


async def test_traceback_goes_to_the_log_only(http, caplog):
    state, token = await open_episode(http, episode_id="r-7")
    with caplog.at_level(logging.ERROR):
        response = await http.post("/crash", headers=token)
    final = await submit_turn(http, state)
    assert response.status_code == 500
    assert "secret" not in response.text + str(final)
    assert final["result"]["tool_calls"][0]["status"] == "raised"
    assert "the secret answer" in caplog.text
    assert "r-7" in caplog.text


async def test_episode_error_in_a_tool_fails_the_episode(http):
    state, token = await open_episode(http)
    assert (await http.post("/outage", headers=token)).status_code == 500
    failure = (await submit_turn(http, state))["failure"]
    assert (failure["failure_reason"], failure["terminal"]) == ("the judge is down", False)


@pytest.mark.parametrize("key", ["nan", "infinity", "opaque"])
async def test_unserializable_output_returns_500(http, key):
    state, token = await open_episode(http)
    response = await http.post("/give", json={"key": key}, headers=token)
    assert response.status_code == 500
    assert "its result is not JSON" in response.text
    assert (await get_tool_calls(http, state))[0]["output"] == response.text


async def test_lone_surrogate_in_the_output_is_replaced(http):
    state, token = await open_episode(http)
    assert (await http.post("/give", json={"key": "surrogate"}, headers=token)).json() == {"\ufffd": "a\ufffd"}
    assert (await get_tool_calls(http, state))[0]["output"] == {"\ufffd": "a\ufffd"}


@pytest.mark.parametrize(
    ("ends", "stopped", "next_call"), [("turn", [False, False], 200), ("episode", [True] * 2, 410)]
)
async def test_tool_ends_the_turn_or_the_episode(ends, stopped, next_call):
    async with http_host(define_tool_environment(Tools, turns=2)) as http:
        state, token = await open_episode(http)
        assert (await http.post("/give", json={"key": f"ends {ends}"}, headers=token)).headers["x-tool-ends"] == ends
        assert (await http.post("/add", json={"amount": 1}, headers=token)).status_code == 409
        await submit_turn(http, state)
        assert (await http.post("/add", json={"amount": 1}, headers=token)).status_code == next_call
        assert (await submit_turn(http, state))["result"]["stopped"] == stopped


async def test_calls_to_one_episode_run_one_at_a_time(http):
    state, token = await open_episode(http)
    responses = await asyncio.gather(*(http.post("/add", json={"amount": 1}, headers=token) for _ in range(30)))
    assert sorted(response.json() for response in responses) == list(range(1, 31))
    assert [call["output"] for call in await get_tool_calls(http, state)] == list(range(1, 31))


async def test_running_call_does_not_block_other_episodes(tools):
    toolsets = iter([tools, Tools()])
    async with http_host(define_tool_environment(lambda: next(toolsets))) as http:
        (_, slow), (_, fast) = await open_episode(http), await open_episode(http)
        waiting = asyncio.create_task(http.post("/wait", headers=slow))
        await tools.entered.wait()
        assert (await http.post("/add", json={"amount": 5}, headers=fast)).json() == 5
        tools.proceed.set()
        assert (await waiting).json() == 1


async def test_grading_waits_for_call_after_client_disconnect(tools):
    async with http_host(define_tool_environment(lambda: tools)) as http:
        state, token = await open_episode(http)
        async with create_http_client(str(http.base_url)) as other:
            call = asyncio.create_task(other.post("/wait", headers=token))
            await tools.entered.wait()
            call.cancel()
        turn = asyncio.create_task(submit_turn(http, state))
        assert not (await asyncio.wait([turn], timeout=0.2))[0]
        tools.proceed.set()
        result = (await turn)["result"]
        assert (result["reward"], len(result["tool_calls"])) == (1, 1)


async def test_repeated_idempotency_key_returns_first_response_while_in_flight(tools):
    async with http_host(define_tool_environment(lambda: tools)) as http:
        state, token = await open_episode(http)
        headers = {**token, "Idempotency-Key": "k"}
        both = asyncio.gather(http.post("/wait", headers=headers), http.post("/wait", headers=headers))
        await tools.entered.wait()
        tools.proceed.set()
        assert [response.json() for response in await both] == [1, 1]
        assert (await http.post("/wait", headers=headers)).json() == 1
        assert (await http.post("/wait", headers={**token, "Idempotency-Key": "other"})).json() == 2
        assert len(await get_tool_calls(http, state)) == 2


async def test_call_exceeding_tool_timeout_returns_504(tools, clock):
    async with http_host(define_tool_environment(lambda: tools), tool_timeout=LIMIT) as http:
        state, token = await open_episode(http)
        assert (await clock.outlast(http.post("/wait", headers=token), tools.entered.is_set)).status_code == 504
        assert (await http.post("/give", json={"key": "text"}, headers=token)).status_code == 200
        assert [call["status"] for call in await get_tool_calls(http, state)] == ["timed_out", "ran"]


async def test_timed_out_thread_keeps_lock_and_fails_episode(tools, clock):
    async with http_host(define_tool_environment(lambda: tools), tool_timeout=LIMIT) as http:
        state, token = await open_episode(http)
        assert (await clock.outlast(http.post("/block", headers=token), tools.thread_entered.is_set)).status_code == 504
        assert (await http.post("/add", json={"amount": 1}, headers=token)).status_code == 504
        clock.advance(LIMIT)
        assert (await submit_turn(http, state))["failure"]["failure_kind"] == "tool_timeout"
        assert tools.total == 0


async def test_timed_out_thread_releases_lock_when_it_returns(tools, clock):
    async with http_host(define_tool_environment(lambda: tools), tool_timeout=LIMIT) as http:
        state, token = await open_episode(http)
        assert (await clock.outlast(http.post("/block", headers=token), tools.thread_entered.is_set)).status_code == 504
        tools.thread_proceed.set()
        while (await http.post("/give", json={"key": "text"}, headers=token)).status_code == 504:
            await asyncio.sleep(0.01)
        assert (await submit_turn(http, state))["status"] == "finished"


async def test_blocking_tools_run_concurrently():
    barrier = threading.Barrier(60)

    class Meeting:
        @episode_tool
        def meet(self):
            return barrier.wait(30)

    async with http_host(define_tool_environment(Meeting)) as http:
        tokens = [(await open_episode(http))[1] for _ in range(60)]
        responses = await asyncio.gather(*(http.post("/meet", headers=token) for token in tokens))
        assert sorted(response.json() for response in responses) == list(range(60))


async def test_oversized_content_length_is_rejected_before_body_is_sent(http):
    state, token = await open_episode(http)
    reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
    head = f"POST /add HTTP/1.1\r\nHost: localhost\r\nAuthorization: {token['Authorization']}\r\n"
    writer.write(f"{head}Content-Length: {2**22 + 1}\r\n\r\n".encode())
    assert b" 413 " in await reader.readline()
    writer.close()
    assert await get_tool_calls(http, state) == []


async def test_body_size_call_count_and_record_size_limits_are_enforced():
    async def chunks():
        for _ in range(3):
            yield b" " * 50

    async with http_host(
        define_tool_environment(Tools), max_calls=2, max_tool_body_bytes=100, max_record_bytes=150
    ) as http:
        _, token = await open_episode(http)
        assert (await http.post("/add", content=chunks(), headers=token)).status_code == 413
        assert [(await http.post("/add", json={"amount": 1}, headers=token)).status_code for _ in range(3)] == [
            200,
            200,
            429,
        ]
        _, token = await open_episode(http)
        padded = b'{"amount": 1}'.ljust(90)
        assert [(await http.post("/add", content=padded, headers=token)).status_code for _ in range(2)] == [200, 429]


async def test_idle_connection_stays_open_longer_than_five_seconds(http):
    _, token = await open_episode(http)
    reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
    for delay in (5.5, 0):
        writer.write(
            f"POST /picky HTTP/1.1\r\nHost: localhost\r\nAuthorization: {token['Authorization']}\r\n\r\n".encode()
        )
        assert b" 422 " in await reader.readuntil(b"even number")
        await asyncio.sleep(delay)
    writer.close()


async def test_running_call_prevents_idle_timeout(tools, clock):
    async with http_host(define_tool_environment(lambda: tools), idle_timeout=LIMIT) as http:
        (state, token), (idle, _) = await open_episode(http), await open_episode(http)
        call = asyncio.create_task(http.post("/wait", headers=token))
        await clock.advance_when(tools.entered.is_set, LIMIT)
        assert (await http.get(f"/v1/episodes/{idle['id']}")).json()["failure"]["failure_kind"] == "idle_timeout"
        tools.proceed.set()
        assert (await call).json() == 1
        assert (await submit_turn(http, state))["status"] == "finished"
