"""Leaving the last `Host` of an event loop restores its default executor."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

import gym_host as gh
from helpers.environments import define_environment


async def get_thread_name():
    return await asyncio.to_thread(lambda: threading.current_thread().name)


async def grade_thread_name(self, request, cleanup):
    await (await self.seed_agent(request, None, cleanup)).respond()
    return gh.Grade(reward=1, thread_name=await get_thread_name())


def create_host():
    return gh.Host([define_environment(grade_thread_name)])


@pytest.mark.parametrize("loop_factory", [asyncio.new_event_loop, uvloop.new_event_loop])
@pytest.mark.parametrize("has_own_executor", [False, True])
@pytest.mark.parametrize("first_to_leave", [0, 1], ids=["overlapping", "nested"])
def test_the_executor_is_restored_when_the_last_host_exits(loop_factory, has_own_executor, first_to_leave):
    async def run_hosts():
        loop = asyncio.get_running_loop()
        if has_own_executor:
            loop.set_default_executor(ThreadPoolExecutor(1, "own"))
        previous = getattr(loop, "_default_executor", None)
        hosts = [await create_host().__aenter__() for _ in range(2)]
        assert (await get_thread_name()).startswith("own") == has_own_executor
        await hosts.pop(first_to_leave).__aexit__()
        episode = await hosts[0].open_episode()
        assert (await episode.turn("Done.")).result.thread_name == "gym-host-tool"
        await hosts[0].__aexit__()
        assert getattr(loop, "_default_executor", None) is previous
        assert (await get_thread_name()).startswith("own") == has_own_executor

    asyncio.run(run_hosts(), loop_factory=loop_factory)


async def test_an_executor_that_was_set_inside_the_block_stays():
    async with create_host():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1, "own"))
    assert (await get_thread_name()).startswith("own")
