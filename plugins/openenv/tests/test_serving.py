"""A plain WebSocket client plays the host over OpenEnv's protocol."""

import asyncio
import base64
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

import gym_host as gh
from gym_host.testing import serve
from gym_host_openenv.observations import make_tool_observation, serialize_step_result, serialize_successful_call
from helpers.commands import start_host  # noqa: F401
from helpers.servers import create_http_client
from helpers.strategies import json_values
from helpers.waiting import wait_until

BASE = "/v1/plugins/openenv/shop"
PNG = b"\x89PNG\r\n\x1a\n picture"
TASKS = [{"task_id": name, "prompt": f"Do {name}."} for name in "abc"]


@pytest.fixture(autouse=True)
def clear_api_key(monkeypatch):
    monkeypatch.delenv("GYM_HOST_API_KEY", raising=False)


def make_shop_environment(tracker, tasks):
    """An environment whose task says how it behaves. Its reward is a quarter of what was added."""

    @gh.environment(tasks=tasks)
    async def shop(episode):
        """Add things up."""
        task, total = episode.task.model_dump(), 0
        episode.cleanup.register_cleanup("note", lambda: tracker.cleaned.append(task["task_id"]))

        async def add(n: int) -> int:
            """Add to the total."""
            nonlocal total
            before = total
            await asyncio.sleep(0)
            total = before + n
            return total

        async def act(how: str, seconds: float = 0):
            """Do something odd."""
            tracker.started += 1
            await asyncio.sleep(seconds)
            if how in ("bug", "outage"):
                raise ValueError("secret") if how == "bug" else gh.EpisodeError("the database is down")
            if how == "picture":
                return ["Look.", gh.Image(PNG, "image/png")]
            return gh.ToolResult(how, is_error=how == "refuse", ends=how if how in ("turn", "episode") else None)

        async def reset() -> dict:
            """A name that OpenEnv reserves."""
            return {"only": "a tool"}

        tracker.started += 1
        await asyncio.sleep(task.get("setup", 0))
        if task.get("breaks") == "setup":
            raise gh.EpisodeError("no machine is free")
        if task.get("turns") == 0:
            return 0.5
        agent = await episode.agent(tools=[add, act, reset], instructions=task.get("rules"))
        replies = [(await agent.respond("And now?" if turn else None)).text for turn in range(task.get("turns", 1))]
        if task.get("breaks") == "grader":
            raise KeyError("gold")
        calls = [[call.name, call.status] for call in episode.calls]
        return gh.Grade(reward=total / 4, mask_sample=task.get("mask", False), said=replies, calls=calls)

    return shop


class OpenEnvClient:
    def __init__(self, socket):
        self.socket = socket

    async def send_request(self, kind, data=None):
        await self.socket.send(json.dumps({"type": kind, "data": data}))

    async def receive_reply(self):
        return json.loads(await self.socket.recv())["data"]

    async def request(self, kind, data=None):
        await self.send_request(kind, data)
        return await self.receive_reply()

    def reset(self, **keywords):
        return self.request("reset", keywords)

    def reset_with_task(self, **row):
        return self.reset(task={"task_id": "own", "prompt": "Go.", **row})

    def send_message(self, message="Done."):
        return self.request("step", {"message": message})

    def call(self, name, **arguments):
        return self.request("step", make_call_action(name, arguments))


def make_call_action(name, arguments):
    return {"type": "call_tool", "tool_name": name, "arguments": arguments}


@asynccontextmanager
async def connect_client(url, path=f"{BASE}/ws", **options):
    async with connect(f"ws{url[4:]}{path}", proxy=None, **options) as socket:
        yield OpenEnvClient(socket)


@asynccontextmanager
async def run_host(*plugins, tasks=TASKS, **options):
    host = SimpleNamespace(cleaned=[], started=0)
    plugins = [make_shop_environment(host, tasks), "openenv", *plugins]
    async with (
        serve(plugins, disable=["mcp", "nemo_gym", "web"], **options) as url,
        create_http_client(url + BASE) as http,
    ):

        async def rpc(method, **params):
            response = await http.post("/mcp", json={"jsonrpc": "2.0", "id": 7, "method": method, "params": params})
            assert (response.status_code, response.json()["id"]) == (200, 7)
            return response.json().get("result") or response.json()["error"]

        host.url, host.http, host.rpc = url, http, rpc
        host.connect = lambda query="", **options: connect_client(url, f"{BASE}/ws{query}", **options)
        yield host


