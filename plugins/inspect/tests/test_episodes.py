"""Agents, limits and failures."""

import asyncio
import json

import pytest

import gym_host as gh
from gym_host.testing import ScriptedModel, check_resources_session_contract, serve

from .inspect_helpers import create_call, create_host, create_settings

call = ScriptedModel.call


def play(gym_play, name, script, *, score=None, task_args=None, **options):
    return gym_play(["inspect"], script, settings=create_settings(name, score, **task_args or {}), **options)


def test_resources_session_contract():
    check_resources_session_contract(["inspect"], settings=create_settings("counter"))


async def test_32_open_episodes_have_separate_state():
    async with create_host("counter") as host:
        episodes = await asyncio.gather(*(host.open_episode(task_id="to-3") for _ in range(32)))
        results = await asyncio.gather(
            *(episode.call("add", {"amount": index % 4}) for index, episode in enumerate(episodes))
        )
        assert [result.text for result in results] == [str(index % 4) for index in range(32)]
        states = await asyncio.gather(*(episode.turn("Done.") for episode in episodes))
    assert [state.result.reward for state in states] == [0, 0, 0, 1] * 8
    assert all(len(state.result.tool_calls) == 1 for state in states)


async def test_two_hosts_share_a_process():
    async with create_host("counter") as first, create_host("quiz") as second:
        counter, quiz = await first.open_episode(), await second.open_episode()
        assert quiz.sampling == {"temperature": 0.5, "max_output_tokens": 9}
        assert (await quiz.turn("<think>ANSWER: A</think>ANSWER: B")).result.reward == 1
        assert (await counter.turn("Done.")).result.reward == 0


async def test_mcp_agent_calls_tools():
    from mcp import Client
    from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client

    async with serve(["inspect"], settings=create_settings("counter")) as url, gh.Client(url) as client:
        episode = await client.open_episode(task_id="to-3")
        access = next(access for access in episode.tool_accesses if access.kind == "mcp").connection
        async with (
            create_mcp_http_client(headers=access.headers) as http,
            Client(streamable_http_client(access.url, http_client=http)) as mcp,
        ):
            assert [tool.name for tool in (await mcp.list_tools()).tools] == ["add", "screenshot"]
            assert (await mcp.call_tool("add", {"amount": 3})).content[0].text == "3"
            assert [part.type for part in (await mcp.call_tool("screenshot", {})).content] == ["text", "image"]
        assert (await episode.turn("Done.")).result.reward == 1


def test_rejected_calls_reach_scorer_without_running(gym_play):
    script = [
        call("missing", {}),
        call("add", '{"amount": 2'),
        [call("add", "[1]"), call("add", {"amount": 3})],
        call("add", '{"amount": NaN}'),
        "Done.",
    ]
    result = play(gym_play, "counter", script)
    assert result.reward == 1
    assert result.explanation.count("('assistant'") == 5
    assert [record["status"] for record in result.tool_calls] == ["rejected", "rejected", "ran", "rejected"]


async def test_repeated_call_ids_get_their_own_results():
    async with create_host("counter") as host:
        episode = await host.open_episode()
        state = await episode.turn([create_call("add", json.dumps({"amount": amount})) for amount in (1, 2)])
        assert [item["output"] for item in state.input] == ["1", "3"]


async def test_call_that_was_not_run_earns_nothing():
    async with create_host("counter") as host:
        state = await (await host.open_episode()).turn([create_call("add", '{"amount": 3}')], stop=True)
    assert state.result.reward == 0
    assert "amount" not in state.result.explanation


@pytest.mark.parametrize("is_parallel", [False, True])
def test_calls_past_max_calls_earn_nothing(gym_play, is_parallel):
    calls = [call("add", {"amount": 1}), call("add", {"amount": 2})]
    result = play(gym_play, "counter", [*([calls] if is_parallel else calls), "Done."], max_calls=1)
    assert (result.reward, len(result.tool_calls)) == (0, 1)


def test_tool_timeout_cancels_tool_and_episode_continues(gym_play):
    result = play(
        gym_play, "counter", [call("add", {"amount": 99}), call("add", {"amount": 3}), "Done."], tool_timeout=1
    )
    assert [record["status"] for record in result.tool_calls] == ["timed_out", "ran"]
    assert result.reward == 1


def test_stopped_agent_is_scored_as_it_stands(gym_play):
    result = play(gym_play, "submission", [call("add", {"amount": 3})], score="count", max_steps=1)
    assert (result.reward, result.stop_reason) == (1, "max_steps")


async def test_time_limit_stops_agent():
    async with create_host("counter", task_args={"time_limit": 1}) as host:
        episode = await host.open_episode()
        await episode.call("add", {"amount": 3})
        while (state := await episode.refresh()).status == "waiting":
            await asyncio.sleep(0.1)
    assert (state.result.reward, state.result.stop_reason) == (1, "turn_timeout")


