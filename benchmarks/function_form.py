"""The overhead of `@environment` and typed arguments: `python benchmarks/function_form.py`.

The same counter is written as a class whose tool takes a Pydantic model, and as a function whose tool is a closure.
Both run in a `Host`, so that socket overhead does not mask the difference. An episode consists of `open_episode`, three
tool calls and a turn. Reports the median CPU time of interleaved rounds.
"""

import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import BaseModel

from gym_host import Environment, Grade, Host, TypedToolset, environment, episode_tool
from harness import Report, main

TASKS = [{"prompt": "Add 3 to the counter.", "target": 3}]
ROUNDS = 200
EPISODES_PER_ROUND = 25


class Increment(BaseModel):
    by: int


class Counter:
    count = 0

    @episode_tool
    async def increment(self, arguments: Increment) -> int:
        """Add to the counter."""
        self.count += arguments.by
        return self.count


class ClassEnvironment(Environment):
    name = "as_class"

    def tasks(self) -> list[dict[str, Any]]:
        return TASKS

    async def run(self, request: Any, cleanup: Any) -> Grade:
        served_tools = await self.serve_tools(request, TypedToolset(counter := Counter()), cleanup)
        await (await self.seed_agent(request, served_tools, cleanup)).respond()
        return Grade(reward=counter.count == request.task.target)


@environment(tasks=TASKS)
async def as_function(episode: Any) -> bool:
    count = 0

    async def increment(by: int) -> int:
        """Add to the counter."""
        nonlocal count
        count += by
        return count

    await (await episode.agent(tools=[increment])).respond()
    return bool(count == episode.task.target)


async def run_episodes(host: Host, name: str) -> None:
    for _ in range(EPISODES_PER_ROUND):
        episode = await host.open_episode(environment=name)
        for _ in range(3):
            await episode.call("increment", {"by": 1})
        result = (await episode.turn("Done.")).result
        assert result is not None and result.reward == 1


async def run_tool_calls(host: Host, name: str) -> None:
    async with await host.open_episode(environment=name) as episode:
        for _ in range(10 * EPISODES_PER_ROUND):
            await episode.call("increment", {"by": 1})


async def measure_median_seconds(host: Host, workload: Callable[[Host, str], Awaitable[None]]) -> list[float]:
    seconds: dict[str, list[float]] = {"as_class": [], "as_function": []}
    for _ in range(ROUNDS):
        for name, rounds in seconds.items():
            started = time.process_time()
            await workload(host, name)
            rounds.append(time.process_time() - started)
    return [statistics.median(rounds) for rounds in seconds.values()]


async def measure(report: Report) -> None:
    async with Host([ClassEnvironment, as_function]) as host:
        for label, workload, count, max_ratio in (
            ("episode", run_episodes, EPISODES_PER_ROUND, 1.15),
            ("call", run_tool_calls, 10 * EPISODES_PER_ROUND, 1.03),
        ):
            class_seconds, function_seconds = await measure_median_seconds(host, workload)
            report.add_result(f"{label}, class form", class_seconds / count * 1e6, "µs")
            report.add_result(
                f"{label}, function form / class form", function_seconds / class_seconds, "x", at_most=max_ratio
            )


if __name__ == "__main__":
    main(measure)
