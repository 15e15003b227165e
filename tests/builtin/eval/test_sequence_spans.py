"""The spans of training sequences, and the results that `training_sequences` takes."""

import pytest

import gym_host as gh
from gym_host.agents.simple import SimpleAgent
from gym_host.testing import ScriptedModel
from helpers.servers import http_host
from helpers.token_server import TokenServer


@gh.environment(tasks=[{"task_id": "t", "prompt": "Go."}])
async def shaped(episode):
    def pay() -> str:
        """Earn a step reward."""
        episode.add_reward(0.25)
        return "paid"

    agent = await episode.agent([pay])
    await agent.respond()
    episode.add_reward(2)
    await agent.respond("Again.")
    episode.add_reward(-1)
    return 1


def reply(messages):
    return ScriptedModel.call("pay") if len(messages) == 1 else "ok"


async def evaluate(server):
    async with ScriptedModel(server) as model:
        return await gh.evaluate_async([shaped], model="base", model_url=model.url, token_ids=True, progress=False)


def build_ranges(*starts_and_versions):
    return [{"version": version, "start": start, "end": 0} for start, version in starts_and_versions]


@pytest.mark.parametrize(
    ("choice_fields", "body_fields", "expected"),
    [
        ({"weight_versions": build_ranges((0, "v7"))}, {}, "v7"),
        ({}, {"metadata": {"weight_version": "v7"}}, "v7"),
        ({"weight_versions": build_ranges((0, "default"))}, {"model": "adapter"}, "adapter"),
        ({"weight_versions": [None, {"start": "0"}]}, {"metadata": "junk"}, "base"),
    ],
)
async def test_policy_version_is_the_weight_version_or_else_the_models_name(choice_fields, body_fields, expected):
    def add_fields(body):
        body["choices"][0].update(choice_fields)
        body.update(body_fields)

    evaluation = await evaluate(TokenServer(reply, mutate=add_fields))
    (sequence,) = gh.training_sequences(evaluation)
    assert [(span["policy_version"], span["reward"]) for span in sequence["spans"]] == [
        (expected, reward) for reward in (0.25, 2, -1)
    ]
    sampled = {index for span in sequence["spans"] for index in range(span["start"], span["end"])}
    assert sampled == {index for index, mask in enumerate(sequence["env_mask"]) if mask}


async def test_call_that_spans_a_weight_update_has_the_older_version():
    metadata = {"weight_version": "2", "weight_versions": build_ranges((0, "1"), (2, "2"))}
    evaluation = await evaluate(TokenServer(reply, "sglang", lambda body: body.update(metadata=metadata)))
    span = gh.training_sequences(evaluation)[0]["spans"][-1]
    start, end = span["start"], span["end"]
    assert span["policy_version"] == "1"
    assert span["policy_versions"] == [
        {"version": "1", "start": start, "end": start + 2},
        {"version": "2", "start": start + 2, "end": end},
    ]


async def test_turn_without_a_model_call_does_not_shift_the_rewards():
    class Agent(SimpleAgent):
        name = "greeter"

        async def respond(self, state, input):
            return "Hello." if len(input.history) == 1 else await super().respond(state, input)

    class Plugin:
        @gh.hookimpl
        def gym_agents(self):
            return [Agent]

    async with (
        ScriptedModel(TokenServer(reply)) as model,
        gh.Host([shaped, Plugin()], agent="greeter", model_url=model.url, token_ids=True) as host,
    ):
        group = await host.run_group(group_size=1)
    assert group.rollouts[0]["step_rewards"] == [2, -1]
    assert [span["reward"] for span in group.sequences[0]["spans"]] == [-1]


def build_nemo_fields(prompt, output):
    return {"prompt_token_ids": prompt, "generation_token_ids": output, "generation_log_probs": [-0.5] * len(output)}


def build_vllm_fields(prompt, output):
    return {"prompt_token_ids": prompt, "token_ids": output, "logprobs": {"content": [{"logprob": -0.5}] * len(output)}}


def build_plain_fields(prompt, output):
    return {"prompt_token_ids": prompt, "token_ids": output, "logprobs": [-0.5] * len(output)}


@pytest.mark.parametrize("build_fields", [build_nemo_fields, build_vllm_fields, build_plain_fields])
async def test_ids_that_a_caller_submitted(build_fields):
    call = {"id": "1", "type": "function", "function": {"name": "pay", "arguments": "{}"}}
    messages = [
        {"role": "assistant", "tool_calls": [call], **build_fields([1, 2], [3, 4])},
        {"role": "assistant", "content": "ok", "weight_version": 8, **build_fields([1, 2, 3, 4, 5], [6])},
        {"role": "assistant", "content": "ok", **build_fields([9], [7])},
    ]
    async with gh.Host([shaped]) as host:
        episode = await host.open_episode()
        with pytest.raises(ValueError, match="has not ended"):
            gh.training_sequences(episode)
        for message in messages:
            state = await episode.turn(message)
    first, second = sequences = gh.training_sequences(state.result)
    assert (first["prompt_ids"], first["completion_ids"], first["env_mask"]) == ([1, 2], [3, 4, 5, 6], [1, 1, 0, 1])
    assert first["logprobs"] == [-0.5, -0.5, 0, -0.5]
    assert [(span["policy_version"], span["reward"]) for span in first["spans"] + second["spans"]] == [
        (None, 0.25),
        ("8", 2),
        (None, -1),
    ]
    for result in (state, episode, state.model_dump(), state.result.model_dump(), [state]):
        assert gh.training_sequences(result) == sequences


async def test_results_without_usable_ids():
    async with gh.Host(["example_counter"]) as host:
        failed = await (await host.open_episode()).close()
        plain = await (await host.open_episode()).turn("Done.")
        inexact = await (await host.open_episode()).turn({"role": "assistant", "token_ids": [1]})
    assert gh.training_sequences(failed) == gh.training_sequences(failed.result) == []
    with pytest.raises(ValueError, match="has no token ids; play it with --token-ids"):
        gh.training_sequences(plain.result)
    with pytest.raises(ValueError, match="model call 0 has no token ids for its prompt"):
        gh.training_sequences(inexact)
    with pytest.raises(TypeError, match="not str"):
        gh.training_sequences("rollouts.jsonl")


async def test_responses_of_run():
    typed = {"episode_id": {"rollout_id": "r"}, "task": {"task_id": {"taskset": "shaped", "task_id": "t"}}}
    async with (
        ScriptedModel(TokenServer(reply)) as model,
        http_host(shaped, model_url=model.url, token_ids=True) as http,
    ):
        for body in (typed, {"task_id": "t"}):
            (sequence,) = gh.training_sequences((await http.post("/run", json=body)).json())
            assert (sequence["task_id"], len(sequence["spans"])) == ("t", 3)
