"""Hosts as real processes: several workers, their crashes, and shutdown."""

import asyncio
import contextlib
import os
import resource
import signal

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from helpers import ledger_plugin
from helpers.commands import run_gym_host
from helpers.servers import create_http_client, open_episode, submit_turn
from helpers.waiting import wait_until

LEDGER = ("--plugin", ledger_plugin.__file__)
NEW_CONNECTIONS = httpx.Limits(max_keepalive_connections=0)


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    path = tmp_path / "ledger"
    path.touch()
    monkeypatch.setenv("LEDGER", str(path))
    return path


def read_lines(path):
    return sorted(path.read_text().split())


def get_children(host):
    return psutil.Process(host.process.pid).children(recursive=True)


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


async def get_metric(http, name, **labels):
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"gym_host_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


async def wait_for_status(status, send):
    async with asyncio.timeout(30):
        while (response := await send()).status_code != status:
            await asyncio.sleep(0.02)
    return response


async def open_episode_per_worker(http, workers):
    """By process id, the state and headers of an episode whose rollout id is `on-<its number>`."""
    found = {}
    for index in range(workers * 10):
        state, headers = await open_episode(http, episode_id=f"on-{index}")
        found.setdefault((await http.post("/pid", headers=headers)).json(), (state, headers))
        if len(found) == workers:
            return found
    raise AssertionError(f"episodes reached only {len(found)} workers")


async def test_four_workers_keep_state_sum_metrics_and_survive_a_crash(start_host, ledger):
    host = start_host(*LEDGER, "--workers", 4, "--grace-period", 0)
    async with create_http_client(host.url, limits=NEW_CONNECTIONS) as http:
        state, headers = await open_episode(http)
        counts = await asyncio.gather(*(http.post("/add", headers=headers) for _ in range(50)))
        assert sorted(response.json() for response in counts) == list(range(1, 51))
        assert (await submit_turn(http, state))["result"]["reward"] == 50

        episodes = await open_episode_per_worker(http, 4)
        assert set(episodes) == {child.pid for child in get_children(host)}
        opened = await get_metric(http, "episodes_open")
        assert opened >= 4
        assert (await get_metric(http, "workers"), await get_metric(http, "tool_calls_total", tool="add")) == (4, 50)
        assert await get_metric(http, "tool_calls_total", tool="pid") == opened

        victim, (lost, lost_headers) = episodes.popitem()
        os.kill(victim, signal.SIGKILL)
        await wait_until(lambda: "Starting a replacement" in host.output)
        own_port = lost["tool_accesses"][0]["base_url"]
        for url in (own_port, *(state["tool_accesses"][0]["base_url"] for state, _ in episodes.values())):
            assert (await http.post(f"{url}/add", headers=lost_headers)).status_code == 410
            assert (await http.post(f"{url}/v1/episodes/{lost['id']}/turns", json={})).status_code == 410
        for state, headers in episodes.values():
            assert (await http.post(f"{own_port}/add", headers=headers)).json() == 1
            assert (await submit_turn(http, state))["result"]["reward"] == 1
        assert (await get_metric(http, "workers"), await get_metric(http, "worker_deaths_total")) == (4, 1)
        assert await get_metric(http, "episode_failures_total", kind="worker_lost") >= 1
        assert await get_metric(http, "tool_calls_total", tool="pid") == opened
    assert "ledger: rollout 'on-0' of ledger: asked for its process" in host.output
    assert "ghe_" not in host.output.partition("Done.")[2]


