"""Groups for online RL: `python benchmarks/groups.py [cpu] [memory] [--rollouts N]`.

cpu     The host's CPU time for a rollout in `POST /v1/groups`, with its training sequence, and for one `/run`.
        Both play the task `trip` with `--token-ids`: four calls to a scripted model over HTTP, and three tool calls.
memory  The resident memory of `iter_groups` and its `Host`, after a tenth of the rollouts and after all of them.
"""

import argparse
import functools
import json
import random

import psutil

import gym_host as gh
from harness import MIB, Report, build_post_request, main, measure_cpu_costs, run_baseline, run_gym_host, send_requests

GROUP_SIZE = 8
CONCURRENCY = 32


async def measure_cpu(report: Report, rollout_count: int) -> None:
    group_count = max(rollout_count // 100 // GROUP_SIZE, CONCURRENCY // GROUP_SIZE)
    flags = ("--plugin", "example_weather", "--token-ids")
    with run_baseline("tokens") as model, run_gym_host(*flags, "--model-url", f"{model.url}/v1") as host:

        def check_group(body: bytes) -> None:
            if len(json.loads(body)["sequences"]) != GROUP_SIZE:
                raise RuntimeError(f"expected {GROUP_SIZE} sequences: {body[:500]!r}")

        async def send_groups() -> int:
            request = build_post_request("/v1/groups", {"task_id": "trip", "group_size": GROUP_SIZE})
            options = {"connections": CONCURRENCY // GROUP_SIZE, "on_response": check_group}
            return GROUP_SIZE * await send_requests(host.port, [request], group_count, **options)

        requests = [build_post_request("/run", {"task_id": "trip"})]
        send_runs = functools.partial(
            send_requests, host.port, requests, group_count * GROUP_SIZE, connections=CONCURRENCY
        )
        costs = await measure_cpu_costs({"group": (host, send_groups), "run": (host, send_runs)}, rounds=9)
    report.add_result("/run, with token ids", costs["run"] * 1e3, "ms")
    report.add_result("a rollout in a group, with its sequence", costs["group"] * 1e3, "ms")
    report.add_result("rollout in a group / run", costs["group"] / costs["run"], "x", at_most=1)


async def measure_memory(report: Report, rollout_count: int) -> None:
    @gh.environment(tasks=[{"task_id": str(index), "prompt": "Go."} for index in range(1000)])
    async def mixed(episode):
        """A tenth of the tasks have uniform groups."""
        await (await episode.agent()).respond()
        return episode.task.task_id.endswith("0") or random.random()

    mixed.solution(lambda task, turn: "Done.")
    sizes = []
    async with gh.Host([mixed, "example_counter"], agent="reference") as host:
        groups = host.iter_groups(group_size=GROUP_SIZE, weights={"mixed": 9, "example_counter": 1}, skip_uniform=True)
        yielded_count = 0
        for target in (rollout_count // 10, rollout_count):
            while (yielded_count + groups.skipped_count) * GROUP_SIZE < target:
                await anext(groups)
                yielded_count += 1
            sizes.append(psutil.Process().memory_info().rss)
            report.add_result(f"resident memory after {target:,} rollouts", sizes[-1] / MIB, "MiB")
    report.add_result("last / first", sizes[1] / sizes[0], "x", at_most=1.05)


async def measure(report: Report) -> None:
    parts = {"cpu": measure_cpu, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=parts)
    parser.add_argument("--rollouts", type=int, default=100_000, help="A CPU round has a hundredth of them.")
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        await parts[name](report, arguments.rollouts)


if __name__ == "__main__":
    main(measure)
