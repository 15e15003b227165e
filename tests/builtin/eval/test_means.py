import json
import math
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gym_host import Grade
from gym_host_eval.cli.summary_text import format_summary
from gym_host_eval.rollouts.reader import read_rollouts
from gym_host_eval.statistics.means import MAX_NAMES
from gym_host_eval.statistics.summary import Summary

seeded = settings(derandomize=True, max_examples=50, deadline=None)


def compute_means(*rows):
    return Summary({"task_id": "a", "reward": 1, **row} for row in rows).report()["means"]


def test_from_scores_returns_the_weighted_mean_and_keeps_other_fields():
    grade = Grade.from_scores({"right": True, "polite": 0.5}, weights={"right": 3}, note="ok", mask_sample=True)
    scores = {"right": 1, "polite": 0.5}
    assert grade.model_dump() == {"reward": 0.875, "mask_sample": True, "scores": scores, "note": "ok"}
    assert Grade.from_scores(scores).reward == 0.75
    assert Grade.from_scores(scores, weights={"polite": 0}).reward == 1


def test_from_scores_builds_a_subclass():
    class Noted(Grade):
        note: str

    assert Noted.from_scores({"a": 1}, note="ok").note == "ok"


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        ({}, {}, "at least one score"),
        ([1, 0], {}, "a dict from names"),
        ({"right": 1}, {"weights": {"rihgt": 1}}, "'rihgt' names no score; did you mean 'right'"),
        ({"a": 1}, {"weights": {"a": -1}}, "'a' is negative"),
        ({"a": 1}, {"weights": {"a": 0}}, "every weight is 0"),
        ({"a": 1}, {"weights": {"a": math.inf}}, "weight 'a' must be a finite number"),
        ({"a": 1}, {"reward": 1}, "do not pass one"),
        *(({"a": value}, {}, "score 'a' must be a finite number") for value in (math.nan, None, "1", {}, 10**400)),
    ],
)
def test_from_scores_error_names_the_invalid_argument(scores, options, message):
    with pytest.raises(ValueError, match=message):
        Grade.from_scores(scores, **options)


@seeded
@given(st.lists(st.tuples(st.floats(-1e308, 1e308), st.floats(1e-300, 1e308)), min_size=1, max_size=5))
def test_the_reward_lies_between_the_scores(pairs):
    scores, weights = ({str(index): pair[side] for index, pair in enumerate(pairs)} for side in (0, 1))
    assert min(scores.values()) <= Grade.from_scores(scores, weights).reward <= max(scores.values())


@seeded
@given(st.lists(st.tuples(st.integers(0, 3), st.floats(-1e308, 1e308), st.booleans()), max_size=8))
def test_a_copy_of_the_reward_has_the_mean_reward(rows):
    report = Summary(
        {"task_id": task, "reward": value, "mask_sample": masked, "field": value, "scores": {"score": value}}
        for task, value, masked in rows
    ).report()
    assert report["means"].get("field") == report["means"].get("score") == report["mean_reward"]


def test_only_the_numbers_of_graded_rollouts_count():
    skipped = {"text": "1", "list": [1], "nan": math.nan, "none": None, "rollout_index": 3, "_ng_task_index": 1}
    rows = [{"ok": True, "scores": {"axis": {"score": 4}, "a": 2}, **skipped}, {"ok": False, "scores": [1]}]
    assert compute_means(*rows, {"ok": 9, "failure": {"terminal": True}}, {"task_id": "b", "z": 1}) == {
        "a": 2,
        "ok": 0.5,
        "z": 1,
    }


def test_score_and_field_with_the_same_name_are_averaged_separately():
    assert compute_means({"scores": {"a": 1}}, {"a": 5}) == {"a": 5, "scores.a": 1}


def test_number_of_averaged_names_is_bounded():
    found = compute_means(*({"scores": {"right": index % 2, f"case {index}": 1}} for index in range(200)))
    assert (len(found), found["right"]) == (MAX_NAMES, 0.5)


def test_means_are_per_environment_and_role_tokens_are_summed():
    usage = {"role_usage": {"judge": {"input_tokens": 1000, "output_tokens": 2, "total_tokens": 1002}, "odd": 7}}
    rows = [{"environment": name, "reward": 1, "words": words, "response": usage} for name, words in ("a1", "b2")]
    rows = [{**row, "words": int(row["words"])} for row in rows] + [{"environment": "a", "response": usage}]
    summary = Summary(rows)
    report = summary.report()
    assert (report["means"], report["environments"]["b"]["means"]) == ({"a/words": 1, "b/words": 2}, {"words": 2})
    assert [*report["role_tokens"]["judge"].values()] == [3000, 6, 3006, 0, 0]
    assert report["tokens"]["total_tokens"] == 0
    text = format_summary(json.loads(json.dumps(report)), summary.failure_examples)
    assert "Means         a/words  1\n" in text and "Role tokens   judge  3,000 in, 6 out" in text


def test_an_earlier_file_has_none_of_the_hosts_fields_as_means():
    report = Summary(read_rollouts(Path(__file__).parent / "fixtures" / "version_1.jsonl")).report()
    assert (report["means"], report["role_tokens"]) == ({}, {})


@pytest.mark.parametrize("count", [20, 1200])
def test_the_text_lists_only_the_most_called_tools(count):
    calls = [{"name": f"t{index:04}", "is_error": index == 30} for index in (*range(count), count - 1)]
    report = Summary([{"task_id": "a", "reward": 1, "tool_calls": calls}]).report()
    lines = format_summary(report, {}).partition("Tools")[2].splitlines()
    assert len(report["tools"]) == count
    assert lines[19].split(maxsplit=1) == [f"t{count - 1:04}", "2 calls, 0 errors"]
    more = ["and 1,180 more, with 1,180 calls, 1 error; --json lists them all"]
    assert [line.strip() for line in lines[20:]] == (more if count > 20 else [])
