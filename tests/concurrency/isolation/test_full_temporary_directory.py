"""Commands whose `TMPDIR` is a tmpfs of 1 MiB, in a mount namespace of their own."""

import json
import os
import subprocess

import pytest

from helpers.commands import GYM_HOST_COMMAND

pytestmark = pytest.mark.slow

PLUGIN = """
import gym_host as gh

class Tools:
    @gh.episode_tool
    def dump(self) -> str:
        return "x" * 9_000_000

class Large(gh.Environment):
    name = "large"

    def tasks(self):
        return [{"task_id": str(index), "prompt": "Go."} for index in range(3)]

    async def solve(self, task, turn):
        await turn.call("dump", {})

    async def run(self, request, cleanup):
        served = await self.serve_tools(request, gh.TypedToolset(Tools()), cleanup)
        await (await self.seed_agent(request, served, cleanup)).respond()
        return gh.Grade(reward=len(served.calls[0].output) > 9e6 - 1)

@gh.hookimpl
def gym_environments():
    return [Large]
"""
SCRIPT = 'mount -t tmpfs -o size=1m tmpfs "$TMPDIR" && "$@"; status=$?; ls -A "$TMPDIR" > leftovers; exit $status'


@pytest.fixture
def run_eval(tmp_path):
    (tmp_path / "large.py").write_text(PLUGIN)
    (tmp_path / "small").mkdir()

    def run_in_namespace(*command, **options):
        environment = {**os.environ, "TMPDIR": str(tmp_path / "small")}
        wrapped = ["sh", "-c", 'exec unshare -rm sh -c "$@"', "sh", SCRIPT, "sh", *command]
        return subprocess.run(wrapped, cwd=tmp_path, env=environment, capture_output=True, text=True, **options)

    def run(*flags, agent="reference", **options):
        result = run_in_namespace(*GYM_HOST_COMMAND, "eval", "--agent", agent, "--json", *flags, **options)
        assert (tmp_path / "leftovers").read_text() == ""
        return result

    if run_in_namespace("true").returncode:
        pytest.skip("this system cannot mount a tmpfs in a user namespace")
    return run


def assert_refused(result):
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
    assert "space" in result.stderr


def test_large_rollouts_reach_an_output_on_another_file_system(run_eval):
    result = run_eval("--plugin", "large.py", "-o", "rollouts.jsonl")
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert (summary["graded"], summary["mean_reward_floor"]) == (3, 1)


@pytest.mark.parametrize("worker_count", ["0", "1"])
def test_a_temporary_rollouts_file_that_does_not_fit_stops_the_run(run_eval, worker_count):
    assert_refused(run_eval("--plugin", "large.py", "--eval-workers", worker_count))


def test_piped_tasks_that_do_not_fit_stop_the_run(run_eval):
    tasks = json.dumps({"prompt": "x" * 2_000_000})
    assert_refused(run_eval("--plugin", "large.py", "--tasks", "/dev/stdin", input=tasks))


def test_truncated_output_of_a_command_agent_is_not_graded(run_eval):
    agent = ("--agent-command", "head -c 2000000 /dev/zero 2>/dev/null; echo 6; true", "--limit", "1")
    assert_refused(run_eval("--plugin", "example_counter", *agent, "-o", "rollouts.jsonl", agent="command"))
