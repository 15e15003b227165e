"""No sandbox lowers another's score. Every busy program ends with its sandbox, or after a minute."""

import asyncio
import os
import subprocess

import psutil
import pytest

from gym_host import EpisodeError, Host, environment, evaluate_async
from gym_host_sandbox import machine_load, open_sandbox
from gym_host_sandbox.bubblewrap import launcher_client

SPIN = "setsid timeout 60 sh -c 'while :; do :; done'"
COMPUTE = "python3 -Sc 'import time\nwhile time.process_time() < 0.4: pass\nprint(42)'"


@pytest.fixture(params=["cgroup", "measured"])
def launcher(request, monkeypatch):
    """A launcher of its own on one core, with the machine's cgroups or with none."""
    monkeypatch.setattr(launcher_client.Launcher, "_instances", {})
    if request.param == "measured":
        monkeypatch.setattr(launcher_client, "find_cgroups", dict)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(cores)])
    yield
    os.sched_setaffinity(0, cores)


@pytest.mark.slow
async def test_busy_neighbours_do_not_use_up_a_verifiers_timeout(launcher, create_sandbox):
    await (await create_sandbox()).run(f"for n in $(seq 8); do {SPIN} & done")
    sandboxes = [await create_sandbox() for _ in range(6)]
    results = await asyncio.gather(*(sandbox.verify(COMPUTE, timeout=1.5) for sandbox in sandboxes))
    assert [result.stdout for result in results] == ["42\n"] * 6


@pytest.mark.slow
async def test_busy_neighbours_do_not_use_up_a_turns_timeout(launcher, create_sandbox):
    @environment(tasks=[{"prompt": "Compute."}])
    async def timed(episode):
        sandbox = await open_sandbox(episode.cleanup)
        turn = await (await episode.agent(tools=sandbox.tools(timeout=1.5))).respond(timeout=3)
        return not turn.stopped and episode.calls[0].output == "42\n"

    neighbours = [await create_sandbox() for _ in range(10)]
    await asyncio.gather(*(sandbox.run("true") for sandbox in neighbours))
    async with Host([timed], tool_timeout=3) as host:
        await asyncio.gather(*(sandbox.run(f"{SPIN} &") for sandbox in neighbours))
        episode = await host.open_episode()
        await episode.call("bash", {"command": COMPUTE})
        assert (await episode.turn("Done.")).result.reward == 1


@pytest.mark.slow
@pytest.mark.parametrize("command", ["sleep 60", f"for n in 1 2 3; do {SPIN} & done; wait"])
async def test_a_sandboxs_own_sleep_and_jobs_use_up_its_timeout(launcher, create_sandbox, command):
    await (await create_sandbox()).run(f"{SPIN} &")
    assert (await (await create_sandbox()).verify(command, timeout=0.5)).timed_out


async def test_memory_limit_kills_the_largest_process_and_counts_shared_pages_once(launcher, create_sandbox):
    sandbox = await create_sandbox(memory="64MiB")
    fork = "import os, time; data = b'x' * (30 << 20); os.fork(); os.fork(); time.sleep(0.3); os.write(1, b'+')"
    assert (await sandbox.run("python3 -S - | cat", input=fork)).stdout == "++++"
    for allocate in ("b'x' * (200 << 20)", "mmap.mmap(-1, 200 << 20, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)"):
        script = f"import mmap, time; data = {allocate}; time.sleep(30)"
        assert (await sandbox.run("python3 -S -; echo $?", input=script)).stdout == "137\n"


MEMFD = "os.write(os.memfd_create('data'), bytes(1 << 20))"
SEGMENT = (
    "address = libc.shmat(libc.shmget(0, 1 << 20, 0o600), None, 0); "
    "ctypes.memset(address, 1, 1 << 20); libc.shmdt(ctypes.c_void_p(address))"
)


@pytest.mark.parametrize("allocate_mib", [MEMFD, SEGMENT], ids=["memfd", "system-v"])
async def test_memory_limit_counts_shared_memory_that_no_process_maps(launcher, create_sandbox, allocate_mib):
    sandbox = await create_sandbox(memory="64MiB")
    script = (
        "import ctypes, os, sys, time; libc = ctypes.CDLL(None); libc.shmat.restype = ctypes.c_void_p\n"
        f"for _ in range(int(sys.argv[1])): {allocate_mib}\ntime.sleep(float(sys.argv[2]))"
    )
    assert (await sandbox.run("python3 -S - 20 0.2", input=script)).exit_code == 0
    assert (await sandbox.run("python3 -S - 100 30", input=script)).exit_code == 137
    assert (await sandbox.verify("echo graded")).stdout == "graded\n"


@pytest.mark.parametrize(("used_count", "expected"), [(24_000, None), (32_000, 96)])
def test_thread_allowance_is_a_share_of_the_free_threads(monkeypatch, used_count, expected):
    monkeypatch.setattr(machine_load, "_read_thread_limit", lambda: 32_768)
    monkeypatch.setattr(machine_load, "count_machine_threads", lambda: (1, used_count))
    assert machine_load.compute_thread_allowance() == expected


