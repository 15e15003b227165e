"""The cost of a warm `run_in_process` against a plain `ProcessPoolExecutor`: `python benchmarks/in_process.py`.

Each awaits trivial calls sequentially from an event loop. Reports the median wall time of interleaved rounds. A
function defined in the script is serialized by value on each call, so it costs more than a plugin's function.
"""

import asyncio
import multiprocessing
import statistics
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from gym_host import run_in_process
from harness import MIB, Report, main

CALLS_PER_ROUND = 200
ROUNDS = 30


def compute_median(numbers: list[int]) -> int:
    return statistics.median_low(numbers)


async def measure_seconds_per_call(call: Callable[[], Awaitable[int]]) -> float:
    started = time.perf_counter()
    for _ in range(CALLS_PER_ROUND):
        await call()
    return (time.perf_counter() - started) / CALLS_PER_ROUND


async def measure(report: Report) -> None:
    call_arguments = (statistics.median_low, [3, 1, 2])
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        candidates = {
            "ProcessPoolExecutor": partial(asyncio.get_running_loop().run_in_executor, executor, *call_arguments),
            "run_in_process": partial(run_in_process, *call_arguments),
            "with both limits": partial(run_in_process, *call_arguments, timeout=10, memory=256 * MIB),
            "a script's own function": partial(run_in_process, compute_median, call_arguments[1]),
        }
        times: dict[str, list[float]] = {name: [] for name in candidates}
        for _ in range(ROUNDS + 1):
            for name, call in candidates.items():
                times[name].append(await measure_seconds_per_call(call))
    costs = {name: statistics.median(measured[1:]) for name, measured in times.items()}
    for name, cost in costs.items():
        report.add_result(f"warm call, {name}", cost * 1e6, "us")
    executor_cost = costs.pop("ProcessPoolExecutor")
    for name, cost in costs.items():
        report.add_result(
            f"warm call, {name} / ProcessPoolExecutor", cost / executor_cost, "x", at_most=None if "own" in name else 2
        )


if __name__ == "__main__":
    main(measure)