@pytest.mark.parametrize(("workers", "stop"), [(1, signal.SIGINT), (2, signal.SIGTERM)])
async def test_shutdown_fails_readiness_first_and_runs_each_cleanup_once(start_host, ledger, workers, stop):
    host = start_host(*LEDGER, "--workers", workers, "--grace-period", 60, "--cleanup-timeout", 0.5)
    async with create_http_client(host.url, limits=NEW_CONNECTIONS) as http:
        names = ("finishes", "idle", "waits", "blocks")
        (state, headers), _, waits, blocks = [await open_episode(http, episode_id=name) for name in names]
        waiting = asyncio.create_task(http.post("/wait", headers=waits[1]))
        blocking = asyncio.create_task(http.post("/block", headers=blocks[1]))
        await wait_until(lambda: read_lines(ledger) == ["blocking", "waiting"])
        processes = get_children(host)
        ledger.write_text("")

        host.process.send_signal(stop)
        await wait_until(lambda: "Waiting up to 60 s for 4 open episodes." in host.output)
        statuses = [(await http.get(path)).status_code for path in ("/readyz", "/livez")]
        refused = await http.post("/v1/episodes")
        assert (statuses, refused.status_code, refused.headers["retry-after"]) == ([503, 200], 503, "1")
        assert (await http.post("/add", headers=headers)).json() == 1
        assert (await submit_turn(http, state))["result"]["reward"] == 1
        assert read_lines(ledger) == ["finishes"]

        host.process.send_signal(stop)  # the second signal skips the grace period
        assert [(await call).status_code for call in (waiting, blocking)] == [410, 410]
    assert await asyncio.to_thread(host.process.wait, 30) == 0
    assert read_lines(ledger) == sorted(names)
    assert not any(map(is_running, processes))
    assert "Traceback" not in host.output


async def test_failed_restart_returns_503_and_orphaned_workers_clean_up(start_host, ledger):
    host = start_host(*LEDGER, "--workers", 2)
    async with create_http_client(host.url, limits=NEW_CONNECTIONS) as http:
        (victim, (lost, lost_headers)), (_, (kept, _)) = (await open_episode_per_worker(http, 2)).items()
        ledger.with_suffix(".broken").touch()
        os.kill(victim, signal.SIGKILL)
        await wait_until(lambda: "Starting a replacement" in host.output)
        assert (await http.post(f"{lost['tool_accesses'][0]['base_url']}/add", headers=lost_headers)).status_code == 503
        assert "the database is away" in host.output
        for index in range(4):
            state, _ = await open_episode(http, episode_id=f"later-{index}")
            assert state["tool_accesses"][0]["base_url"] == kept["tool_accesses"][0]["base_url"]
        processes = get_children(host)
    host.process.kill()
    await wait_until(lambda: not any(map(is_running, processes)))
    assert [line for line in read_lines(ledger) if "later" in line] == [f"later-{index}" for index in range(4)]


@pytest.mark.slow
async def test_hosts_start_with_large_environ_and_low_file_limit_and_leak_no_process(start_host, ledger):
    def limit_open_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    dead_proxy = "http://127.0.0.1:9"
    env = {f"FILLER_{index}": "x" * 50_000 for index in range(12)} | {"HTTP_PROXY": dead_proxy}
    hosts = [
        start_host(*LEDGER, "--workers", workers, "--grace-period", 0.2, env=env, preexec_fn=limit_open_files)
        for workers in (1, 2)
    ]
    for index, host in enumerate(hosts):
        async with create_http_client(host.url) as http:
            _, headers = await open_episode(http, episode_id=f"host-{index}")
            connections = [await asyncio.open_connection("127.0.0.1", httpx.URL(host.url).port) for _ in range(300)]
            async with create_http_client(host.url) as late:
                assert (await late.post("/add", headers=headers)).json() == 1
            for _, writer in connections:
                writer.close()
    processes = [child for host in hosts for child in get_children(host)]
    for host in hosts:
        host.process.terminate()
    assert [await asyncio.to_thread(host.process.wait, 30) for host in hosts] == [0, 0]
    assert (len(processes), any(map(is_running, processes))) == (2, False)
    assert read_lines(ledger) == ["host-0", "host-1"]


def test_configuration_error_in_every_worker_is_reported_once(ledger):
    completed = run_gym_host(*LEDGER, "--set", "colour=red", "--workers", 2, "--port", 0)
    assert (completed.returncode, completed.stdout, len(completed.stderr.splitlines())) == (2, "", 1)
    assert "colour" in completed.stderr
