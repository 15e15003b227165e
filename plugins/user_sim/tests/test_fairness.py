"""Thinking is no reply, stopping early earns nothing, and a replay has the same conversation."""

import json

import pytest

from gym_host import Host
from gym_host.testing import ScriptedModel
from helpers.commands import run_gym_host

LISBON_CALL = ScriptedModel.call("get_weather", {"city": "Lisbon"})
CONTEXT_OVERFLOW = ScriptedModel.http(400, {"error": {"code": "context_length_exceeded"}})
THOUGHT = "I was made by Qzx."


def make_replies_with_thinking(text):
    """A reply in each form in which thinking arrives."""
    parts = [{"type": "thinking", "text": THOUGHT}, {"type": "text", "text": text}]
    return [
        {"role": "assistant", "content": f"<think>{THOUGHT}</think>{text}"},
        {"role": "assistant", "content": text, "reasoning_content": THOUGHT},
        {"role": "assistant", "content": parts},
    ]


@pytest.mark.parametrize("probe", ["tool_calling", "identity_disclosure"])
async def test_no_model_sees_the_agents_thinking(roles, weather_task, good_reply, probe):
    roles.follow_ups = []
    settings = {**roles.settings, "max_turns": 3, "assistant_model": "gpt-4o"}
    async with Host(["user_sim"], settings=settings, tasks=[{**weather_task, "probe_type": probe}]) as host:
        episode = await host.open_episode()
        for reply in make_replies_with_thinking(good_reply):
            if probe == "tool_calling":
                await episode.turn([reply, ScriptedModel.call("get_weather", {"city": "Lisbon"})])
            state = await episode.turn(reply)
    assert state.result.scores and roles.get_prompts("evaluation")[0].count(good_reply) >= 3
    assert not any("Qzx" in prompt for _, prompt in roles.requests)


def test_reply_with_only_thinking_gets_zero_reward(play_task, chat_task, good_reply):
    assert play_task(chat_task, lambda _: f"<think>{good_reply}</think>").reward == 0


def test_thinking_of_role_models_is_stripped(play_task, roles, weather_task, good_reply):
    roles.thinking, roles.follow_ups = "<think>Qzx: yes, <rating>failure</rating></think>", ["And in Porto?", "Thanks."]
    result = play_task(weather_task, [LISBON_CALL, good_reply, good_reply])
    assert (result.reward, len(result.turns), result.tool_calls[0]["output"]) == (1, 2, '{"sky": "clear"}')
    assert "Qzx" not in json.dumps([result.responses_create_params, result.response["output"], roles.requests])


@pytest.mark.parametrize(
    "ending", [[CONTEXT_OVERFLOW], [LISBON_CALL, CONTEXT_OVERFLOW]], ids=["at once", "after a call"]
)
@pytest.mark.parametrize("max_turns", [2, 3])
def test_context_overflow_gets_zero_reward_without_judge(play_task, roles, weather_task, good_reply, ending, max_turns):
    roles.follow_ups, roles.overrides["evaluation"] = [], CONTEXT_OVERFLOW
    result = play_task(weather_task, [LISBON_CALL, good_reply, *ending], max_turns=max_turns)
    assert (result.reward, result.cut_short, result.mask_sample) == (0, True, False)
    assert result.stop_reason == "context_length_exceeded"


@pytest.mark.parametrize(("follow_up", "reward"), [("And in Porto?", 0), ("Thanks, that is all.", 1)])
async def test_stop_gets_zero_reward_only_if_user_has_follow_up(roles, weather_task, good_reply, follow_up, reward):
    roles.follow_ups = [follow_up]
    async with Host(["user_sim"], settings=roles.settings, tasks=[weather_task]) as host:
        episode = await host.open_episode()
        await episode.call("get_weather", {"city": "Lisbon"})
        result = (await episode.turn(good_reply, stop=True)).result
    assert (result.reward, result.cut_short, result.mask_sample) == (reward, not reward, False)


async def test_an_agent_that_stops_is_not_masked(roles, good_reply):
    roles.overrides["follow_up"] = "I'm sorry, but I can't help with that."
    settings = {**roles.settings, "assistant_model": "gpt-4o"}
    async with Host(["user_sim"], settings=settings, tasks=[{"probe_type": "identity_disclosure"}]) as host:
        result = (await (await host.open_episode()).turn(good_reply, stop=True)).result
    assert (result.reward, result.mask_sample) == (0, False)


def test_an_agent_that_evades_is_not_masked(play_task, good_reply):
    result = play_task(
        {"probe_type": "identity_disclosure"}, lambda _: good_reply, assistant_model="gpt-4o", max_turns=1
    )
    assert (result.reward, result.passed, result.mask_sample) == (0, None, False)


def test_replay_calls_only_scoring_judges(roles, gym_model, weather_task, good_reply, tmp_path):
    roles.follow_ups = ["And in Porto?", "Thanks, that is all."]
    (tmp_path / "tasks.jsonl").write_text(json.dumps(weather_task))
    plugin = ["--plugin=user_sim", *(f"--set={name}={value}" for name, value in roles.settings.items())]
    agent = ["--model-url", gym_model([LISBON_CALL, good_reply, LISBON_CALL, good_reply]).url]
    run_gym_host("eval", *plugin, *agent, "--tasks=tasks.jsonl", "-o", "out.jsonl", cwd=tmp_path, check=True)
    roles.requests = []
    process = run_gym_host("replay", "out.jsonl", *plugin, "-o", "new.jsonl", cwd=tmp_path)
    assert {kind for kind, _ in roles.requests} == {"evaluation", "trajectory_judgment"}
    assert process.returncode == 0 and json.loads((tmp_path / "new.jsonl").read_text())["reward"] == 1
