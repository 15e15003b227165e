"""`eval` runs episodes in worker processes, and finishes even if they crash or stall."""

import json
import signal
import subprocess

import psutil
import pytest

from helpers.commands import GYM_HOST_COMMAND, run_gym_host
from helpers.waiting import wait_until

pytestmark = pytest.mark.slow

HEALTHY_TASKS = [{"task_id": f"honest-{number}"} for number in range(5)]


@pytest.fixture
def build_arguments(tmp_path, unruly):
    def arguments(*tasks, agent="reference"):
        (tmp_path / "tasks.jsonl").write_text("".join(json.dumps({"prompt": "Go.", **task}) + "\n" for task in tasks))
        files = ("--tasks", tmp_path / "tasks.jsonl", "-o", tmp_path / "out.jsonl")
        return ["eval", "--plugin", unruly, "--agent", agent, *files, "--set", f"journal={tmp_path}/j", "--json"]

    return arguments


@pytest.fixture
def read_rollouts(tmp_path):
    return lambda: {row["task_id"]: row for row in map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())}


@pytest.fixture
def read_journal(tmp_path):
    (tmp_path / "j").touch()
    return lambda: (tmp_path / "j").read_text().splitlines()


FAULTS = [
    *(("grader", "segfault"), ("subtask", "abort"), ("in_thread", "segfault"), ("on_loop", "spin")),
    *(("grader", "sleep"), ("in_thread", "power"), ("subtask", "power")),
]


def test_crashing_episodes_fail_once_with_their_line_and_other_episodes_are_graded(
    build_arguments, read_rollouts, read_journal, get_fault_line
):
    faulty = [{"task_id": f"{where} {how}", "where": where, "how": how} for where, how in FAULTS]
    command = [
        *build_arguments(*HEALTHY_TASKS[:3], *faulty, *HEALTHY_TASKS[3:]),
        "--stall-timeout",
        1.5,
        "--concurrency",
        4,
    ]
    completed = run_gym_host(*command)
    summary, played = json.loads(completed.stdout), read_journal()
    assert (completed.returncode, summary["graded"], summary["played_again"], summary["mean_reward"]) == (0, 5, 0, 1)
    assert summary["mean_reward_floor"] == pytest.approx(5 / 12)
    for task in faulty:
        failure = read_rollouts()[task["task_id"]]["failure"]
        assert (failure["failure_kind"], failure["terminal"]) == ("worker_crashed", True)
        assert f"unruly.py, line {get_fault_line(task['how'])}" in failure["failure_reason"]
        assert read_rollouts()[task["task_id"]]["run"]["episode_id"]["attempt"] == 0
    assert (json.loads(run_gym_host(*command).stdout), read_journal()) == (summary, played)


@pytest.mark.parametrize(("how", "play_count"), [("exit", 1), ("kill", 2)])
def test_crash_without_a_stack_is_attributed_to_the_running_episode(
    build_arguments, read_rollouts, read_journal, how, play_count
):
    waiting = [{**task, "where": "nowhere", "seconds": 0.3} for task in HEALTHY_TASKS]
    summary = json.loads(
        run_gym_host(*build_arguments(*waiting, {"task_id": "guilty", "where": "grader", "how": how})).stdout
    )
    assert (summary["graded"], summary["played_again"], read_journal().count("played guilty")) == (5, 0, play_count)
    assert read_rollouts()["guilty"]["failure"]["terminal"]


def test_unattributed_crash_lowers_the_floor_and_reruns_each_episode_alone(build_arguments, read_rollouts):
    waiting = [{**task, "where": "nowhere", "seconds": 0.5} for task in HEALTHY_TASKS[:2]]
    faulty = {"task_id": "guilty", "where": "on_loop", "how": "later", "seconds": 30}
    summary = json.loads(run_gym_host(*build_arguments(*waiting, faulty)).stdout)
    assert (summary["mean_reward"], summary["played_again"], summary["mean_reward_floor"]) == (1, 2, 0)
    assert read_rollouts()["guilty"]["failure"]["terminal"]


def test_crash_in_a_plugin_thread_is_retried_and_leaves_no_temporary_directory(
    build_arguments, read_rollouts, tmp_path
):
    (temporary := tmp_path / "tmp").mkdir()
    faulty = {"task_id": "guilty", "where": "grader", "how": "own thread"}
    command = [*build_arguments(faulty, agent="command"), "--agent-command", "echo"]
    assert run_gym_host(*command, env={"TMPDIR": str(temporary)}).returncode == 1
    assert (read_rollouts()["guilty"]["run"]["lost_attempts"], list(temporary.iterdir())) == (1, [])


def test_leaked_plugin_thread_does_not_prevent_exit(build_arguments):
    completed = run_gym_host(*build_arguments({"where": "grader", "how": "leave a thread"}))
    assert json.loads(completed.stdout)["mean_reward"] == 1 and "so it is killed" in completed.stderr


def test_a_worker_with_a_thread_that_spins_is_replaced(build_arguments, read_rollouts):
    later = [{"task_id": f"later-{number}"} for number in range(20)]
    faulty = {"task_id": "guilty", "where": "in_thread", "how": "spin"}
    completed = run_gym_host(
        *build_arguments(faulty, *later), "--tool-timeout", 1, "--concurrency", 1, "--retries", 0, "--limit", 12
    )
    assert (
        json.loads(completed.stdout)["failure_kinds"] == {"tool_timeout": 1}
        and json.loads(completed.stdout)["mean_reward"] == 1
    )
    assert "has threads that are stuck" in completed.stderr


def test_several_workers_share_the_episodes_and_tasks_may_come_from_a_pipe(unruly, tmp_path, read_rollouts):
    (config := tmp_path / "host.toml").write_text("workers = 7")
    tasks = "".join(json.dumps({"task_id": str(number), "prompt": "Go."}) + "\n" for number in range(16))
    options = ("--tasks", "/dev/stdin", "--config", config, "--eval-workers", 2, "--concurrency", 2)
    completed = run_gym_host(
        "eval", "--plugin", unruly, "--agent", "reference", *options, "-o", tmp_path / "out.jsonl", input=tasks
    )
    assert completed.returncode == 0 and len({row["pid"] for row in read_rollouts().values()}) == 2


@pytest.mark.parametrize(("number", "how"), [(signal.SIGINT, "spin"), (signal.SIGINT, ""), (signal.SIGKILL, "")])
async def test_no_worker_outlives_the_run(build_arguments, read_journal, read_rollouts, number, how):
    task = {"task_id": "t", "where": "on_loop", "how": how, "seconds": 60}
    with subprocess.Popen([*GYM_HOST_COMMAND, *map(str, build_arguments(task))], stderr=subprocess.DEVNULL) as process:
        await wait_until(read_journal, 60)
        [worker] = psutil.Process(process.pid).children()
        process.send_signal(number)
        assert process.wait(60) == (130 if number == signal.SIGINT else -number)
    await wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert read_rollouts() == {} and ("cleaned t" in read_journal()) == (not how)


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [("raise KeyError('oops')", "'mine' does not load: KeyError"), ("import os\nos.abort()", "mine.py, line 2 while")],
)
def test_a_plugin_that_cannot_start_stops_the_run_with_the_reason(tmp_path, source, expected_message):
    (tmp_path / "mine.py").write_text(source)
    completed = run_gym_host("eval", "--plugin", "mine.py", "--agent", "reference", cwd=tmp_path)
    assert completed.returncode == 2 and expected_message in completed.stderr
