"""`respond(new_conversation=True)`: the agent starts without its history, even after a turn's timeout."""

import asyncio

import gym_host as gh
from gym_host.testing import ScriptedModel
from helpers.fake_clock import LIMIT

call = ScriptedModel.call


def make_environment(clock, max_steps=None):
    @gh.environment(tasks=[{"task_id": "t", "prompt": "First."}], name="steps")
    async def play(episode):
        async def hang():
            clock.advance(LIMIT)
            await asyncio.Event().wait()

        async def ping():
            return "pong"

        agent = await episode.agent(tools=[hang, ping], instructions="Be brief.", max_steps=max_steps)
        first = await agent.respond(timeout=LIMIT)
        second = await agent.respond("Second.", timeout=LIMIT, new_conversation=True)
        return gh.Grade(reward=second.text == "Two.", reasons=[first.stop_reason, second.stop_reason])

    return play


async def run_model(environment, script):
    async with ScriptedModel(script) as model:
        (rollout,) = (await gh.evaluate_async([environment], model="scripted", model_url=model.url)).rollouts
    return rollout, model.requests


async def test_agent_plays_again_without_its_history_after_a_timeout(clock):
    rollout, requests = await run_model(make_environment(clock), [call("hang"), call("ping"), "Two."])
    assert (rollout["reward"], rollout["stop_reason"], rollout["reasons"]) == (1, "completed", ["turn_timeout", None])
    assert [record["status"] for record in rollout["tool_calls"]] == ["timed_out", "ran"]
    assert (rollout["turns"][0]["stop_reason"], rollout["turns"][1]["new_conversation"]) == ("turn_timeout", True)
    assert ["Be brief." in str(requests[1]), "Second." in str(requests[1]), "First." in str(requests[1])] == [1, 1, 0]


async def test_step_limit_also_applies_to_a_new_conversation(clock):
    rollout, requests = await run_model(make_environment(clock, max_steps=1), ["One.", "Two."])
    assert (rollout["reward"], rollout["stop_reason"], len(requests)) == (0, "max_steps", 1)


async def test_late_output_of_a_caller_is_not_taken_for_the_next_turn(clock):
    async with gh.Host([make_environment(clock)]) as host:
        episode = await host.open_episode()
        await episode.call("ping")
        clock.advance(LIMIT)
        await asyncio.sleep(0)
        state = await episode.turn("One.")
        assert (state.status, state.new_conversation) == ("waiting", True)
        assert [item["content"] for item in state.input] == ["Be brief.", "Second."]
        assert (await episode.turn("Two.")).result.reward == 1
