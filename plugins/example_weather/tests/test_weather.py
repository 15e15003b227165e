import pytest

from gym_host import Host


@pytest.mark.parametrize(
    ("cities", "reward"),
    [
        (["Cairo", "São Paulo"], 1),
        (["sao paulo, Brazil", "CAIRO", "Cairo"], 1),
        (["Cairo"], 0),
        (["Cairo", "São Paulo", "Oslo"], 0),
    ],
)
async def test_reward_requires_exactly_the_expected_cities(cities, reward):
    async with Host(["example_weather"]) as host:
        episode = await host.open_episode(task_id="warmer")
        for city in cities:
            await episode.call("get_weather", {"city": city})
        assert (await episode.turn("Cairo.")).result.reward == reward


async def test_a_city_has_the_same_weather_in_every_episode():
    async with Host(["example_weather"]) as host:
        first, second = [await (await host.open_episode()).call("get_weather", {"city": "Paris"}) for _ in range(2)]
    assert first == second
    assert set(first.output) == {"city", "sky", "temperature_c"}
