"""A worker of `eval` that another process kills."""

import asyncio
import json
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from gym_host.testing import ScriptedModel
from helpers.commands import GYM_HOST_COMMAND
from helpers.waiting import wait_until

pytestmark = pytest.mark.slow

PLUGIN = """
import asyncio, time
from pathlib import Path
import gym_host as gh

def block_once(marker):
    if not Path(marker).exists():
        Path(marker).touch()
        time.sleep(60)

class Quiz(gh.Environment):
    name = "quiz"

    def tasks(self):
        return [{"task_id": str(index), "prompt": "Go."} for index in range(32)]

    async def run(self, request, cleanup):
        answer = (await (await self.seed_agent(request, None, cleanup)).respond()).answer
        if answer == "loop":
            block_once("grading")
        elif answer == "thread":
            await asyncio.to_thread(block_once, "grading")
        return gh.Grade(reward=1)

@gh.hookimpl
def gym_environments():
    return [Quiz]
"""


@contextmanager
def start_eval(directory, model, *flags):
    (directory / "quiz.py").write_text(PLUGIN)
    command = [
        *GYM_HOST_COMMAND,
        "eval",
        "--plugin",
        "quiz.py",
        "--model",
        "m",
        "--model-url",
        model.url,
        "--json",
        *flags,
    ]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def kill_worker(process):
    [worker] = psutil.Process(process.pid).children()
    worker.kill()


async def read_summary(process):
    return json.loads((await asyncio.to_thread(process.communicate, timeout=60))[0])


@pytest.mark.parametrize("grader", ["loop", "thread"])
async def test_an_episode_that_was_grading_is_played_again(tmp_path, grader):
    async with ScriptedModel(lambda _: grader) as model:
        with start_eval(tmp_path, model, "--limit", "1") as process:
            await wait_until((tmp_path / "grading").exists, 60)
            kill_worker(process)
            summary = await read_summary(process)
    assert (summary["graded"], summary["failures"], summary["mean_reward"]) == (1, 0, 1)


@pytest.mark.parametrize("kill_count", [1, pytest.param(2, marks=pytest.mark.slow)])
async def test_waiting_episodes_are_played_together_until_a_second_kill(tmp_path, kill_count):
    may_answer = asyncio.Event()

    async def reply(body):
        await may_answer.wait()
        return "Done."

    async with ScriptedModel(reply) as model:
        with start_eval(tmp_path, model, "--concurrency", "32") as process:
            for kill_index in range(kill_count):
                await wait_until(lambda expected=32 * (kill_index + 1): len(model.requests) == expected, 60)
                kill_worker(process)
            await wait_until(lambda: len(model.requests) == {1: 64, 2: 65}[kill_count], 60)
            may_answer.set()
            summary = await read_summary(process)
    assert (summary["graded"], summary["mean_reward"]) == (32, 1)
    assert (summary["played_again"], summary["mean_reward_floor"]) == (0, 1)  # no reply was sampled twice


async def test_a_worker_that_is_killed_while_starting_is_replaced(tmp_path):
    async with ScriptedModel(lambda _: "Done.") as model:
        with start_eval(tmp_path, model) as process:
            await wait_until(psutil.Process(process.pid).children, 60)
            kill_worker(process)
            assert (await read_summary(process))["graded"] == 32
