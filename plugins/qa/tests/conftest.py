from types import SimpleNamespace

import pytest

from gym_host_qa.environment import QAEnvironment
from gym_host_qa.settings import QASettings
from gym_host_qa.tasks import QATask


@pytest.fixture(scope="session")
def get_reward():
    """`await get_reward(grader, gold, reply)` runs one episode with an agent that returns `reply`."""

    async def run_episode(grader, gold, reply, *, stop_reason=None, settings=None, **columns):
        async def respond(input):
            return SimpleNamespace(answer=reply, stop_reason=stop_reason)

        async def seed_agent(*arguments):
            return SimpleNamespace(respond=respond)

        environment = QAEnvironment()
        environment.settings, environment.seed_agent = QASettings(grader=grader, **settings or {}), seed_agent
        async with environment.lifespan():
            task = QATask(**{"prompt": "Which?", "answer": gold, **columns})
            return (await environment.run(SimpleNamespace(task=task), None)).reward

    return run_episode
