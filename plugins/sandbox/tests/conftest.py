import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gym_host import Cleanup
from gym_host_sandbox import open_sandbox


@pytest.fixture(autouse=True)
def require_bubblewrap():
    if not shutil.which("bwrap") and not os.environ.get("CI"):
        pytest.skip("bubblewrap is not installed")


@pytest.fixture
async def create_sandbox():
    sandboxes = []

    async def create(**options):
        sandboxes.append(await open_sandbox(Cleanup(), **options))
        return sandboxes[-1]

    yield create
    for sandbox in sandboxes:
        await sandbox.close()


@pytest.fixture
async def sandbox(create_sandbox):
    return await create_sandbox()


@pytest.fixture(params=["", *(["54321"] if os.geteuid() == 0 else [])], ids=lambda uid: uid or "as-is")
def run_as_user(request):
    """A function that returns the command line for Python source: as this user and, for root, as an ordinary one."""
    arguments = [Path(__file__).with_name("ordinary_user.py"), request.param] if request.param else ["-c"]
    return lambda script: [sys.executable, *arguments, script]


@pytest.fixture(scope="session")
def small_root(tmp_path_factory):
    """A root filesystem with bash and a few programs. Its name has characters that mount options cannot contain."""
    root = tmp_path_factory.mktemp("root, with: signs")
    for directory in ("usr/bin", "etc/apt/apt.conf.d", "srv", "opt/real"):
        (root / directory).mkdir(parents=True)
    (root / "bin").symlink_to("usr/bin")
    (root / "data").symlink_to("/opt/real")
    (root / "etc/motd").write_text("from the root\n")
    (root / "srv/old").write_text("old\n")
    names = ("bash", "cat", "chmod", "head", "ln", "ls", "mkdir", "rm", "sleep", "stat")
    programs = [shutil.which(name, path="/usr/bin:/bin") for name in names]
    for program in programs:
        shutil.copy(program, root / "usr/bin")
    for library in set(re.findall(r"\s(/\S+) \(", subprocess.check_output(["ldd", *programs], text=True))):
        (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / library[1:])
    return root


@pytest.fixture
def unique_sleep():
    """A unique `sleep` command, and a function that counts the host's processes that run it."""
    seconds = f"60.{int.from_bytes(os.urandom(6))}"

    def count_processes():
        process_count = 0
        for file in Path("/proc").glob("[0-9]*/cmdline"):
            try:
                process_count += file.read_bytes() == f"sleep\0{seconds}\0".encode()
            except OSError:
                continue
        return process_count

    return f"sleep {seconds}", count_processes
