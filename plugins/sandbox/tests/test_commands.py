import asyncio
import errno
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from gym_host import Cleanup, ConfigurationError, EpisodeError
from gym_host_sandbox import open_sandbox


async def wait_until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


SIGNALS = """
import asyncio, signal
from gym_host import Cleanup
from gym_host_sandbox import open_sandbox

async def main():
    box = await open_sandbox(Cleanup())
    print((await box.run("grep -E 'SigIgn|SigBlk' /proc/self/status")).stdout)
    await box.close()

for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    signal.signal(number, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
asyncio.run(main())
"""


def test_a_command_inherits_no_ignored_or_blocked_signal():
    output = subprocess.check_output([sys.executable, "-c", SIGNALS], text=True)
    assert output.split() == ["SigBlk:", "0" * 16, "SigIgn:", "0" * 16]


async def test_sandbox_starts_lazily_and_survives_cancelled_calls(create_sandbox):
    before = set(psutil.Process().children(True))
    sandbox = await create_sandbox(files={"a": "text"})
    sandbox.tools()
    assert set(psutil.Process().children(True)) <= before
    for milliseconds in range(1, 20, 3):
        running = asyncio.create_task(sandbox.verify("true") if milliseconds % 2 else sandbox.run("true"))
        await asyncio.sleep(milliseconds / 1000)
        running.cancel()
        await asyncio.wait([running])
    assert await sandbox.read("a") == "text"


@pytest.mark.parametrize("milliseconds", [0, 2, 10, 30])
async def test_close_during_startup_leaks_no_process_or_descriptor(create_sandbox, milliseconds):
    await (await create_sandbox()).run("true")  # so that the launcher is running before and after
    before = set(psutil.Process().children(True)), psutil.Process().num_fds()
    sandbox = await create_sandbox()
    running = asyncio.create_task(sandbox.run("sleep 60"))
    await asyncio.sleep(milliseconds / 1000)
    await asyncio.wait_for(asyncio.gather(sandbox.close(), sandbox.close()), 30)
    await asyncio.gather(running, return_exceptions=True)
    assert set(psutil.Process().children(True)) <= before[0] and psutil.Process().num_fds() <= before[1]
    with pytest.raises(EpisodeError, match="closed"):
        await sandbox.run("true")


async def test_read_and_write_errors_have_the_errno_and_path(sandbox):
    await sandbox.run(
        "mkfifo pipe; ln -s /dev/zero endless; ln -s loop loop; touch shut; chmod 0 shut; truncate -s 1G big"
    )
    errnos = {"none": errno.ENOENT, ".": errno.EISDIR, "shut": errno.EACCES, "loop": errno.ELOOP, "big": errno.EFBIG}
    for path, expected_errno in (errnos | {"pipe": errno.EIO, "endless": errno.EIO, "a\0b": errno.EINVAL}).items():
        with pytest.raises(OSError) as raised:
            await sandbox.read(path)
        assert (raised.value.errno, raised.value.filename) == (expected_errno, path)
    assert await sandbox.read("none", default="") == ""
    for path, message in {"/usr/new": "Read-only", "pipe": "Not a regular file", "shut/a": "File exists"}.items():
        with pytest.raises(OSError, match=message):
            await sandbox.write(path, "text")


async def test_writes_to_a_root_filesystem_do_not_modify_the_host_directory(create_sandbox, small_root):
    sandbox = await create_sandbox(root=small_root, files={"/bin/new": "#!/bin/bash\necho new", "/data/given": "given"})
    result = await sandbox.run(
        "echo changed >>/etc/motd; rm -r /srv; mkdir /srv; new; cat /opt/real/given; ls /usr /srv"
    )
    assert result.stdout.startswith("new\ngiven/srv:\n\n/usr:\nbin\n") and result.stderr == ""
    result = await sandbox.verify("cat /etc/motd /data/test; ls /srv", files={"/data/test": "test"})
    assert result.stdout == "from the root\nchanged\ntest"
    assert await sandbox.read("/etc/motd") == "from the root\nchanged\n"
    assert (small_root / "etc/motd").read_text() == "from the root\n" and (small_root / "srv/old").exists()
    assert await (await create_sandbox(root=small_root)).read("/etc/motd") == "from the root\n"


async def test_apt_in_a_custom_root_is_configured_to_run_as_root(create_sandbox, small_root):
    result = await (await create_sandbox(root=small_root)).run("cat /etc/apt/apt.conf.d/*")
    assert result.stdout == 'APT::Sandbox::User "root";\n'


