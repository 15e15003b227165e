"""`MCPToolset` with a stdio server."""

import asyncio
import base64
import json
import sys
from pathlib import Path

import psutil
import pytest

import gym_host as gh
from gym_host.concurrency.inherited_variables import get_default_variables
from gym_host.failures import classify_error
from helpers.mcp_configs import SERVER_COMMAND
from helpers.mcp_stdio_server import TOOLS
from helpers.waiting import wait_until

PNG = b"\x89PNG\r\n\x1a\n pixels"
IMAGE_BLOCK = {"type": "image", "data": base64.b64encode(PNG).decode(), "mimeType": "image/png"}
IMAGE = gh.Image(PNG, "image/png")


def build_environment(create_tools):
    @gh.environment(tasks=[{"prompt": "Go."}])
    async def served(episode):
        agent = await episode.agent(tools=create_tools())
        await agent.respond()
        return 1

    return served


def build_text(text):
    return {"type": "text", "text": text}


async def test_every_page_of_tools_is_served_under_legal_names():
    environment = build_environment(lambda: [gh.MCPToolset(command=SERVER_COMMAND)])
    async with gh.Host([environment]) as host:
        episode = await host.open_episode()
        assert [tool["name"] for tool in episode.tools] == [name.replace(".", "_") for name in TOOLS]
        assert (await episode.call("math_add", {"a": 2, "b": 3})).text == "5"
        assert (await episode.call("echo", {"text": 1})).status == 422
        assert (await episode.call("echo", '{"text": "\\ud83d"}')).status in (200, 422)
        assert (await episode.call("echo", {"text": "é" * 500_000})).text == "é" * 500_000
        assert (await episode.turn("Done.")).result.reward == 1


async def test_prefix_separates_two_servers_with_the_same_tools():
    environment = build_environment(lambda: [gh.MCPToolset(SERVER_COMMAND), gh.MCPToolset(SERVER_COMMAND, prefix="b_")])
    async with gh.Host([environment]) as host:
        episode = await host.open_episode()
        assert [(await episode.call(name)).text for name in ("count", "count", "b_count")] == ["1", "2", "1"]


async def test_results_arrive_as_sent():
    cases = [
        ({"content": []}, ""),
        ({"content": [build_text("a"), build_text("b")]}, "a\nb"),
        ({"content": [build_text("a"), IMAGE_BLOCK]}, ["a", IMAGE]),
        ({"content": [IMAGE_BLOCK | {"mimeType": "image/jpeg"}]}, [IMAGE]),
        ({"content": [IMAGE_BLOCK | {"data": ""}]}, "[image/png, not shown]"),
        ({"content": [IMAGE_BLOCK | {"type": "audio", "mimeType": "audio/wav"}]}, "[audio/wav, not shown]"),
        ({"content": [{"type": "resource", "resource": {"uri": "file:///a", "text": "a"}}]}, "a"),
        ({"content": [], "structuredContent": {"a": None}}, {"a": None}),
        ({"content": [build_text('{"a": 1}')], "structuredContent": {"a": 1}}, {"a": 1}),
        ({"content": [build_text("1"), build_text("2")], "structuredContent": {"result": [1, 2]}}, {"result": [1, 2]}),
        ({"content": [build_text("007")], "structuredContent": {"result": "007"}}, "007"),
        ({"content": [build_text("Found.")], "structuredContent": {"id": 7}}, 'Found.\n{"id": 7}'),
        ({"content": [IMAGE_BLOCK], "structuredContent": {"id": 7}}, [IMAGE, '{"id": 7}']),
        ({"content": [IMAGE_BLOCK], "structuredContent": {"content": [IMAGE_BLOCK]}}, [IMAGE]),
    ]
    async with gh.MCPToolset(SERVER_COMMAND) as toolset:
        for result, expected in cases:
            for is_error in (False, True):
                actual = await toolset.call("reply", {"result": result | {"isError": is_error}})
                assert actual == gh.ToolResult(expected, is_error)
        for code in (-32602, -32603, -32000):
            rejected = await toolset.call("reply", {"error": {"code": code, "message": "No such city."}})
            assert rejected == gh.ToolResult("No such city.", is_error=True)
        assert (await toolset.call("write_raw", {"line": "a log line"})).text == "done"


