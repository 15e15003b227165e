import asyncio
import os
import time

import pytest

from gym_host import Cleanup
from gym_host_sandbox import open_sandbox
from gym_host_sandbox.docker.testing import IMAGE, is_podman_available, start_podman


@pytest.fixture(scope="session", autouse=True)
def podman():
    if not is_podman_available() and not os.environ.get("CI"):
        pytest.skip("a private Podman service needs root, podman and runc")
    with start_podman() as service:
        yield service


@pytest.fixture
async def create_container():
    sandboxes = []

    async def create(**options):
        image = {} if "build" in options else {"image": IMAGE}
        sandboxes.append(await open_sandbox(Cleanup(), backend="docker", **image | options))
        return sandboxes[-1]

    yield create
    await asyncio.gather(*(sandbox.close() for sandbox in sandboxes))


@pytest.fixture
def write_context(tmp_path_factory):
    """Return a function that writes a build context, whose Dockerfile starts from the test image."""

    def write(*instructions, files=None):
        directory = tmp_path_factory.mktemp("context")
        for name, content in {"Dockerfile": "\n".join([f"FROM {IMAGE}", *instructions, ""]), **(files or {})}.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(content)
        return directory

    return write


@pytest.fixture
def list_resources(podman):
    """Return a function that lists the IDs of the labelled containers, images and networks, and of all volumes."""

    def list_ids():
        run = podman.run_podman
        label = "--filter=label=gym-host.owner"
        outputs = run("ps", "-aq", label), run("images", "-aq", label), run("network", "ls", "-q", label)
        return {*"".join(outputs).split(), *run("volume", "ls", "-q").split()}

    return list_ids


@pytest.fixture
def wait_until():
    async def wait(condition):
        deadline = time.monotonic() + 90
        while not await asyncio.to_thread(condition):
            assert time.monotonic() < deadline
            await asyncio.sleep(0.3)

    return wait
