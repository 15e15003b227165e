"""What containers offer beyond the conformance suite."""

import asyncio
import os
import random
import shutil

import pytest

from gym_host import ConfigurationError, EpisodeError

START_SERVER = (
    "python3 -m http.server 8000 & until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.05; done; "
    "python3 -c 'import socket; print(socket.gethostbyname(socket.gethostname()))'"
)
USE_LOOPBACK = "(: </dev/tcp/127.0.0.1/1) 2>&1 | grep -q refused"
HAS_ROUTE = "grep -q '^eth.\t00000000' /proc/net/route"


async def test_user_owns_its_files_and_not_the_systems(create_container):
    sandbox = await create_container(user="agent", files={"a/b.txt": "b", "/etc/new.conf": "c"})
    result = await sandbox.run("stat -c %U:%G . a a/b.txt /etc/new.conf /etc; echo $HOME; touch /usr/bin/x")
    assert result.stdout == "agent:agent\n" * 4 + "root:root\n/home/agent\n" and "Permission denied" in result.stderr
    assert (await sandbox.run("touch /usr/bin/x && chown agent /usr/bin/x", user="root")).exit_code == 0
    result = await sandbox.verify("stat -c %U /usr/bin/x >/logs/owner", results="/logs")
    assert result.files == {"owner": b"agent\n"}


async def test_unknown_user_fails_only_the_command(create_container):
    result = await (await create_container()).run("true", user="nobody-else")
    assert result.exit_code == 127 and "nobody-else" in result.stderr


async def test_binary_data_survives_the_engines_streams(create_container):
    sandbox, generator = await create_container(), random.Random(0)
    for size in (1, 20, 8192, 3_000_000):
        data = b"\x10\x11" + generator.randbytes(size) + b"\0"  # the first two are the engine's detach keys
        await sandbox.write("data", data)
        assert await sandbox.read_bytes("data") == data


async def test_limits_reach_the_cgroup(create_container):
    sandbox = await create_container(cpus=0.5, memory="128MiB")
    script = "cd /sys/fs/cgroup; cat cpu.max memory.max || cat cpu/cpu.cfs_quota_us memory/memory.limit_in_bytes"
    values = (await sandbox.run(script)).stdout.split()
    assert (values[0], values[-1]) == ("50000", str(128 << 20))


async def test_command_starts_at_the_process_limit(create_container):
    sandbox = await create_container(processes=16)
    await sandbox.write("answer", "42")
    await sandbox.run("perl -e 'while (1) { $pid = fork // sleep 1; exec qw(sleep 60) if $pid eq 0 }' &>/dev/null &")
    await asyncio.sleep(0.5)
    assert await sandbox.read("answer") == "42"


async def test_sandboxes_with_a_network_cannot_reach_each_other(create_container):
    first, second = [await create_container(network=True) for _ in range(2)]
    results = await asyncio.gather(first.run(START_SERVER), second.run(START_SERVER))
    addresses = [result.stdout.split()[-1] for result in results]
    fetch = "curl -so /dev/null --noproxy '*' --connect-timeout 1 http://{}:8000".format
    assert (await first.run(f"{HAS_ROUTE} && {fetch(addresses[0])}")).exit_code == 0
    assert (await first.run(fetch(addresses[1]))).exit_code in (7, 28)


@pytest.mark.parametrize("network", [True, False])
async def test_network_can_be_switched(create_container, network):
    sandbox = await create_container(network=network)
    await sandbox.write("kept", "")
    for is_enabled in (not network, network):
        await sandbox.set_network(is_enabled)
        for run in (sandbox.run, sandbox.verify):
            assert (await run(f"{USE_LOOPBACK} || exit 9; {HAS_ROUTE}")).exit_code == (0 if is_enabled else 1)
    assert await sandbox.read("kept") == ""


