"""`/mcp`, with the SDK's client and on the wire. `tox -e user_sim` runs this again on version 1 of the SDK."""

import asyncio
import json
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict

from gym_host import EpisodeToolset, Grade, ToolResult, ToolSpec, episode_tool
from gym_host_mcp.endpoint import _split_arguments
from helpers.environments import define_environment, define_tool_environment
from helpers.mcp_client import MODES, SDK_MAJOR_VERSION, connect, dump_wire_format
from helpers.servers import http_host, open_episode, submit_turn
from helpers.waiting import wait_until

PROTOCOLS = ("2025-06-18",) if SDK_MAJOR_VERSION == 1 else ("2025-06-18", "2026-07-28")
PRIVATE = "password=hunter2"


class Amount(BaseModel):
    amount: int


class Anything(BaseModel):
    model_config = ConfigDict(extra="allow")


class Tools:
    def __init__(self):
        self.total = 0
        self.waiting = False
        self.gate = asyncio.Event()

    @episode_tool
    async def add(self, arguments: Amount) -> int:
        """Add to the total."""
        before = self.total
        await asyncio.sleep(0)
        self.total = before + arguments.amount
        return self.total

    @episode_tool
    async def echo(self, arguments: Anything) -> dict:
        """Return the arguments."""
        return arguments.model_dump()

    @episode_tool
    async def half_a_pair(self) -> str:
        """Return a lone surrogate."""
        return "a\ud83db"

    @episode_tool
    async def crash(self) -> str:
        """Raise."""
        raise RuntimeError(PRIVATE)

    @episode_tool
    async def decline(self) -> ToolResult:
        """Return an error."""
        return ToolResult({"reason": "no"}, is_error=True)

    @episode_tool
    async def submit(self) -> ToolResult:
        """End the episode."""
        return ToolResult("Thanks.", ends="episode")

    @episode_tool
    async def wait(self) -> str:
        """Wait for the test."""
        self.waiting = True
        await self.gate.wait()
        self.total += 100
        return "Waited."


@dataclass
class RawClient:
    """Sends raw JSON-RPC requests for one open episode."""

    http: Any
    state: dict
    headers: dict
    protocol: str

    def request(self, method, name=None, arguments=None, headers=None):
        """`arguments` is JSON text, so that it can be invalid."""
        params = {} if name is None else {"name": name}
        request_headers = {
            **self.headers,
            "Accept": "application/json, text/event-stream",
            "Content-Type": "application/json",
        }
        request_headers["MCP-Protocol-Version"] = self.protocol
        if self.protocol >= "2026":
            request_headers |= {"Mcp-Method": method} | ({"Mcp-Name": name} if name else {})
            params["_meta"] = {
                "io.modelcontextprotocol/protocolVersion": self.protocol,
                "io.modelcontextprotocol/clientCapabilities": {},
            }
        if arguments is not None:
            params["arguments"] = "ARGUMENTS"
        body = json.dumps({"jsonrpc": "2.0", "id": 7, "method": method, "params": params})
        return self.http.post(
            "/mcp", content=body.replace('"ARGUMENTS"', arguments or ""), headers=request_headers | (headers or {})
        )

    async def call(self, name, arguments=None, headers=None):
        response = await self.request("tools/call", name, arguments, headers)
        assert (response.status_code, response.json()["id"]) == (200, 7), response.text
        result = response.json()["result"]
        return result["content"][0]["text"], result["isError"]

    async def record(self):
        calls = (await submit_turn(self.http, self.state))["result"]["tool_calls"]
        return [{key: value for key, value in call.items() if key != "duration_ms"} for call in calls]


@pytest.fixture(params=PROTOCOLS)
def open_raw_client(request):
    async def opened(http, **body):
        return RawClient(http, *await open_episode(http, **body), request.param)

    return opened


def connect_sdk_client(state, mode):
    connection = state["tool_accesses"][1]["connection"]
    return connect(connection["url"], connection["headers"], mode)


