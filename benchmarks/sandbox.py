"""What a sandbox costs: `python benchmarks/sandbox.py [SCALE]`. It needs `plugins/sandbox` and bubblewrap.

The baseline is a bare bubblewrap start, which runs `true` with every namespace unshared. It alternates with whole
episodes in a `Host`, one at a time, and medians are reported. CPU time is system-wide, so use an idle machine.
"""

import asyncio
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import psutil

from gym_host import Host, environment
from gym_host_sandbox import open_sandbox
from gym_host_sandbox.bubblewrap.cgroup_discovery import find_cgroups
from harness import MIB, Report, main

SCALE = float(sys.argv[1]) if sys.argv[1:] else 1
ROUNDS, RUNS_PER_ROUND = 9, math.ceil(40 * SCALE)
OPEN_SANDBOXES = math.ceil(500 * SCALE)
EPISODES = math.ceil(2000 * SCALE)
IDLE_SECONDS = 5
"""Longer than the launcher's idle timeout."""
SYSTEM_MOUNTS = [
    argument for name in ("usr", "bin", "lib", "lib64") for argument in ("--ro-bind-try", f"/{name}", f"/{name}")
]
BASELINE_COMMAND = ["bwrap", "--unshare-all", "--as-pid-1", *SYSTEM_MOUNTS, "--proc", "/proc", "--dev", "/dev", "true"]
TASKS = [{"id": "command", "prompt": "Write 42.", "verify": False}, {"id": "verify", "prompt": "", "verify": True}]


@environment(tasks=TASKS)
async def shell(episode: Any) -> bool:
    sandbox = await open_sandbox(episode.cleanup, files={"notes.txt": "Write 42 to the file answer."})
    await (await episode.agent(tools=sandbox.tools(), sandbox=sandbox)).respond()
    output = (await sandbox.verify("cat answer")).stdout if episode.task.verify else episode.calls[0].output
    return bool(output == "42\n")


async def start_episode(host: Host, task: str) -> Any:
    episode = await host.open_episode(task_id=task)
    await episode.call("bash", {"command": "echo 42 >answer; echo 42"})
    return episode


async def finish_episode(episode: Any) -> None:
    state = await episode.turn("Done.")
    assert state.result.reward == 1, state


async def run_episode(host: Host, task: str) -> None:
    await finish_episode(await start_episode(host, task))


def get_cpu_time() -> float:
    """Return system-wide CPU time, since a process killed with its namespace is not counted in any parent's time."""
    return time.perf_counter() * (os.cpu_count() or 1) - psutil.cpu_times().idle - psutil.cpu_times().steal


async def measure_startup(report: Report, host: Host) -> None:
    async def run_baseline() -> None:
        subprocess.run(BASELINE_COMMAND, check=True)

    scenarios: dict[str, tuple[int, Callable[[], Awaitable[None]]]] = {
        "a bare bubblewrap start": (1, run_baseline),
        "an episode of one command": (1, lambda: run_episode(host, "command")),
        "the same with verify(), in a second sandbox": (2, lambda: run_episode(host, "verify")),
    }
    costs: dict[str, list[tuple[float, float]]] = {name: [] for name in scenarios}
    for _ in range(ROUNDS):
        for name, (_, run_once) in scenarios.items():
            started, cpu_start = time.perf_counter(), get_cpu_time()
            for _ in range(RUNS_PER_ROUND):
                await run_once()
            costs[name].append(
                ((time.perf_counter() - started) / RUNS_PER_ROUND, (get_cpu_time() - cpu_start) / RUNS_PER_ROUND)
            )
    for index, kind in enumerate(("time", "CPU")):
        baseline, *others = (statistics.median(sample[index] for sample in costs[name]) for name in scenarios)
        report.add_result(f"{kind} of a bare bubblewrap start", baseline * 1000, "ms")
        for (name, (sandboxes, _)), cost in zip(list(scenarios.items())[1:], others, strict=True):
            report.add_result(f"  {name}", cost * 1000, "ms")
            report.add_result("    for each sandbox", cost / sandboxes / baseline, "x", at_most=3.5)


def get_process_memory() -> int:
    """Return the sum of proportional set sizes, so that a shared page counts once."""
    return sum(
        process.memory_full_info().pss for process in (psutil.Process(), *psutil.Process().children(recursive=True))
    )


def get_kernel_memory() -> int:
    lines = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(lines[name].split()[0]) for name in ("Slab", "KernelStack", "PageTables", "Percpu", "Shmem")) * 1024


async def measure_open_sandboxes(report: Report, host: Host) -> None:
    before = get_process_memory(), get_kernel_memory()
    episodes = await asyncio.gather(*(start_episode(host, "command") for _ in range(OPEN_SANDBOXES)))
    process_memory, kernel_memory = (
        (current - initial) / OPEN_SANDBOXES / MIB
        for current, initial in zip((get_process_memory(), get_kernel_memory()), before, strict=True)
    )
    report.add_result(f"each of {OPEN_SANDBOXES} open sandboxes: its processes and the host", process_memory, "MiB")
    report.add_result("  with the kernel's memory", process_memory + kernel_memory, "MiB", at_most=3)
    await asyncio.gather(*map(finish_episode, episodes))


def count_resources() -> dict[str, int]:
    return {
        "processes": len(psutil.Process().children(recursive=True)),
        "mounts": len(Path("/proc/self/mountinfo").read_text().splitlines()),
        "files": len(list(Path(tempfile.gettempdir()).iterdir())),
        "cgroups": sum(  # another host's are not empty
            not path.read_text() for root in find_cgroups().values() for path in root.glob("gym-host-*/cgroup.procs")
        ),
        "open files": psutil.Process().num_fds(),
    }


async def measure_leaks(report: Report, host: Host) -> None:
    """Each episode starts a background process. A third use `verify()`, and a third are closed during a command."""
    await asyncio.sleep(IDLE_SECONDS)
    before, indices, sleep = count_resources(), iter(range(EPISODES)), ["sleep", f"600.{os.getpid()}"]

    async def run_worker() -> None:
        for index in indices:
            episode = await start_episode(host, "verify" if index % 3 else "command")
            await episode.call("bash", {"command": f"setsid {' '.join(sleep)} &"})
            if index % 3 < 2:
                await finish_episode(episode)
                continue
            call = asyncio.create_task(episode.call("bash", {"command": " ".join(sleep)}))
            await asyncio.sleep(0.005)
            await episode.close()
            await asyncio.gather(call, return_exceptions=True)

    await asyncio.gather(*(run_worker() for _ in range(8)))
    await asyncio.sleep(IDLE_SECONDS)
    leaked = {name: count - before[name] for name, count in count_resources().items()}
    leaked["processes"] += sum(process.info["cmdline"] == sleep for process in psutil.process_iter(["cmdline"]))
    for name, count in leaked.items():
        report.add_result(f"{name} left after {EPISODES:,} episodes", count, at_most=0)


async def measure(report: Report) -> None:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["TMPDIR"] = tempfile.tempdir = directory
        async with Host([shell]) as host:
            for benchmark in (measure_startup, measure_open_sandboxes, measure_leaks):
                await benchmark(report, host)


if __name__ == "__main__":
    main(measure)
