"""Each host has its own thread pool, which stuck threads do not exhaust."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gym_host import Host, episode_tool
from helpers.environments import define_tool_environment
from helpers.servers import http_host, open_episode


@pytest.fixture
def tools():
    released, barriers, hanging = threading.Event(), {}, []

    class Tools:
        @episode_tool
        def hang(self) -> None:
            hanging.append(self)
            released.wait(100)

        @episode_tool
        async def hang_in_thread(self) -> None:
            await asyncio.to_thread(self.hang)

        @episode_tool
        def quick(self) -> str:
            return "done"

        @episode_tool
        def meet(self) -> None:
            barriers.setdefault("all", threading.Barrier(60)).wait(60)

        @episode_tool
        async def meet_in_thread(self) -> None:
            await asyncio.to_thread(self.meet)

    Tools.release, Tools.hanging = released.set, hanging
    yield Tools
    released.set()


async def call_tool(http, tool):
    return await http.post(f"/{tool}", headers=(await open_episode(http))[1])


async def wait_for_text(http, path, text):
    async with asyncio.timeout(20):
        while text not in (answer := await http.get(path)).text:
            await asyncio.sleep(0.02)
    return answer.status_code


@pytest.mark.parametrize("tool", ["hang", "hang_in_thread"])
async def test_stuck_threads_are_replaced_counted_and_fail_readiness_at_the_limit(tools, tool):
    async def hang_until(count):
        """A garbage collection can use up a call's time before it has a thread, so such a call is made again."""
        while (missing := count - len(tools.hanging)) > 0:
            answers = await asyncio.gather(*(call_tool(http, tool) for _ in range(missing)))
            assert {item.status_code for item in answers} == {504}
            await asyncio.sleep(0.1)

    async with http_host(define_tool_environment(tools), tool_threads=4, tool_timeout=0.3) as http:
        await hang_until(8)
        await wait_for_text(http, "/metrics", "gym_host_threads_stuck 8")
        assert ((await call_tool(http, "quick")).text, (await http.get("/readyz")).status_code) == ("done", 200)
        await hang_until(16)
        assert await wait_for_text(http, "/readyz", "too many threads are stuck") == 503
        tools.release()
        await wait_for_text(http, "/metrics", "gym_host_threads_stuck 0")
        assert (await http.get("/readyz")).status_code == 200


@pytest.mark.parametrize("tool", ["meet", "meet_in_thread"])
async def test_thread_limit_is_per_host(tools, tool):
    async with Host([define_tool_environment(tools)]) as host, Host([define_tool_environment(tools)], tool_threads=1):
        episodes = [await host.open_episode() for _ in range(60)]
        assert not any(result.is_error for result in await asyncio.gather(*(item.call(tool) for item in episodes)))


async def test_work_outside_episodes_uses_the_programs_executor(tools):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1, "mine"))
    async with Host([define_tool_environment(tools)]):
        assert (await asyncio.to_thread(threading.current_thread)).name.startswith("mine")
