"""Choosing a back end, and what `Sandbox` does for one that cannot measure its own time."""

import asyncio
import os
import sys

import pytest

from gym_host import ConfigurationError, EpisodeError, Host, environment, evaluate_async
from gym_host_eval.rollouts.provenance import diff_setups
from gym_host_sandbox import check_backend, verification
from gym_host_sandbox.backend import load_backend
from gym_host_sandbox.bubblewrap.cgroup_discovery import find_cgroups
from gym_host_sandbox.bubblewrap.filesystem import Filesystem
from gym_host_sandbox.bubblewrap.launcher import cgroups
from gym_host_sandbox.bubblewrap.launcher_client import NamespaceClient

THIRD_PARTY = '''
import asyncio

class Container:
    """A command takes its script's last word in seconds, and 100 times as long if another overlaps it."""
    is_running, running_count, start_count = True, 0, 0

    async def execute(self, command):
        Container.running_count += 1
        Container.start_count += 1
        try:
            await asyncio.sleep(0.1)
            seconds = 0 if command.is_file_operation else float(command.script.split()[-1])
            await asyncio.sleep(seconds * (100 if Container.running_count > 1 else 1))
        finally:
            Container.running_count -= 1
        command.stdout.write(b"third party")
        return 0

    async def get_cpu_delay(self): return None
    async def count_local_threads(self): return 0

class Backend:
    def __init__(self, options): pass
    @classmethod
    async def check_available(cls): pass
    def resolve_path(self, path): return path
    async def create(self, files): pass
    async def start_agent(self, bind_paths): return Container()
    async def start_verifier(self, files, results, **modes): return Container()
    async def stop_verifier(self): return {}
    async def close(self): pass
'''


