import math

import pytest

import gym_host as gh
from gym_host.runtime.runtime import Runtime, Setup
from gym_host.testing import ScriptedModel, check_plugin
from gym_host_eval.redaction.secrets import Secrets
from gym_host_eval.replay.replay import replay_rollout

call = ScriptedModel.call


@gh.environment(tasks=[{"task_id": "t", "prompt": "Pay."}])
async def shaped(episode):
    def pay(amount: float) -> str:
        """Earn a step reward."""
        episode.add_reward(amount)
        return "paid"

    agent = await episode.agent([pay])
    await agent.respond()
    episode.add_reward(True)
    await agent.respond("Again.")
    episode.add_reward(-3)
    return 0.5


REPLIES = [[call("pay", {"amount": 0.25}), call("pay", {"amount": 0.5})], call("missing"), "first", "second"]


async def play_with_model(environment, replies, tmp_path):
    async with ScriptedModel(replies) as model:
        await gh.evaluate_async([environment], model_url=model.url, output=tmp_path / "rollouts.jsonl")
    (rollout,) = gh.read_rollouts(tmp_path / "rollouts.jsonl")
    return rollout


async def test_rewards_go_to_the_latest_model_call(tmp_path):
    rollout = await play_with_model(shaped, REPLIES, tmp_path)
    assert (rollout["reward"], rollout["step_rewards"]) == (0.5, [0.75, 0, 1, -3])
    assert [turn["steps"] for turn in rollout["turns"]] == [3, 1]


async def test_regrading_keeps_the_reward_of_each_model_call(tmp_path):
    rollout = await play_with_model(shaped, REPLIES, tmp_path)
    async with Runtime(Setup([shaped])) as runtime:
        replay = await replay_rollout(runtime, rollout, Secrets())
    assert replay.outcome.result["step_rewards"] == rollout["step_rewards"]


async def test_reward_after_a_context_overflow_goes_to_the_last_answered_call(tmp_path):
    overflow = ScriptedModel.http(400, {"error": {"code": "context_length_exceeded", "message": "too long"}})
    rollout = await play_with_model(shaped, ["first", overflow], tmp_path)
    assert (rollout["stop_reason"], rollout["step_rewards"]) == ("context_length_exceeded", [-2])


async def test_caller_gets_the_reward_of_each_step():
    async with gh.Host([shaped]) as host:
        episode = await host.open_episode()
        assert episode.state.step_reward == 0
        rewards = [(await episode.turn(reply)).step_reward for reply in REPLIES[:2]]
        assert (await episode.refresh()).step_reward == 0
        rewards += [(await episode.turn(reply)).step_reward for reply in REPLIES[2:]]
    assert rewards == episode.state.result.step_rewards == [0.75, 0, 1, -3]


async def test_reward_of_a_direct_call_is_reported_with_the_next_turn():
    async with gh.Host([shaped]) as host:
        episode = await host.open_episode()
        await episode.turn("first")
        await episode.call("pay", {"amount": 5})
        state = await episode.turn("second")
    assert (state.step_reward, state.result.step_rewards) == (2, [1, 2])


async def test_class_credits_each_turn_of_an_agent_without_model_calls(tmp_path):
    class Turns(gh.Environment):
        name = "turns"

        def tasks(self):
            return [{"task_id": "t", "prompt": "Go."}]

        async def run(self, request, cleanup):
            agent = await self.seed_agent(request, None, cleanup)
            for reward in (1, 2):
                await agent.respond("Go.")
                request.add_reward(reward)
            await agent.respond("Go.")
            return gh.Grade(reward=0)

        async def solve(self, task, turn):
            return "done"

    await gh.evaluate_async([Turns], agent="reference", output=tmp_path / "rollouts.jsonl")
    assert [rollout["step_rewards"] for rollout in gh.read_rollouts(tmp_path / "rollouts.jsonl")] == [[1, 2, 0]]


@pytest.mark.parametrize("values", [[math.nan], ["1"], [None], [10**400], [1e308, 1e308]])
async def test_invalid_reward_in_a_tool_fails_the_episode(values):
    @gh.environment(tasks=[{"task_id": "t", "prompt": "Go."}])
    async def invalid(episode):
        def pay() -> None:
            """Earn a step reward."""
            for value in values:
                episode.add_reward(value)

        await (await episode.agent([pay])).respond()
        return 1

    async with gh.Host([invalid]) as host:
        episode = await host.open_episode()
        await episode.turn(call("pay"))
        failure = (await episode.turn("done")).failure
    assert failure.failure_kind == "invalid_grade"
    assert "add_reward() takes a finite number" in failure.failure_reason


async def test_reward_before_the_first_turn_is_an_error():
    @gh.environment(tasks=[{"task_id": "t", "prompt": "Go."}])
    async def early(episode):
        episode.add_reward(1)

    async with gh.Host([early]) as host:
        with pytest.raises(gh.EpisodeError, match=r"call it after respond\(\) starts"):
            await host.open_episode()


def build_checked(get_reward):
    @gh.environment(tasks=[{"task_id": "t", "prompt": "Say yes."}])
    async def checked(episode):
        is_correct = (await (await episode.agent()).respond()).text == "yes"
        episode.add_reward(get_reward(is_correct))
        return is_correct

    checked.solution(lambda task, turn: "yes")
    return checked


def test_check_warns_of_step_rewards_for_doing_nothing():
    assert "earns step rewards of 0.1 for no call" in check_plugin([build_checked(lambda _: 0.1)])
    assert "step rewards" not in check_plugin([build_checked(float)])


def test_check_fails_if_a_replay_earns_other_step_rewards():
    counter = iter(range(1000))
    with pytest.raises(AssertionError, match="step rewards: first"):
        check_plugin([build_checked(lambda _: -next(counter))])
