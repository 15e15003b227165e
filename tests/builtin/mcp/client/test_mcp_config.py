"""`--mcp-config`."""

import asyncio
import json
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gym_host as gh
from gym_host_mcp.client.config_file import read_server_entries
from helpers.mcp_configs import SERVER_ENTRY, write_mcp_config
from helpers.waiting import wait_until


async def describe_server(episode):
    return json.loads((await episode.call("describe")).text)


@pytest.mark.parametrize(
    "text",
    [
        '{"mcpServers": {"a": {"command": "npx", "args": ["-y", "http://b"], "env": {"N": "${N}"}}}, "theme": 1}',
        '\ufeff{"mcpServers": {"a": {"command": "npx -y http://b", "env": {"N": 1}, "cwd": null, "timeout": 60}}}',
        '{"mcpServers": {"a": {"command": ["npx", "-y"], "args": ["${UNSET:-http://b}"], "env": {"N": "$N"},'
        '"autoApprove": []}, "off": {"command": "${UNSET}", "disabled": true}}}',
        '// VS Code\r\n{"inputs": [], "servers": {"a": {"type": "stdio", "command": "npx", /* "x", */\r\n'
        '"args": ["-y", "http://b",], "env": {"N": "${env:N}"},},}}',
    ],
)
def test_dialects_of_clients_give_the_same_server(tmp_path, monkeypatch, text):
    monkeypatch.setenv("N", "1")
    (tmp_path / "mcp.json").write_text(text)
    (entry,) = read_server_entries(tmp_path / "mcp.json")
    assert (entry.name, entry.parameters.command, entry.parameters.env) == ("a", ("npx", "-y", "http://b"), {"N": "1"})


@given(arguments=st.lists(st.text('/*,]}"\\ \na'), min_size=1, max_size=3))
def test_comment_syntax_inside_strings_is_kept(tmp_path_factory, arguments):
    path = write_mcp_config(tmp_path_factory.getbasetemp(), a={"command": "a", "args": arguments})
    assert read_server_entries(path)[0].parameters.command == ("a", *arguments)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({}, "'a' needs either a command or a url"),
        ({"command": "a", "args": "b c"}, "args: Input should be a valid list"),
        ({"command": "a", "arg": ["b"]}, "did you mean 'args'"),
        ({"command": "a", "env": {"A": "${UNSET}"}}, r"\$\{UNSET\}, which is not set"),
        ({"command": "a", "args": ["${EPISODE_DIR}"], "shared": True}, 'remove "shared"'),
        ({"url": "http://127.0.0.1:1", "type": "ws"}, "not one of stdio, http and sse"),
        ({"url": "http://127.0.0.1:1", "headers": {"A": "b\nc"}}, "invalid header 'A'"),
        ({"command": "a", "disabled": True}, "no enabled MCP server"),
    ],
)
def test_invalid_entry_is_named(tmp_path, entry, expected):
    with pytest.raises(gh.ConfigurationError, match=expected):
        read_server_entries(write_mcp_config(tmp_path, a=entry))


async def test_each_episode_has_its_own_server_and_directory(tmp_path):
    config = write_mcp_config(tmp_path, a=SERVER_ENTRY | {"cwd": "${EPISODE_DIR}", "disabledTools": ["exit"]})
    async with gh.Host([], mcp_config=config) as host:
        episodes = [await host.open_episode() for _ in range(2)]
        first, second = [await describe_server(episode) for episode in episodes]
        assert first["pid"] != second["pid"] and first["cwd"] != second["cwd"]
        assert (await episodes[0].call("exit")).status == 404
    assert not any(psutil.pid_exists(server["pid"]) or Path(server["cwd"]).exists() for server in (first, second))


async def test_crash_of_a_shared_server_fails_only_the_episode_that_caused_it(tmp_path):
    async with gh.Host([], mcp_config=write_mcp_config(tmp_path, a=SERVER_ENTRY | {"shared": True})) as host:
        crashing, other = [await host.open_episode() for _ in range(2)]
        pid = (await describe_server(crashing))["pid"]
        assert (await describe_server(other))["pid"] == pid
        _, echoed = await asyncio.gather(crashing.call("exit", {"seconds": 0.1}), other.call("echo", {"text": "a"}))
        assert echoed.text == "a" and (await crashing.close()).failure.cause == "outage"
        new_pid = (await describe_server(other))["pid"]
        assert (await describe_server(await host.open_episode()))["pid"] == new_pid != pid
    assert not psutil.pid_exists(new_pid)


