"""The overhead of `suite` and `report`: `python benchmarks/suite.py [TASKS]`.

Ten benchmarks of TASKS questions each (2,000 by default), played by the reference agent. `suite` is compared with ten
`eval` commands, and `report` with ten `summary` commands. Each figure is the minimum CPU time of three rounds,
including worker processes.
"""

import json
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import Report, main

NAMES = [f"benchmark-{index}" for index in range(10)]
ROUNDS = 3
COMMANDS = {
    "ten evals": [f"eval --plugin qa --agent reference --tasks {name}.jsonl -o out/{name}.jsonl" for name in NAMES],
    "suite": ["suite suite.toml -o out/suite"],
    "ten summaries": [f"summary out/suite/reference/{name}.jsonl" for name in NAMES],
    "report": ["report out/suite"],
}


def write_suite(directory: Path, task_count: int) -> None:
    rows = "".join(json.dumps({"prompt": f"Double {n}.", "answer": 2 * n}) + "\n" for n in range(task_count))
    for name in NAMES:
        (directory / f"{name}.jsonl").write_text(rows)
    tables = "".join(f'[[benchmark]]\nname = "{name}"\ntasks = "{name}.jsonl"\n' for name in NAMES)
    (directory / "suite.toml").write_text(f'plugin = "qa"\nagent = "reference"\n{tables}')


def measure_cpu_seconds(commands: list[str], directory: Path) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    for command in commands:
        arguments = [sys.executable, "-m", "gym_host", *command.split()]
        subprocess.run(arguments, cwd=directory, capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


async def measure(report: Report) -> None:
    rounds = []
    with tempfile.TemporaryDirectory() as directory:
        write_suite(Path(directory), int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
        for _ in range(ROUNDS):
            rounds.append({name: measure_cpu_seconds(commands, Path(directory)) for name, commands in COMMANDS.items()})
            shutil.rmtree(Path(directory, "out"))
    cpu_seconds = {name: min(costs[name] for costs in rounds) for name in COMMANDS}
    for name, seconds in cpu_seconds.items():
        report.add_result(f"{name}, CPU time", seconds, "s")
    report.add_result("suite / ten evals", cpu_seconds["suite"] / cpu_seconds["ten evals"], "x", at_most=1.1)
    report.add_result("report / ten summaries", cpu_seconds["report"] / cpu_seconds["ten summaries"], "x", at_most=1)


if __name__ == "__main__":
    main(measure)