def make_environment(*specs):
    class Listed(EpisodeToolset):
        def specs(self):
            return list(specs)

        async def call(self, name, arguments):
            return ToolResult(arguments)

    async def run(self, request, cleanup):
        await (await self.seed_agent(request, await self.serve_tools(request, Listed(), cleanup), cleanup)).respond()
        return Grade(reward=1)

    return define_environment(run)


@pytest.mark.parametrize("mode", MODES)
async def test_sdk_client_lists_and_calls_its_own_episodes_tools(mode):
    async with http_host("example_counter", "example_weather") as http:
        counter, _ = await open_episode(http, environment="example_counter", task_id="add-3")
        weather, _ = await open_episode(http, environment="example_weather")
        async with connect_sdk_client(counter, mode) as client, connect_sdk_client(weather, mode) as other:
            for state, session in ((counter, client), (weather, other)):
                listed = dump_wire_format(await session.list_tools())["tools"]
                assert [(tool["name"], tool["description"], tool["inputSchema"]) for tool in listed] == [
                    (tool["name"], tool["description"], tool["parameters"]) for tool in state["tools"]
                ]
            result = dump_wire_format(await client.call_tool("increment_counter", {"count": 3}))
            assert (result["content"], result["isError"]) == ([{"type": "text", "text": "6"}], False)
            assert dump_wire_format(await other.call_tool("increment_counter", {"count": 3}))["isError"]
        assert (await submit_turn(http, counter))["result"]["reward"] == 1


@pytest.mark.parametrize("mode", MODES)
async def test_ending_tool_is_marked_and_later_calls_are_refused(mode):
    async with http_host(define_tool_environment(Tools)) as http:
        state, _ = await open_episode(http)
        async with connect_sdk_client(state, mode) as client:
            assert dump_wire_format(await client.call_tool("submit"))["_meta"]["gym-host/ends"] == "episode"
            later = dump_wire_format(await client.call_tool("add", {"amount": 1}))
        assert later["isError"] and "This turn has ended" in later["content"][0]["text"]
        assert (await submit_turn(http, state))["result"]["stop_reason"] == "ended_by_tool"


@pytest.mark.parametrize("mode", MODES)
async def test_invalid_schema_does_not_break_tool_list(mode):
    invalid = {"$schema": 4, "type": "dict", "properties": {"a": "string", "b": True, "c": False}, "required": True}
    valid = {"type": "object", "properties": {"a": {"default": None, "x-mcp-header": "A", "type": "string"}}}
    specs = ToolSpec("bare", "", {}), ToolSpec("faulty", "\ud83d", invalid), ToolSpec("sound", "", valid)
    async with http_host(make_environment(*specs)) as http:
        state, _ = await open_episode(http)
        async with connect_sdk_client(state, mode) as client:
            listed = dump_wire_format(await client.list_tools())["tools"]
            assert dump_wire_format(await client.call_tool("sound", {"a": "x"}))["content"][0]["text"] == '{"a":"x"}'
    assert [tool["inputSchema"] for tool in listed] == [
        {"type": "object", "properties": {}},
        {"type": "object", "properties": {"a": {}, "b": {}}},
        valid,
    ]
    assert listed[1]["description"] == "\ufffd"


async def test_mcp_responses_and_records_match_direct_http(open_raw_client):
    calls = [
        ("add", '{"amount":2}', "ran"),
        ("add", '{"amount":"many"}', "rejected"),
        ("add", None, "rejected"),
        ("add", "[1]", "rejected"),
        ("add", '"text"', "rejected"),
        ("echo", '{"é":"😀\\u0000","big":123456789012345678901234567890,"none":null}', "ran"),
        ("echo", '{"a":"\\ud83d"}', "rejected"),
        ("echo", '{"\\ud83d":1}', "rejected"),
        ("echo", '{"a":NaN}', "rejected"),
        ("echo", '{"a":' + "[" * 198 + "1" + "]" * 198 + "}", "ran"),
        ("add", '{"a":' + "[" * 300 + "]" * 300 + "}", "rejected"),
        ("half_a_pair", None, "ran"),
        ("decline", "{}", "ran"),
        ("crash", "{}", "raised"),
        ("verify", "{}", None),
    ]
    async with http_host(define_tool_environment(Tools)) as http:
        over_mcp, direct = await open_raw_client(http), await open_raw_client(http)
        for name, arguments, _ in calls:
            response = await http.post(f"/{name}", content=arguments or "", headers=direct.headers)
            assert await over_mcp.call(name, arguments) == (response.text, "x-tool-error" in response.headers)
        record = await over_mcp.record()
        assert record == await direct.record()
    assert [call["status"] for call in record] == [status for _, _, status in calls if status]