async def test_server_gets_only_the_default_variables_and_env(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unrelated")
    monkeypatch.setenv("LC_CTYPE", "C.UTF-8")
    async with gh.MCPToolset(SERVER_COMMAND, env={"DATA": "${EPISODE_DIR}/a"}, cwd="${EPISODE_DIR}") as toolset:
        process = json.loads((await toolset.call("describe", {})).text)
        assert process["env"] == get_default_variables() | {"DATA": f"{toolset.directory}/a"}
        assert Path(process["cwd"]) == toolset.directory and not list(toolset.directory.iterdir())
    assert not toolset.directory.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
@pytest.mark.parametrize("ending", ["graded", "cancelled", "crashed", "busy"])
async def test_server_and_descendants_end_with_the_episode(ending):
    command = [*SERVER_COMMAND, *(["--stubborn"] if ending == "cancelled" else [])]
    async with gh.Host([build_environment(lambda: [gh.MCPToolset(command)])]) as host:
        episode = await host.open_episode()
        pids = json.loads((await episode.call("spawn")).text)
        assert all(map(psutil.pid_exists, pids))
        if ending == "graded":
            await episode.turn("Done.")
        elif ending == "crashed":
            await episode.call("exit")
        elif ending == "busy":
            call = asyncio.create_task(episode.call("sleep", {"seconds": 60}))
            await asyncio.sleep(0.01)
        await episode.close()
        assert not any(map(psutil.pid_exists, pids))
        if ending == "busy":
            with pytest.raises(gh.HostError, match="has ended"):
                await call


@pytest.mark.parametrize(
    ("tool", "arguments", "expected"),
    [
        ("exit", {}, "exited with status 1; its standard error ends with:\nout of memory [secret]"),
        ("write_raw", {"line": '{"jsonrpc": "2.0", "res'}, "invalid JSON-RPC"),
        ("reply", {"result": {"content": 5}}, "invalid"),
    ],
)
async def test_broken_server_is_an_outage(tool, arguments, expected):
    async with gh.MCPToolset(SERVER_COMMAND, env={"TOKEN": "hunter2-x9Qp"}) as toolset:
        with pytest.raises(gh.EpisodeError) as caught:
            await toolset.call(tool, arguments)
            await toolset.call("count", {})
    failure = classify_error(caught.value)
    assert failure.cause == "outage" and failure.is_retryable and expected in failure.failure_reason


async def test_slow_call_of_the_episodes_own_server_is_graded():
    async with gh.Host([build_environment(lambda: [gh.MCPToolset(SERVER_COMMAND)])], tool_timeout=0.1) as host:
        episode = await host.open_episode()
        assert (await episode.call("sleep", {"seconds": 0.5})).status == 504
        assert (await episode.turn("Done.")).result.reward == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"command": ["no-such-program"]}, "program 'no-such-program': No such file"),
        ({"command": SERVER_COMMAND, "cwd": "/no/such/directory"}, "cwd '/no/such/directory': No such file"),
        ({"command": ["sh", "-c", "seq 100000 >&2; echo no licence >&2; exit 3"]}, "(?s)status 3.*100000\nno licence$"),
        ({"command": [*SERVER_COMMAND, "--endless"]}, "list of tools does not end"),
        ({"command": "python server.py"}, "takes a list"),
        ({}, "either a command or a url"),
        ({"url": "localhost:9000"}, "needs a url such as"),
        ({"command": SERVER_COMMAND, "headers": {"a": "b"}}, "need a url"),
    ],
)
async def test_server_that_cannot_start_is_an_operator_error(options, expected):
    with pytest.raises(gh.ConfigurationError, match=expected):
        async with gh.MCPToolset(**options):
            pass


async def test_silent_server_is_stopped_at_the_start_timeout(monkeypatch):
    monkeypatch.setattr("gym_host_mcp.client.connection.START_TIMEOUT", 0.1)
    with pytest.raises(gh.ConfigurationError, match="no response within"):
        async with gh.MCPToolset(["sleep", "60"]):
            pass


async def test_cancelled_start_leaves_no_process_or_directory(tmp_path):
    pid_file = tmp_path / "pid"
    toolset = gh.MCPToolset(["sh", "-c", f"echo $$ > {pid_file}; exec sleep 60"], cwd="${EPISODE_DIR}")
    start = asyncio.create_task(toolset.__aenter__())
    await wait_until(lambda: pid_file.exists() and pid_file.read_text())
    start.cancel()
    await asyncio.wait([start])
    assert not psutil.pid_exists(int(pid_file.read_text())) and not toolset.directory.exists()


def test_credentials_in_env_are_not_recorded(tmp_path):
    token = "a-literal-token-in-the-source"
    environment = build_environment(lambda: [gh.MCPToolset(SERVER_COMMAND, env={"SERVICE_TOKEN": token})])
    environment.solution(lambda task, turn: describe_server(turn))

    async def describe_server(turn):
        assert token in (await turn.call("describe")).text

    output = tmp_path / "rollouts.jsonl"
    assert gh.evaluate([environment], agent="reference", output=output).summary["mean_reward"] == 1
    assert "SERVICE_TOKEN" in output.read_text() and token not in output.read_text()