@asynccontextmanager
async def run_host_with_client(*plugins, **options):
    async with run_host(*plugins, **options) as host, host.connect() as client:
        yield host, client


async def test_episode_runs_from_reset_to_grade():
    async with run_host_with_client() as (host, client):
        opening = {"prompt": "Do b.", "messages": [{"role": "user", "content": "Do b."}], "metadata": {"task_id": "b"}}
        expected = {"observation": opening, "reward": None, "done": False, "metadata": {"task_id": "b"}}
        assert await client.reset(task_id="b", episode_id="mine") == expected
        tools = (await client.request("step", {"type": "list_tools", "metadata": {}}))["observation"]["tools"]
        assert [tool["name"] for tool in tools] == ["add", "act", "reset"]
        assert (tools[0]["description"], tools[0]["input_schema"]["required"]) == ("Add to the total.", ["n"])
        text = [{"type": "text", "text": "3"}]
        result = {"content": text, "structured_content": {"result": 3}, "data": 3, "is_error": False}
        called = {"tool_name": "add", "result": result, "error": None}
        assert await client.call("add", n=3) == {"observation": called, "reward": None, "done": False}
        assert (await client.call("reset"))["observation"]["result"]["data"] == {"only": "a tool"}
        last = await client.send_message("Three.")
        assert (last["reward"], last["done"], host.cleaned) == (0.75, True, ["b"])
        calls = [["add", "ran"], ["reset", "ran"]]
        assert last["metadata"] == {
            "mask_sample": False,
            "stop_reason": "completed",
            "said": ["Three."],
            "calls": calls,
        }
        assert await client.request("state") == {"episode_id": "mine", "step_count": 4, "task_id": "b"}
        assert (await client.send_message())["message"] == "The episode is over; send a reset first."


async def test_resets_select_tasks_round_robin_unless_specified():
    async with run_host_with_client() as (host, first_client), host.connect() as second_client:
        resets = [
            (first_client, {}),
            (second_client, {"seed": None}),
            (first_client, {"seed": 4}),
            (first_client, {"seed": -1}),
        ]
        resets += [(first_client, {"task_id": "a", "seed": 1}), (second_client, {}), (first_client, {})]
        chosen = [(await client.reset(**keywords))["metadata"]["task_id"] for client, keywords in resets]
        assert "".join(chosen) == "abbcaca"
        assert "".join(host.cleaned) == "abcba"


async def test_a_reset_copies_only_its_own_task(monkeypatch):
    rows = [{"task_id": number, "prompt": "Go."} for number in range(2000)]
    dumped, dump = [], gh.Task.model_dump
    monkeypatch.setattr(gh.Task, "model_dump", lambda task, **k: dumped.append(task.task_id) or dump(task, **k))
    async with run_host_with_client(tasks=rows) as (_, client):
        assert (await client.reset(seed=3999))["metadata"]["task_id"] == "1999"
        assert (await client.reset(task_id=7))["metadata"]["task_id"] == "7"
    assert set(dumped) == {"1999", "7"}


async def test_messages_and_tools_end_turns_and_episodes():
    async with run_host_with_client() as (_, client):
        opening = (await client.reset_with_task(turns=4, rules="Be brief."))["observation"]
        assert (opening["prompt"], opening["messages"][0]["role"]) == ("Be brief.\n\nGo.", "system")
        new = {"prompt": "And now?", "messages": [{"role": "user", "content": "And now?"}]}
        assert await client.send_message("One.") == {"observation": new, "reward": None, "done": False}
        step = await client.call("act", how="turn")
        assert (step["done"], step["metadata"], step["observation"]["prompt"]) == (False, new, "And now?")
        await client.call("add", n=1)
        step = await client.call("act", how="episode")
        assert (step["done"], step["reward"], step["metadata"]["stop_reason"]) == (True, 0.25, "ended_by_tool")
        assert step["observation"]["result"]["data"] == "episode"
        await client.reset_with_task()
        assert (await client.call("act", how="turn"))["done"]
        await client.reset_with_task(turns=3)
        await client.call("add", n=3)
        step = await client.request("step", {"message": "Enough.", "stop": True})
        assert (step["done"], step["reward"], step["metadata"]["stop_reason"]) == (True, 0.75, "stopped")
        immediate_result = await client.reset_with_task(turns=0)
        assert (immediate_result["done"], immediate_result["reward"]) == (True, 0.5)


