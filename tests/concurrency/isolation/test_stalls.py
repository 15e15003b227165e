"""A worker that is stuck or has crashed is detected, logged and replaced."""

import asyncio
import contextlib
import time

import httpx
import pytest

from gym_host import Client, Grade, Host
from helpers.environments import define_environment
from helpers.servers import create_http_client, open_episode
from helpers.waiting import wait_until


async def inject_fault(url, where, how):
    task = {"task_id": "t", "prompt": "Go.", "where": where, "how": how}
    body = {"episode_id": {"rollout_id": "guilty"}, "task": {"task_id": {"taskset": "t", "task_id": "t"}}}
    async with create_http_client(url) as http:
        with contextlib.suppress(httpx.TransportError):
            await http.post("/run", json={**body, "task": {**body["task"], "task_input": task}})


@pytest.mark.slow
@pytest.mark.parametrize(("where", "how"), [("grader", "spin"), ("in_thread", "power"), ("on_loop", "segfault")])
async def test_stalled_single_worker_logs_its_stack_and_exits(start_host, unruly, get_fault_line, where, how):
    host = start_host("--plugin", unruly, "--agent", "reference", "--stall-timeout", 1.5)
    await inject_fault(host.url, where, how)
    assert host.process.wait(60) != 0 and f'unruly.py", line {get_fault_line(how)}' in host.output
    assert how != "spin" or "(--stall-timeout) by rollout 'guilty' of unruly" in host.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "how"),
    [
        *(pytest.param(*fault, marks=pytest.mark.slow) for fault in [("grader", "sleep"), ("in_thread", "segfault")]),
        ("in_thread", "power"),
    ],
)
async def test_stalled_worker_is_logged_excluded_from_routing_and_replaced(
    start_host, unruly, get_fault_line, where, how
):
    host = start_host("--plugin", unruly, "--agent", "reference", "--stall-timeout", 4, "--workers", 2)

    async def wait_for_workers(count):
        async with asyncio.timeout(60):
            while f"gym_host_workers {count}" not in (await http.get("/metrics")).text:
                await asyncio.sleep(0.05)

    async with create_http_client(host.url) as http:
        faulty, other = {(await open_episode(http))[0]["tool_accesses"][0]["base_url"] for _ in range(2)}
    injection = asyncio.create_task(inject_fault(faulty, where, how))
    async with create_http_client(other) as http, Client(other) as client:
        if how != "segfault":
            await wait_for_workers(1)
            opened = [await client.open_episode() for _ in range(6)]  # each has a key, which picks a worker
            assert {episode.tool_accesses[0].base_url for episode in opened} == {other}
        await injection
        await wait_until(lambda: "Starting a replacement" in host.output)
        await wait_for_workers(2)
    assert f"unruly.py, line {get_fault_line(how)}, in rollout 'guilty' of unruly" in host.output
    assert f'unruly.py", line {get_fault_line(how)} in misbehave' in host.output


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
async def test_a_worker_with_too_many_stuck_threads_is_replaced_or_exits(start_host, unruly, workers):
    limits = ("--tool-threads", 4, "--tool-timeout", 0.1, "--grace-period", 0)
    host = start_host("--plugin", unruly, "--agent", "reference", *limits, "--workers", workers)
    async with create_http_client(host.url) as http:
        url = (await open_episode(http))[0]["tool_accesses"][0]["base_url"]
    await asyncio.gather(*(inject_fault(url, "in_thread", "sleep") for _ in range(16)))
    await wait_until(lambda: "Starting a replacement" in host.output if workers > 1 else host.process.poll() == 1)
    assert "16 threads are stuck" in host.output


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
async def test_slow_startup_is_not_a_stall(start_host, unruly, workers):
    host = start_host("--plugin", unruly, "--set", "start_seconds=3.5", "--stall-timeout", 1, "--workers", workers)
    async with create_http_client(host.url) as http:
        assert (await open_episode(http))[0]["status"] == "waiting"


async def test_in_process_host_logs_a_stall_without_exiting(caplog):
    async def run(self, request, cleanup):
        deadline = time.monotonic() + 30
        while "--stall-timeout" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
        await (await self.seed_agent(request, None, cleanup)).respond()
        return Grade(reward=1)

    async with Host([define_environment(run)], stall_timeout=0.2) as host:
        assert (await (await host.open_episode(episode_id="slow")).turn("Done.")).result.reward == 1
    assert "(--stall-timeout) by rollout 'slow' of test" in caplog.text and "in run" in caplog.text
