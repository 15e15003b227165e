"""`run_in_process`: its limits, its errors, and where its functions may come from."""

import asyncio
import ctypes
import functools
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest

from gym_host import EpisodeError, Host, run_in_process
from gym_host.concurrency.subprocesses import pool
from helpers.process_functions import (
    Point,
    Prefixed,
    TwoParts,
    allocate,
    fail,
    fail_with_lock,
    fill_shared,
    move_point,
    spawn_children,
    touch_and_sleep,
)
from helpers.servers import create_http_client, open_episode, submit_turn
from helpers.waiting import wait_until

pytestmark = pytest.mark.slow

MIB = 2**20


def move_in_test_module(point):
    return move_point(point)


def have_exited(pids):
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE:
                return False
    return True


@pytest.fixture(scope="module", autouse=True)
def close_idle_processes():
    yield
    pool.shared.close_idle()


def test_one_warm_process_serves_one_event_loop_after_another():
    pids = {asyncio.run(run_in_process(os.getpid)) for _ in range(3)}
    assert len(pids) == 1 and os.getpid() not in pids
    assert asyncio.run(run_in_process(functools.partial(move_point, by=2), Point(1))) == Point(3)
    assert asyncio.run(run_in_process(move_in_test_module, Point(1))) == Point(2)


async def test_function_exception_is_reraised_and_the_process_is_reused():
    pid = await run_in_process(os.getpid)
    with pytest.raises(TwoParts, match=r"^a: b$") as caught:
        await run_in_process(fail, TwoParts, "a", "b")
    assert caught.value.why == "b" and "in fail" in str(caught.value.__cause__)
    with pytest.raises(Prefixed, match=r"^bad sum$"):
        await run_in_process(fail, Prefixed, "sum")
    with pytest.raises(KeyError, match="lock"):
        await run_in_process(fail_with_lock)
    with pytest.raises(EpisodeError) as failed:
        await run_in_process(fail, functools.partial(EpisodeError, kind="judge", terminal=True), "down")
    assert (failed.value.kind, failed.value.terminal) == ("judge", True)
    with pytest.raises(SystemExit, match="3"):
        await run_in_process(sys.exit, 3)
    for cls in (KeyboardInterrupt, asyncio.CancelledError, StopIteration):
        with pytest.raises(RuntimeError, match=cls.__name__):
            await run_in_process(fail, cls)
    assert await run_in_process(os.getpid) == pid


async def test_invalid_function_argument_result_or_limit_is_named_in_the_error():
    def nested():
        pass

    for function in (lambda: 1, nested, functools.partial(nested), asyncio.sleep, "move_point"):
        with pytest.raises(TypeError, match="top level of a module"):
            await run_in_process(function)
    with pytest.raises(TypeError, match=r"move_point, or an argument, cannot be sent.*lock"):
        await run_in_process(move_point, threading.Lock())
    with pytest.raises(TypeError, match=r"the result cannot be sent.*lock"):
        await run_in_process(threading.Lock)
    for limit in ({"timeout": 0}, {"timeout": float("nan")}, {"memory": -1}):
        with pytest.raises(ValueError, match="positive"):
            await run_in_process(os.getpid, **limit)


async def test_blocked_event_loop_does_not_time_out_a_call(tmp_path):
    call = asyncio.create_task(run_in_process(touch_and_sleep, tmp_path / "started", 0.05, timeout=0.4))
    await wait_until((tmp_path / "started").exists)
    ctypes.PyDLL(None).usleep(600_000)  # holds the GIL too
    assert await call == "rested"


async def test_memory_limit_counts_only_the_calls_allocations():
    pid = await run_in_process(os.getpid)
    await run_in_process(allocate, 64 * MIB, True)
    assert len(await run_in_process(bytes, 12 * MIB, memory=16 * MIB)) == 12 * MIB
    assert await run_in_process(allocate, 64 * MIB) == 64 * MIB
    with pytest.raises(MemoryError, match=f"allocate .* {16 * MIB} bytes"):
        await run_in_process(allocate, 64 * MIB, memory=16 * MIB)
    assert have_exited([pid])
    with pytest.raises(MemoryError):
        await run_in_process(fill_shared, 48 * MIB, memory=16 * MIB)


@pytest.mark.parametrize("ending", ["timeout", "cancel", "crash"])
async def test_the_process_is_killed_with_its_children(tmp_path, ending):
    pids = tmp_path / "pids"
    then, timeout = "crash" if ending == "crash" else "sleep", 0.3 if ending == "timeout" else None
    call = asyncio.create_task(run_in_process(spawn_children, pids, then, timeout=timeout))
    await wait_until(pids.exists)
    if ending == "cancel":
        call.cancel()
    error, expected_message = {
        "timeout": (TimeoutError, "spawn_children passed its time limit of 0.3 s"),
        "cancel": (asyncio.CancelledError, None),
        "crash": (RuntimeError, "spawn_children was killed by SIGKILL"),
    }[ending]
    with pytest.raises(error, match=expected_message):
        await call
    await wait_until(lambda: have_exited(pids.read_text().split()))