async def test_null_arguments_are_treated_as_empty(open_raw_client):
    async with http_host(define_tool_environment(Tools)) as http:
        assert await (await open_raw_client(http)).call("echo", "null") == ("{}", False)


async def test_exception_text_is_only_logged(open_raw_client, caplog, monkeypatch):
    def broken(parameters):
        raise RuntimeError(PRIVATE)

    async with http_host(define_tool_environment(Tools)) as http:
        raw_client = await open_raw_client(http)
        assert await raw_client.call("crash") == ("The tool crash failed with an internal error.", True)
        monkeypatch.setattr("gym_host_mcp.sdk._sanitize_input_schema", broken)
        response = await raw_client.request("tools/list")
    assert response.json()["error"] == {"code": -32603, "message": "The request failed with an internal error."}
    assert [str(record.exc_info[1]) for record in caplog.records if record.exc_info] == [PRIVATE, PRIVATE]


async def test_mcp_and_direct_http_share_one_lock(open_raw_client):
    async with http_host(define_tool_environment(Tools)) as http:
        raw_client = await open_raw_client(http)
        direct = [http.post("/add", json={"amount": 1}, headers=raw_client.headers) for _ in range(10)]
        await asyncio.gather(*direct, *(raw_client.call("add", '{"amount":1}') for _ in range(10)))
        assert [call["output"] for call in await raw_client.record()] == list(range(1, 21))


async def test_idempotency_key_is_shared_by_mcp_and_direct_http(open_raw_client):
    async with http_host(define_tool_environment(Tools)) as http:
        raw_client, key = await open_raw_client(http), {"Idempotency-Key": "k"}
        responses = await asyncio.gather(*(raw_client.call("add", '{"amount":5}', key) for _ in range(3)))
        assert responses == [("5", False)] * 3
        assert (await http.post("/add", json={"amount": 5}, headers=raw_client.headers | key)).text == "5"
        assert await raw_client.call("add", '{"amount":5}') == ("10", False)
        assert len(await raw_client.record()) == 2


async def test_client_disconnect_does_not_cancel_call(open_raw_client):
    tools = Tools()
    async with http_host(define_tool_environment(lambda: tools)) as http:
        raw_client = await open_raw_client(http)
        call_task = asyncio.create_task(raw_client.call("wait"))
        await wait_until(lambda: tools.waiting)
        call_task.cancel()
        await asyncio.wait([call_task])
        await raw_client.request("tools/list")  # by its response, the host has seen the connection close
        tools.gate.set()
        assert await raw_client.call("add", '{"amount":1}') == ("101", False)
        assert [call["status"] for call in await raw_client.record()] == ["ran", "ran"]


async def test_call_in_flight_is_answered_when_its_episode_ends(open_raw_client):
    tools = Tools()
    async with http_host(define_tool_environment(lambda: tools)) as http:
        raw_client = await open_raw_client(http)
        call_task = asyncio.create_task(raw_client.call("wait"))
        await wait_until(lambda: tools.waiting)
        await http.delete(f"/v1/episodes/{raw_client.state['id']}")
        assert await call_task == ("This episode is not running here; it has ended or expired.", True)
        assert (await raw_client.request("tools/list")).status_code == 410