async def test_commands_exit_with_127_after_the_agent_deletes_bash(create_sandbox, small_root):
    sandbox = await create_sandbox(root=small_root)
    await sandbox.run("rm /usr/bin/bash")
    for result in (await sandbox.run("true"), await sandbox.verify("true"), await sandbox.run("true")):
        assert result.exit_code == 127
    assert "bash" in (await sandbox.tools()[0]("true")).output


async def test_without_bubblewrap_the_error_says_how_to_install_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigurationError, match="apt-get install bubblewrap"):
        await open_sandbox(Cleanup())
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho bubblewrap 0.6.1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(ConfigurationError, match=r"0\.8 or later.*0\.6\.1"):
        await open_sandbox(Cleanup())


@pytest.mark.parametrize("error_message", ["bwrap: setting up uid map: Permission denied", "mount: Permission denied"])
async def test_nothing_runs_when_user_namespaces_are_denied(create_sandbox, monkeypatch, tmp_path, error_message):
    (tmp_path / "bwrap").write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && echo bubblewrap 0.9.0 || echo {error_message} >&2'
    )
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    sandbox = await create_sandbox(root=tmp_path)
    with pytest.raises(ConfigurationError, match=f"{error_message}. It needs user namespaces.*bwrap-userns-restrict"):
        await sandbox.run(f"touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()


async def test_invalid_options_raise_errors_that_name_the_cause(create_sandbox, tmp_path):
    for options, error, message in [
        ({"root": tmp_path / "none"}, ConfigurationError, "root: .*none is not a directory"),
        ({"workdir": "work"}, ConfigurationError, "workdir: it must be an absolute path"),
        ({"disk": "lots"}, ConfigurationError, "its disk"),
        ({"files": {"/usr/bin/tool": ""}}, ValueError, "is in /usr, which is reserved for the system"),
        ({"files": {"a": 3}}, TypeError, "'a' must be text, bytes or a Path"),
        ({"files": {"a": Path("/no/such/file")}}, FileNotFoundError, "/no/such/file"),
        ({"files": {"a\0": ""}}, ValueError, "contains a NUL"),
        ({"env": {"A; rm": "b"}}, ValueError, "'A; rm' cannot be set"),
    ]:
        with pytest.raises(error, match=message):
            await create_sandbox(**options)
    with pytest.raises(ConfigurationError, match="must have bash"):
        await (await create_sandbox(root=tmp_path)).run("true")
    with pytest.raises(EpisodeError, match=r"do not fit in the sandbox's disk of 1\.0MiB"):
        await (await create_sandbox(disk="1MiB", files={"a": bytes(2 << 20)})).run("true")


async def test_read_raises_despite_a_default_when_the_host_is_out_of_descriptors(create_sandbox):
    sandbox, unstarted = await create_sandbox(files={"a": "text"}), await create_sandbox()
    await sandbox.run("true")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    for target in (sandbox, unstarted):
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            with pytest.raises(EpisodeError, match="Too many open files") as raised:
                await target.read("a", default="")
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert (raised.value.kind, raised.value.terminal) == ("sandbox_error", False)
    assert await sandbox.read("a") == "text"


@pytest.mark.parametrize("names", [["a", "a/b"], ["."], ["a" * 300]])
async def test_uncreatable_input_file_is_a_terminal_error_that_names_the_path(create_sandbox, names):
    files = dict.fromkeys(names, "text")
    sandbox = await create_sandbox(files=files)
    for attempt in (sandbox.run("true"), sandbox.run("true"), (await create_sandbox()).verify("true", files=files)):
        with pytest.raises(EpisodeError, match="cannot create /work") as raised:
            await attempt
        assert raised.value.terminal


async def test_invalid_arguments_raise_and_leave_the_sandbox_usable(sandbox, tmp_path):
    for attempt, error, message in [
        (sandbox.run(["ls", "-l"]), TypeError, "not a list"),
        (sandbox.write("a", {"b": 1}), TypeError, "must be text, bytes or a Path"),
        (sandbox.bind(tmp_path / "none"), FileNotFoundError, "none"),
        (sandbox.verify("true", results="/"), ValueError, "all of /"),
        (sandbox.verify("true", files={"/": tmp_path}), ValueError, "all of /"),
        (sandbox.verify("true", files={"/out/a": ""}, results="/out"), ValueError, "/out/a cannot be in files"),
    ]:
        with pytest.raises(error, match=message):
            await attempt
    assert (await sandbox.run("true")).exit_code == 0


async def test_bind_accepts_a_directory_in_dev_shm(sandbox):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        Path(directory).chmod(0o755)
        Path(directory, "seen").touch()
        await sandbox.bind(Path(directory))
        assert (await sandbox.run(f"ls {directory}")).stdout == "seen\n"
