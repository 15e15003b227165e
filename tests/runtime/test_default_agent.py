"""A plugin's agent named `simple` is the default agent."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

import gym_host as gh
from helpers.environments import define_environment
from helpers.servers import http_host


@pytest.mark.parametrize("options", [{}, {"agent": "simple"}])
async def test_default_agent_is_built_once_and_its_lifespan_is_entered(options):
    events = []

    class OwnAgent(gh.BaseAgent):
        name = "simple"
        answer = "not started"

        def __init__(self, options):
            super().__init__(options)
            events.append("built")

        @asynccontextmanager
        async def lifespan(self):
            self.answer = "started"
            yield
            events.append("closed")

        async def seed_agent_session_state(self, session):
            return None

        async def close_agent_session_state(self, state):
            return None

        async def respond(self, state, input):
            return gh.AgentOutput([{"role": "assistant", "content": self.answer}])

    async def run(self, request, cleanup):
        turn = await (await self.seed_agent(request, None, cleanup)).respond()
        return gh.Grade(reward=turn.answer == "started")

    plugin = SimpleNamespace(name="own", gym_agents=gh.hookimpl(lambda: [OwnAgent]))
    async with http_host(define_environment(run), plugin, **options) as http:
        for _ in range(2):
            response = await http.post("/run", json={"task_id": "t"})
            assert response.json().get("reward") == 1, response.text
    assert events == ["built", "closed"]