async def test_queued_call_excludes_its_wait_and_survives_failures_of_earlier_calls(monkeypatch):
    monkeypatch.setattr(pool, "shared", pool.ProcessPool(1))
    slow, exits, dropped, healthy = (
        asyncio.create_task(run_in_process(*call, timeout=0.3))
        for call in [(time.sleep, 30), (os._exit, 7), (time.sleep, 30), (os.getpid,)]
    )
    await asyncio.sleep(0)
    dropped.cancel()
    pid = await healthy
    assert isinstance(slow.exception(), TimeoutError) and "exited with status 7" in str(exits.exception())
    os.kill(pid, signal.SIGKILL)  # while it is idle
    await wait_until(lambda: have_exited([pid]))
    assert await run_in_process(abs, -1) == 1
    pool.shared.close()


PLUGIN = """
import os, time
from dataclasses import dataclass
from gym_host import Environment, Grade, hookimpl, run_in_process

time.sleep(0.3)

@dataclass
class Answer:
    text: str

class Unreadable(Exception):
    pass

def read(answer):
    print("printed by the grader")
    if not answer.text.isdigit():
        raise Unreadable(answer.text)
    return Answer(answer.text.lstrip("0")), os.getpid()

class Digits(Environment):
    name = "digits"

    def tasks(self):
        return [{"task_id": "t", "prompt": "Say 7."}]

    async def run(self, request, cleanup):
        turn = await (await self.seed_agent(request, None, cleanup)).respond()
        try:
            answer, pid = await run_in_process(read, Answer(turn.text), timeout=0.25)
        except Unreadable:
            return Grade(reward=-1)
        return Grade(reward=answer == Answer("7"), pid=pid)

@hookimpl
def gym_environments():
    return [Digits]
"""


async def test_one_file_plugin_function_runs_in_two_hosts(tmp_path):
    (plugin := tmp_path / "digits.py").write_text(PLUGIN)
    async with Host([plugin]) as first, Host([plugin]) as second:
        for host in (first, second):
            results = [(await (await host.open_episode()).turn(text)).result for text in ("x", "07")]
            assert [result.reward for result in results] == [-1, 1]
    assert not psutil.pid_exists(results[1].pid)


async def test_one_file_plugin_function_runs_in_server_workers(tmp_path, start_host):
    (plugin := tmp_path / "digits.py").write_text(PLUGIN)
    host = start_host("--plugin", plugin, "--workers", 2, env={"PYTHONWARNINGS": "error"})
    async with create_http_client(host.url) as http:
        result = (await submit_turn(http, (await open_episode(http))[0], "07"))["result"]
    host.process.terminate()
    assert result["reward"] == 1 and host.process.wait() == 0
    assert have_exited([result["pid"]]) and "Warning" not in host.output


SCRIPT = """
import asyncio, dataclasses, functools, os, re, subprocess, sys
from gym_host import run_in_process

print("the script ran", flush=True)

@dataclasses.dataclass
class Number:
    value: int

    def scaled(self):
        return self.value * SCALE

class Odd(Exception):
    pass

@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def compute(number):
    print("printed"), os.write(1, b"written")
    if number.value % 2:
        raise Odd
    return Number(fibonacci(number.value))

def hold_the_gil():
    print(os.getpid(), subprocess.Popen(["sleep", "30"]).pid, flush=True)
    re.match("(a+)+$", "a" * 29 + "b")

async def main():
    global SCALE
    SCALE = 1
    result = await run_in_process(compute, Number(10))
    SCALE = 2
    assert result == Number(55) and result.scaled() == 110
    try:
        await run_in_process(compute, Number(1))
    except Odd:
        print(file=sys.stderr)
        await run_in_process(hold_the_gil)

try:
    asyncio.run(main())
except KeyboardInterrupt:
    pass
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
async def test_main_script_is_not_rerun_and_leaves_no_process(tmp_path, stop):
    script = tmp_path / "script.py"
    command = [sys.executable, "-W", "error", script]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    default_interrupt = f"import signal; signal.signal({int(signal.SIGINT)}, signal.default_int_handler)\n"
    script.write_text(default_interrupt + SCRIPT)  # a shell's background job ignores it
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        *printed, pids = (process.stderr.readline() for _ in range(4))
        os.killpg(process.pid, stop)
        assert "".join(printed) == "printed\nwrittenprinted\nwritten\n"
        await wait_until(lambda: have_exited(pids.split()), timeout=5)
        assert (process.stdout.read(), process.stderr.read()) == ("the script ran\n", "")
    assert process.returncode == (0 if stop == signal.SIGINT else -stop)
