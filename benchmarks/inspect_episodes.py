"""The `inspect` plugin against `inspect eval`: `python benchmarks/inspect_episodes.py [EPISODES]`.

Both play the same samples, 32 at once, with two tool calls each and one scripted model in another process. Reports this
process's CPU time per sample, without start-up, and its memory after EPISODES episodes (default 2,000) against that
after a quarter of them. `inspect eval` writes its log, without the live buffer that it keeps by default.
"""

import asyncio
import gc
import os
import statistics
import sys
import tempfile
import time

import inspect_ai
import psutil
from inspect_ai.dataset import Sample
from inspect_ai.model import get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import Tool, tool

import gym_host as gh
from gym_host.testing import ScriptedModel
from harness import MIB, Report, main

CONCURRENCY = 32
ROUNDS = 3
TASK = f"{__file__}@addition"


@tool
def add() -> Tool:
    async def execute(first: int, second: int) -> int:
        """Add two numbers.

        Args:
            first: A number.
            second: Another number.
        """
        return first + second

    return execute


@inspect_ai.task
def addition(size: int = 1) -> inspect_ai.Task:
    samples = [Sample("What is 1 + 2?", target="3") for _ in range(size)]
    return inspect_ai.Task(samples, solver=[use_tools(add()), generate()], scorer=includes())


async def serve_model() -> None:
    """Print the model's URL, and serve until standard input closes."""
    call = ScriptedModel.call("add", {"first": 1, "second": 2})
    async with ScriptedModel(lambda request: call if len(request["messages"]) < 5 else "3") as model:
        print(model.url, flush=True)
        await asyncio.to_thread(sys.stdin.read)


async def measure_inspect(url: str, sample_count: int) -> float:
    model = get_model("openai-api/test/agent", base_url=url, api_key="key", memoize=False)
    options = {"max_connections": CONCURRENCY, "log_realtime": False, "ctl_server": False}
    with tempfile.TemporaryDirectory() as directory:
        started = time.process_time()
        (log,) = await inspect_ai.eval_async(addition(sample_count), model=model, log_dir=directory, **options)
        assert log.results.scores[0].metrics["accuracy"].value == 1
        return time.process_time() - started


async def measure_host(host: gh.Host, group_count: int) -> float:
    started = time.process_time()
    for _ in range(group_count):
        assert (await host.run_group(group_size=CONCURRENCY)).rewards == [1] * CONCURRENCY
    return time.process_time() - started


def get_memory_bytes() -> int:
    gc.collect()
    return psutil.Process().memory_info().rss


async def measure(report: Report) -> None:
    os.environ["INSPECT_DISPLAY"] = "none"
    group_count = max(int(sys.argv[1] if sys.argv[1:] else 2000) // CONCURRENCY + 1, 4)
    pipe = asyncio.subprocess.PIPE
    server = await asyncio.create_subprocess_exec(sys.executable, __file__, "--model", stdin=pipe, stdout=pipe)
    try:
        url = (await server.stdout.readline()).decode().strip()
        async with gh.Host(["inspect"], settings={"task": TASK}, model="agent", model_url=url) as host:
            await measure_host(host, group_count // 4)
            early_bytes = get_memory_bytes()
            await measure_host(host, group_count - group_count // 4)
            report.add_result(f"memory after {group_count * CONCURRENCY} episodes", get_memory_bytes() / MIB, "MiB")
            report.add_result("  over that after a quarter", get_memory_bytes() / early_bytes, "x", at_most=1.05)
            await measure_inspect(url, 1)
            inspect_costs, host_costs = [], []
            for _ in range(ROUNDS):
                startup_seconds = await measure_inspect(url, 1)
                inspect_costs.append((await measure_inspect(url, CONCURRENCY + 1) - startup_seconds) / CONCURRENCY)
                host_costs.append(await measure_host(host, 1) / CONCURRENCY)
    finally:
        server.stdin.close()
        await server.wait()
    inspect_cost, host_cost = statistics.median(inspect_costs), statistics.median(host_costs)
    report.add_result("a sample under inspect eval", inspect_cost * 1000, "ms")
    report.add_result("an episode", host_cost * 1000, "ms")
    report.add_result("  over the sample", host_cost / inspect_cost, "x", at_most=1.2)


if __name__ == "__main__":
    if sys.argv[1:] == ["--model"]:
        asyncio.run(serve_model())
    else:
        main(measure)