@pytest.mark.parametrize("method", ["run", "verify"])
async def test_largest_sandbox_is_evicted_when_few_process_ids_are_free(create_sandbox, monkeypatch, method):
    large, small = await create_sandbox(), await create_sandbox()
    await small.run("sleep 60 &")
    monkeypatch.setattr("gym_host_sandbox.runtime.compute_thread_allowance", lambda: 24)
    with pytest.raises(EpisodeError, match="few free process IDs") as raised:
        await getattr(large, method)("for n in {1..30}; do sleep 60 & done; wait")
    assert (raised.value.kind, raised.value.terminal) == ("starved", False)
    assert (await small.verify("echo graded")).stdout == "graded\n"


async def test_verifier_that_is_killed_from_outside_runs_again(sandbox, unique_sleep):
    sleep_command, _ = unique_sleep
    verifying = asyncio.create_task(sandbox.verify(f"exec {sleep_command}"))
    for signal_name in ("kill", "terminate"):
        async with asyncio.timeout(60):
            while not (
                found := [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == sleep_command.split()]
            ):
                await asyncio.sleep(0.01)
        getattr(found[0], signal_name)()
        await asyncio.to_thread(found[0].wait, 30)
    assert (await verifying).exit_code == 143
    assert (await sandbox.verify("kill -9 $$")).exit_code == 137


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_64_right_answers_score_1_beside_agents_that_take_all_they_may(create_sandbox):
    hold_port = "import socket, time; s = socket.create_server(('', 12355)); time.sleep({})"
    test = f'python3 -Sc "{hold_port.format(0.2)}" && {COMPUTE.replace("0.4", "0.1")} && cat answer'

    @environment(tasks=[{"prompt": f"Write 42, task {index}."} for index in range(64)])
    async def crowded(episode):
        sandbox = await open_sandbox(episode.cleanup, memory="64MiB")
        await (await episode.agent(tools=sandbox.tools(timeout=2))).respond(timeout=30)
        return (await sandbox.verify(test, timeout=2)).stdout == "42\n42\n"

    @crowded.solution
    async def solve(task, turn):
        await turn.call("bash", {"command": "echo 42 >answer"})

    for _ in range(2):
        await (await create_sandbox(memory="64MiB", processes=48)).run(
            f'python3 -Sc "{hold_port.format(600)}" & for n in $(seq 6); do {SPIN} & done; '
            "for n in $(seq 12); do python3 -Sc 'import time; d = b\"x\" * (38 << 20); time.sleep(600)' & done"
        )
    evaluation = await evaluate_async([crowded], agent="reference", concurrency=64)
    assert [rollout["reward"] for rollout in evaluation.rollouts] == [1] * 64


NETWORK_SCRIPT = """
import asyncio, socket
from gym_host import Cleanup
from gym_host_sandbox import open_sandbox

async def main():
    loopback, outside = socket.create_server(("127.0.0.1", 8001)), socket.create_server(("192.0.2.1", 8002))
    first, second = [await open_sandbox(Cleanup(), network=True) for _ in range(2)]
    serve = "python3 -Sc 'from socket import *; s = create_server((str(), 12355)); open(\\"up\\", \\"w\\"); s.accept()'"
    await first.run(f"{serve} & until [ -e up ]; do sleep 0.01; done")

    async def find_reachable(run):
        targets = "192.0.2.1/8002 127.0.0.1/8001 10.0.2.2/8001 10.0.2.3/8001 10.0.2.100/12355 192.0.2.1/12355"
        return (await run(f'for t in {targets}; do timeout 2 bash -c ": >/dev/tcp/$t" && echo $t; done')).stdout

    assert await find_reachable(second.run) == await find_reachable(second.verify) == "192.0.2.1/8002\\n"
    assert (await second.verify(f"{serve} & until [ -e up ]; do sleep 0.01; done", timeout=20)).exit_code == 0
    await second.set_network(False)
    assert await find_reachable(second.run) == await find_reachable(second.verify) == ""
    await second.set_network(True)
    assert await find_reachable(second.run) == "192.0.2.1/8002\\n"
    await asyncio.gather(first.close(), second.close())
"""


@pytest.mark.slow
def test_network_reaches_outside_but_not_the_hosts_loopback_or_a_neighbour(run_as_user):
    """The host runs in a new network namespace, where 192.0.2.1 stands for another machine."""
    setup = 'ip link set lo up && ip address add 192.0.2.1/32 dev lo && exec "$@"'
    options = ["--net"] if os.geteuid() == 0 else ["--net", "--map-current-user", "--keep-caps"]
    command = run_as_user(NETWORK_SCRIPT + "asyncio.run(main())")
    subprocess.run(["unshare", *options, "sh", "-c", setup, "sh", *command], check=True, cwd="/")