async def test_hidden_tools_are_not_listed_until_they_are_shown():
    class Doors(gh.Environment):
        name = "doors"

        async def run(self, request, cleanup):
            async def knock() -> str:
                """Knock."""
                return "Who is there?"

            served = await self.serve_tools(request, [knock], cleanup)
            agent = await self.seed_agent(request, served, cleanup)
            for hidden in (["knock"], []):
                served.hide(hidden)
                await agent.respond("Go.")
            return gh.Grade(reward=1)

    async with run_host(Doors) as host, connect_client(host.url, "/v1/plugins/openenv/Doors/ws") as client:
        assert "has no tasks of its own" in (await client.reset())["message"]
        await client.reset_with_task()
        assert (await client.request("step", {"type": "list_tools"}))["observation"]["tools"] == []
        await client.send_message()
        assert (await client.request("step", {"type": "list_tools"}))["observation"]["tools"][0]["name"] == "knock"


async def test_a_failed_call_is_an_observation_and_is_recorded_as_elsewhere():
    cases = [
        ("nothing", {}, "tool_not_found"),
        ("verify", {}, "tool_not_found"),
        ("\ud83d", {}, "tool_not_found"),
        ("act", {"how": "x" * 2000}, "invalid_args"),
        ("add", {"n": "many"}, "invalid_args"),
        ("add", {"n": float("nan")}, "invalid_args"),
        ("act", {"how": "\ud83d"}, "invalid_args"),
        ("add", [1], "invalid_args"),
        ("add", '{"n": ', "invalid_args"),
        ("act", {"how": "bug"}, "execution_error"),
        ("act", {"how": "late", "seconds": 60}, "timeout"),
        ("act", {"how": "refuse"}, "execution_error"),
    ]
    async with run_host_with_client(tool_timeout=0.25, max_tool_body_bytes=1000) as (_, client):
        await client.reset()
        for name, arguments, kind in cases:
            step = await client.request("step", make_call_action(name, arguments))
            error = step["observation"]["error"]
            assert (error.keys(), error["error_type"]) == ({"error_type", "message"}, kind)
            assert (step["done"], step["reward"], "secret" in error["message"]) == (False, None, False)
        assert step["observation"]["result"]["is_error"]
        await client.request("step", make_call_action("add", '{"n": 1}'))
        last = await client.send_message("\ud83d")
        statuses = [status for _, status in last["metadata"]["calls"]]
        assert (last["reward"], statuses) == (0.25, [*["rejected"] * 5, "raised", "timed_out", "ran", "ran"])


async def test_agent_reaching_max_calls_is_graded():
    async with run_host_with_client(max_calls=2) as (_, client):
        await client.reset()
        steps = [await client.call("add", n=1) for _ in range(3)]
        assert [(step["done"], step["reward"]) for step in steps] == [(False, None), (False, None), (True, 0.5)]
        assert steps[2]["metadata"]["stop_reason"] == "max_calls"


async def test_images_come_as_mcp_blocks():
    async with run_host_with_client() as (_, client):
        await client.reset()
        result = (await client.call("act", how="picture"))["observation"]["result"]
    image = {"type": "image", "data": base64.b64encode(PNG).decode(), "mimeType": "image/png"}
    assert result["content"] == result["data"] == [{"type": "text", "text": "Look."}, image]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(json_values())
def test_successful_call_fast_path_matches_general_serializer(output):
    assert serialize_successful_call("add", output) == serialize_step_result(
        make_tool_observation("add", gh.ToolResult(output))
    )


async def test_a_failure_is_an_error_and_a_masked_episode_has_no_reward():
    async with run_host_with_client() as (host, client):
        errors = [await client.reset_with_task(breaks="setup")]
        await client.reset_with_task(breaks="grader")
        errors.append(await client.send_message())
        await client.reset_with_task()
        errors.append(await client.call("act", how="outage"))
        for error, message in zip(errors, ("no machine is free", "gold", "the database is down"), strict=True):
            assert (error["code"], message in error["message"], "reward" in error) == ("EXECUTION_ERROR", True, False)
        assert [error["failure"]["terminal"] for error in errors] == [False, True, False]
        assert "send a reset" in (await client.send_message())["message"]
        await client.reset_with_task(mask=True)
        await client.call("add", n=4)
        last = await client.send_message()
        assert (last["done"], last["reward"], last["metadata"]["mask_sample"]) == (True, None, True)
        assert "reward" not in last["metadata"] and len(host.cleaned) == 4


