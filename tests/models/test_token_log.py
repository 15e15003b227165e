"""`TokenLog` reproduces every call for any prompts, and grows only with the ids that are new."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host import training_sequences
from gym_host.models.token_log import TokenLog
from gym_host_eval.rollouts.sequences import count_sequences

IDS = st.lists(st.integers(0, 2) | st.sampled_from([0xD800, 0xDC00, 262_143]), min_size=1, max_size=30)


def build_rollout(calls):
    return json.loads(json.dumps({"reward": 1, "response": {"token_ids": calls}}))


def get_sampled_tokens(sequences):
    """Map each sampled token's log-probability, which is unique here, to all the ids up to that token."""
    return {
        logprob: sequence["prompt_ids"] + sequence["completion_ids"][: index + 1]
        for sequence in sequences
        for index, (logprob, mask) in enumerate(zip(sequence["logprobs"], sequence["env_mask"], strict=True))
        if mask
    }


def record_calls(calls):
    """Record the (prompt, output) pairs `calls`, check that they round-trip, and return the records."""
    log, expected = TokenLog(), {}
    for prompt, output in calls:
        logprobs = [-1.0 - len(expected) - index for index in range(len(output))]
        expected.update({logprob: prompt + output[: index + 1] for index, logprob in enumerate(logprobs)})
        log.add(prompt, output, logprobs)
    sequences = training_sequences(build_rollout(log.calls))
    assert get_sampled_tokens(sequences) == expected
    assert sum(sum(sequence["env_mask"]) for sequence in sequences) == len(expected)
    assert count_sequences(log.calls)["breaks"] == len(sequences) - 1
    return log.calls


@given(st.data())
def test_every_sampled_token_is_restored_once_with_its_exact_prefix(data):
    calls = []
    for _ in range(data.draw(st.integers(1, 8))):
        earlier = [*data.draw(st.sampled_from([prompt + output for prompt, output in calls] or [[]]))]
        for _ in range(data.draw(st.integers(0, 2))):
            earlier[data.draw(st.slices(len(earlier)).map(lambda bounds: slice(bounds.start, bounds.stop)))] = (
                data.draw(IDS)
            )
        calls.append((earlier + data.draw(IDS), data.draw(IDS)))
    record_calls(calls)


def generate_calls(
    calls, agents=1, rewrite=lambda system, turns, call_index: system + [i for turn in turns for i in turn]
):
    """Yield the calls of agents that share a system prompt. A turn is 40 input ids, 2 of thinking and 2 of answer."""
    generator = random.Random(0)
    system, histories = list(range(100)), [[] for _ in range(agents)]
    for call_index in range(calls):
        turns, new = histories[call_index % agents], [*range(20), *generator.choices(range(1000, 2000), k=20)]
        output = generator.choices(range(2000, 3000), k=4)
        yield rewrite(system, turns, call_index) + new, output
        turns.append(new + output)


REWRITES = {
    "thinking dropped": lambda system, turns, _: system + [i for turn in turns for i in turn[:40] + turn[42:]],
    "a clock in the system prompt": lambda system, turns, now: [7, now] + system + [i for turn in turns for i in turn],
    "tools before the last message": lambda system, turns, _: [i for turn in turns for i in turn] + system,
    "old input left out": lambda system, turns, _: (
        system + [i for turn in turns[:-3] for i in turn[40:]] + [i for turn in turns[-3:] for i in turn]
    ),
    "a window": lambda system, turns, _: system + [i for turn in turns[-20:] for i in turn],
}


@pytest.mark.parametrize("agents", [1, 3])
@pytest.mark.parametrize("rewrite", REWRITES)
def test_a_prompt_that_is_rewritten_costs_little_more_than_its_new_ids(rewrite, agents):
    calls = record_calls(generate_calls(90, agents, REWRITES[rewrite]))
    assert max(len(call["prompt"]) for call in calls[2 * agents :]) < 80


def test_calls_of_interleaved_agents_merge_into_a_sequence_for_each():
    calls = record_calls(generate_calls(90, agents=3))
    assert [call.get("extends") for call in calls] == [None] * 3 + list(range(87))


def test_conversation_is_extended_after_many_auxiliary_calls():
    first, second = generate_calls(2)
    calls = record_calls([first, *(([5000 + call_index] * 20, [1]) for call_index in range(200)), second])
    assert calls[-1]["extends"] == 0


def test_a_second_answer_to_one_prompt_starts_a_sequence():
    calls = record_calls([([1] * 20, [2]), ([1] * 20 + [2, 3], [4]), ([1] * 20 + [2, 3], [5])])
    assert count_sequences(calls) == {"calls": 3, "sequences": 2, "breaks": 1}


@pytest.mark.parametrize(
    "corruption",
    [
        *({"extends": 0}, {"extends": 2}, {"extends": -1}, {"copies": 7}, {"copies": None}, {"prompt_tokens": 3}),
        *({"prompt": [[0, 999]]}, {"prompt": [[1]]}, {"prompt": ["1"]}, {"output": [True]}, {"output": [-1]}),
        *({"logprobs": []}, {"logprobs": [None]}, {"output": [], "logprobs": []}),
    ],
)
def test_corrupt_record_raises_value_error(corruption):
    calls = record_calls([([1] * 20, [2]), ([1] * 20 + [2, 3], [4]), ([1] * 20 + [2, 3], [5])])
    calls[2].update(corruption)
    with pytest.raises(ValueError, match="token ids are damaged"):
        training_sequences(build_rollout(calls))
