"""A connection error inside the server's step is an outage, unless the agent may have caused it."""

import pytest

from .remote_helpers import open_remote_episode
from .remote_server import WordGameEnvironment, make_error, make_observation, make_scripted_environment

REFUSED = "[Errno 111] Connection refused"


@pytest.mark.parametrize(
    "reply",
    [
        make_error("EXECUTION_ERROR", REFUSED),
        make_error("EXECUTION_ERROR", "Error code: 503 - overloaded"),
        make_observation({"tool_name": "add", "error": {"error_type": "execution_error", "message": REFUSED}}),
    ],
)
async def test_connection_error_in_step_is_retryable_failure(reply):
    async with open_remote_episode(make_scripted_environment(reply, base=WordGameEnvironment)) as (episode, _):
        failure = (await episode.turn("pear")).failure
    assert (failure.failure_kind, failure.cause, failure.terminal) == ("openenv_error", "outage", False)


@pytest.mark.parametrize("action", ["open http://127.0.0.1:1", "connection refused"])
async def test_connection_error_that_agent_may_have_caused_is_graded(action):
    replies = [make_error("EXECUTION_ERROR", REFUSED)] * 2
    environment = make_scripted_environment(*replies, base=WordGameEnvironment)
    async with open_remote_episode(environment, max_steps=2) as (episode, _):
        await episode.turn(action)
        result = (await episode.turn("again")).result
    assert (result.reward, result.errors) == (0, 2)
