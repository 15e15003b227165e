import json
from collections import Counter
from itertools import combinations
from statistics import fmean
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host import Host
from gym_host.testing import ScriptedModel
from gym_host_eval.statistics.estimates import compute_confidence_interval, compute_pass_rates
from gym_host_eval.statistics.options import SummaryOptions
from gym_host_eval.statistics.summary import Summary, compute_environment_metrics


def report(*rewards_by_task):
    rows = [{"task_id": task, "reward": reward} for task, rewards in enumerate(rewards_by_task) for reward in rewards]
    return Summary(rows).report()


@given(st.lists(st.booleans(), min_size=1, max_size=8))
def test_pass_rates_equal_the_mean_over_all_subsets(passed):
    rates = compute_pass_rates(Counter({(len(passed), sum(passed)): 1}))
    assert list(rates) == list(range(1, len(passed) + 1))
    for k, rate in rates.items():
        subsets = list(combinations(passed, k))
        assert rate == pytest.approx((fmean(map(any, subsets)), fmean(map(all, subsets))))


def test_each_task_weighs_the_same_and_k_stops_at_the_fewest_rollouts():
    statistics = report([1, 1, 1], [0])
    assert (statistics["mean_reward"], statistics["pass_at_k"]) == (0.5, {"1": 0.5})


@given(st.lists(st.lists(st.sampled_from([0, 1]), min_size=1, max_size=12), min_size=1, max_size=6))
def test_pass_rates_are_monotonic_in_k(rewards):
    statistics = report(*rewards)
    pass_at_k, pass_all_k = list(statistics["pass_at_k"].values()), list(statistics["pass_all_k"].values())
    assert pass_at_k == sorted(pass_at_k) and pass_all_k == sorted(pass_all_k, reverse=True)
    assert pass_at_k[0] == pytest.approx(statistics["mean_reward"])


ROLLOUT_FIELDS = st.one_of(
    st.fixed_dictionaries(
        {
            "reward": st.integers(-8, 8).map(lambda quarters: quarters / 4),
            "mask_sample": st.booleans(),
            "run": st.fixed_dictionaries({"lost_attempts": st.integers(0, 1)}),
        }
    ),
    st.just({"failure": {"failure_reason": "the grader raised", "terminal": True}}),
)


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 3), ROLLOUT_FIELDS), min_size=1, max_size=12))
def test_floor_never_exceeds_the_mean(lines):
    rollouts = [
        {"environment": environment, "task_id": str(task), "task": {"level": task % 2}, **fields}
        for environment, task, fields in lines
    ]
    overall = Summary(rollouts, options=SummaryOptions(group_by="level")).report()
    for statistics in (overall, *overall["environments"].values(), *overall["groups"].values()):
        assert statistics["mean_reward"] is None or statistics["mean_reward_floor"] <= statistics["mean_reward"]


@pytest.mark.parametrize(
    ("fields", "floor"),
    [
        ({"failure_kind": "worker_crashed", "cause": "neighbour"}, 1),
        ({"failure_kind": "starved"}, 1),
        ({"failure_kind": "model_auth", "cause": "operator"}, 1),
        ({"failure_kind": "model_auth", "cause": "unknown"}, 0.5),
        ({"failure_kind": "model_auth"}, 0.5),
    ],
)
def test_floor_omits_only_failures_that_the_agent_cannot_have_caused(fields, floor):
    failed = {"task_id": "b", "failure": {"failure_reason": "", "terminal": False, **fields}}
    assert Summary([{"task_id": "a", "reward": 1}, failed]).report()["mean_reward_floor"] == floor


@pytest.mark.parametrize(
    ("means", "expected"),
    [
        ([1] * 8 + [0] * 2, (0.490162, 0.943318)),
        ([1] * 4, (0.510109, 1)),
        ([2, 4, 6], (-0.968275, 8.968275)),
        ([1, 2, 3, 4, 5, 6, 7], (2.002105, 5.997895)),
        ([1] * 9 + [0.875], (0.7124, 0.9920)),
        ([0.5, 0.5], (0.171190, 0.828810)),
    ],
)
def test_confidence_interval_has_the_expected_bounds(means, expected):
    assert compute_confidence_interval(means) == pytest.approx(expected, abs=2e-4)


def test_repeats_do_not_narrow_the_interval_and_one_task_has_none():
    assert report([1] * 50, [0] * 50)["reward_interval"] == report([1], [0])["reward_interval"]
    assert report([1, 0])["reward_interval"] is None


def test_calls_errors_and_tokens_of_masked_rollouts_count_and_their_rewards_do_not():
    calls = [{"name": "a", "is_error": True}, {"name": "a", "is_error": False}]
    masked = {"reward": 1, "mask_sample": True, "tool_calls": calls, "response": {"usage": {"input_tokens": 3}}}
    statistics = Summary([masked, {"reward": float("nan")}, {}]).report()
    assert (statistics["mean_reward"], statistics["masked"], statistics["failures"]) == (None, 1, 2)
    assert statistics["tools"] == {"a": {"calls": 2, "errors": 1, "raised": 0, "rejected": 0}}
    assert statistics["tokens"]["input_tokens"] == 3


FIELDS = st.sampled_from(["reward", "task_id", "failure", "tool_calls", "response", "usage", "input_tokens", "name"])
VALUES = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELDS, inner, max_size=3),
    max_leaves=4,
)


@given(st.lists(st.dictionaries(FIELDS, VALUES, max_size=4), max_size=4))
def test_summary_of_arbitrary_rows_is_json_with_consistent_counts(rows):
    statistics = json.loads(json.dumps(Summary(rows).report(), allow_nan=False))
    assert statistics["graded"] + statistics["masked"] + statistics["failures"] == statistics["episodes"] == len(rows)


def test_huge_rewards_do_not_overflow():
    statistics = report([1e308, 1e308], [1e308], [-1e308])
    assert (statistics["mean_reward"], statistics["reward_interval"]) == (pytest.approx(1e308 / 3), None)


@pytest.mark.parametrize(
    "metrics", [lambda rollouts: 1 / 0, lambda rollouts: {"x": float("nan")}, lambda rollouts: None]
)
def test_metrics_exception_is_logged_and_the_metrics_are_omitted(caplog, metrics):
    assert compute_environment_metrics(SimpleNamespace(name="quiz", metrics=metrics), []) == {}
    assert "metrics() of quiz failed" in caplog.text


@given(st.lists(st.floats(0, 1), min_size=2, max_size=9))
def test_an_interval_between_0_and_1_holds_its_mean_and_has_width(means):
    low, high = compute_confidence_interval(means)
    assert low - 1e-9 <= fmean(means) <= high + 1e-9 and high - low > 0.2


async def test_calls_of_tools_that_do_not_exist_are_counted():
    async with Host(["example_counter"]) as host:
        episode = await host.open_episode()
        await episode.turn([ScriptedModel.call("add"), ScriptedModel.call("plus")])
        result = (await episode.turn("Done.")).result
    assert Summary([result.model_dump()]).report()["tools"] == {
        "(no such tool)": {"calls": 2, "errors": 2, "raised": 0, "rejected": 0}
    }