@pytest.mark.parametrize(
    "damage", ["echo x >/tests; mkdir -p /logs/verifier /work/run.sh", "ln -s /usr/bin /tests; echo x >/logs"]
)
async def test_agent_cannot_obstruct_the_verifiers_mounts(create_container, tmp_path, damage):
    (tmp_path / "expected").write_text("42")
    sandbox = await create_container()
    await sandbox.run(damage)
    files = {"/tests": tmp_path, "run.sh": "cat /tests/* >/logs/verifier/out"}
    assert (await sandbox.verify(". ./run.sh", files=files, results="/logs/verifier")).files == {"out": b"42"}


async def test_agent_that_deletes_bash_gets_a_result(create_container):
    sandbox = await create_container()
    await sandbox.run("rm /usr/bin/bash")
    assert (await sandbox.run("true")).exit_code == 127
    result = await sandbox.verify("true", results="/logs")
    assert (result.exit_code, result.files) == (127, {})
    assert (await sandbox.run("true")).exit_code == 127


async def test_total_disk_usage_is_limited(create_container):
    sandbox = await create_container(disk="2MiB")
    assert "File too large" in (await sandbox.run("head -c 3M /dev/zero >large; rm large")).stderr
    result = await sandbox.run("for name in a b c; do head -c 1M /dev/zero >$name; done; sleep 100", timeout=90)
    assert (result.exit_code, result.timed_out) == (137, False)
    assert (await sandbox.run("echo x >small")).exit_code == 1
    await sandbox.run("rm a b")
    assert (await sandbox.run("echo x >small")).exit_code == 0


async def test_snapshot_has_changes_outside_the_workdir(create_container, tmp_path):
    first, second = await create_container(), await create_container()
    await first.run("rm /usr/bin/yes /usr/bin/tac; mkdir /usr/bin/tac; rm -r /srv /home; echo file >/srv; mkdir /home")
    await first.bind(tmp_path)  # replaces the container
    await first.run(
        "echo x >>/etc/group; mkdir /opt/a; echo 1 >$'/opt/a/b\\n\\xff'; chown -R agent /opt; chmod 700 /opt"
    )
    describe = "ls /usr/bin/yes /home; cat /srv /etc/group /opt/a/*; stat -c '%n %F %U %a' /usr/bin/tac /opt /opt/a/*"
    await second.run("touch /home/stale")
    await second.restore(await first.snapshot())
    assert await second.run(describe) == await first.run(describe)
    assert {"/usr/bin/yes", "/srv", "/etc/group"} <= set(await first.list_changed_paths())


@pytest.fixture
def gvisor(podman):
    if not shutil.which("runsc"):
        pytest.skip("gVisor is not installed")
    podman.stop()
    podman.start("runsc")
    yield
    podman.stop()
    podman.start()


async def test_runtime_selects_gvisor(gvisor, create_container):
    sandbox = await create_container(runtime="runsc", files={"a": "1"})
    kernel = f"{os.uname().version}\n"
    assert (await sandbox.run("echo 2 >>a; uname -v")).stdout not in (kernel, "")
    assert (await sandbox.run("sleep 60", timeout=0.5)).timed_out
    assert (await sandbox.run("pgrep sleep")).exit_code == 1
    result = await sandbox.verify("cat a /tests/b >/logs/out; uname -v", files={"/tests/b": "3"}, results="/logs")
    assert result.files == {"out": b"12\n3"} and result.stdout != kernel


async def test_runtime_that_the_service_does_not_use_is_refused(create_container):
    with pytest.raises(ConfigurationError, match="podman --runtime runsc system service"):
        await (await create_container(runtime="runsc")).run("true")


async def test_container_reports_its_threads_for_eviction(create_container, monkeypatch):
    sandbox = await create_container()
    monkeypatch.setattr("gym_host_sandbox.runtime.compute_thread_allowance", lambda: 24)
    with pytest.raises(EpisodeError, match="few free process IDs"):
        await sandbox.run("for n in {1..30}; do sleep 60 & done; wait")


async def test_agent_that_deletes_tar_has_no_snapshot_and_is_graded(create_container):
    sandbox = await create_container()
    await sandbox.run("echo 42 >answer; rm $(type -P tar)")
    with pytest.raises(EpisodeError, match="needs GNU tar"):
        await sandbox.snapshot()
    assert (await sandbox.verify("cat answer")).stdout == "42\n"
