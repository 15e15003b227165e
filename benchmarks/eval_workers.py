"""Overhead, speedup and fault isolation of eval workers: `python benchmarks/eval_workers.py [speed] [soak]`.

speed  Wall time of `gym-host eval`: 30,000 rollouts of `example_counter` in one worker against none, and a grader
       that computes for 20 ms in two workers against one. Reports the median of three rounds.
soak   2,000 episodes in two workers. One in twenty blocks the event loop, spins, crashes, never returns from a thread,
       or sends heavy SQL. Every healthy episode must get its reward, and every failure must identify its cause.
       Requires `bird_interact`.
"""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import BENCHMARK_DIRECTORY, Report, main

FAULTY_PLUGIN = BENCHMARK_DIRECTORY.parent / "tests/concurrency/isolation/unruly.py"
FAULTS = [
    *(("grader", "block"), ("grader", "spin"), ("grader", "segfault"), ("subtask", "abort"), ("on_loop", "power")),
    *(("in_thread", "segfault"), ("in_thread", "spin"), ("in_thread", "sleep"), ("in_thread", "power")),
]
HEAVY_SQL = [
    "SELECT length(ltrim(printf('%.*c',900000,'a'), printf('%.*c',80000,'b')||'a'))",
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i, zeroblob(1000000) FROM n ORDER BY -i",
]


def run_eval(*arguments: object) -> tuple[float, dict[str, Any], str]:
    """Run `gym-host eval` and return the elapsed seconds, the summary and stderr."""
    command = [sys.executable, "-m", "gym_host", "eval", "--agent", "reference", "--json", *map(str, arguments)]
    started = time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    return time.perf_counter() - started, json.loads(process.stdout), process.stderr


def write_tasks_file(directory: str, tasks: list[dict[str, Any]]) -> Path:
    path = Path(directory, "tasks.jsonl")
    path.write_text("".join(json.dumps({"prompt": "Go.", **task}) + "\n" for task in tasks))
    return path


def measure_median_seconds(arguments: list[object], workers: tuple[int, int]) -> list[float]:
    rounds = [[run_eval(*arguments, "--eval-workers", count)[0] for count in workers] for _ in range(3)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def measure_speed(report: Report) -> None:
    in_process_seconds, one_worker_seconds = measure_median_seconds(
        ["--plugin", "example_counter", "--repeats", 7_500], (0, 1)
    )
    report.add_result("30,000 rollouts, no worker", in_process_seconds, "s")
    report.add_result("30,000 rollouts, one worker / none", one_worker_seconds / in_process_seconds, "x", at_most=1.15)
    with tempfile.TemporaryDirectory() as directory:
        tasks = write_tasks_file(directory, [{"where": "grader", "how": "compute"}])
        one_worker_seconds, two_worker_seconds = measure_median_seconds(
            ["--plugin", FAULTY_PLUGIN, "--tasks", tasks, "--repeats", 1_000], (1, 2)
        )
    report.add_result("CPU-bound grader, one worker", one_worker_seconds, "s")
    report.add_result(
        "CPU-bound grader, speed of two workers / one", one_worker_seconds / two_worker_seconds, "x", at_least=1.7
    )


def run_soak_test(report: Report) -> None:
    tasks: list[dict[str, Any]] = [{"task_id": str(index)} for index in range(2_000)]
    faults = [*({"where": where, "how": how} for where, how in FAULTS), *({"sql": sql} for sql in HEAVY_SQL)]
    for task in tasks[1::4]:
        task["sql"] = ""
    for task, fault in zip(tasks[10::20], itertools.cycle(faults)):
        task.update(fault)
    with tempfile.TemporaryDirectory() as directory:
        output, limits = Path(directory, "out.jsonl"), ("--tool-timeout", 1, "--stall-timeout", 4, "--retries", 1)
        flags = (
            "--plugin",
            BENCHMARK_DIRECTORY / "unruly_sql_plugin.py",
            "--tasks",
            write_tasks_file(directory, tasks),
            "-o",
            output,
        )
        seconds, _, _ = run_eval(*flags, *limits, "--eval-workers", 2)
        rollouts = [json.loads(line) for line in output.read_text().splitlines()]
    healthy = [rollout for rollout in rollouts if rollout["task"].get("how", "block") == "block"]
    failures = [rollout.get("failure", {}) for rollout in rollouts if rollout not in healthy]
    attributed = [
        failure for failure in failures if failure.get("failure_kind") == "tool_timeout" or ", line " in str(failure)
    ]
    heavy = [rollout for rollout in rollouts if rollout["task"].get("sql")]
    stopped = [rollout for rollout in heavy if rollout.get("tool_calls") and rollout["tool_calls"][0]["is_error"]]
    report.add_result(f"heavy SQL not stopped with an error, of {len(heavy)}", len(heavy) - len(stopped), at_most=0)
    report.add_result("soak, time", seconds, "s")
    report.add_result("rollouts missing", len(tasks) - len(rollouts), at_most=0)
    report.add_result(
        "honest episodes without their reward", sum(rollout.get("reward") != 1 for rollout in healthy), at_most=0
    )
    report.add_result(
        "honest episodes marked in the floor", sum(rollout["run"]["lost_attempts"] for rollout in healthy), at_most=0
    )
    report.add_result(f"culprits not named, of {len(failures)}", len(failures) - len(attributed), at_most=0)


async def measure(report: Report) -> None:
    for name in sys.argv[1:] or ("speed", "soak"):
        {"speed": measure_speed, "soak": run_soak_test}[name](report)


if __name__ == "__main__":
    main(measure)
