import pytest

from gym_host import Host


@pytest.mark.parametrize(("counts", "value", "reward"), [((1, 2), 6, 1), ((1,), 4, 0), ((), 3, 0)])
async def test_the_counter_must_end_at_the_expected_value(counts, value, reward):
    async with Host(["example_counter"]) as host:
        episode = await host.open_episode(task_id="add-3")
        for count in counts:
            await episode.call("increment_counter", {"count": count})
        assert (await episode.call("get_counter_value")).output == value
        assert (await episode.turn("Done.")).result.reward == reward
