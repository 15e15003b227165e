"""`--agent command`, with real shells and processes."""

import asyncio
import json
import shlex
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from gym_host import ConfigurationError, Grade, ToolResult, episode_tool
from helpers.commands import run_gym_host
from helpers.environments import define_environment, define_tool_environment
from helpers.fake_clock import LIMIT
from helpers.servers import http_host
from helpers.waiting import wait_until

CALL = """
import os, sys, urllib.request
request = urllib.request.Request(
    f"{os.environ['GYM_HOST_TOOLS_URL']}/{sys.argv[1]}",
    sys.argv[2].encode(),
    {"Authorization": f"Bearer {os.environ['GYM_HOST_TOKEN']}"},
)
print(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read().decode())
"""


class Tools:
    @episode_tool
    async def finish(self) -> ToolResult:
        """End the episode."""
        return ToolResult("Finished.", ends="episode")


def build_call(name, arguments=None):
    return shlex.join([sys.executable, "-c", CALL, name, json.dumps(arguments or {})])


async def run_episode(command, plugin=None, row=None, **options):
    async with http_host(
        plugin or define_tool_environment(Tools), agent="command", agent_command=command, **options
    ) as http:
        return (await http.post("/run", json=row or {"task_id": "t"})).json()


def get_answers(result):
    return [item["content"][0]["text"] for item in result["response"]["output"] if item.get("role") == "assistant"]


def has_exited(pid_file):
    try:
        return psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_eval_gives_the_command_its_episodes_tools(tmp_path):
    command = (
        f"{build_call('increment_counter', {'count': 1})} >/dev/null; {build_call('increment_counter', {'count': 2})}"
    )
    agent, output = ("--agent", "command", "--agent-command", command), tmp_path / "out.jsonl"
    process = run_gym_host("eval", "--plugin", "example_counter", *agent, "--limit", 1, "--repeats", 3, "-o", output)
    assert process.returncode == 0, process.stderr
    rollouts = [json.loads(line) for line in output.read_text().splitlines()]
    assert [(rollout["reward"], get_answers(rollout)) for rollout in rollouts] == [(1, ["6"])] * 3
    item_types = [item["type"] for item in rollouts[0]["response"]["output"]]
    assert item_types == ["function_call", "function_call_output"] * 2 + ["message"]


async def test_input_is_not_interpreted_by_the_shell(tmp_path):
    prompt = f"$(touch {tmp_path}/ran) `touch {tmp_path}/ran` '\"; \\n é 😀 %s"
    assert get_answers(await run_episode("cat", row={"prompt": prompt})) == [prompt]
    assert list(tmp_path.iterdir()) == []


async def test_several_messages_get_headings_and_an_image_is_refused():
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go."}]
    assert get_answers(await run_episode("cat", row={"prompt": prompt})) == ["[system]\nBe brief.\n\n[user]\nGo."]
    image = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]
    failed = await run_episode("cat", row={"prompt": image})
    assert failed["_ng_failure_terminal"] and "input_image" in failed["_ng_failure_message"]


async def test_each_turn_gets_its_input_the_history_and_the_episode_directory():
    command = 'cd "$GYM_HOST_EPISODE_DIR"; cat >>seen; echo $GYM_HOST_TURN $(cat seen); pwd; wc -l <"$GYM_HOST_HISTORY"'
    first, second = (
        text.splitlines() for text in get_answers(await run_episode(command, define_tool_environment(Tools, turns=2)))
    )
    assert (first[0], second[0]) == ("1 Go.", "2 Go. Turn 2.")
    assert int(second[2]) > int(first[2]) == 1
    assert first[1] == second[1] and not Path(first[1]).exists()


async def test_the_command_gets_the_tool_access_and_none_of_the_hosts_secrets(monkeypatch):
    for name in ("GYM_HOST_SECRET", "OPENAI_API_KEY", "GYM_HOST_SET"):
        monkeypatch.setenv(name, "private-" * 8)
    monkeypatch.setenv("ITS_OWN_KEY", "passed")
    result = await run_episode("env", agent_env="ITS_OWN_KEY")
    variables = dict(line.partition("=")[::2] for line in get_answers(result)[0].splitlines())
    assert "private-" not in json.dumps(result) and "ghe_" not in json.dumps(result)
    assert (variables["GYM_HOST_TOKEN"], variables["ITS_OWN_KEY"]) == ("[token]", "passed")
    assert variables["GYM_HOST_MCP_URL"] == variables["GYM_HOST_TOOLS_URL"] + "/mcp"


@pytest.mark.parametrize(
    ("command", "terminal", "expected"),
    [
        ("echo no model for $GYM_HOST_TOKEN >&2; exit 3", False, "status 3: 'no model for [token]'"),
        ("true; no-such-program", True, "status 127"),
        ("kill -KILL 0", False, "killed"),
        ("yes | head -c 17000000; sleep 600", False, "more than the limit"),
    ],
)
async def test_failed_command_is_a_failure_without_a_reward(command, terminal, expected):
    failed = await run_episode(command)
    assert "reward" not in failed and expected in failed["_ng_failure_message"]
    assert failed["_ng_failure_terminal"] is terminal


