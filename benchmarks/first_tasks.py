"""The cost of tasks beyond `--limit`: `python benchmarks/first_tasks.py`.

Runs `gym-host eval --limit 2` on 20 tasks and on 200,000, from a generator and from a JSON Lines file. Reports the wall
time, and the peak resident memory of the larger of its two processes, as the median of seven interleaved rounds.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import BENCHMARK_DIRECTORY, Report, main
from numbers_plugin import Settings, generate_tasks

EVAL_COMMAND = (
    sys.executable,
    "-m",
    "gym_host",
    "eval",
    "--plugin",
    BENCHMARK_DIRECTORY / "numbers_plugin.py",
    "--agent",
    "reference",
)
SIZES = (20, 200_000)
ROUNDS = 7


def measure_eval(*flags: object) -> tuple[float, float]:
    """Return the elapsed seconds and the peak resident MiB."""
    started = time.perf_counter()
    process = subprocess.Popen([*EVAL_COMMAND, "--limit", "2", "--json", *map(str, flags)], stdout=subprocess.PIPE)
    summary = json.loads(process.stdout.read())
    _, status, usage = os.wait4(process.pid, 0)
    if status or (summary["graded"], summary["mean_reward"]) != (2, 1):
        raise RuntimeError(f"eval failed with wait status {status}: {summary}")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


async def measure(report: Report) -> None:
    with tempfile.TemporaryDirectory() as directory:
        for size in SIZES:
            with Path(directory, f"{size}.jsonl").open("w") as file:
                file.writelines(json.dumps(row) + "\n" for row in generate_tasks(Settings(size=size)))
        for source, flags in {"generator": (), "file": ("--tasks", f"{directory}/{{}}.jsonl")}.items():
            rounds = [
                [measure_eval("--set", f"size={size}", *(flag.format(size) for flag in flags)) for size in SIZES]
                for _ in range(ROUNDS)
            ]
            for metric_index, (label, unit) in enumerate((("time", "s"), ("peak memory", "MiB"))):
                small_median, large_median = (
                    statistics.median(samples[size_index][metric_index] for samples in rounds) for size_index in (0, 1)
                )
                report.add_result(f"{source}, {label}, 200,000 tasks", large_median, unit)
                report.add_result(f"{source}, {label}, 200,000 / 20", large_median / small_median, "x", at_most=1.2)


if __name__ == "__main__":
    main(measure)
