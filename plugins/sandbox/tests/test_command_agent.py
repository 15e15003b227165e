"""`--agent command` inside the sandbox. Every target is a file or a loopback server that the test has made."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from gym_host import ConfigurationError, evaluate_async
from gym_host.testing import ScriptedModel, serve

ENVIRONMENT = """
from gym_host import Grade, environment
from gym_host_sandbox import open_sandbox

async def ping() -> str:
    "Answer."
    return "pong"

@environment(tasks=[{"task_id": "t", "prompt": "Write 42 to answer."}])
async def answer(episode):
    box = await open_sandbox(episode.cleanup, disk="2MiB")
    agent = await episode.agent(tools=[ping], sandbox=box)
    texts = [(await agent.respond()).text, (await agent.respond("Once more.")).text]
    return Grade(reward=(await box.verify("cat answer")).stdout == "42\\n", texts=texts)
"""
# `post URL CREDENTIAL [METHOD [BODY]]` prints the response's status, or `unreachable`. It needs only bash.
POST = r"""#!/bin/bash
address=${1#http://}; port=${address%%/*}; body=${4:-}
{ exec 3<>"/dev/tcp/127.0.0.1/${port#*:}"; } 2>/dev/null || { echo unreachable; exit; }
printf '%s /%s HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer %s\r\nContent-Length: %d\r\n\r\n%s' \
    "${3:-POST}" "${address#*/}" "$2" "${#body}" "$body" >&3
read -r _ status _ <&3; echo "$status"
"""
CALL_MODEL = """post "$OPENAI_BASE_URL/responses" "$OPENAI_API_KEY" POST '{"input": "Go."}'"""


@pytest.fixture
def plugin(tmp_path):
    (path := tmp_path / "answer.py").write_text(ENVIRONMENT)
    return path


@pytest.fixture
def program(tmp_path):
    (script := tmp_path / "agent/bin/post").parent.mkdir(parents=True)
    script.write_text(POST)
    script.chmod(0o755)
    return script.parents[1]


@pytest.fixture
def run_episode(plugin, program):
    async def run_episode(command, **options):
        flags = {"agent": "command", "agent_command": command, "agent_bind": program, "retries": 0, "progress": False}
        return (await evaluate_async([plugin], eval_workers=0, **flags, **options)).rollouts[0]

    return run_episode


async def test_work_that_cannot_be_saved_is_still_graded(run_episode, monkeypatch):
    monkeypatch.setattr("gym_host_sandbox.bubblewrap.filesystem.MAX_SNAPSHOT_BYTES", 100_000)
    monkeypatch.setattr("gym_host_sandbox.patches.shutil", SimpleNamespace(which=lambda name: None))  # no git
    assert (await run_episode("echo 42 >answer; head -c 200000 /dev/zero >big"))["reward"] == 1


async def test_files_and_processes_persist_between_turns_and_are_not_on_the_host_disk(run_episode):
    first = 'sleep 60 & echo $! >"$GYM_HOST_EPISODE_DIR/pid"; cat; echo "$GYM_HOST_HISTORY"'
    second = 'kill "$(cat "$GYM_HOST_EPISODE_DIR/pid")" && echo 42 >answer; grep -c "^\\[" "$GYM_HOST_HISTORY"'
    rollout = await run_episode(f'if [ "$GYM_HOST_TURN" = 1 ]; then {first}; else {second}; fi')
    prompt, history = rollout["texts"][0].splitlines()
    assert (rollout["reward"], prompt, rollout["texts"][1]) == (1, "Write 42 to answer.", "3")
    assert not Path(history).parent.exists()


async def test_agent_cannot_read_host_files_or_variables_or_modify_its_program(
    run_episode, plugin, program, monkeypatch
):
    monkeypatch.setenv("HOST_SECRET", "hunter2")
    (hidden := plugin.with_name("hidden_test.py")).write_text("hunter2")
    (program / "link").symlink_to(hidden)
    rollout = await run_episode(
        f"cat {hidden} {plugin} {program}/link {program}/../{hidden.name} 2>&1; env; touch {program}/x 2>&1; :"
    )
    output = rollout["texts"][0]
    assert output.count("No such file") == 4 and "Read-only file system" in output and "hunter2" not in output


async def test_agent_reaches_only_its_own_episodes_tools(plugin, program):
    options = {"agent": "command", "agent_command": f"sh {program}/play", "agent_bind": program}
    async with serve([plugin], **options) as url, httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
        other_headers = (await http.post("/v1/episodes")).json()["tool_accesses"][0]["headers"]
        assert (
            (await http.post("/ping", headers=other_headers)).status_code
            == (await http.get("/v1/tasks")).status_code
            == 200
        )
        other_token = other_headers["Authorization"].removeprefix("Bearer ")
        expected_statuses = {
            '"$GYM_HOST_TOOLS_URL/ping" "$GYM_HOST_TOKEN"': "200",
            f'"$GYM_HOST_TOOLS_URL/ping" {other_token}': "401",
            f'"$GYM_HOST_MCP_URL" {other_token}': "401",
            '"$GYM_HOST_TOOLS_URL/v1/tasks" none GET': "401",
            '"$GYM_HOST_TOOLS_URL/v1/tasks" "$GYM_HOST_TOKEN" GET': "404",
            f"{url}/v1/tasks none GET": "unreachable",
        }
        (program / "play").write_text("".join(f"post {arguments}\n" for arguments in expected_statuses))
        result = (await http.post("/run", json={"task_id": "t"})).json()
    assert result["texts"][0].split() == list(expected_statuses.values())


@pytest.mark.parametrize(
    "damage", ["kill -9 -1 $$", "head -c 4M /dev/zero >big", "rm -rf /work /tmp/gym-host-*; exit 1"]
)
@pytest.mark.parametrize("has_proxy", [True, False])
async def test_a_program_that_breaks_its_sandbox_is_graded(run_episode, plugin, damage, has_proxy):
    guarded = f"[ -e {plugin} ] && exit; {damage}"  # it does no damage where it sees the host's files
    async with ScriptedModel(["Break it."]) as model:
        proxy = {"model_proxy": True, "model_url": model.url} if has_proxy else {}
        rollout = await run_episode(f"{CALL_MODEL}; {guarded}" if has_proxy else guarded, **proxy)
    assert (rollout.get("reward"), rollout.get("stop_reason")) == (0, "command_failed"), rollout.get("failure")


async def test_full_disk_stops_the_agent_and_its_files_are_graded(run_episode):
    rollout = await run_episode("echo 42 >answer; rm $GYM_HOST_HISTORY; head -c 4M /dev/zero >big; true")
    assert (rollout["reward"], rollout["stop_reason"]) == (1, "command_failed")


async def test_unbound_program_raises_an_error_that_suggests_agent_bind(run_episode):
    with pytest.raises(ConfigurationError, match="'other', which is not in the sandbox: give --agent-bind"):
        await run_episode("other --help")


def test_eval_runs_the_agent_in_workers_with_relative_paths(plugin, program, tmp_path):
    (program / "play.sh").write_text(
        '[ "$(post "$GYM_HOST_TOOLS_URL/ping" "$GYM_HOST_TOKEN")" = 200 ] && echo 42 >answer'
    )
    agent = ("--agent", "command", "--agent-command", "sh agent/play.sh", "--agent-bind", "agent")
    run = ("eval", "--plugin", plugin, *agent, "--eval-workers", "2", "--repeats", "4", "-o", "out.jsonl")
    completed = subprocess.run([sys.executable, "-m", "gym_host", *run], cwd=tmp_path, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    assert [json.loads(line)["reward"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == [1] * 4


async def test_command_runs_in_the_sandbox_of_the_sandbox_plugin(tmp_path, program, monkeypatch):
    (host_file := tmp_path / "answers.txt").touch()
    monkeypatch.setenv("NAMED", "passed")
    monkeypatch.setenv("OTHER", "leaked")
    write = """post "$GYM_HOST_TOOLS_URL/write_file" "$GYM_HOST_TOKEN" POST '{"path": "a", "content": "shared"}'"""
    command = f"""{write}; test -e {host_file}; echo "$? $GYM_HOST_SANDBOX $NAMED $OTHER$(cat a)" """
    flags = {"agent": "command", "agent_command": command, "agent_bind": program, "agent_env": "NAMED", "limit": 1}
    [rollout] = (await evaluate_async(["example_counter", "sandbox"], eval_workers=0, progress=False, **flags)).rollouts
    assert rollout["response"]["ran_in_sandbox"]
    assert rollout["response"]["output"][-1]["content"][0]["text"] == "200\n1 1 passed shared"
