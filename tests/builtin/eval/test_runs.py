"""Several files read as one run."""

import gzip
import os
import threading
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gym_host.errors import ConfigurationError
from gym_host_eval.rollouts.runs import read_run
from gym_host_eval.rollouts.task_content import TaskContent
from gym_host_eval.statistics.summary import Summary
from helpers.rollout_lines import make_rollout, write_rollouts


@pytest.fixture(autouse=True)
def working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def read(*files, **options):
    return list(read_run([write_rollouts(name, *lines) for name, lines in zip("abc", files, strict=False)], **options))


def get_error_message(*files, **options):
    with pytest.raises(ConfigurationError) as raised:
        read(*files, **options)
    return str(raised.value)


@pytest.mark.parametrize("allow_changes", [False, True])
def test_duplicate_rollout_is_rejected_with_both_locations(allow_changes):
    error_message = get_error_message(
        [make_rollout("x", 1), make_rollout("y", 1, 3)], [make_rollout("y", 0, 3)], allow_changes=allow_changes
    )
    assert "rollout 3 of the task 'y' of 'quiz' would count twice: it is in a, line 2 and in b, line 1" in error_message
    assert "a, line 1 and in a, line 2; remove one" in get_error_message(
        [make_rollout("x", 1)] * 2, allow_changes=allow_changes
    )


def test_one_file_under_two_names_is_refused_even_if_it_has_only_failures():
    Path("link").symlink_to(write_rollouts("a", make_rollout("x", None)))
    for files, error_message in ((["a", "./a"], "a is named twice"), (["a", "link"], "a and link are the same file")):
        with pytest.raises(ConfigurationError, match=error_message):
            list(read_run(files))


def test_mixed_setups_are_refused_unless_allowed():
    files = [make_rollout("x", 1)], [make_rollout("y", 1, setup={"model": "large", "sampling": {"temperature": 0}})]
    error_message = get_error_message(*files)
    assert (
        "a, line 1 and b, line 1 have different setups of 'quiz'" in error_message
        and "--allow-changes" in error_message
    )
    assert 'model is "small" and "large"' in error_message and "sampling.temperature is null and 0" in error_message
    assert len(read(*files, allow_changes=True)) == 2


def test_setups_are_per_environment_and_a_newer_key_masks_no_difference():
    assert len(read([make_rollout("x", 1)], [make_rollout("x", 1, environment="other", setup={"model": "large"})])) == 2
    files = [make_rollout("x", 1)], [make_rollout("y", 1, setup={"new": 1})], [make_rollout("z", 1, setup={"new": 2})]
    assert len(read(*files[:2])) == 2 and "b, line 1 and c, line 1" in get_error_message(*files)


def test_failures_of_an_earlier_setup_are_accepted_only_beside_finished_rollouts():
    stale = make_rollout("x", None, setup={"model": "typo"})
    assert len(read([stale, make_rollout("y", 1)], [make_rollout("z", 1)])) == 3
    assert "different setups" in get_error_message([stale], [make_rollout("y", 1)])


def test_two_tasks_under_one_id_are_refused():
    files = [make_rollout("x", 1)], [make_rollout("x", 1, 1, task={"prompt": "Stop.", "hint": "No."})]
    assert "different tasks under the id 'x': they differ in hint, prompt" in get_error_message(*files)
    assert len(read(*files, allow_changes=True)) == 2


def test_task_equality_matches_that_of_resume():
    before, after = {"answers": ["a", "b"]}, {"answers": ["b", "a"], "new_default": 3}
    assert len(read([make_rollout("x", 1, task=before), make_rollout("x", 1, 1, task=after)])) == 2


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        (1, 1.0, True),
        ({"a": 1, "b": 2, "c": None}, {"b": 2, "a": 1}, True),
        (-1, -2, False),
        (1, "1", False),
        (1, True, False),
        ([1, 2], [2, 1], False),
        ([], {}, False),
        ({"a": 1, "b": 2}, {"a": 2, "b": 1}, False),
    ],
)
def test_task_content_reports_the_changed_fields(one, other, same):
    assert TaskContent({"f": one}).find_changed_fields(TaskContent({"f": other})) == ([] if same else ["f"])


