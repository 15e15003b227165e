"""The cost of `MCPToolset`, and what its episodes leave: `python benchmarks/mcp_toolset.py [EPISODES]`. Requires mcp 2.

A call is compared with `ClientSession.call_tool` over the SDK's own stdio transport, by the CPU time of this process,
in interleaved rounds. The server does no work. Then each episode starts a server that starts three children, one of
them a daemon. A third of the episodes are graded, a third are cancelled, and in a third the server crashes.
"""

import asyncio
import json
import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
from mcp import ClientSession, StdioServerParameters, stdio_client

import gym_host as gh
from harness import BENCHMARK_DIRECTORY, Report, main

SERVER = [sys.executable, "-I", "-S", str(BENCHMARK_DIRECTORY.parent / "tests/helpers/mcp_stdio_server.py")]
CALLS_PER_ROUND = 100
ROUND_COUNT = 15
CONCURRENCY = 8


@gh.environment(tasks=[{"prompt": "Go."}])
async def served(episode: gh.Episode) -> float:
    agent = await episode.agent(tools=[gh.MCPToolset(command=SERVER, cwd="${EPISODE_DIR}")])
    await agent.respond()
    return 1


async def measure_calls(report: Report) -> None:
    async with (
        stdio_client(StdioServerParameters(command=SERVER[0], args=SERVER[1:])) as streams,
        ClientSession(*streams) as session,
        gh.MCPToolset(command=SERVER) as toolset,
        gh.Host([served]) as host,
    ):
        await session.initialize()
        await session.list_tools()
        episode = await host.open_episode()
        callers = {"SDK client": session.call_tool, "MCPToolset": toolset.call, "MCPToolset in a Host": episode.call}
        costs: dict[str, list[float]] = {name: [] for name in callers}
        for _ in range(ROUND_COUNT):
            for name, call in callers.items():
                started = time.process_time()
                for _ in range(CALLS_PER_ROUND):
                    if (await call("echo", {"text": "Paris"})).is_error:
                        raise RuntimeError(f"a call through {name} failed")
                costs[name].append((time.process_time() - started) / CALLS_PER_ROUND)
    medians = {name: statistics.median(measured) for name, measured in costs.items()}
    for name, cost in medians.items():
        report.add_result(f"stdio call, {name}", cost * 1e6, "us")
    for name, bound in (("MCPToolset", 1.2), ("MCPToolset in a Host", None)):
        report.add_result(f"{name} / SDK client", medians[name] / medians["SDK client"], "x", at_most=bound)


async def measure_leftovers(report: Report, episode_count: int) -> None:
    processes: list[psutil.Process] = []
    indexes = iter(range(episode_count))

    async def play_episodes(host: gh.Host) -> None:
        for index in indexes:
            episode = await host.open_episode()
            processes.extend(map(psutil.Process, json.loads((await episode.call("spawn")).text)))
            if index % 3 == 0:
                await episode.turn("Done.")
            elif index % 3 == 1:
                await episode.call("exit")
            await episode.close()

    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        async with gh.Host([served]) as host:
            await asyncio.gather(*(play_episodes(host) for _ in range(CONCURRENCY)))
            running = [process for process in {*processes, *psutil.Process().children()} if process.is_running()]
            directories = list(Path(tempfile.gettempdir()).iterdir())
    report.add_result(f"processes left by {episode_count} episodes", len(running), at_most=0)
    report.add_result(f"directories left by {episode_count} episodes", len(directories), at_most=0)


async def measure(report: Report) -> None:
    logging.getLogger("gym_host").setLevel(logging.ERROR)
    await measure_calls(report)
    await measure_leftovers(report, int(sys.argv[1]) if sys.argv[1:] else 500)


if __name__ == "__main__":
    main(measure)
