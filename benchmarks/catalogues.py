"""The host's overhead over a public catalogue's own calls: `python benchmarks/catalogues.py [PLUGIN ...]`.

An episode in a `Host` may cost the library's own calls plus 1.5 times an `example_counter` episode of as many steps.
The three are interleaved for several rounds, and the median is reported. Cost is CPU time, including child processes.
Memory must then stay flat over 20,000 episodes. The host retains only 1 MiB of ended episodes, so a leak is visible.

Each plugin has a module `catalogue_PLUGIN.py`, whose `get_cases()` returns its `Case`s. Without arguments, all are
measured, so all must be installed.
"""

import gc
import importlib
import statistics
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import psutil

from gym_host import Host
from harness import BENCHMARK_DIRECTORY, MIB, Report, Server, main

EPISODES = 20_000
_THIS_PROCESS = Server(psutil.Process(), port=0, startup_seconds=0)


@dataclass(frozen=True)
class Case:
    """Episodes are numbered from 0. `run_direct` and `run_hosted` must do the same work for the same number."""

    label: str
    settings: Mapping[str, Any]
    run_direct: Callable[[int], object]
    """Plays an episode with the library alone."""
    run_hosted: Callable[[Host, int], Awaitable[int]]
    """Plays it through the host, and returns its steps: the number of times that it called `turn()`."""
    episodes_per_round: int = 100
    rounds: int = 21
    checks_memory: bool = True


async def run_counter_episode(host: Host, steps: int) -> None:
    """Every step but the last calls a tool."""
    episode = await host.open_episode(task_id="add-3")
    for step in range(steps - 1):
        call = {"type": "function_call", "call_id": f"c{step}", "name": "increment_counter"}
        await episode.turn([{**call, "arguments": '{"count": 1}'}])
    assert (await episode.turn("Done.")).status == "finished"


async def measure_round(case: Case, host: Host, counter: Host, numbers: range) -> tuple[float, float, float]:
    """Return the CPU seconds per episode of the library, the host and `example_counter`."""
    clock = _THIS_PROCESS.get_cpu_seconds
    start = clock()
    clock_overhead = (before_direct := clock()) - start  # finding the children takes time too
    for number in numbers:
        case.run_direct(number)
    before_hosted = clock()
    steps = [await case.run_hosted(host, number) for number in numbers]
    before_counter = clock()
    for count in steps:
        await run_counter_episode(counter, count)
    spans = (before_hosted - before_direct, before_counter - before_hosted, clock() - before_counter)
    direct_cost, hosted_cost, counter_cost = ((span - clock_overhead) / len(numbers) for span in spans)
    return direct_cost, hosted_cost, counter_cost


async def measure_cost(report: Report, label: str, case: Case, host: Host) -> None:
    async with Host(["example_counter"], ended_bytes=MIB) as counter:
        starts = range(0, (case.rounds + 1) * case.episodes_per_round, case.episodes_per_round)
        rounds = [
            await measure_round(case, host, counter, range(start, start + case.episodes_per_round)) for start in starts
        ][1:]
    for name, costs in zip(("library", "host", "example_counter"), zip(*rounds, strict=True), strict=True):
        report.add_result(f"{label}: {name}", statistics.median(costs) * 1e6, "µs")
    ratio = statistics.median(hosted / (direct + 1.5 * baseline) for direct, hosted, baseline in rounds)
    report.add_result(f"{label}: host / (library + 1.5 counter)", ratio, "x", at_most=1)


async def measure_memory(report: Report, label: str, case: Case, host: Host) -> None:
    """The first quarter fills the caches."""
    sizes = []
    for numbers in (range(EPISODES // 4), range(EPISODES // 4, EPISODES)):
        for number in numbers:
            await case.run_hosted(host, number)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    report.add_result(f"{label}: memory after {EPISODES // 4:,} episodes", sizes[0] / MIB, "MiB")
    report.add_result(f"{label}: after {EPISODES:,} / that", sizes[1] / sizes[0], "x", at_most=1.05)


async def measure(report: Report) -> None:
    available = sorted(path.stem.removeprefix("catalogue_") for path in BENCHMARK_DIRECTORY.glob("catalogue_*.py"))
    if unknown := set(sys.argv[1:]) - set(available):
        raise SystemExit(f"There is no benchmark of {', '.join(sorted(unknown))}; choose from {', '.join(available)}.")
    for plugin in sys.argv[1:] or available:
        for case in importlib.import_module(f"catalogue_{plugin}").get_cases():
            async with Host([plugin], settings=case.settings, ended_bytes=MIB) as host:
                await measure_cost(report, f"{plugin}, {case.label}", case, host)
                if case.checks_memory:
                    await measure_memory(report, f"{plugin}, {case.label}", case, host)


if __name__ == "__main__":
    main(measure)
