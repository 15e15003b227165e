"""The check that no tool blocks the event loop, on which every other episode of the worker runs."""

import asyncio
from collections.abc import AsyncIterator
from time import monotonic

from gym_host.episodes.tasks import Task
from gym_host.tools.records import Arguments
from gym_host.tools.specs import ToolResult
from gym_host_testing.checks.junk import build_junk_play
from gym_host_testing.checks.report import Finding
from gym_host_testing.checks.trials import Call, CheckContext, Play, intercept_calls

_STALL_THRESHOLD = 0.04
_POLL_INTERVAL = 0.002
_ROUND_COUNT = 4  # a stall counts only if every round has it: a first import or a busy machine is not the tool's fault
_HINT = "Write it as a plain def, which runs in a thread, or await its slow part, as with asyncio.to_thread()."


async def check_event_loop_blocking(context: CheckContext) -> AsyncIterator[Finding]:
    blocking: dict[str, float] = {}
    for task in context.opened_tasks:
        plays = [build_junk_play(only=tool["name"]) for tool in context.tools[task.task_id] if "name" in tool]
        for play in filter(None, [context.get_solution(task), *plays]):
            blocking |= await _find_repeated_stalls(context, task, play, reported_tools=set(blocking))
    for name, seconds in blocking.items():
        yield Finding(f"tool {name} blocks the event loop for {seconds * 1000:.0f} ms", _HINT)


async def _find_repeated_stalls(
    context: CheckContext, task: Task, play: Play, reported_tools: set[str]
) -> dict[str, float]:
    repeated = {
        name: seconds
        for name, seconds in (await _measure_stalls(context, task, play)).items()
        if name not in reported_tools
    }
    for _ in range(_ROUND_COUNT - 1):
        round_stalls = await _measure_stalls(context, task, play) if repeated else {}
        repeated = {
            name: min(seconds, round_stalls[name]) for name, seconds in repeated.items() if name in round_stalls
        }
    return repeated


async def _measure_stalls(context: CheckContext, task: Task, play: Play) -> dict[str, float]:
    """Return the longest event loop stall of each tool that reaches `_STALL_THRESHOLD` in one episode."""
    stalls: dict[str, float] = {}

    async def time_call(call: Call, name: str, arguments: Arguments) -> ToolResult:
        last_poll_time = monotonic()

        def record_gap() -> None:
            nonlocal last_poll_time
            gap, last_poll_time = monotonic() - last_poll_time, monotonic()
            if gap >= _STALL_THRESHOLD:
                stalls[name] = max(gap, stalls.get(name, 0))

        async def poll() -> None:
            while True:
                record_gap()
                await asyncio.sleep(_POLL_INTERVAL)

        poll_task = asyncio.create_task(poll())
        try:
            return await call(name, arguments)
        finally:
            poll_task.cancel()
            record_gap()

    await context.play(task, intercept_calls(play, time_call), is_solution=True)
    return stalls
