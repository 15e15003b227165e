"""NeMo Gym against gym-host: `tox -e nemo_gym`, then `.tox/nemo_gym/bin/python benchmarks/nemo_gym_peer.py`.

Both serve a weather tool. NeMo Gym runs its example Resources Server, Simple Agent and single-agent-turn Environment
Server, a process each, without Ray and with no model server of its own: both sides call the same scripted model.
"""

import json
import sys
import urllib.request
from contextlib import ExitStack
from functools import partial
from typing import Any

from core import CALLS_PER_ROUND, WEATHER_ARGUMENTS, WEATHER_FLAGS, prepare_weather_calls
from harness import (
    BENCHMARK_DIRECTORY,
    MIB,
    NO_PROXY_OPENER,
    Report,
    Server,
    build_post_request,
    find_free_port,
    main,
    measure_cpu_costs,
    run_baseline,
    run_gym_host,
    run_server,
    send_requests,
)

LAUNCHER = BENCHMARK_DIRECTORY.parent / "tests/interop/nemo_gym/nemo_server.py"
TOOL = {"type": "function", "name": "get_weather", "parameters": {"type": "object"}, "strict": False}


class ServerGroup:
    """Sums the CPU time and memory of several servers."""

    def __init__(self, servers: list[Server]) -> None:
        self.get_cpu_seconds = lambda: sum(server.get_cpu_seconds() for server in servers)
        self.get_rss_bytes = lambda: sum(server.get_rss_bytes() for server in servers)


def start_nemo(stack: ExitStack, model: Server) -> dict[str, Server]:
    kinds: dict[str, dict[str, Any]] = {
        "weather": {},
        "agent": {"model_server": "model", "resources_server": "weather"},
        "environment": {"resources_server": "weather", "agent_server": "agent"},
    }
    config = {key: {"is": key, "port": find_free_port(), **settings} for key, settings in kinds.items()}
    config["model"] = {"is": "model", "port": model.port}
    launch = partial(run_server, sys.executable, LAUNCHER, health="/docs")
    return {
        key: stack.enter_context(launch(key, "{port}", json.dumps(config), port=config[key]["port"])) for key in kinds
    }


def prepare_session_call(server: Server) -> bytes:
    seed = urllib.request.Request(f"{server.url}/seed_session", b"{}", {"Content-Type": "application/json"})
    with NO_PROXY_OPENER.open(seed) as response:
        return build_post_request(
            "/get_weather", WEATHER_ARGUMENTS, {"Cookie": response.headers["Set-Cookie"].partition(";")[0]}
        )


def build_run_requests(count: int) -> list[bytes]:
    """Build typed `/run` requests that both servers accept."""
    create_params = {
        "input": [{"role": "user", "content": "What is the weather in Oslo, Lima and Hanoi?"}],
        "tools": [TOOL],
    }
    row = {"responses_create_params": create_params, "cities": ["Oslo", "Lima", "Hanoi"]}
    task = {"task_id": {"taskset": "example_weather", "task_id": "trip"}, "task_input": row}
    return [
        build_post_request("/run", {"episode_id": {"rollout_id": f"r{index}", "attempt": 0}, "task": task})
        for index in range(count)
    ]


def check_result(body: bytes) -> None:
    result = json.loads(body).get("result") or {}
    if result.get("reward") != 1 or len(result["response"]["output"]) != 7:
        raise RuntimeError(f"expected reward 1 and 7 output items, got: {body!r}")


async def measure(report: Report) -> None:
    with ExitStack() as stack:
        floor, model = (stack.enter_context(run_baseline(name)) for name in ("floor", "model"))
        host = stack.enter_context(
            run_gym_host(*WEATHER_FLAGS, "--model-url", f"{model.url}/v1", "--model-api", "responses")
        )
        host_usage = host.get_cpu_seconds(), host.get_rss_bytes() / MIB
        nemo = start_nemo(stack, model)
        nemo_group: Any = ServerGroup(list(nemo.values()))
        for name, (cpu_seconds, rss_mib) in {
            "gym-host": host_usage,
            "NeMo Gym": (nemo_group.get_cpu_seconds(), nemo_group.get_rss_bytes() / MIB),
        }.items():
            report.add_result(f"start, CPU, {name}", cpu_seconds, "s")
            report.add_result(f"start, memory, {name}", rss_mib, "MiB")
        calls, weather, episodes = await prepare_weather_calls(host, 32), nemo["weather"], build_run_requests(160)
        costs = await measure_cpu_costs(
            {
                "tool call, floor": (floor, partial(send_requests, floor.port, calls, CALLS_PER_ROUND)),
                "tool call, gym-host": (host, partial(send_requests, host.port, calls, CALLS_PER_ROUND)),
                "tool call, NeMo Gym": (
                    weather,
                    partial(send_requests, weather.port, [prepare_session_call(weather)], CALLS_PER_ROUND),
                ),
                "/run, gym-host": (host, partial(send_requests, host.port, episodes, 160, on_response=check_result)),
                "/run, NeMo Gym": (
                    nemo_group,
                    partial(send_requests, nemo["environment"].port, episodes, 160, on_response=check_result),
                ),
            },
            9,
        )
    for name, cost in costs.items():
        report.add_result(name, cost * 1e6, "us")
    for operation in ("tool call", "/run"):
        report.add_result(
            f"{operation}, NeMo Gym / gym-host", costs[f"{operation}, NeMo Gym"] / costs[f"{operation}, gym-host"], "x"
        )


if __name__ == "__main__":
    main(measure)
