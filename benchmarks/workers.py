"""Several workers: `python benchmarks/workers.py`.

The cost of `get_weather` on a host with two workers (metrics are always enabled): sent to the owning worker's port,
and sent to the other worker, which forwards it. The cost includes all of the host's processes. Then the throughput of
a CPU-bound tool with one worker and with two. Two independent single-worker hosts give the machine's upper bound.
"""

import asyncio
import json
import statistics
import time
from collections import defaultdict
from functools import partial

from harness import (
    BENCHMARK_DIRECTORY,
    Report,
    Server,
    build_post_request,
    main,
    measure_cpu_costs,
    run_baseline,
    run_gym_host,
    send_requests,
)

CALLS_PER_ROUND = 2_000
ROUNDS = 40


async def prepare_calls_by_port(host: Server, tool: str, arguments: object) -> dict[int, list[bytes]]:
    """Open 32 episodes for each worker. Return one request per episode, grouped by the owner's port."""
    calls: dict[int, list[bytes]] = defaultdict(list)

    def collect_request(body: bytes) -> None:
        access = json.loads(body)["tool_accesses"][0]
        calls[int(access["base_url"].rpartition(":")[2])].append(
            build_post_request(f"/{tool}", arguments, access["headers"])
        )

    await send_requests(
        host.port, [build_post_request("/v1/episodes", {})], 64, connections=1, on_response=collect_request
    )
    return calls


async def load_workers_sequentially(calls: dict[int, list[bytes]]) -> int:
    """Load one worker at a time, so that each has the same concurrency as the floor server."""
    return sum([await send_requests(port, requests, CALLS_PER_ROUND) for port, requests in calls.items()])


async def measure_call_costs(report: Report) -> None:
    with run_baseline("floor") as floor, run_gym_host("--plugin", "example_weather", "--workers", 2) as host:
        direct_calls = await prepare_calls_by_port(host, "get_weather", {"city": "Paris"})
        forwarded_calls = dict(zip(direct_calls, reversed(direct_calls.values()), strict=True))
        costs = await measure_cpu_costs(
            {
                "floor": (
                    floor,
                    partial(send_requests, floor.port, next(iter(direct_calls.values())), CALLS_PER_ROUND),
                ),
                "at its owner": (host, partial(load_workers_sequentially, direct_calls)),
                "forwarded": (host, partial(load_workers_sequentially, forwarded_calls)),
            },
            ROUNDS,
        )
    for name, cost in costs.items():
        report.add_result(f"tool call, {name}", cost * 1e6, "us")
    report.add_result("tool call, at its owner / floor", costs["at its owner"] / costs["floor"], "x", at_most=1.4)
    report.add_result("tool call, forwarded / floor", costs["forwarded"] / costs["floor"], "x")


async def measure_throughput(report: Report) -> None:
    async def measure_rate(calls: dict[int, list[bytes]]) -> float:
        started = time.perf_counter()
        request_counts = await asyncio.gather(
            *(send_requests(port, requests, 100, connections=4) for port, requests in calls.items())
        )
        return sum(request_counts) / (time.perf_counter() - started)

    plugin = ("--plugin", BENCHMARK_DIRECTORY / "bench_plugin.py")
    with (
        run_gym_host(*plugin) as first_host,
        run_gym_host(*plugin) as second_host,
        run_gym_host(*plugin, "--workers", 2) as two_worker_host,
    ):
        first_calls, second_calls, two_worker_calls = [
            await prepare_calls_by_port(host, "compute", {}) for host in (first_host, second_host, two_worker_host)
        ]
        rounds = [
            [await measure_rate(calls) for calls in (first_calls, two_worker_calls, first_calls | second_calls)]
            for _ in range(21)
        ]
    one_worker_rate, two_worker_rate, two_host_rate = map(statistics.median, zip(*rounds, strict=True))
    report.add_result("CPU-bound tool, one worker", one_worker_rate, "calls/s")
    report.add_result("CPU-bound tool, two workers", two_worker_rate, "calls/s")
    report.add_result("CPU-bound tool, two workers / one", two_worker_rate / one_worker_rate, "x", at_least=1.7)
    report.add_result("CPU-bound tool, two hosts / one", two_host_rate / one_worker_rate, "x")


async def measure(report: Report) -> None:
    await measure_call_costs(report)
    await measure_throughput(report)


if __name__ == "__main__":
    main(measure)
