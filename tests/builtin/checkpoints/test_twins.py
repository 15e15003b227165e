"""Episodes that are forked and killed at random steps end as their uninterrupted twins do.

`plugins/{bird_interact,sandbox,textarena}/tests/test_twins.py` test the same for those plugins.
"""

import hashlib
import json
from pathlib import Path

from gym_host.testing import ScriptedModel
from helpers import restorable_plugin
from helpers.twins import RestartableHost, check_twins

call = ScriptedModel.call


def write_plugin(directory, name):
    (path := Path(directory, f"only_{name}.py")).write_text(
        f"import sys\nsys.path.insert(0, {str(Path(restorable_plugin.__file__).parent)!r})\n"
        f"import gym_host, restorable_plugin\n"
        f"@gym_host.hookimpl\ndef gym_environments():\n    return [restorable_plugin.{name}]\n"
    )
    return path


async def test_counter(start_host, tmp_path):
    def draw_steps(generator, task):
        amounts = [generator.randint(-9, 9) for _ in range(4)]
        amounts.append(task["expected_count"] - task["initial_count"] - sum(amounts) + generator.randrange(2))
        steps = [("increment_counter", {"count": amount}) for amount in amounts]
        steps += [("increment_counter", {"count": "x"}), ("missing", {}), ("get_counter_value", {})]
        generator.shuffle(steps)
        return [generator.choice([step, [call(*step)]]) for step in steps]

    host = RestartableHost(start_host, tmp_path / "state", "--plugin", "example_counter")
    assert set(await check_twins(host, draw_steps)) == {0, 1}


async def test_random_values(start_host, tmp_path):
    def draw_steps(generator, task):
        roll = ("roll", {"sides": 100})
        return generator.choices([roll, [call(*roll)], [call(*roll), call(*roll)], "Next."], k=8)

    host = RestartableHost(start_host, tmp_path / "state", "--plugin", write_plugin(tmp_path, "dice"))
    assert len(set(await check_twins(host, draw_steps))) > 1


async def test_simulated_user(start_host, tmp_path):
    def reply(body):
        return hashlib.sha256(json.dumps(body["messages"]).encode()).hexdigest()[: 4 + len(body["messages"])]

    def draw_steps(generator, task):
        return [f"Line {generator.random()}." for _ in range(generator.randint(2, 4))]

    async with ScriptedModel(reply) as model:
        roles = [f"--role={role}.url={model.url}" for role in ("user", "judge")]
        host = RestartableHost(start_host, tmp_path / "state", "--plugin", write_plugin(tmp_path, "chat"), *roles)
        await check_twins(host, draw_steps)
        bodies = [json.dumps(body) for body in model.requests]
        assert max(map(bodies.count, bodies)) == 2, "once for the twin, and once for its copy"