@pytest.fixture
def third_party(tmp_path, monkeypatch):
    (tmp_path / "third_party.py").write_text(THIRD_PARTY)
    (metadata := tmp_path / "third_party-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: third-party\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[gym_host_sandbox.backends]\nthird = third_party:Backend\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    yield
    load_backend.cache_clear()
    sys.modules.pop("third_party", None)


async def test_back_end_is_chosen_by_argument_or_variable(third_party, create_sandbox, monkeypatch):
    assert (await (await create_sandbox(backend="third")).run("echo 0")).stdout == "third party"
    monkeypatch.setenv("GYM_HOST_SANDBOX_BACKEND", "third")
    assert (await (await create_sandbox()).run("echo 0")).stdout == "third party"
    assert (await (await create_sandbox(backend="bubblewrap")).run("echo 0")).stdout == "0\n"
    with pytest.raises(ConfigurationError, match=r"no sandbox back end 'none'.*bubblewrap.*third"):
        await check_backend("none")


async def test_back_end_is_a_setting_of_the_sandbox_plugin(third_party):
    @environment(tasks=[{"prompt": ""}])
    async def plain(episode):
        await (await episode.agent()).respond()
        return 0

    async with Host([plain, "sandbox"], settings={"backend": "third"}) as host:
        episode = await host.open_episode()
        assert (await episode.call("read_file", {"path": "a"})).text == "third party"


async def test_timed_out_verifier_runs_again_alone_if_own_time_is_unknown(third_party, create_sandbox):
    sandboxes = [await create_sandbox(backend="third") for _ in range(3)]
    results = await asyncio.gather(*(sandbox.verify("echo 0.05", timeout=0.5) for sandbox in sandboxes))
    assert [result.timed_out for result in results] == [False] * 3
    assert (await sandboxes[0].verify("echo 60", timeout=0.1)).timed_out
    assert sys.modules["third_party"].Container.start_count == 8


@pytest.mark.parametrize(("threads_per_core", "timed_out"), [(1, True), (8, False)])
async def test_second_run_allows_for_busy_agents(third_party, create_sandbox, monkeypatch, threads_per_core, timed_out):
    monkeypatch.setattr(verification, "count_machine_threads", lambda: (threads_per_core * os.process_cpu_count(), 0))
    assert (await (await create_sandbox(backend="third")).verify("echo 1", timeout=0.3)).timed_out == timed_out


@pytest.mark.parametrize("options", [{"image": "debian"}, {"runtime": "runsc"}, {"user": "agent"}, {"build": "/tmp"}])
async def test_bubblewrap_refuses_container_options(create_sandbox, options):
    with pytest.raises(ConfigurationError, match="backend='docker'"):
        await create_sandbox(**options)


async def test_cpus_limits_cpu_time_or_is_refused_without_a_cgroup(create_sandbox):
    sandbox = await create_sandbox(cpus=0.2)
    command = "TIMEFORMAT=%P; time timeout 1 sh -c 'while :; do :; done'"
    if find_cgroups():
        assert float((await sandbox.run(command)).stderr) < 30
    else:
        with pytest.raises(ConfigurationError, match=r"cpus=0\.2 needs a cgroup"):
            await sandbox.run(command)


async def test_resume_compares_the_back_end_and_an_older_setup_matches_the_default(third_party, monkeypatch):
    @environment(tasks=[{"prompt": ""}])
    async def plain(episode):
        await (await episode.agent()).respond()
        return 0

    @plain.solution
    async def solve(task, turn):
        return "Done."

    async def record_setup(*plugins, **settings):
        evaluation = await evaluate_async([plain, *plugins], agent="reference", settings=settings, progress=False)
        return evaluation.rollouts[0]["run"]["setup"]

    current, without_plugin = await record_setup("sandbox"), await record_setup()
    older = {key: value for key, value in current.items() if key != "sandbox.backend"} | {"sandbox.processes": 256}
    assert diff_setups(older, current) == diff_setups(older, await record_setup("sandbox", processes=256)) == {}
    assert diff_setups(older, await record_setup("sandbox", backend="third")).keys() == {"sandbox.backend"}
    monkeypatch.setenv("GYM_HOST_SANDBOX_BACKEND", "third")
    assert diff_setups(current, await record_setup("sandbox")).keys() == {"GYM_HOST_SANDBOX_BACKEND"}
    assert diff_setups(without_plugin, await record_setup()).keys() == {"GYM_HOST_SANDBOX_BACKEND"}


async def test_tmpfs_without_extended_attributes_is_refused(sandbox, monkeypatch):
    call = NamespaceClient.call
    monkeypatch.setattr(Filesystem, "_supports_overlay", False)
    monkeypatch.setattr(
        NamespaceClient, "call", lambda *arguments: call(*("ramfs" if word == "tmpfs" else word for word in arguments))
    )
    with pytest.raises(ConfigurationError, match=r"extended attribute .* Linux 6\.6"):
        await sandbox.run("true")


@pytest.mark.parametrize(
    ("killed_container_id", "mode"), [(2, {}), (1, {}), (1, {"keep_processes": True}), (1, {"in_place": True})]
)
async def test_sandbox_that_lost_a_process_to_the_oom_killer_has_no_grade(
    sandbox, monkeypatch, killed_container_id, mode
):
    await sandbox.run("true")  # the agent's container is 1, and the verifier's is 2
    call = NamespaceClient.call

    async def report_kill(client, method, *arguments):
        is_killed = method in ("stop", "is_starved") and arguments == (killed_container_id,)
        return await call(client, method, *arguments) or is_killed

    monkeypatch.setattr(NamespaceClient, "call", report_kill)
    with pytest.raises(EpisodeError, match="out of memory") as raised:
        await sandbox.verify("true", **mode)
    assert (raised.value.kind, raised.value.terminal) == ("starved", False)


@pytest.mark.parametrize(("oom_count", "kill_count", "expected"), [(0, 0, False), (0, 1, True), (1, 1, False)])
def test_cgroup_v2_tells_the_machines_kill_from_its_own(tmp_path, oom_count, kill_count, expected):
    (tmp_path / "memory.events").write_text(f"max 0\noom {oom_count}\noom_kill {kill_count}\n")
    assert cgroups.CgroupV2({"unified": str(tmp_path)}).was_killed_by_machine() == expected


@pytest.mark.parametrize(
    ("limit", "controllers", "is_found"), [("max", "cpu memory", True), ("1", "memory", False), ("max", "pids", False)]
)
def test_cgroup_v2_parent_is_used_only_if_that_escapes_no_limit(tmp_path, limit, controllers, is_found):
    (tmp_path / "slice/scope").mkdir(parents=True)
    files = {"cgroup.procs": "", "cgroup.subtree_control": controllers, "scope/cgroup.subtree_control": ""}
    for name, text in (files | {"scope/memory.max": limit, "membership": "0::/slice/scope\n"}).items():
        (tmp_path / "slice" / name).write_text(text)
    assert find_cgroups(tmp_path, tmp_path / "slice/membership") == (
        {"unified": tmp_path / "slice"} if is_found else {}
    )