async def test_paused_shared_server_is_an_outage(tmp_path, monkeypatch):
    monkeypatch.setattr("gym_host_mcp.client.connection._HEALTH_TIMEOUT", 0.1)
    config = write_mcp_config(tmp_path, a=SERVER_ENTRY | {"shared": True})
    async with gh.Host([], mcp_config=config, tool_timeout=0.1) as host:
        episode = await host.open_episode()
        await episode.call("sleep", {"seconds": 60})
        assert (await episode.close()).failure.cause == "outage"


def test_clash_and_start_failure_precede_the_first_episode(command, tmp_path):
    write_mcp_config(tmp_path, a=SERVER_ENTRY, **{"b.c": SERVER_ENTRY})
    result = command("eval", "--mcp-config", "mcp.json", "--agent", "reference", "-o", "out.jsonl")
    assert result.status == 2 and "--toolset b.c.prefix=b_c_" in result.err
    tools = command("tools", "--mcp-config", "mcp.json", "--toolset", "b.c.prefix=b_", "--json").json
    assert {("echo", "a"), ("b_echo", "b.c")} < {(tool["name"], tool["owner"]) for tool in tools}
    write_mcp_config(tmp_path, a={"command": "sh", "args": ["-c", "echo no licence >&2"]})
    result = command("tools", "--mcp-config", "mcp.json")
    assert result.status == 2 and "MCP server 'a' does not start" in result.err and "no licence" in result.err


@pytest.mark.parametrize("eval_workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_eval_records_no_variable_and_resumes_with_another_value(tmp_path, monkeypatch, eval_workers):
    output = tmp_path / "out.jsonl"

    def evaluate(value, repeats, mode="easy"):
        monkeypatch.setenv("ACCOUNT", value)
        config = write_mcp_config(tmp_path, a=SERVER_ENTRY | {"env": {"WHO": "${ACCOUNT}", "MODE": mode}})
        tasks = [{"prompt": "Describe.", "expected_calls": ["describe"]}]
        options = {"agent": "reference", "output": output, "eval_workers": eval_workers, "repeats": repeats}
        return gh.evaluate(mcp_config=config, tasks=tasks, **options).summary

    evaluate("the-first-private-value", 1)
    summary = evaluate("the-second-private-value", 2)
    assert (summary["episodes"], summary["mean_reward"]) == (2, 1)
    assert "WHO" in output.read_text() and "private-value" not in output.read_text()
    with pytest.raises(gh.ConfigurationError, match="mcp_config was"):
        evaluate("the-second-private-value", 2, mode="hard")


@pytest.mark.slow
def test_remote_eval_records_no_variable_of_the_host(start_host, tmp_path, monkeypatch):
    config = write_mcp_config(tmp_path, a=SERVER_ENTRY | {"env": {"WHO": "${ACCOUNT}"}})
    monkeypatch.setenv("ACCOUNT", "the-remote-private-value")
    host = start_host("--mcp-config", config, "--agent", "reference")
    monkeypatch.delenv("ACCOUNT")
    output, tasks = tmp_path / "out.jsonl", [{"prompt": "Describe.", "expected_calls": ["describe"]}]
    assert gh.evaluate(url=host.url, tasks=tasks, output=output).summary["mean_reward"] == 1
    assert "WHO" in output.read_text() and "private-value" not in output.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
async def test_killed_host_leaves_no_server_or_directory(start_host, tmp_path, workers):
    entry = SERVER_ENTRY | {"args": [*SERVER_ENTRY["args"], "--stubborn"], "cwd": "${EPISODE_DIR}"}
    write_mcp_config(tmp_path, a=entry)
    (tmp_path / "gym.toml").write_text('mcp_config = "mcp.json"\n[toolset.a]\ninclude = ["describe", "spawn"]')
    host = start_host("--config", tmp_path / "gym.toml", "--workers", workers)
    async with gh.Client(host.url) as client:
        episode = await client.open_episode()
        directory = Path((await describe_server(episode))["cwd"])
        pids = json.loads((await episode.call("spawn")).text)
        host.process.kill()
    await wait_until(lambda: not any(map(psutil.pid_exists, pids)) and not directory.exists(), timeout=60)
