"""The commands that read rollouts files: `python benchmarks/reports.py`.

The CPU time and peak resident memory of `summary`, `compare` and `export` at 10,000 and 100,000 rollouts. The ratios
exclude the start-up cost, which is measured on a file of 100. Each rollout has a distinct task, the worst case for
memory, and one in twenty is a failure. Then 10,000 rollouts with 20 kB of padding in each task and transcript, which
must not increase memory. Each figure is the minimum of three rounds. The files need 1.5 GB of disk space.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import Report, main

GYM_HOST = (sys.executable, "-m", "gym_host")
COMMANDS = {
    "summary": "summary a.jsonl",
    "summary --group-by": "summary a.jsonl --group-by level",
    "compare": "compare a.jsonl b.jsonl",
    "export": "export a.jsonl --format sft -o out.jsonl",
}
SIZES = {"start": (100, 0), "small": (10_000, 0), "large": (100_000, 0), "long": (10_000, 20_000)}
ROUNDS = 3


def record_sample_rollout(directory: Path) -> dict:
    path = directory / "real.jsonl"
    options = ["--plugin", "example_counter", "--agent", "reference", "--limit", "1", "-o", path]
    subprocess.run([*GYM_HOST, "eval", *options], stdout=subprocess.DEVNULL, check=True)
    return json.loads(path.read_bytes())


def write_rollouts_file(path: Path, sample: dict, rollout_count: int, padding: int) -> None:
    rng, text = random.Random(path.name), "word " * (padding // 5)
    output = [{"type": "message", "role": "assistant", "content": f"Well. {text}"}, *sample["response"]["output"]]
    with path.open("w") as file:
        for index in range(rollout_count):
            task = {**sample["task"], "task_id": f"task-{index}", "level": index % 5, "notes": f"{index} {text}"}
            rollout = {**sample, "task_id": task["task_id"], "task": task, "reward": rng.random()}
            rollout["response"] = {**sample["response"], "output": output}
            if rng.random() < 0.05:
                del rollout["reward"]
                rollout["failure"] = {"failure_reason": "the grader broke", "terminal": True}
            print(json.dumps(rollout), file=file)


def measure_command(command: str, directory: Path) -> tuple[float, float]:
    """Return the CPU seconds and the peak resident MiB."""
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            [*GYM_HOST, *command.split()], cwd=directory, stdout=subprocess.DEVNULL, stderr=errors
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            raise RuntimeError(f"{command} failed: {errors.read().decode()}")
    (directory / "out.jsonl").unlink(missing_ok=True)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


async def measure(report: Report) -> None:
    with tempfile.TemporaryDirectory() as directory:
        sample = record_sample_rollout(Path(directory))
        for size, (rollout_count, padding) in SIZES.items():
            Path(directory, size).mkdir()
            for name in ("a.jsonl", "b.jsonl"):
                write_rollouts_file(Path(directory, size, name), sample, rollout_count, padding)
        for name, command in COMMANDS.items():
            rounds = [{size: measure_command(command, Path(directory, size)) for size in SIZES} for _ in range(ROUNDS)]
            cpu_seconds, peak_mib = (
                {size: min(costs[size][metric_index] for costs in rounds) for size in SIZES} for metric_index in (0, 1)
            )
            for label, cost, unit in (("CPU time", cpu_seconds, "s"), ("peak memory", peak_mib, "MiB")):
                report.add_result(f"{name}, {label}, 100,000 rollouts", cost["large"], unit)
                growth = (cost["large"] - cost["start"]) / (cost["small"] - cost["start"])
                report.add_result(f"{name}, {label}, 100,000 / 10,000", growth, "x", at_most=13)
            report.add_result(
                f"{name}, peak memory, long / short", peak_mib["long"] / peak_mib["small"], "x", at_most=1.1
            )


if __name__ == "__main__":
    main(measure)
