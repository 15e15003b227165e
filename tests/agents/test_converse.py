"""Several turns: the history, the step limit, and simulated users."""

import pytest

from gym_host import EpisodeState, Grade, Host, ModelClient, ModelSettings, ModelUser, ScriptedUser, converse
from gym_host.testing import ScriptedModel
from helpers.environments import define_environment


def make_conversation_environment(user, *, max_turns=10, max_steps=None):
    async def run(self, request, cleanup):
        agent = await self.seed_agent(request, None, cleanup, max_steps=max_steps)
        turns = await converse(agent, user, max_turns=max_turns)
        contents = [message["content"] for message in EpisodeState(status="waiting", input=agent.history).messages]
        return Grade(reward=len(turns), contents=contents, last=turns[-1].messages[-1]["content"])

    return define_environment(run)


async def play(environment, *, stop_at=None):
    async with Host([environment]) as host:
        episode = await host.open_episode()
        for number in range(1, 10):
            state = await episode.turn(f"Answer {number}.", stop=number == stop_at)
            if state.status != "waiting":
                return state
    pytest.fail("the conversation does not end")


@pytest.mark.parametrize(
    ("limits", "stop_at", "turns", "reason"),
    [
        ({}, None, 3, "completed"),
        ({"max_turns": 2}, None, 2, "completed"),
        ({"max_steps": 2}, None, 2, "max_steps"),
        ({}, 1, 1, "stopped"),
    ],
)
async def test_agent_and_user_alternate_until_either_stops(limits, stop_at, turns, reason):
    result = (
        await play(make_conversation_environment(ScriptedUser(["More.", "Again."]), **limits), stop_at=stop_at)
    ).result
    assert result.contents == ["Go.", "Answer 1.", "More.", "Answer 2.", "Again.", "Answer 3."][: 2 * turns]
    assert (result.reward, result.last, result.stop_reason) == (turns, f"Answer {turns}.", reason)


async def test_respond_loop_that_ignores_stopped_fails_the_episode():
    async def run(self, request, cleanup):
        agent = await self.seed_agent(request, None, cleanup)
        while (await agent.respond("Guess.")).text != "right":
            pass

    failure = (await play(define_environment(run), stop_at=1)).failure
    assert failure.terminal and "turn.stopped" in failure.failure_reason


async def test_model_user_replies_until_the_stop_word():
    async with (
        ScriptedModel(["Cheaper, please.", "[END]"]) as model,
        ModelClient(ModelSettings(url=model.url)) as client,
    ):
        result = (await play(make_conversation_environment(ModelUser(client, "You want a flight.")))).result
    assert result.contents == ["Go.", "Answer 1.", "Cheaper, please.", "Answer 2."]
    user_model_messages = model.requests[1]["messages"]
    assert "You want a flight." in user_model_messages[0]["content"]
    assert [item["role"] for item in user_model_messages] == ["system", "user", "assistant", "user"]


async def test_user_model_outage_is_a_retryable_failure():
    async with (
        ScriptedModel([ScriptedModel.http(503)]) as model,
        ModelClient(ModelSettings(url=model.url, retries=0)) as client,
    ):
        assert (
            await play(make_conversation_environment(ModelUser(client, "You want a flight.")))
        ).failure.terminal is False
