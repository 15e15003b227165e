"""tinker-cookbook's own rollout and data code plays a real host. Only the sampling client is scripted."""

import asyncio
import pickle
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import tinker
from tinker_cookbook.rl.data_processing import assemble_training_data, compute_advantages
from tinker_cookbook.rl.metric_util import compute_trajectory_metrics
from tinker_cookbook.rl.rollouts import do_group_rollout_and_filter_constant_reward
from tinker_cookbook.rl.types import EnvGroupBuilder

import gym_host as gh
from gym_host.testing import serve
from gym_host_tinker import GymHostDatasetBuilder, dataset
from helpers import byte_tokenizer

PLUGIN = str(Path(byte_tokenizer.__file__).with_name("trainer_plugin.py"))
CALL = '<tool_call>\n{"name": "add", "arguments": {"amount": 3}}\n</tool_call><|im_end|>'
DONE = "Done.<|im_end|>"


class ScriptedSampler:
    """Answers with the next reply, or raises it. It truncates at `max_tokens`, as the service does."""

    def __init__(self, tokenizer, replies):
        self.tokenizer, self.replies, self.prompts = tokenizer, list(replies), []

    async def sample(self, prompt, num_samples, sampling_params):
        self.prompts.append(self.tokenizer.decode(prompt.to_ints()))
        if isinstance(reply := self.replies.pop(0), BaseException):
            raise reply
        all_tokens = self.tokenizer.encode(reply)
        tokens = all_tokens[: sampling_params.max_tokens]
        stop_reason = "stop" if tokens == all_tokens else "length"
        logprobs = [-0.5] * len(tokens)
        sequence = SimpleNamespace(tokens=tokens, logprobs=logprobs, stop_reason=stop_reason, sequence_id=None)
        return SimpleNamespace(sequences=[sequence], prompt_cache_hit_tokens=0)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tokenizer")
    tokenizer = byte_tokenizer.save_tokenizer(directory)
    tokenizer.add_tokens(["<think>", "</think>"])  # the Qwen3.5 renderer requires single tokens
    tokenizer.save_pretrained(directory)
    tokenizer.name_or_path = str(directory)
    return tokenizer


@pytest.fixture
async def url(monkeypatch):
    monkeypatch.setattr(dataset, "RETRY_DELAY_SECONDS", 0)
    async with serve([PLUGIN]) as url:
        yield url


@pytest.fixture
def build(url, tokenizer):
    async def build(**options):
        defaults = {"url": url, "model_name_for_tokenizer": tokenizer.name_or_path, "renderer_name": "qwen3_instruct"}
        return await GymHostDatasetBuilder(**defaults | options)()

    return build


@pytest.fixture
def play(build, tokenizer):
    async def play(task_id, replies, max_tokens=200, **options):
        train, _ = await build(**{"group_size": 1} | options)
        loop = next(loop for loop in train.get_batch(0) if loop.task_id == task_id)
        sampler = ScriptedSampler(tokenizer, replies)
        loop = pickle.loads(pickle.dumps(loop))  # as for the trainer's rollout executor
        assert not isinstance(loop, EnvGroupBuilder)  # which would get the model's default reward clamp
        group = await do_group_rollout_and_filter_constant_reward(sampler, loop, max_tokens, 1.0, False)
        assert not sampler.replies
        return group, sampler.prompts

    return play


def decode_trained_text(group, tokenizer):
    """Return the text of the tokens that carry loss, for each datum."""
    texts = []
    for datum in assemble_training_data([group], compute_advantages([group]))[0]:
        targets, mask, logprobs = (datum.loss_fn_inputs[key].tolist() for key in ("target_tokens", "mask", "logprobs"))
        assert logprobs == [-0.5 * weight for weight in mask]
        texts.append(tokenizer.decode([token for token, weight in zip(targets, mask, strict=True) if weight]))
    return texts


