"""The `timeout` of `run_in_process` excludes the time in which its threads and children wait for a processor."""

import asyncio
import sys

import pytest

from gym_host import run_in_process
from helpers.cpu_functions import burn_cpu, repeat_on_one_processor, run_in_children, run_in_threads

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports these waits")]


@pytest.mark.parametrize("function", [run_in_threads, run_in_children])
@pytest.mark.parametrize("repeat_count", [1, 25])
async def test_cpu_contention_from_other_calls_is_excluded_from_timeout(function, repeat_count):
    await asyncio.gather(*(run_in_process(repeat_on_one_processor, 1, burn_cpu, 0.01) for _ in range(4)))
    busy_calls = [asyncio.create_task(run_in_process(repeat_on_one_processor, 1, burn_cpu, 30)) for _ in range(3)]
    try:
        arguments = (repeat_count, function, 1, 0.5 / repeat_count)
        assert await run_in_process(repeat_on_one_processor, *arguments, timeout=1.5) == "finished"
    finally:
        for call in busy_calls:
            call.cancel()
        await asyncio.wait(busy_calls)


@pytest.mark.parametrize("function", [run_in_threads, run_in_children])
async def test_waiting_for_own_threads_or_children_counts_towards_timeout(function):
    with pytest.raises(TimeoutError):
        await run_in_process(repeat_on_one_processor, 1, function, 8, 0.4, timeout=0.5)