@pytest.mark.parametrize(("ended_seconds", "message"), [(300, "idle_timeout (0.05 s)"), (0.001, "no longer kept")])
async def test_every_step_of_an_expired_episode_is_an_error(ended_seconds, message):
    async with run_host_with_client(idle_timeout=0.05, ended_seconds=ended_seconds) as (host, client):
        for count, action in enumerate(
            [{"message": "Hi."}, {"type": "list_tools"}, make_call_action("add", {"n": 1})], 1
        ):
            await client.reset()
            await wait_until(lambda count=count: len(host.cleaned) == count)
            await asyncio.sleep(0.02)
            error = await client.request("step", action)
            assert message in error["message"] and message in error["failure"]["failure_reason"]
            assert error["failure"]["terminal"] is False


async def test_invalid_messages_keep_socket_and_episode_open():
    invalid_requests = [
        ("step", {"action": "x"}, "action: Extra inputs"),
        ("step", {"message": 5}, "message: Input should be a valid string"),
        ("step", None, "must be a JSON object"),
        ("step", {"message": "Hi.", "stop": "yes"}, "stop: Input should be"),
        ("step", {"type": "list_tools", "stop": True}, "stop goes with a message"),
        ("step", {}, "none of the actions"),
        ("step", {"type": "call_tool"}, "none of the actions"),
        ("step", {"type": "call_tool", "tool_name": ["add"]}, "tool_name: Input should be"),
        ("step", {"type": "call_tool", "tool_name": "add", "args": {}}, "args: Extra inputs"),
        ("step", {**make_call_action("add", {"n": 1}), "message": "Both."}, "none of the actions"),
        ("reset", {"taskid": "a"}, "It takes task_id, seed"),
        ("reset", {"seed": True}, "seed: Input should be"),
        ("reset", [], "must be a JSON object"),
    ]
    async with run_host_with_client() as (_, client):
        for action in ({"message": "Hi."}, {"type": "list_tools"}, make_call_action("add", {"n": 1})):
            error = await client.request("step", action)
            assert (error["code"], "send a reset first" in error["message"]) == ("EXECUTION_ERROR", True)
        assert "did you mean 'a'" in (await client.reset(task_id="A"))["message"]
        await client.reset()
        await client.call("add", n=2)
        for kind, data, message in invalid_requests:
            error = await client.request(kind, data)
            assert error["code"] == "VALIDATION_ERROR" and message in error["message"], error
        texts = {"{": "INVALID_JSON", "": "INVALID_JSON", "[" * 9000: "INVALID_JSON", b"\xff": "INVALID_JSON"}
        for text, code in {**texts, "[]": "UNKNOWN_TYPE", '{"type": "jump"}': "UNKNOWN_TYPE"}.items():
            await client.socket.send(text)
            assert (await client.receive_reply())["code"] == code
        assert (await client.send_message())["reward"] == 0.5


async def test_deeply_nested_arguments_do_not_close_socket():
    request = '{"type": "mcp", "data": {"jsonrpc": "2.0", "method": "tools/call", "params": %s}}'
    async with run_host_with_client() as (_, client):
        await client.reset()
        for depth in (250, *range(900, 1001)):
            await client.socket.send(request % f'{{"name": "add", "arguments": {"[" * depth}{"]" * depth}}}')
            assert "reward" not in await client.receive_reply()
        assert (await client.send_message())["done"]


async def test_pipelined_requests_are_answered_in_order():
    async with run_host_with_client() as (_, client):
        await client.reset()
        await client.send_request("step", make_call_action("act", {"how": "slow", "seconds": 0.2}))
        for _ in range(50):
            await client.send_request("step", make_call_action("add", {"n": 1}))
        results = [(await client.receive_reply())["observation"]["result"]["data"] for _ in range(51)]
        assert results == ["slow", *range(1, 51)]