async def count_open_episodes(url):
    async with httpx.AsyncClient(trust_env=False) as http:
        lines = (await http.get(f"{url}/metrics")).text.splitlines()
    (line,) = (line for line in lines if line.startswith("gym_host_episodes_open"))
    return float(line.split()[-1])


async def test_only_sampled_tokens_carry_loss(play, tokenizer):
    group, prompts = await play("dialogue", [CALL, "Yes.<|im_end|>", DONE])
    assert decode_trained_text(group, tokenizer) == [CALL + "Yes.<|im_end|>" + DONE]
    assert all(text in prompts[2] for text in ("You add numbers.", '"subtract"', "total=3", "Is that all?"))
    metrics = compute_trajectory_metrics([group], [["adder"]])
    assert metrics["env/all/reward/total"] == metrics["env/all/grade/is_answer_exact"] == 1
    assert group.trajectories_G[0].stop_reason == "completed"


async def test_thinking_is_trained_but_not_graded(play, tokenizer):
    replies = [f"<think>\nhm\n</think>\n\n{reply}" for reply in (CALL, DONE)]
    group, _ = await play("tools", replies, renderer_name="qwen3")
    assert "".join(decode_trained_text(group, tokenizer)) == "".join(replies)
    assert group.metrics_G[0]["grade/is_answer_exact"] == 1


@pytest.mark.parametrize(
    ("reply", "max_tokens", "is_answer_exact"), [("Done. Or not", 5, 0), (f"hm\n</think>\n\n{DONE}", 200, 1)]
)
async def test_thinking_that_the_prompt_opens_is_not_the_answer(play, reply, max_tokens, is_answer_exact):
    group, prompts = await play("tools", [reply], max_tokens, renderer_name="qwen3_5")
    assert prompts[0].endswith("<think>\n")
    assert group.metrics_G[0]["grade/is_answer_exact"] == is_answer_exact


@pytest.mark.parametrize(("weight", "total"), [(0.0, 1), (2.0, 2)])
async def test_step_rewards_belong_to_their_model_call(play, weight, total):
    group, _ = await play("tools", [CALL, DONE], step_reward_weight=weight)
    transitions = group.trajectories_G[0].transitions
    assert [transition.metrics["step_reward"] for transition in transitions] == [0.5, 0]
    assert [transition.reward for transition in transitions] == [0.5 * weight, 0]
    assert group.get_total_rewards() == [total]


@pytest.mark.parametrize(
    ("task_id", "replies", "options", "stop_reason", "reward"),
    [
        ("tools", [CALL, "<tool_call>{oops</tool_call><|im_end|>"], {}, "malformed_function_call", 1),
        ("tools", [CALL.replace("</tool_call>", "")], {}, "malformed_function_call", 0.25),
        ("tools", [CALL, "Done.<|endoftext|>"], {}, "malformed_function_call", 1),
        ("tools", [CALL.replace("add", "run"), CALL.replace("3", '"x"'), "<|im_end|>"], {}, "completed", 0.25),
        ("tools", [CALL, "a" * 300], {}, "max_output_tokens", 1),
        ("tools", [CALL.replace("<|im_end|>", "a" * 300)], {}, "max_output_tokens", 0.25),
        ("tools", [CALL, "a" * 5000], {"max_tokens": 5000, "context_length": 3000}, "context_length_exceeded", 1),
        ("long-output", [CALL], {"context_length": 3000}, "context_length_exceeded", 1),
        ("tools", [], {"context_length": 10}, "context_length_exceeded", 0.25),
    ],
)
async def test_host_grades_a_model_that_misbehaves(play, task_id, replies, options, stop_reason, reward):
    group, _ = await play(task_id, replies, **options)
    assert (group.trajectories_G[0].stop_reason, group.get_total_rewards()) == (stop_reason, [reward])
    assert compute_trajectory_metrics([group], [[]])[f"env/all/stop/{stop_reason}"] == 1
    assert bool(assemble_training_data([group], compute_advantages([group]))[0]) == bool(replies)


