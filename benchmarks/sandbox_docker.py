"""The sandbox back end `docker`: `python benchmarks/sandbox_docker.py [ROUNDS [ANSWERS]]`.

It needs `plugins/sandbox`, root, podman and runc, and starts a Podman service of its own.

- Cost: whole episodes of one command in a `Host` alternate with the bare API calls, which create and start a container,
  run the command, read its exit code and remove the container. Medians are reported.
- Isolation: `ANSWERS` right answers (64 by default) are graded at the same time, beside agents that take all the CPU,
  memory, processes and ports that they may. Each test holds one fixed port, and needs 0.4 s of CPU within 4 s.
"""

import asyncio
import statistics
import sys
import time
from typing import Any

from aiodocker import Docker

from gym_host import Host, environment
from gym_host_sandbox import open_sandbox
from gym_host_sandbox.docker.testing import IMAGE, start_podman
from harness import Report, main

ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 40
ANSWERS = int(sys.argv[2]) if len(sys.argv) > 2 else 64
COMMAND = "echo 42 >answer; echo 42"
TEST = """
import socket, time
server = socket.create_server(("", 12355))
while time.process_time() < 0.4:
    pass
print(open("answer").read(), end="")
"""
HOLD_PORTS = (
    "import socket, time; servers = [socket.create_server(('', port)) for port in range(12000, 13000)]; time.sleep(900)"
)
GREEDY_COMMANDS = {
    "CPU": "for _ in {1..16}; do setsid timeout 900 bash -c 'while :; do :; done' & done",
    "memory": "timeout 900 bash -c 'while :; do tail /dev/zero; done' &",
    "processes": "timeout 900 perl -e 'while (1) { $pid = fork // sleep 1; sleep 900 if $pid eq 0 }' &",
    "ports": f'python3 -c "{HOLD_PORTS}" &',
}


@environment(tasks=[{"id": "command", "prompt": "Write 42."}, {"id": "verify", "prompt": "Write 42 to answer."}])
async def shell(episode: Any) -> bool:
    is_verified = episode.task.id == "verify"
    options: dict[str, Any] = {"network": True, "memory": "256MiB", "processes": 128} if is_verified else {}
    sandbox = await open_sandbox(episode.cleanup, backend="docker", image=IMAGE, **options)
    await (await episode.agent(tools=sandbox.tools(), sandbox=sandbox)).respond()
    if is_verified:
        return (await sandbox.verify("python3 -", input=TEST, timeout=4)).stdout == "42\n"
    return bool(episode.calls[0].output == "42\n")


async def start_episode(host: Host, task: str, command: str = COMMAND) -> Any:
    episode = await host.open_episode(task_id=task)
    await episode.call("bash", {"command": command})
    return episode


async def finish_episode(episode: Any) -> bool:
    state = await episode.turn("Done.")
    return state.result is not None and state.result.reward == 1


async def run_bare_calls(client: Docker) -> None:
    config = {"Image": IMAGE, "Cmd": ["sleep", "600"], "StopTimeout": 0, "HostConfig": {"NetworkMode": "none"}}
    container = await client.containers.create(config)
    await container.start()
    execution = await container.exec(["bash", "-c", COMMAND])
    async with execution.start() as stream:
        while await stream.read_out():
            pass
    assert (await execution.inspect())["ExitCode"] == 0
    await container.delete(force=True)


async def measure_cost(report: Report, host: Host, client: Docker) -> None:
    bare_times, episode_times = [], []
    for _ in range(ROUNDS):
        start_time = time.perf_counter()
        await run_bare_calls(client)
        bare_times.append(time.perf_counter() - start_time)
        assert await finish_episode(await start_episode(host, "command"))
        episode_times.append(time.perf_counter() - start_time - bare_times[-1])
    bare_time, episode_time = statistics.median(bare_times), statistics.median(episode_times)
    report.add_result("the bare API calls", bare_time * 1000, "ms")
    report.add_result("an episode of one command", episode_time * 1000, "ms")
    report.add_result("  as a multiple of the bare calls", episode_time / bare_time, "x", at_most=1.3)


async def measure_isolation(report: Report, host: Host) -> None:
    start_time = time.perf_counter()
    greedy_episodes = [await start_episode(host, "verify", command) for command in GREEDY_COMMANDS.values()]
    episodes = await asyncio.gather(*(start_episode(host, "verify") for _ in range(ANSWERS)))
    results = await asyncio.gather(*map(finish_episode, episodes))
    await asyncio.gather(*(episode.close() for episode in greedy_episodes))
    report.add_result(f"of {ANSWERS} right answers, those that did not score 1", results.count(False), at_most=0)
    report.add_result("  the time for all", time.perf_counter() - start_time, "s")


async def measure(report: Report) -> None:
    with start_podman() as service:
        async with Host([shell]) as host, Docker(service.url) as client:
            if ROUNDS:
                await measure_cost(report, host, client)
            if ANSWERS:
                await measure_isolation(report, host)


if __name__ == "__main__":
    main(measure)