async def test_client_disconnect_runs_cleanups(caplog):
    slow = [("step", make_call_action("act", {"how": "slow", "seconds": 600})), ("reset", {"task": {"setup": 600}})]
    async with run_host() as host:
        async with host.connect() as client:
            await client.reset()
            await client.send_request("close")
            await client.socket.wait_closed()
            assert (client.socket.close_code, host.cleaned) == (1000, ["a"])
        async with host.connect() as client:
            await client.reset()
        await wait_until(lambda: host.cleaned == ["a", "b"])
        for request in slow:
            for close_gracefully in (True, False):
                async with host.connect() as client:
                    await client.reset()
                    started, cleaned = host.started, len(host.cleaned) + (request[0] == "reset")
                    await client.send_request(*request)
                    await wait_until(lambda started=started: host.started > started)
                    await client.send_request("close") if close_gracefully else client.socket.transport.abort()
                await wait_until(lambda cleaned=cleaned: len(host.cleaned) == cleaned + 1)
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []


async def test_a_client_that_answers_no_ping_is_dropped_and_one_that_does_is_kept():
    async with run_host_with_client(keep_alive=1) as (host, responsive), host.connect() as unresponsive:
        await responsive.reset()
        await unresponsive.reset()
        unresponsive.socket.transport.pause_reading()
        await wait_until(lambda: host.cleaned == ["b"])
        unresponsive.socket.transport.abort()
        assert (await responsive.send_message())["done"]


async def test_host_at_capacity_returns_error_and_skips_no_task():
    async with run_host_with_client(max_episodes=1, queue_timeout=0) as (host, first), host.connect() as second:
        await first.reset()
        assert (await first.reset())["metadata"]["task_id"] == "b"
        assert [(await second.reset())["code"] for _ in range(2)] == ["CAPACITY_REACHED"] * 2
        await first.send_message()
        assert (await second.reset())["metadata"]["task_id"] == "c"


async def test_shutting_down_cleans_up_and_closes_open_sockets():
    async with run_host() as host:
        idle, busy = [OpenEnvClient(await connect(f"ws{host.url[4:]}{BASE}/ws", proxy=None)) for _ in range(2)]
        await idle.reset()
        await busy.reset()
        await busy.send_request("step", make_call_action("act", {"how": "slow", "seconds": 600}))
        await wait_until(lambda: host.started == 3)
    assert sorted(host.cleaned) == ["a", "b"]
    assert (await busy.receive_reply())["failure"]["failure_kind"] == "shutdown"
    for client in (idle, busy):
        await client.socket.wait_closed()
        assert client.socket.close_code == 1012


async def test_api_key_origin_and_size_limit_are_enforced(monkeypatch):
    monkeypatch.setenv("GYM_HOST_API_KEY", "sesame")
    key = {"Authorization": "Bearer sesame"}
    async with run_host(max_body_bytes=2000) as host:
        for headers, status in (({}, 401), ({**key, "Origin": "http://other.example"}, 403)):
            with pytest.raises(InvalidStatus, match=str(status)):
                async with host.connect(additional_headers=headers):
                    pass
            assert (await host.http.post("/mcp", json={}, headers=headers)).status_code == status
        assert (await host.http.post("/mcp", json=["x" * 2000], headers=key)).status_code == 413
        async with host.connect(additional_headers=key) as client:
            await client.reset()
            with pytest.raises(ConnectionClosed, match="1009"):
                await client.send_message("x" * 2000)
        await wait_until(lambda: host.cleaned == ["a"])


async def test_session_id_shares_episode_between_socket_and_http():
    async with run_host() as host:
        session, unused = [await host.rpc("openenv/session/create") for _ in range(2)]
        assert session != unused and len(session["session_id"]) >= 32
        assert "send a reset" in (await host.rpc("tools/list", **session))["message"]
        async with host.connect(f"?session_id={session['session_id']}") as client:
            await client.reset()
            assert (await host.rpc("tools/list", **session))["tools"][0]["inputSchema"]["required"] == ["n"]
            calls = [host.rpc("tools/call", name="add", arguments={"n": 1}, **session) for _ in range(6)]
            assert sorted(response["data"] for response in await asyncio.gather(*calls)) == [1, 2, 3, 4, 5, 6]
            on_socket = {"jsonrpc": "2.0", "id": "x", "method": "tools/call", "params": {"name": "reset"}}
            assert (await client.request("mcp", on_socket))["result"]["data"] == {"only": "a tool"}
            assert (await host.rpc("tools/call", name="add", **session))["data"]["error_type"] == "invalid_args"
            assert "send a reset" in (await host.rpc("tools/call", name="reset", **unused))["message"]
            ending = await host.rpc("tools/call", name="act", arguments={"how": "episode"}, **session)
            assert ending["_meta"] == {"gym-host/ends": "episode"}
            assert (await client.send_message())["reward"] == 1.5
            await client.reset()
            assert (await host.rpc("openenv/session/close", **session))["closed"]
            assert host.cleaned == ["a", "b"]
        assert "unknown here" in (await host.rpc("tools/list", **session))["message"]