@pytest.mark.parametrize(("task_id", "removed"), [("new-conversation", "total=3"), ("hidden-tool", "subtract")])
async def test_changed_context_starts_a_new_datum(play, tokenizer, task_id, removed):
    group, prompts = await play(task_id, [CALL, DONE, DONE])
    assert removed in prompts[1] and removed not in prompts[2] and "You add numbers." in prompts[2]
    assert decode_trained_text(group, tokenizer) == [CALL + DONE, DONE]


async def test_tool_image_becomes_a_placeholder(play):
    with pytest.warns(UserWarning, match="only text"):
        _, prompts = await play("image", [CALL, DONE])
    assert "[not shown]" in prompts[1]


@pytest.mark.parametrize(("task_id", "replies"), [("masked", [DONE]), ("broken", [DONE]), ("down", [CALL] * 4)])
async def test_group_without_a_valid_reward_is_skipped(play, task_id, replies):
    assert (await play(task_id, replies))[0] is None


async def test_failed_episode_is_excluded_from_the_baseline(play, url):
    group, _ = await play("tools", [ConnectionError("reset"), DONE, DONE], group_size=3, retries=0)
    assert group.get_total_rewards() == [0.25, 0.25]
    assert compute_advantages([group])[0].tolist() == [0, 0]
    assert [error.error_type for error in group.rollout_errors] == ["outage"]
    assert await count_open_episodes(url) == 0


SAMPLER_OUTAGE = tinker.APIConnectionError(request=httpx.Request("POST", "http://127.0.0.1"))


@pytest.mark.parametrize(("task_id", "first_attempt"), [("flaky", [CALL]), ("tools", [CALL, SAMPLER_OUTAGE])])
async def test_outage_is_retried_in_a_new_episode(play, tokenizer, task_id, first_attempt):
    group, _ = await play(task_id, [*first_attempt, CALL, DONE])
    assert group.get_total_rewards() == [1]
    assert decode_trained_text(group, tokenizer) == [CALL + DONE]


async def test_lost_host_skips_the_group(tokenizer):
    async with serve([PLUGIN]) as url:
        options = {"model_name_for_tokenizer": tokenizer.name_or_path, "renderer_name": "qwen3", "retries": 0}
        train, _ = await GymHostDatasetBuilder(url=url, **options)()
    assert await do_group_rollout_and_filter_constant_reward(None, train.get_batch(0)[0], 10, 1.0, False) is None


async def test_operator_error_stops_training(play):
    with pytest.raises(gh.ConfigurationError, match="judge's model"):
        await play("misconfigured", [], group_size=2)


async def test_cancellation_closes_the_episodes(build, url):
    train, _ = await build(group_size=2)
    barrier = asyncio.Barrier(3)

    async def block_forever(*arguments, **options):
        await barrier.wait()
        await asyncio.Event().wait()

    task = asyncio.create_task(next(loop for loop in train.get_batch(0) if loop.task_id == "tools").run(block_forever))
    await barrier.wait()
    assert await count_open_episodes(url) == 2
    task.cancel()
    await asyncio.wait([task])
    assert await count_open_episodes(url) == 0


async def test_each_epoch_has_every_training_task_once(build):
    def list_task_ids(batches, indexes):
        return [loop.task_id for index in indexes for loop in batches.get_batch(index)]

    options = {"batch_size": 4, "epochs": 2, "test_size": 2}
    train, test = await build(**options)
    first, second = list_task_ids(train, range(3)), list_task_ids(train, range(3, 6))
    assert (len(train), len(test), len(first)) == (6, 1, 9)
    assert first != second and sorted(first) == sorted(second)
    assert len({*first, *list_task_ids(test, [0])}) == 11
    assert list_task_ids((await build(**options))[0], range(3)) == first


@pytest.mark.parametrize("options", [{"group_size": 0}, {"test_size": 11}, {"retries": -1}])
async def test_invalid_option_is_named(build, options):
    with pytest.raises(gh.ConfigurationError, match=next(iter(options))):
        await build(**options)
