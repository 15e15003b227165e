"""The cost of journals and forks: `python benchmarks/checkpoints.py [ROLLOUTS]`.

`eval` plays `example_weather` against a model that answers at once, with and without journals. Its CPU time includes
its worker's, and excludes its start-up. Then a `Host` forks an episode of `example_counter` after 100 steps.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from gym_host import Host, OpenEpisode
from harness import Report, main, run_baseline

STEP_COUNT = 100
ROUND_COUNT = 3
FORK_ROUND_COUNT = 30
WITHOUT_JOURNALS = """
import contextlib, gym_host.cli.main, gym_host_eval.runner.evaluation as evaluation
evaluation.open_journal_directory = lambda *_, **__: contextlib.nullcontext()
gym_host.cli.main.main()
"""


def measure_eval(model_url: str, rollout_count: int, *, has_journals: bool) -> float:
    """Return the CPU seconds of one `eval` and its worker."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, *(("-m", "gym_host") if has_journals else ("-c", WITHOUT_JOURNALS)), "eval"]
        command += ["--plugin", "example_weather", "--limit", "1", "--repeats", str(rollout_count)]
        command += ["--model-url", model_url, "--model-api", "responses", "-o", str(Path(directory, "out.jsonl"))]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"eval failed with wait status {status}")
        return usage.ru_utime + usage.ru_stime


def measure_journals(report: Report, rollout_count: int) -> None:
    costs: dict[bool, list[float]] = {False: [], True: []}
    with run_baseline("model") as model:
        startup_seconds = min(measure_eval(f"{model.url}/v1", 1, has_journals=True) for _ in range(2))
        for _ in range(ROUND_COUNT):
            for has_journals, measured in costs.items():
                seconds = measure_eval(f"{model.url}/v1", rollout_count, has_journals=has_journals)
                measured.append((seconds - startup_seconds) / rollout_count)
    without, with_journals = map(statistics.median, costs.values())
    report.add_result("eval without journals, per rollout", without * 1e3, "ms")
    report.add_result("eval with journals / without", with_journals / without, "x", at_most=1.15)


async def play_turns(episode: OpenEpisode) -> None:
    for index in range(STEP_COUNT):
        call = {"type": "function_call", "call_id": f"c{index}", "name": "increment_counter"}
        await episode.turn([{**call, "arguments": '{"count": 1}'}])


async def play_calls(episode: OpenEpisode) -> None:
    for _ in range(STEP_COUNT):
        await episode.call("increment_counter", {"count": 1})


async def measure_fork(report: Report, host: Host, name: str, play: Callable[[OpenEpisode], Awaitable[None]]) -> None:
    rounds = []
    for _ in range(FORK_ROUND_COUNT):
        started = time.process_time()
        async with await host.open_episode() as episode:
            await play(episode)
            played = time.process_time()
            async with await episode.fork():
                rounds.append((played - started, time.process_time() - played))
    play_seconds, fork_seconds = map(statistics.median, zip(*rounds, strict=True))
    report.add_result(f"playing {STEP_COUNT} {name}", play_seconds * 1e3, "ms")
    report.add_result(f"a fork after {STEP_COUNT} {name} / playing them", fork_seconds / play_seconds, "x", at_most=1)


async def measure(report: Report) -> None:
    async with Host(["example_counter"]) as host:
        await measure_fork(report, host, "turns", play_turns)
        await measure_fork(report, host, "direct calls", play_calls)
    measure_journals(report, int(sys.argv[1]) if sys.argv[1:] else 5000)


if __name__ == "__main__":
    main(measure)
