"""A file of 100,000 rollouts: `python benchmarks/long_eval.py`.

The peak resident memory of `gym-host eval` on `example_counter` with the reference agent, for 4,000 rollouts, for
100,000, and for resuming the finished file. Then `gym-host view` on that file: the time until it listens, its memory,
and the slowest of its table's sorts and filters.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import MIB, NO_PROXY_OPENER, Report, main, run_server

TASK_COUNT = 4
QUERIES = ("sort=reward", "sort=duration_ms&descending=true", "sort=task_id", "tool=increment_counter", "task=add")


def measure_eval(path: Path, rollout_count: int) -> tuple[float, float]:
    """Return the peak resident MiB and the elapsed seconds."""
    options = [
        "--plugin",
        "example_counter",
        "--agent",
        "reference",
        "--repeats",
        str(rollout_count // TASK_COUNT),
        "-o",
        path,
    ]
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "gym_host", "eval", *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    with path.open("rb") as file:
        if status or sum(1 for _ in file) != rollout_count:
            raise RuntimeError(f"eval did not write {rollout_count} rollouts (wait status {status})")
    return usage.ru_maxrss / 1024, time.perf_counter() - started


def time_request(url: str) -> float:
    started = time.perf_counter()
    with NO_PROXY_OPENER.open(url) as response:
        response.read()
    return time.perf_counter() - started


async def measure(report: Report) -> None:
    with tempfile.TemporaryDirectory() as directory:
        small_path, large_path = Path(directory, "small.jsonl"), Path(directory, "large.jsonl")
        baseline_mib, _ = measure_eval(small_path, 4_000)
        report.add_result("eval, peak memory, 4,000 rollouts", baseline_mib, "MiB")
        for name in ("100,000 rollouts", "resuming 100,000"):
            peak_mib, seconds = measure_eval(large_path, 100_000)
            report.add_result(f"eval, time, {name}", seconds, "s")
            report.add_result(f"eval, peak memory, {name} / 4,000", peak_mib / baseline_mib, "x", at_most=1.1)
        report.add_result("the file", large_path.stat().st_size / MIB, "MiB")
        with run_server(sys.executable, "-m", "gym_host", "view", large_path, "--port", "{port}", health="/") as viewer:
            report.add_result("view, until it answers", viewer.startup_seconds, "s")
            report.add_result("view, overview", time_request(f"{viewer.url}/v1/overview") * 1e3, "ms")
            slowest = max(time_request(f"{viewer.url}/v1/rollouts?{query}") for query in QUERIES)
            report.add_result("view, slowest sort or filter", slowest * 1e3, "ms")
            report.add_result("view, one transcript", time_request(f"{viewer.url}/v1/rollouts/99999") * 1e3, "ms")
            bookmark_url = f"{viewer.url}/v1/rollouts?env=example_counter&id=add-3&repeat=24999"
            report.add_result("view, a bookmark's page", time_request(bookmark_url) * 1e3, "ms")
            report.add_result("view, memory", viewer.get_rss_bytes() / MIB, "MiB")


if __name__ == "__main__":
    main(measure)