async def test_a_command_may_fail_once_a_tool_has_ended_its_episode():
    result = await run_episode(f"{build_call('finish')} && {build_call('finish')}")
    assert (result["reward"], result["stop_reason"], len(result["tool_calls"])) == (1, "ended_by_tool", 1)


async def test_background_process_runs_until_the_episode_ends(tmp_path):
    pid = tmp_path / "pid"

    async def play(self, request, cleanup):
        await (await self.seed_agent(request, None, cleanup)).respond()
        return Grade(reward=not has_exited(pid))

    result = await run_episode(f"(trap '' TERM; exec sleep 600) & echo $! >{pid}", define_environment(play))
    assert result["reward"] == 1
    await wait_until(lambda: has_exited(pid))


@pytest.mark.parametrize("ending", ["timeout", "disconnect"])
async def test_a_running_command_ends_with_its_episode(tmp_path, clock, ending):
    pid = tmp_path / "pid"
    command = f"sleep 600 & echo $! >{pid}.new; mv {pid}.new {pid}; wait"
    async with http_host(
        define_tool_environment(Tools), agent="command", agent_command=command, episode_timeout=LIMIT
    ) as http:
        running = asyncio.create_task(http.post("/run", json={"task_id": "t"}))
        await wait_until(pid.exists)
        if ending == "disconnect":
            running.cancel()
        else:
            clock.advance(LIMIT)
            assert "reward" not in (await running).json()
        await wait_until(lambda: has_exited(pid))


async def test_a_command_does_not_outlive_a_killed_host(start_host, tmp_path):
    pid = tmp_path / "pid"
    command = f"sleep 600 & echo $! >{pid}.new; mv {pid}.new {pid}; wait"
    agent = ("--agent", "command", "--agent-command", command)
    host = start_host("--plugin", "example_counter", *agent, "--no-auth", env={"TMPDIR": str(tmp_path)})
    _, writer = await asyncio.open_connection("127.0.0.1", host.url.rpartition(":")[2])
    writer.write(b'POST /run HTTP/1.1\r\nHost: localhost\r\nContent-Length: 20\r\n\r\n{"task_id": "add-3"}')
    await wait_until(pid.exists)
    host.process.kill()
    await wait_until(lambda: has_exited(pid))
    writer.close()


@pytest.mark.parametrize(
    ("command", "expected"),
    [(None, "nothing to run"), ("echo 'open", "cannot read"), ("no-such-program -x", "not found")],
)
async def test_unrunnable_command_fails_at_startup(command, expected):
    with pytest.raises(ConfigurationError, match=expected):
        await run_episode(command)


async def test_instructions_precede_the_first_input_and_the_history():
    row = {"responses_create_params": {"instructions": "Be brief.", "input": "Go."}}
    result = await run_episode('cat; head -2 "$GYM_HOST_HISTORY"', define_tool_environment(Tools, turns=2), row)
    system = "[system]\nBe brief."
    assert get_answers(result) == [f"{system}\n\n[user]\nGo.\n{system}", f"Turn 2.\n{system}"]


async def test_command_inherits_only_the_default_and_the_named_variables(monkeypatch):
    for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "DATABASE_URL", "HTTPS_PROXY", "LC_SECRET", "NAMED", "LC_TIME"):
        monkeypatch.setenv(name, "C")
    [output] = get_answers(await run_episode("env", agent_env=["NAMED"]))
    names = {line.partition("=")[0] for line in output.splitlines()}
    assert {"PATH", "NAMED", "LC_TIME", "GYM_HOST_TOOLS_URL"} <= names
    assert not names & {"HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "DATABASE_URL", "HTTPS_PROXY", "LC_SECRET"}


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("NOT_SET_ANYWHERE", "NOT_SET_ANYWHERE, which is not set"),
        ("HF_TOKEN=hunter2", "export HF_TOKEN, and give --agent-env HF_TOKEN"),
        ("PATH,HOME", "one variable"),
        ("GYM_HOST_API_KEY", "the host's own"),
    ],
)
def test_invalid_agent_env_is_refused_without_its_value(command, argument, expected):
    agent = ("--agent", "command", "--agent-command", "cat", "--agent-env", argument)
    process = command("eval", "--plugin", "example_counter", *agent)
    assert process.status == 2 and expected in process.err and "hunter2" not in process.err


@pytest.mark.parametrize("arguments", [("--plugin", "example_counter"), ("agent",), ("agent", "--workers", 2)])
def test_serving_a_command_agent_without_a_key_is_refused(command, arguments):
    process = command(*arguments, "--agent", "command", "--agent-command", "cat", "--port", 0)
    assert process.status == 2 and "set GYM_HOST_API_KEY, or give --no-auth" in process.err


def test_served_command_agent_cannot_read_the_tasks(start_host):
    script = "import httpx, os; print(httpx.get(os.environ['GYM_HOST_TOOLS_URL'] + '/v1/tasks').status_code)"
    agent = ("--agent", "command", "--agent-command", shlex.join([sys.executable, "-c", script]))
    host = start_host("--plugin", "example_counter", *agent, env={"GYM_HOST_API_KEY": "operator-key"})
    headers = {"Authorization": "Bearer operator-key"}
    result = httpx.post(f"{host.url}/run", json={"task_id": "add-3"}, headers=headers, trust_env=False, timeout=60)
    assert get_answers(result.json()) == ["401"]
