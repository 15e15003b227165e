"""Isolation and resource limits. Every target is created by the test, and every program is bounded."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest

from gym_host import EpisodeError
from gym_host_sandbox.bubblewrap import system


async def test_sandbox_sees_no_host_files_variables_or_processes(create_sandbox, tmp_path, monkeypatch, unique_sleep):
    sleep_command, _ = unique_sleep
    monkeypatch.setenv("HOST_SECRET", "hunter2")
    (tmp_path / "secret").write_text("hunter2")
    other, sandbox = await create_sandbox(files={"/tmp/theirs": "hunter2"}), await create_sandbox()
    await other.run(f"{sleep_command} & echo hunter2 >/dev/shm/theirs")
    probe = (
        f"cat {tmp_path}/secret /tmp/theirs /dev/shm/* /etc/shadow /proc/*/environ /proc/*/cmdline; env; ls /sys /home"
    )
    for result in (await sandbox.run(probe), await sandbox.verify(probe)):
        assert "PATH=" in result.stdout
        assert not any(word in result.stdout for word in ("hunter2", "sleep", "python", "root:", "bwrap"))


async def test_sandbox_has_no_capabilities_and_cannot_gain_any(sandbox):
    for run in (sandbox.run, sandbox.verify):
        status = dict(
            line.split(":\t") for line in (await run("grep -E '^(Cap|NoNew)' /proc/self/status")).stdout.splitlines()
        )
        assert status.pop("NoNewPrivs") == "1" and {int(value, 16) for value in status.values()} == {0}
        assert (await run("unshare --user true")).exit_code == 1
        writable = await run(
            "for f in /usr /usr/bin /etc /dev /.sandbox /proc/sys/kernel/core_pattern; do test -w $f && echo $f; done"
        )
        assert writable.stdout == ""


async def test_filtered_system_calls_and_socket_families_fail(sandbox):
    script = """
import ctypes, errno, socket
libc = ctypes.CDLL(None, use_errno=True)
for number in (425, 500):  # io_uring_setup, and one that is unassigned
    print(libc.syscall(number, 0, 0), errno.errorcode[ctypes.get_errno()])