async def test_a_session_id_lasts_with_its_newest_socket_and_expires_without_one(monkeypatch):
    now = [0]
    monkeypatch.setattr("gym_host_openenv.session_registry.monotonic", lambda: now[0])
    async with run_host(idle_timeout=100) as host:
        session, unused = [await host.rpc("openenv/session/create") for _ in range(2)]
        query = f"?session_id={session['session_id']}"
        async with host.connect(query) as old, host.connect(query) as new:
            await old.reset()
            await new.reset()
            await old.socket.close()
            await wait_until(lambda: host.cleaned == ["a"])
            now[0] = 101
            assert "tools" in await host.rpc("tools/list", **session)
            assert "has expired" in (await host.rpc("tools/list", **unused))["message"]
        await wait_until(lambda: host.cleaned == ["a", "b"])
        assert "send a reset" in (await host.rpc("tools/list", **session))["message"]
        now[0] = 202
        for stale in (query, "?session_id=guess"):
            async with host.connect(stale) as client:
                assert (await client.receive_reply())["code"] == "SESSION_ERROR"


async def test_http_routes_return_metadata_schemas_and_errors():
    async with run_host() as host:
        paths = ("/health", "/metadata", "/schema", "/openapi.json")
        health, metadata, schema, openapi = [(await host.http.get(path)).json() for path in paths]
        assert (health, metadata) == ({"status": "healthy"}, {"name": "shop", "description": "Add things up."})
        assert [part["type"] for part in map(schema.get, ("action", "observation", "state"))] == ["object"] * 3
        assert (openapi["info"]["version"], list(openapi["paths"])) == ("1.0.0", [*paths[:3], "/mcp"])
        bodies = {"{}": -32600, "{": -32700, "[]": -32600, '{"jsonrpc": "2.0", "method": "initialize"}': -32601}
        for body, code in {**bodies, '{"jsonrpc": "2.0", "method": "tools/list"}': -32602}.items():
            response = await host.http.post("/mcp", content=body)
            assert (response.status_code, response.json()["jsonrpc"], response.json()["error"]["code"]) == (
                200,
                "2.0",
                code,
            )
        assert "WebSocket at /ws" in (await host.http.post("/reset")).json()["detail"]
        assert (await host.http.get(f"{host.url}{BASE}s/health")).status_code == 404
        assert f"{BASE[:-4]}{{environment}}/ws" in (await host.http.get(f"{host.url}/v1/openapi.json")).json()["paths"]
        for path in (f"{BASE}s/ws", "/v1/plugins/openenv/ws"):
            async with connect_client(host.url, path) as client:
                assert (await client.receive_reply())["message"].endswith("with one of: shop.")


async def test_multiple_workers_serve_sockets_but_reject_session_ids(start_host):  # noqa: F811
    url, base = start_host("--plugin", "openenv", "--workers", 2).url, "/v1/plugins/openenv/probe"

    async def play():
        async with connect_client(url, f"{base}/ws") as client:
            assert (await client.reset())["observation"]["prompt"]
            return (await client.send_message())["done"]

    assert all(await asyncio.gather(*(play() for _ in range(12))))
    async with create_http_client(url) as http:
        response = await http.post(f"{base}/mcp", json={"jsonrpc": "2.0", "id": 1, "method": "openenv/session/create"})
    assert "needs a host of one worker, and this has 2" in response.json()["error"]["message"]


async def test_a_url_setting_points_to_openenv_remote():
    with pytest.raises(gh.ConfigurationError, match=r"no setting 'url'.* of openenv_remote, enable that with --plugin"):
        await gh.Host(["openenv"], settings={"url": "http://127.0.0.1:1"}).__aenter__()