@pytest.mark.parametrize("order", [1, -1])
def test_a_failure_that_another_file_replaces_counts_once_and_still_lowers_the_floor(order):
    files = [[make_rollout("x", None), make_rollout("y", 1)], [make_rollout("x", 1)]][::order]
    report = Summary(read(*files)).report()
    assert [report[key] for key in ("episodes", "failures", "played_again")] == [2, 0, 1]
    assert (report["mean_reward"], report["mean_reward_floor"]) == (1, 0.5)


def test_failure_that_the_agent_did_not_cause_is_not_a_lost_attempt():
    wrong_key = {"failure_reason": "401", "terminal": True, "cause": "operator"}
    for failed in (make_rollout("x", None, failure=wrong_key), make_rollout("x", None, setup={"model": "typo"})):
        assert Summary(read([failed], [make_rollout("x", 1)])).report()["mean_reward_floor"] == 1


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(
        st.tuples(st.sampled_from("pq"), st.sampled_from("xyz"), st.integers(0, 2)),
        st.tuples(st.none() | st.floats(-2, 2), st.integers(0, 2)),
        min_size=1,
    ),
    st.randoms(),
)
def test_any_split_into_files_with_replaced_failures_gives_the_same_summary(rollouts, random):
    combined, files = [], [[], [], []]
    for (environment, task, index), (reward, failures) in rollouts.items():
        run = {"lost_attempts": 0, "agent_began": False}
        combined.append(make_rollout(task, reward, index, environment=environment, run=run))
        for each in [combined[-1], *[make_rollout(task, None, index, environment=environment, run=run)] * failures]:
            file = random.choice(files)
            file.insert(random.randint(0, len(file)), each)
    assert Summary(read(*files)).report() == Summary(combined).report()


def test_truncated_line_is_skipped_with_a_warning_and_an_empty_run_is_an_error(caplog):
    Path("a").write_bytes(
        Path(write_rollouts("a", make_rollout("x", None), make_rollout("y", None))).read_bytes()[:-20]
    )
    assert [rollout["task_id"] for rollout in read_run(["a", write_rollouts("b")])] == ["x"]
    assert caplog.text.count("a, line 2 is truncated") == 1
    assert "b holds no rollouts" in caplog.text and "a holds no" not in caplog.text
    assert get_error_message([], []) == "there are no rollouts in a or b."


def test_gzipped_files_are_read_and_a_truncated_one_is_named():
    plain = read([make_rollout("x", 1)], [make_rollout("x", None), make_rollout("y", None)])
    packed = gzip.compress(Path("b").read_bytes())
    Path("b.gz").write_bytes(packed)
    assert list(read_run(["a", "b.gz"])) == plain
    Path("cut").write_bytes(packed[:-20])
    with pytest.raises(ConfigurationError, match="cut is a gzip file that is cut short"):
        list(read_run(["a", "cut"]))


def test_pipe_is_accepted_only_as_the_single_file():
    os.mkfifo("pipe")
    with pytest.raises(ConfigurationError, match="pipe is a pipe"):
        list(read_run([write_rollouts("a"), "pipe"]))
    threading.Thread(
        target=write_rollouts, args=("pipe", make_rollout("x", None), make_rollout("y", 1)), daemon=True
    ).start()
    assert [rollout["task_id"] for rollout in read_run(["pipe"])] == ["y", "x"]


def test_read_run_retains_no_transcript_or_task_in_memory():
    text = "x" * 100_000
    big = {"task": {"prompt": text}, "response": {"output": [{"text": text}]}}
    files = [
        write_rollouts(name, *(make_rollout(f"{name}{n}", n % 2 or None, **big) for n in range(50))) for name in "ab"
    ]
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_run(files)) == 100
        assert tracemalloc.get_traced_memory()[1] < 4_000_000  # the files hold 20 MB
    finally:
        tracemalloc.stop()
