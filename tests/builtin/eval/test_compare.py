"""`gym-host compare`."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from gym_host_eval.statistics.comparison import Comparison, ScoredRun
from gym_host_eval.statistics.estimates import compute_student_interval
from helpers.rollout_lines import make_rollout, write_rollouts


def run(*rewards_by_task):
    tasks = enumerate(rewards_by_task)
    return ScoredRun(
        make_rollout(str(task), reward, at) for task, rewards in tasks for at, reward in enumerate(rewards)
    )


def compare_runs(command, a, b):
    arguments = ("compare", write_rollouts("a", *a), write_rollouts("b", *b))
    as_json, text = command(*arguments, "--json"), command(*arguments)
    assert (as_json.status, text.status) == (0, 0), as_json.err
    return json.loads(as_json.out), text.out


def get_task_ids(tasks):
    return [task["task_id"] for task in tasks]


def test_student_interval_matches_scipy_for_every_count():
    draw = random.Random(0)
    for count in [*range(2, 130), 1000, 30_000]:
        values = [draw.uniform(-50, 50) for _ in range(count)]
        expected = stats.ttest_1samp(values, 0).confidence_interval()
        assert compute_student_interval(values) == pytest.approx(tuple(expected), abs=1e-8, rel=1e-9), count


@pytest.mark.parametrize("count", [2, 3, 7, 200])
def test_report_interval_matches_scipy_paired_interval_of_task_means(count):
    draw = random.Random(count)
    a, b = ([[draw.random() for _ in range(draw.randint(1, 4))] for _ in range(count)] for _ in "ab")
    means_a, means_b = ([sum(task) / len(task) for task in side] for side in (a, b))
    report = Comparison(run(*a), run(*b)).report()
    assert report["interval"] == pytest.approx(list(stats.ttest_rel(means_b, means_a).confidence_interval()), abs=1e-9)
    assert report["difference"] == pytest.approx((sum(means_b) - sum(means_a)) / count)


def test_compare_reports_the_difference_of_two_evaluations(command, quiz):
    common = ("--agent", "reference", "--repeats", 2)
    command("eval", *quiz("lost", {"task_id": "tied", "target": 0}, "gone"), *common, "-o", "a")
    command("eval", *quiz({"task_id": "tied", "target": 0}, "lost", "new"), *common, "--set", "step=2", "-o", "b")
    report = json.loads(command("compare", "a", "b", "--json").out)
    assert [report[key] for key in ("paired", "difference", "won", "lost", "tied")] == [2, -0.5, 0, 1, 1]
    assert report["a"] == json.loads(command("summary", "a", "--json").out)
    assert report["setup_differences"] == {"quiz": {"quiz.step": {"a": 1, "b": 2}}}
    assert (get_task_ids(report["only_in_a"]), get_task_ids(report["only_in_b"]), report["changed_tasks"]) == (
        ["gone"],
        ["new"],
        [],
    )
    assert command("compare", "a", "b").out.splitlines() == [
        "A             a",
        "              mean 1.000 over 3 tasks (95% interval 0.439 to 1.000); floor 1.000; "
        "6 (6 graded, 0 masked, 0 failed)",
        "B             b",
        "              mean 0.333 over 3 tasks (95% interval 0.061 to 0.792); floor 0.333; "
        "6 (6 graded, 0 masked, 0 failed)",
        "Mean, B - A   -0.500 over 2 tasks (95% interval -6.853 to +5.853); A 1.000, B 0.500",
        "Floor, B - A  -0.500 over 2 tasks (95% interval -6.853 to +5.853); A 1.000, B 0.500",
        "Tasks         B won 0, lost 1, tied 1",
        "Most changed  lost  -1.000  A 1.000, B 0.000",
        "Setups        quiz.step  A 1, B 2",
        "Not paired    only in A  1 task: gone",
        "              only in B  1 task: new",
    ]


def test_failures_do_not_inflate_a_run(command):
    a = [
        make_rollout("easy", 0.5),
        make_rollout("hard", 0.5),
        make_rollout("harder", 0.5),
        make_rollout("broken", None),
    ]
    b = [
        make_rollout("easy", 1),
        make_rollout("hard", None),
        make_rollout("harder", 1, mask_sample=True),
        make_rollout("broken", None),
    ]
    report, text = compare_runs(command, a, b)
    assert (report["paired"], report["difference"], report["interval"]) == (1, 0.5, None)
    assert (report["floor"]["paired"], report["floor"]["difference"]) == (4, -0.125)
    assert (get_task_ids(report["graded_only_in_a"]), report["graded_only_in_b"]) == (["hard", "harder"], [])
    assert "graded only in A  2 tasks: hard, harder" in text and "Floor, B - A  -0.125 over 4 tasks" in text


def test_a_run_that_only_failed_has_a_floor_and_no_difference(command):
    report, text = compare_runs(command, [make_rollout("x", 1)], [make_rollout("x", None)])
    assert (report["difference"], report["floor"]["difference"]) == (None, -1)
    assert "Mean, B - A   none" in text


def test_rollout_order_does_not_break_a_tie():
    rewards = [0.1, 0.7, 0.2, 1e-3, 0.3]
    a, b = run(rewards, [0.1 + 0.2], [0]), run(rewards[::-1], [0.3], [1e-6])
    comparison = Comparison(a, b)
    assert [pair.difference for pair in comparison.pairs] == [0, 0, 1e-6]
    assert [comparison.report()[key] for key in ("won", "lost", "tied")] == [1, 0, 2]


def test_largest_changes_are_sorted_by_magnitude():
    report = Comparison(run(*[[0]] * 30), run(*([task * (-1) ** task] for task in range(30)))).report()
    assert [task["difference"] for task in report["largest_changes"]] == [n * (-1) ** n for n in range(29, 19, -1)]


def test_environments_are_paired_separately(command):
    a = [make_rollout("x", 0), make_rollout("x", 1, environment="other"), make_rollout("x", 1, environment="third")]
    b = [make_rollout("x", 1), make_rollout("x", 0.5, environment="other", setup={"sampling": {"top_p": 0.9}})]
    report, text = compare_runs(command, a, b)
    assert {name: part["difference"] for name, part in report["environments"].items()} == {"other": -0.5, "quiz": 1}
    assert report["setup_differences"] == {"other": {"sampling.top_p": {"a": None, "b": 0.9}}}
    assert "other/sampling.top_p  A null, B 0.9" in text and "only in A  1 task: third/x" in text


def test_a_task_that_was_edited_is_paired_and_named(command):
    report, text = compare_runs(
        command, [make_rollout("x", 0)], [make_rollout("x", 1, task={"prompt": "Go. Think first."})]
    )
    assert report["changed_tasks"] == [{"environment": "quiz", "task_id": "x", "fields": ["prompt"]}]
    assert report["won"] == 1 and "1 task with another prompt in B: x" in text


def test_runs_without_a_shared_task_raise_an_error_that_describes_both(command):
    done = command(
        "compare",
        write_rollouts("a", make_rollout("x", 1)),
        write_rollouts("b", make_rollout("x", 1, environment="other")),
    )
    assert done.status == 2 and "share no task" in done.err
    assert "a has 1 of 'quiz', such as 'x'; b has 1 of 'other', such as 'x'" in done.err


def test_mixed_file_requires_allow_changes_and_reports_each_differing_setup(command):
    files = (
        write_rollouts("a", make_rollout("x", 1)),
        write_rollouts("b", make_rollout("x", 1), make_rollout("y", 1, setup={"model": "large"})),
    )
    assert command("compare", *files).status == 2
    assert 'model  A "small", B "large"' in command("compare", *files, "--allow-changes").out


RUNS = st.lists(
    st.lists(st.none() | st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=3),
    min_size=1,
    max_size=4,
)


@given(RUNS, RUNS)
def test_comparison_is_valid_json_and_antisymmetric(a, b):
    forward, reverse = Comparison(run(*a), run(*b)).report(), Comparison(run(*b), run(*a)).report()
    json.dumps(forward, allow_nan=False)
    assert forward["won"] + forward["lost"] + forward["tied"] == forward["paired"]
    assert (forward["won"], forward["only_in_a"], forward["graded_only_in_a"]) == (
        reverse["lost"],
        reverse["only_in_b"],
        reverse["graded_only_in_b"],
    )
    assert forward["difference"] == (reverse["difference"] and -reverse["difference"])
    assert forward["interval"] == (reverse["interval"] and [-bound for bound in reverse["interval"][::-1]])
