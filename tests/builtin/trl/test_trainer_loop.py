"""examples/trainer_loop.py"""

import runpy
from pathlib import Path

import pytest

from gym_host import Host
from gym_host.testing import serve
from helpers.environments import define_environment


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parents[3] / "examples" / "trainer_loop.py"))


async def test_example_prints_same_rewards_in_process_and_over_http(example, capsys):
    example["DICE"].seed(1)
    await example["main"]()
    local_output = capsys.readouterr().out
    example["DICE"].seed(1)
    async with serve(["example_counter"]) as url:
        await example["main"](url)
    assert capsys.readouterr().out == local_output
    assert local_output.count("mean reward") == 4 and "+0." in local_output and "-0." in local_output


async def test_each_sample_gets_its_own_outputs_and_reward(example):
    async with Host(["example_counter"]) as host:
        samples = await example["collect"](host, ["add-3"] * 64, example["generate"])
    assert {sample.reward for sample in samples} == {0, 1}
    for sample in samples:
        assert [message["role"] for message in sample.messages] == ["user", "assistant", "tool", "assistant"]
        assert sample.reward == (sample.messages[2]["content"] == "6")


async def test_endless_episode_is_stopped_and_failure_has_no_reward(example):
    async def run(self, request, cleanup):
        agent = await self.seed_agent(request, None, cleanup)
        while not (await agent.respond("More.")).stopped:
            pass
        raise RuntimeError("the grader broke")

    async with Host([define_environment(run)]) as host:
        (sample,) = await example["collect"](host, ["t"], lambda batch: [{"role": "assistant", "content": "Yes."}])
    assert (len(sample.messages), sample.reward) == (2 * example["MAX_STEPS"], None)
