"""The host's overhead: `python benchmarks/core.py [calls] [run] [memory] [start]`.

calls   `get_weather` over 32 keep-alive connections and 32 episodes, including token validation and call recording.
run     `/run` on the task `trip`: four model calls to a scripted model over HTTP and three tool calls.
memory  Growth of resident memory from 32 to 50,000 open episodes, and the cost of calls across all of them.
start   CPU and wall time from launch until `/health` responds, and resident memory at that point; the median of 7.
"""

import json
import statistics
import sys
from functools import partial

from harness import (
    MIB,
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
ROUNDS = 60
WEATHER_ARGUMENTS = {"city": "Paris"}
WEATHER_FLAGS = ("--plugin", "example_weather")


async def prepare_weather_calls(host: Server, episode_count: int) -> list[bytes]:
    """Open episodes, and return a request that calls `get_weather` in each."""
    requests: list[bytes] = []

    def collect_request(body: bytes) -> None:
        requests.append(
            build_post_request("/get_weather", WEATHER_ARGUMENTS, json.loads(body)["tool_accesses"][0]["headers"])
        )

    await send_requests(host.port, [build_post_request("/v1/episodes", {})], episode_count, on_response=collect_request)
    return requests


async def measure_calls(report: Report) -> None:
    with run_baseline("floor") as floor, run_baseline("fastapi") as fastapi, run_gym_host(*WEATHER_FLAGS) as host:
        requests = await prepare_weather_calls(host, 32)
        servers = {"floor": floor, "plain FastAPI route": fastapi, "gym-host": host}
        # Every server receives identical requests, including the token.
        workloads = {
            name: (server, partial(send_requests, server.port, requests, CALLS_PER_ROUND))
            for name, server in servers.items()
        }
        costs = await measure_cpu_costs(workloads, ROUNDS)
    for name, cost in costs.items():
        report.add_result(f"tool call, {name}", cost * 1e6, "us")
    report.add_result("tool call, gym-host / floor", costs["gym-host"] / costs["floor"], "x", at_most=1.2)


async def measure_run(report: Report) -> None:
    def check_result(body: bytes) -> None:
        result = json.loads(body)
        if result.get("reward") != 1 or len(result["tool_calls"]) != 3:
            raise RuntimeError(f"expected reward 1 and 3 tool calls, got: {result}")

    with (
        run_baseline("floor") as floor,
        run_baseline("model") as model,
        run_gym_host(*WEATHER_FLAGS, "--model-url", f"{model.url}/v1", "--model-api", "responses") as host,
    ):
        costs = await measure_cpu_costs(
            {
                "floor": (
                    floor,
                    partial(
                        send_requests,
                        floor.port,
                        [build_post_request("/get_weather", WEATHER_ARGUMENTS)],
                        CALLS_PER_ROUND,
                    ),
                ),
                "run": (
                    host,
                    partial(
                        send_requests,
                        host.port,
                        [build_post_request("/run", {"task_id": "trip"})],
                        320,
                        on_response=check_result,
                    ),
                ),
            },
            ROUNDS,
        )
    report.add_result("/run, gym-host", costs["run"] * 1e3, "ms")
    report.add_result("/run, gym-host / floor", costs["run"] / costs["floor"], "x", at_most=20)


async def measure_memory(report: Report) -> None:
    episode_count = 50_000
    with run_gym_host(*WEATHER_FLAGS) as small_host, run_gym_host(*WEATHER_FLAGS) as large_host:
        few_calls, many_calls = await prepare_weather_calls(small_host, 32), await prepare_weather_calls(large_host, 32)
        before = large_host.get_rss_bytes()
        many_calls += await prepare_weather_calls(large_host, episode_count - 32)
        report.add_result(
            "memory per open episode, 50,000 open",
            (large_host.get_rss_bytes() - before) / episode_count / 1024,
            "KiB",
            at_most=12,
        )
        sampled_calls = many_calls[:: episode_count // 32][:32]
        costs = await measure_cpu_costs(
            {
                "few": (small_host, partial(send_requests, small_host.port, few_calls, CALLS_PER_ROUND)),
                "many": (large_host, partial(send_requests, large_host.port, sampled_calls, CALLS_PER_ROUND)),
            },
            ROUNDS,
        )
        costs |= await measure_cpu_costs(
            {"all": (large_host, partial(send_requests, large_host.port, many_calls, episode_count))}, 3
        )
    # The target is a ratio of 1, with a 10% tolerance for noise.
    report.add_result("call to 32 episodes, 50,000 open / 32 open", costs["many"] / costs["few"], "x", at_most=1.1)
    report.add_result("call to each of 50,000 episodes in turn / 32 open", costs["all"] / costs["few"], "x")


async def measure_startup(report: Report) -> None:
    launches = {
        "one-route FastAPI app": partial(run_baseline, "fastapi"),
        "gym-host": partial(run_gym_host, *WEATHER_FLAGS),
    }
    samples: dict[str, list[tuple[float, float, float]]] = {name: [] for name in launches}
    for _ in range(7):
        for name, launch in launches.items():
            with launch() as server:
                samples[name].append((server.get_cpu_seconds(), server.startup_seconds, server.get_rss_bytes() / MIB))
    medians = {
        name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in samples.items()
    }
    for name, (cpu_seconds, wall_seconds, rss_mib) in medians.items():
        report.add_result(f"start, CPU, {name}", cpu_seconds, "s")
        report.add_result(f"start, wall time, {name}", wall_seconds, "s")
        report.add_result(f"start, memory, {name}", rss_mib, "MiB", at_most=80 if name == "gym-host" else None)
    fastapi_medians, host_medians = medians.values()
    report.add_result("start, CPU, gym-host / FastAPI", host_medians[0] / fastapi_medians[0], "x", at_most=1.5)


async def measure(report: Report) -> None:
    parts = {"calls": measure_calls, "run": measure_run, "memory": measure_memory, "start": measure_startup}
    for name in sys.argv[1:] or parts:
        await parts[name](report)


if __name__ == "__main__":
    main(measure)
