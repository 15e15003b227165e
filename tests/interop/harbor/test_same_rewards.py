"""Harbor's own runner and the `harbor` plugin give the same rewards on the same engine."""

import pytest

import gym_host as gh
from interop.harbor.feature_tasks import TASKS
from interop.harbor.harbor_runner import run_harbor

EXPECTED_REWARDS = {"solution": 1, "partial": 0.5, "nothing": 0}


def get_commands(task):
    return {"solution": task.solution, "partial": task.partial, "nothing": "true"}


@pytest.fixture(scope="module")
def harbor_rewards(service, tmp_path_factory):
    """By task and answer. Harbor's oracle agent plays each answer, as the solution of a copy of the task."""
    directory = tmp_path_factory.mktemp("harbor")
    for name, task in TASKS.items():
        for answer, command in get_commands(task).items():
            task.write(directory / "tasks" / f"{name}-{answer}", command)
    return {
        result["task_name"]: (result["verifier_result"] or {})
        .get("rewards", {})
        .get("reward", result["exception_info"])
        for result in run_harbor(service, directory / "tasks", directory, concurrency=8)
    }


@pytest.mark.parametrize("name", TASKS)
async def test_rewards_equal_harbors(harbor_rewards, tmp_path, name):
    (task := TASKS[name]).write(tmp_path / name)
    rewards = {}
    async with gh.Host(["harbor"], settings={"tasks_dir": tmp_path / name, "cache_dir": tmp_path / "cache"}) as host:
        for answer, command in get_commands(task).items():
            episode = await host.open_episode()
            for _ in range(task.step_count):
                await episode.call("bash", {"command": command})
                state = await episode.turn("Done.")
            rewards[answer] = state.result.reward
    assert rewards == {answer: harbor_rewards[f"{name}-{answer}"] for answer in rewards} == EXPECTED_REWARDS