async def test_tool_timeout_and_max_calls_are_enforced(open_raw_client):
    async with http_host(define_tool_environment(Tools), tool_timeout=0.05, max_calls=1) as http:
        raw_client = await open_raw_client(http)
        assert await raw_client.call("wait") == ("The tool wait passed its time limit of 0.05 s.", True)
        assert await raw_client.call("wait") == ("This episode has made its limit of 1 tool calls.", True)
        assert [call["status"] for call in await raw_client.record()] == ["timed_out"]


async def test_max_tool_body_bytes_applies_to_arguments_only(open_raw_client):
    limit = 5 * 1024 * 1024  # above the SDK's own

    def make_arguments(size):
        return '{"amount":1,"pad":"' + "é" * 1000 + "x" * (size - 2021) + '"}'

    async with http_host(define_tool_environment(Tools), max_tool_body_bytes=limit) as http:
        raw_client = await open_raw_client(http)
        refusal = f"The arguments are longer than the limit of {limit} bytes."
        assert await raw_client.call("add", make_arguments(limit)) == ("1", False)
        assert await raw_client.call("add", make_arguments(limit + 1)) == (refusal, True)
        response = await raw_client.request("tools/call", "add", make_arguments(limit + 100_000))
        assert (response.status_code, response.text) == (413, refusal)


async def test_invalid_token_origin_or_method_is_rejected(open_raw_client):
    async with http_host(define_tool_environment(Tools)) as http:
        raw_client = await open_raw_client(http)
        forged = {"Authorization": raw_client.headers["Authorization"] + "x"}
        assert (await http.post("/mcp", json={})).status_code == 401
        assert (await raw_client.request("tools/list", headers=forged)).status_code == 401
        assert (await raw_client.request("tools/list", headers={"Origin": "https://example.com"})).status_code == 403
        for method in ("GET", "DELETE"):
            response = await http.request(method, "/mcp", headers=raw_client.headers)
            assert (response.status_code, response.headers["allow"]) == (405, "POST")


async def test_invalid_json_rpc_body_returns_400_and_records_nothing(open_raw_client):
    unreadable = (b"", b'{"jsonrpc":', b"\xff\xfe\xfd", b"[" * 100_000, b'{"id":NaN}')
    async with http_host(define_tool_environment(Tools)) as http:
        raw_client = await open_raw_client(http)
        headers = {**raw_client.headers, "Accept": "application/json", "Content-Type": "application/json"}
        for body in (*unreadable, b"[]", b"null", b'{"method":"tools/call","params":[]}'):
            response = await http.post("/mcp", content=body, headers=headers)
            assert response.status_code == 400, body[:20]
            assert (response.json()["error"]["code"] == -32700) == (body in unreadable)
        call = {"jsonrpc": "2.0", "id": "\ud83d", "method": "tools/call", "params": {"name": "\ud83d"}}
        response = await http.post("/ng-rollout/r1/mcp/", content=json.dumps(call), headers=headers)
        assert "There is no tool named '\ufffd'" in response.json()["result"]["content"][0]["text"]
        assert await raw_client.record() == []


async def test_mcp_endpoint_leaks_no_asyncio_task(open_raw_client):
    before = asyncio.all_tasks()
    async with http_host(define_tool_environment(Tools)) as http:
        await (await open_raw_client(http)).call("echo")
    assert asyncio.all_tasks() <= before


@pytest.mark.slow
def test_serving_does_not_import_the_sdk():
    script = """
import asyncio, sys
from gym_host.testing import serve

async def main():
    async with serve(["example_counter"]):
        print("mcp" in sys.modules)

asyncio.run(main())
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
_VALUES = st.recursive(_SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)


@pytest.mark.slow
@given(st.dictionaries(st.text(), _VALUES, max_size=4), st.booleans())
def test_split_arguments_preserves_message_and_arguments(arguments, ascii_only):
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "t"}}
    body = json.dumps({**message, "params": {"name": "t", "arguments": arguments}}, ensure_ascii=ascii_only)
    assert [json.loads(part) for part in _split_arguments(json.loads(body))] == [message, arguments]
