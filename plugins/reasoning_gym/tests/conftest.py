from collections.abc import AsyncIterator
from functools import cache

import pytest
import pytest_asyncio

from gym_host import Host
from gym_host_reasoning_gym.generation import DatasetSpec, generate_entry


@pytest.fixture(scope="session")
def get_entry():
    """A function that returns a dataset's entry, cached for the session."""
    generate_cached = cache(lambda name, number: generate_entry(DatasetSpec(name), number))
    return lambda name, number=3: generate_cached(name, number)


class EpisodeRunner:
    def __init__(self, host):
        self.host = host

    async def get_result(self, dataset, number, reply):
        episode = await self.host.open_episode(task={"dataset": dataset, "number": number})
        state = await episode.turn(reply)
        assert state.status == "finished", (dataset, reply[:100], state.failure)
        return state.result

    async def get_reward(self, dataset, number, answer):
        return (await self.get_result(dataset, number, f"<answer>{answer}</answer>")).reward


@pytest_asyncio.fixture(scope="session")
async def runner() -> AsyncIterator[EpisodeRunner]:
    async with Host(["reasoning_gym"], settings={"size": 1, "datasets": "ab", "grading_timeout": 1.5}) as host:
        yield EpisodeRunner(host)
