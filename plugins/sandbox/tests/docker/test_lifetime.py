"""Engines that are missing or down, and the removal of what a sandbox created."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gym_host import ConfigurationError, EpisodeError
from gym_host_sandbox import check_backend
from gym_host_sandbox.docker.testing import IMAGE

HOST_SCRIPT = f"""
import asyncio
from gym_host import Cleanup
from gym_host_sandbox import open_sandbox

async def main():
    sandbox = await open_sandbox(Cleanup(), backend="docker", image="{IMAGE}", network=True)
    await sandbox.run("sleep 600 &")
    await sandbox.verify("sleep 600", files={{"/tests/a": ""}}, results="/logs", keep_processes=True)

asyncio.run(main())
"""


async def test_missing_engine_is_an_operator_error(create_container, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/missing")
    for call in (check_backend("docker"), (await create_container()).run("true")):
        with pytest.raises(ConfigurationError, match=r"no container engine at .*missing.*podman system service"):
            await call


async def test_malformed_address_is_an_operator_error(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "no-scheme")
    with pytest.raises(ConfigurationError, match="DOCKER_HOST=no-scheme"):
        await check_backend("docker")


async def test_engine_that_is_down_is_an_outage(create_container, podman, list_resources, wait_until):
    existing = list_resources()
    grading, idle = await create_container(), await create_container()
    await idle.run("sleep 600 &")
    verification = asyncio.create_task(grading.verify("sleep 612"))
    await wait_until(lambda: find_processes(b"sleep\x00612\0"))
    podman.stop()
    try:
        for call in (verification, (await create_container()).run("true")):
            with pytest.raises(EpisodeError, match="does not answer") as error:
                await call
            assert (error.value.kind, error.value.terminal) == ("unavailable", False)
        await grading.close()
    finally:
        podman.start()
    with pytest.raises(EpisodeError, match="from outside") as error:  # it has lost its background process
        await idle.verify("true")
    assert not error.value.terminal
    await idle.close()
    await wait_until(lambda: list_resources() <= existing)


@pytest.mark.parametrize("action", ["kill", "rm --force"])
async def test_container_that_is_killed_from_outside_is_no_grade(create_container, podman, wait_until, action):
    verification = asyncio.create_task((await create_container()).verify("sleep 613"))
    await wait_until(lambda: find_processes(b"sleep\x00613\0"))
    await asyncio.to_thread(podman.run_podman, *action.split(), *podman.run_podman("ps", "-q").split())
    with pytest.raises(EpisodeError) as error:
        await verification
    assert not error.value.terminal


@pytest.mark.parametrize("delay", [0.02, 0.3, 0.8, None])
async def test_close_removes_everything_at_any_moment(create_container, list_resources, wait_until, tmp_path, delay):
    existing = list_resources()
    sandbox = await create_container(network=True)

    async def use_sandbox():
        await sandbox.run("true")
        await sandbox.bind(tmp_path)
        await sandbox.run("sleep 600 &")
        await sandbox.verify("true", files={"a": ""}, results="/logs")

    await asyncio.wait([task := asyncio.create_task(use_sandbox())], timeout=delay)
    await sandbox.close()
    await asyncio.gather(task, return_exceptions=delay is not None)
    await wait_until(lambda: list_resources() <= existing)


@pytest.mark.parametrize("kills_reaper", [False, True])
async def test_nothing_outlives_a_killed_host(podman, list_resources, wait_until, kills_reaper):
    existing = list_resources()
    with subprocess.Popen([sys.executable, "-c", HOST_SCRIPT], start_new_session=True) as host:
        try:
            await wait_until(lambda: len(podman.run_podman("ps", "-q").split()) == 2)
            if kills_reaper:
                container_id = podman.run_podman("ps", "-q").split()[0]
                owner = podman.run_podman("inspect", "-f", '{{index .Config.Labels "gym-host.owner"}}', container_id)
                (reaper_pid,) = find_processes(f"{podman.url}\0{owner.strip()}\0".encode())
                os.kill(reaper_pid, signal.SIGKILL)
        finally:
            os.killpg(host.pid, signal.SIGKILL)
    if kills_reaper:
        await wait_until(lambda: not podman.run_podman("ps", "-q"))
        assert list_resources() - existing
        script = f"from gym_host_sandbox.docker.reaper import start_reaper; start_reaper({podman.url!r})"
        subprocess.run([sys.executable, "-c", script], check=True)
    await wait_until(lambda: list_resources() <= existing)


def find_processes(command_suffix):
    pids = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if path.read_bytes().endswith(command_suffix):
                pids.append(int(path.parent.name))
    return pids