def test_message_after_tool_result_opens_new_turn(gym_play):
    result = play(gym_play, "attempts", [call("submit", {"answer": "2"}), call("submit", {"answer": "3"})])
    assert (result.reward, len(result.turns)) == (1, 2)


def test_sample_error_is_failure(gym_play):
    with pytest.raises(gh.EpisodeError, match="the tool has a bug"):
        play(gym_play, "counter", [call("add", {"amount": 13}), "Done."])


@pytest.mark.parametrize(
    ("score", "expected_reward"), [(None, 0.5), ("style", 0.25), ("constant.style", 0.25), ("includes", 1)]
)
def test_score_selects_reward(gym_play, score, expected_reward):
    assert play(gym_play, "several_scores", ["3"], score=score).reward == expected_reward


def test_unscored_sample_is_masked(gym_play):
    assert play(gym_play, "unscored", ["3"]).mask_sample


@pytest.mark.parametrize(
    ("task_args", "role"),
    [
        ({}, "grader"),
        ({"model_role": None}, "grader"),
        ({"model": "openai/gpt-4o"}, "grader"),
        ({"model": "openai/gpt-4o"}, "openai_gpt_4o"),
    ],
)
def test_grader_is_role(gym_play, gym_model, task_args, role):
    roles = {role: {"url": gym_model(["GRADE: C"]).url}}
    result = play(gym_play, "graded", ["1, 2, 3"], task_args=task_args, roles=roles)
    assert result.reward == 1
    assert list(result.response["role_usage"]) == [role]


@pytest.mark.parametrize(("name", "role"), [("graded", "grader"), ("dialogue", "user")])
async def test_missing_role_stops_run_before_agent_is_called(name, role):
    async with ScriptedModel(["GRADE: C"]) as model, create_host(name, model="agent", model_url=model.url) as host:
        with pytest.raises(gh.ConfigurationError, match=f"--role {role}.model"):
            await host.run_group(group_size=1)
        assert not model.requests


@pytest.mark.parametrize(
    ("name", "role", "reply"),
    [
        ("graded", "grader", "No verdict."),
        ("graded", "grader", ""),
        ("graded", "grader", ScriptedModel.http(503)),
        ("dialogue", "user", ScriptedModel.http(503)),
    ],
)
async def test_role_outage_is_retryable_failure(name, role, reply):
    async with (
        ScriptedModel(lambda _: reply) as model,
        create_host(name, roles={role: {"url": model.url, "retries": 0}}) as host,
    ):
        state = await (await host.open_episode()).turn("1, 2, 3")
    assert state.status == "failed"
    assert state.failure.is_retryable


async def test_tool_error_that_solver_catches_fails_only_its_episode():
    async with create_host("retrying") as host:
        state = await (await host.open_episode()).turn([create_call("add", '{"amount": 13}')])
    assert (state.failure.cause, state.failure.counts_in_floor) == ("unknown", True)
    assert "the tool add raised" in state.failure.failure_reason


async def test_closed_episode_leaves_no_task():
    async with create_host("counter") as host:
        await (await host.open_episode()).close()
        task_count = len(asyncio.all_tasks())
        episode = await host.open_episode()
        await episode.call("add", {"amount": 1})
        await episode.close()
        assert len(asyncio.all_tasks()) == task_count


async def test_fork_has_same_state_and_calls_no_role_again():
    user_replies = iter(range(100))
    async with (
        ScriptedModel(lambda _: f"Reply {next(user_replies)}.") as model,
        create_host("dialogue", roles={"user": {"url": model.url}}) as host,
    ):
        episode = await host.open_episode(task_id="to-3")
        await episode.turn([create_call("add", '{"amount": 1}', call_id) for call_id in ("first", "second")])
        await episode.turn("Two.")
        await episode.call("add", {"amount": 1})
        fork = await episode.fork()
        assert len(model.requests) == 1
        results = []
        for branch in (episode, fork):
            user_replies = iter(["Go on."])
            await branch.turn("Three.")
            results.append((await branch.turn("Done.")).result)
    assert [result.reward for result in results] == [1, 1]
    assert results[0].explanation == results[1].explanation


async def test_task_with_network_access_is_not_restored():
    async with create_host("counter", settings={"allow_network": True}) as host:
        with pytest.raises(gh.HostError, match="inspect"):
            await (await host.open_episode()).fork()


async def test_eval_plays_and_resumes_in_worker(tmp_path):
    async with ScriptedModel(lambda _: "ANSWER: B") as model:
        options = {"model": "agent", "model_url": model.url, "output": tmp_path / "rollouts.jsonl"}
        for limit in (1, 2):
            evaluation = await gh.evaluate_async(["inspect"], settings=create_settings("quiz"), limit=limit, **options)
        assert len(model.requests) == 2
    assert [rollout["reward"] for rollout in evaluation.rollouts] == [1, 0]
