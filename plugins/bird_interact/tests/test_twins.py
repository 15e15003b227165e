"""An episode that is forked and killed at random steps ends as its uninterrupted twin does."""

import pytest

import gym_host as gh
from gym_host.testing import ScriptedModel
from helpers.commands import start_host  # noqa: F401
from helpers.twins import RestartableHost, check_twins


@pytest.mark.slow
async def test_twins(start_host, tmp_path):  # noqa: F811
    await gh.evaluate_async(["bird_interact"], agent="reference", output=tmp_path / "out.jsonl", eval_workers=0)
    solutions = {
        rollout["task_id"]: [(call["name"], call["arguments"]) for call in rollout["tool_calls"]]
        for rollout in gh.read_rollouts(tmp_path / "out.jsonl")
    }

    def draw_steps(generator, task):
        steps = [
            ("execute_sql", {"sql": "SELECT count(*) FROM sqlite_master"}),
            ("execute_sql", {"sql": "CREATE TABLE scratch (id int)"}),
            ("ask_user", {"question": "What do you mean?"}),
        ]
        steps = generator.sample(steps, 3) + solutions[task["task_id"]][: generator.choice([0, None, None])]
        return [generator.choice([step, [ScriptedModel.call(*step)]]) for step in steps]

    host = RestartableHost(start_host, tmp_path / "state", "--plugin", "bird_interact")
    assert len(set(await check_twins(host, draw_steps))) > 1