print(libc.socket(socket.AF_ALG, socket.SOCK_SEQPACKET, 0), errno.errorcode[ctypes.get_errno()])
"""
    assert (await sandbox.run("python3 -", input=script)).stdout == "-1 EPERM\n-1 ENOSYS\n-1 ENOSYS\n"


async def test_sandbox_processes_never_run_as_host_root(sandbox, unique_sleep):
    sleep_command, count_processes = unique_sleep
    await sandbox.run(f"{sleep_command} & until head -c5 /proc/$!/cmdline | grep -q sleep; do :; done")
    (process,) = (each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == sleep_command.split())
    assert 0 not in (*process.uids(), *process.gids()) and count_processes() == 1


async def test_symlinks_cannot_escape_the_sandbox(sandbox, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("hunter2")
    await sandbox.run(
        f"ln -s {secret} file; ln -s {tmp_path} folder; ln -s ../../../../../..{secret} up; "
        f"ln -s /oldroot{tmp_path} /tests"
    )
    for path in ("file", "folder/secret", "up", f"/proc/1/root{secret}", f"../../..{secret}"):
        assert await sandbox.read(path, default="none") == "none"
    for path in ("file", "folder/new", "up"):
        with pytest.raises(OSError):
            await sandbox.write(path, "changed")
    files = {"file": "a", "folder/new": "b", "/tests/new": "c"}
    result = await sandbox.verify(
        f"cat {' '.join(files)}; ln -s {secret} /out/link; mkfifo /out/pipe", files=files, results="/out"
    )
    assert (result.stdout, result.files) == ("abc", {})
    assert list(tmp_path.iterdir()) == [secret] and secret.read_text() == "hunter2"


def test_application_directories_in_usr_are_hidden(monkeypatch):
    share, doc = Path("/usr/share"), Path("/usr/share/misc")
    assert doc in system._find_hidden_directories(doc) and share not in system._find_hidden_directories(share)
    monkeypatch.setattr(system.sysconfig, "get_path", lambda name: str(doc))
    assert doc in system._find_hidden_directories(Path("/"))


async def test_hidden_directory_appears_empty(create_sandbox, monkeypatch):
    monkeypatch.chdir("/usr/share/misc")
    assert (await (await create_sandbox()).run("ls -A /usr/share/misc; touch /usr/share/misc/a")).stdout == ""


async def test_process_limit_is_per_sandbox_and_leaves_room_to_kill_processes(create_sandbox, unique_sleep):
    sleep_command, count_processes = unique_sleep
    sandbox, other = await create_sandbox(processes=12), await create_sandbox(processes=12)
    await sandbox.run(f"ulimit -u 999; sh -c 'for n in $(seq 40); do {sleep_command} & done'")
    assert (await other.run("sh -c 'true & true & wait' && echo fine")).stdout == "fine\n"
    assert 4 <= count_processes() <= 12
    for _ in range(4):
        await sandbox.run(f"exec sh -c '{sleep_command} &'")
    await sandbox.write("folder/file", "still")
    assert await sandbox.read("folder/file") == "still"
    assert (await sandbox.tools()[0]("ulimit -Hu")).output == "12\n"
    await sandbox.run("kill -9 -1")
    assert (await sandbox.run("/bin/echo again")).stdout == "again\n"


async def test_resource_limits_apply_after_the_agent_replaces_bash(create_sandbox, small_root):
    sandbox = await create_sandbox(root=small_root, processes=12)
    await sandbox.run("cat /bin/bash >/bin/real")
    await sandbox.write("/bin/new", '#!/bin/real\nulimit() { :; }; export -f ulimit; exec /bin/real "$@"')
    await sandbox.run("chmod +x /bin/real; ln -f /bin/new /bin/bash")
    assert (await sandbox.verify("type -t ulimit; builtin ulimit -Hu")).stdout == "function\n44\n"


async def test_sandbox_can_bind_a_privileged_loopback_port(sandbox):
    serve = "python3 -c 'import socket; socket.create_server((\"localhost\", 80))'"
    assert [(await run(serve)).stderr for run in (sandbox.run, sandbox.verify)] == ["", ""]


async def test_if_the_launcher_dies_the_episode_fails_and_the_next_one_starts_another(create_sandbox):
    sandbox = await create_sandbox()
    await sandbox.run("true")
    bubblewrap = sandbox._backend._client._launcher._process
    psutil.Process(bubblewrap.pid).children()[0].kill()
    bubblewrap.wait()
    with pytest.raises(EpisodeError, match="the sandbox launcher process has exited") as raised:
        await sandbox.verify("true")
    assert not raised.value.terminal and (await (await create_sandbox()).run("echo again")).stdout == "again\n"


async def test_disk_limit_is_enforced_and_verify_works_on_a_full_disk(create_sandbox):
    sandbox = await create_sandbox(disk="2MiB")
    for path in ("big", "/tmp/big", "/dev/shm/big", "/big"):
        assert "No space left" in (await sandbox.run(f"head -c 4M /dev/zero >{path}")).stderr
    assert "No space left" in (await sandbox.run("touch $(seq 1000)")).stderr
    with pytest.raises(OSError, match="No space left"):
        await sandbox.write("more", "text")
    result = await sandbox.verify("echo 1 >/tmp/new && cat /tmp/new; head -c 4M /dev/zero >/tmp/new")
    assert result.stdout == "1\n" and "No space left" in result.stderr


async def test_an_agent_that_has_filled_its_root_can_take_another_turn(create_sandbox, small_root):
    sandbox = await create_sandbox(root=small_root, disk="1MiB")
    for turn in range(3):
        fill = f"rm -f big; head -c 2M /dev/zero >big; for n in {{1..300}}; do : >{turn}.$n; done"
        assert "No space left" in (await sandbox.run(fill)).stderr
        assert (await sandbox.verify("ls 0.1")).stdout == "0.1\n"
    assert (await sandbox.run("rm 0.*; echo room >big; cat big")).stdout == "room\n"


async def test_tampering_with_pid_1_does_not_affect_verify_or_read(sandbox):
    await sandbox.run(
        "echo kept >kept; echo 'end 1' >/proc/1/fd/0; kill -STOP 1; kill -TERM 1; kill -INT 1; kill -HUP 1"
    )
    assert (await sandbox.verify("cat kept")).stdout == "kept\n"
    assert await sandbox.read("kept") == "kept\n"


HOST_SCRIPT = """
import asyncio, resource, sys
from gym_host import Cleanup
from gym_host_sandbox import open_sandbox

async def main(sleep):
    await open_sandbox(Cleanup())
    resource.setrlimit(resource.RLIMIT_NOFILE, (12, 256))  # too few for a sandbox, until it raises the limit
    box = await open_sandbox(Cleanup(), files={"a": "agent "}, processes=12)
    seen = await box.verify("cat a /tests/b; grep CapEff /proc/self/status", files={"/tests/b": "test "})
    await box.run(f"setsid nohup {sleep} & until head -c5 /proc/$!/cmdline | grep -q sleep; do :; done")
    print(seen.stdout.strip(), flush=True)
    await box.run(sleep)

asyncio.run(main(*sys.argv[1:]))
"""


def test_killing_the_host_leaves_no_processes_files_or_mounts(unique_sleep, run_as_user, tmp_path):
    sleep_command, count_processes = unique_sleep
    mounts = Path("/proc/self/mountinfo").read_text()
    command = [*run_as_user(HOST_SCRIPT), sleep_command]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd="/", env={**os.environ, "TMPDIR": str(tmp_path)}
    ) as host:
        try:
            assert host.stdout.readline() == f"agent test CapEff:\t{0:016}\n" and count_processes()
            descendants = psutil.Process(host.pid).children(recursive=True)
        finally:
            host.kill()
    _, alive = psutil.wait_procs(descendants, timeout=10)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == [] and not count_processes()
    assert list(tmp_path.iterdir()) == [] and Path("/proc/self/mountinfo").read_text() == mounts
