"""`gym-host eval -o FILE`, run again."""

import json
import signal
import subprocess
import time
from pathlib import Path

import pytest

from gym_host.testing import ScriptedModel
from helpers.commands import GYM_HOST_COMMAND

RUN = ("eval", "--agent", "reference", "-o", "out.jsonl", "--json")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def get_keys(rows):
    return sorted((row["task_id"], row["rollout_index"]) for row in rows)


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_run_locks_the_file_and_resumes_after_a_signal(command, quiz, rows, out, tmp_path, stop, status):
    hold = tmp_path / "hold"
    hold.touch()
    arguments = (*RUN, *quiz("a", {"task_id": "slow", "held_by": str(hold)}, "b"), "--repeats", 2)
    process = subprocess.Popen([*GYM_HOST_COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, text=True)
    try:
        while not (out.exists() and out.read_bytes().count(b"\n") == 4):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        before = out.read_bytes()
        second = command(*arguments)
        assert second.status == 2 and "another gym-host is writing out.jsonl" in second.err
        process.send_signal(stop)
        stderr = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert (process.returncode, out.read_bytes()) == (status, before)
    assert "Traceback" not in stderr and ("the same command" in stderr) == (stop == signal.SIGINT)
    hold.unlink()
    assert command(*arguments).json["graded"] == 6
    assert out.read_bytes().startswith(before)
    assert get_keys(rows()) == [(task, index) for task in ("a", "b", "slow") for index in (0, 1)]


DAMAGE = {
    "truncated": (lambda lines, half: [*lines[:-1], half], 0),
    "no last newline": (lambda lines, half: [*lines[:-2], lines[-2].rstrip()], 0),
    "zeros": (lambda lines, half: [*lines[:-1], half, b"\0" * 99], 0),
    "repeated, then truncated": (lambda lines, half: [*lines[:-1], lines[0], half], 1),
    "truncated, then repeated": (lambda lines, half: [*lines[:-1], half, b"\n", lines[0]], 2),
    "repeated onto the truncated line": (lambda lines, half: [*lines[:-1], half, lines[0]], 1),
}


@pytest.mark.parametrize(("damage", "skipped_count"), DAMAGE.values(), ids=DAMAGE)
def test_resume_removes_truncated_and_duplicate_lines(command, quiz, rows, out, tmp_path, damage, skipped_count):
    arguments = (*RUN, *quiz({"task_id": "a", "passes": 1}, "b"), "--repeats", 3)
    fresh = command(*arguments).json
    lines = out.read_bytes().splitlines(keepends=True)
    out.write_bytes(b"".join(damage(lines, lines[-1][: len(lines[-1]) // 2])))
    out.chmod(0o640)
    assert command(*arguments).json == fresh
    assert get_keys(rows()) == [(task, index) for task in "ab" for index in range(3)]
    assert out.read_bytes().startswith(b"".join(lines[:-1])) and out.stat().st_mode & 0o777 == 0o640
    beside = [path for path in tmp_path.iterdir() if "out.jsonl." in path.name]
    assert sum(path.read_bytes().count(b"\n") for path in beside) == skipped_count


def test_results_stay_with_their_tasks_when_tasks_are_removed_added_and_reordered(command, quiz, rows, out):
    a, b, c, d, e = ({"task_id": name, "target": target} for target, name in enumerate("abcde"))
    command(*RUN, *quiz(a, b, c, d), "--limit", 2)
    before = out.read_bytes()
    done = command(*RUN, *quiz(e, d, c, b))
    assert out.read_bytes().startswith(before)
    assert sorted((row["task_id"], row["parts"]["total"]) for row in rows()) == list(
        zip("abcde", range(5), strict=True)
    )
    assert done.json["episodes"] == 5 and "also keep 1 rollout that" in done.err


def test_tasks_without_ids_are_matched_by_content(command, quiz, rows):
    command(*RUN, *quiz({"target": 1}, {"target": 2}))
    command(*RUN, *quiz({"target": 3}, {"target": 2}))
    assert sorted(row["parts"]["total"] for row in rows()) == [1, 2, 3]


def test_fewer_repeats_keep_all_rollouts_and_more_repeats_add_rollouts(command, quiz, rows):
    for repeats, held in [(2, 2), (1, 2), (3, 3)]:
        assert command(*RUN, *quiz("a"), "--repeats", repeats).json["episodes"] == len(rows()) == held


def test_another_run_is_refused_with_the_reason(command, quiz, out, rows):
    tasks = quiz("a")
    command(*RUN, *tasks)
    before = out.read_bytes() + b'{"format_version":1,"envi'
    out.write_bytes(before)
    for changed, reason in [
        ((*tasks, "--set", "step=2"), "quiz.step was 1 and is now 2"),
        ((*tasks, "--set", "grader=strict"), 'quiz.grader was "exact" and is now "strict"'),
        ((*tasks, "--set", "database=other"), "quiz.database was"),
        ((*tasks, "--tool-timeout", 1), "tool_timeout was 300"),
        (("--plugin", "example_counter"), "the environment 'quiz'"),
    ]:
        done = command(*RUN, *changed)
        assert done.status == 2 and reason in done.err
    done = command("eval", "-o", out, *tasks, "--model", "m", "--model-url", "http://127.0.0.1:1")
    assert done.status == 2 and 'agent was "reference"' in done.err and "with --agent reference" in done.err
    tasks = quiz({"task_id": "a", "target": 2})
    assert "the task 'a' has changed" in command(*RUN, *tasks).err
    assert out.read_bytes() == before
    command(*RUN, *tasks, "--allow-changes", "--repeats", 2)
    assert [row["task"]["target"] for row in rows()] == [1, 2]


def test_resume_accepts_a_new_model_url_but_not_a_new_model(command, quiz, background):
    first, second = (background(ScriptedModel(lambda body: "Done.")).url for _ in range(2))
    run = ("eval", *quiz("a"), "--json", "-o")
    command(*run, "named", "--model", "m", "--model-url", first)
    assert command(*run, "named", "--model", "m", "--model-url", second, "--repeats", 2).json["graded"] == 2
    assert 'model was "m" and is now "n"' in command(*run, "named", "--model", "n", "--model-url", first).err
    command(*run, "unnamed", "--model-url", first)
    assert "model was" in command(*run, "unnamed", "--model-url", second).err


def test_secrets_are_not_stored_and_may_change(command, quiz, out):
    def build_settings(secret, database):
        values = [
            f"database={database}",
            f"judge={secret}",
            f"api_key={secret}",
            f'headers={{"X-Api-Key": "{secret}"}}',
        ]
        return [word for setting in values for word in ("--set", setting)]

    for form in ("postgresql://me:{}@db/x", "host=db password={} user=me", "https://db/x?api_key={}&a=1"):
        out.unlink(missing_ok=True)
        command(*RUN, *quiz("a"), *build_settings("hunter2", form.format("hunter2")))
        assert "hunter2" not in out.read_text()
        assert command(*RUN, *quiz("a"), *build_settings("swordfish", form.format("swordfish"))).status == 0
        assert (
            command(*RUN, *quiz("a"), *build_settings("hunter2", form.format("hunter2").replace("db", "other"))).status
            == 2
        )


def test_resume_retries_retryable_failures_and_terminal_ones_with_retry_failed(command, quiz, rows):
    tasks = quiz("good", {"task_id": "flaky", "outages": 1}, {"task_id": "bug", "fault": "raises"})
    assert command(*RUN, *tasks, "--retries", 0).json["failures"] == 2
    first = {row["task_id"]: row for row in rows()}
    assert command(*RUN, *tasks).json["failures"] == 1
    assert [row["task_id"] for row in rows() if row != first[row["task_id"]]] == ["flaky"]
    command(*RUN, *tasks, "--retry-failed")
    assert [row["task_id"] for row in rows() if row != first[row["task_id"]]] == ["flaky", "bug"]


def test_result_takes_precedence_over_a_failure_of_the_same_rollout(command, quiz, rows, out):
    command(*RUN, *quiz("a"))
    (result,) = rows()
    names = ("format_version", "environment", "task_id", "rollout_index", "task")
    failure = {**{key: result[key] for key in names}, "failure": {"failure_reason": "x", "terminal": True}}
    out.write_text("".join(json.dumps(row) + "\n" for row in (failure, result, failure)))
    assert command(*RUN, *quiz("a")).json["failures"] == 0
    assert rows() == [result]


@pytest.mark.parametrize(
    "content", [b"my notes", b'{"task_id": "a"}\n', b'{"task_id": "a", "pro', b"\x89PNG\r\n", b"{\n}"]
)
def test_file_that_is_not_a_rollouts_file_is_unchanged(command, quiz, out, content):
    out.write_bytes(content)
    done = command(*RUN, *quiz("a"))
    assert (done.status, out.read_bytes()) == (2, content) and "out.jsonl, line 1" in done.err


def test_resume_preserves_a_symlink(command, quiz, out, rows):
    command(*RUN, *quiz("a"))
    Path("real").write_bytes(out.read_bytes() * 2)
    out.unlink()
    out.symlink_to("real")
    command(*RUN, *quiz("a"), "--repeats", 2)
    assert out.is_symlink() and get_keys(rows("real")) == [("a", 0), ("a", 1)]
