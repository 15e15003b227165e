"""SQL that exceeds its time or memory limit is stopped, and does not affect other episodes' rewards."""

import asyncio
import json
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import asynccontextmanager, suppress

import psutil
import psycopg
import pytest

from gym_host import Client, Host
from gym_host_bird_interact.databases.states import Databases
from gym_host_bird_interact.grading import exact
from helpers.commands import (
    run_gym_host,
    start_host,  # noqa: F401
)
from helpers.waiting import wait_until

COUNT = "SELECT count(*) FROM items"
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT"
# Each spends minutes in one function call, during which the database does not check for cancellation.
LTRIM = "SELECT length(ltrim(printf('%.*c',900000,'a'), printf('%.*c',80000,'b')||'a'))"
POSTGRES_LTRIM = "SELECT length(ltrim(repeat('a', 900000), repeat('b', 80000) || 'a'))"
MEGABYTE = {"SQLite": "zeroblob(1000000 + i % 2)", "PostgreSQL": "repeat('x', 1000000 + i % 2)"}
MIB = 1 << 20


def make_numbers_cte(last):
    return f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {last})"


@pytest.fixture(autouse=True)
def limit_resources():
    """Set rlimits, so that a broken limit fails the test without exhausting the machine. Children inherit them."""
    soft_limits = {
        resource.RLIMIT_FSIZE: 128 * MIB,
        resource.RLIMIT_DATA: psutil.Process().memory_info().vms + 1024 * MIB,
    }
    previous_limits = {limit: resource.getrlimit(limit) for limit in soft_limits}
    for limit, (soft, hard) in previous_limits.items():
        resource.setrlimit(limit, (soft_limits[limit] if soft == resource.RLIM_INFINITY else soft, hard))
    yield
    for limit, values in previous_limits.items():
        resource.setrlimit(limit, values)


async def call_tool(host, tool, sql):
    async with await host.open_episode() as episode:
        return (await episode.call(tool, {"sql": sql})).text


@asynccontextmanager
async def run_concurrently(host, count, sql):
    """Run `sql` in `count` other episodes for the duration of the block."""
    background_episodes = [await host.open_episode() for _ in range(count)]
    calls = [asyncio.create_task(episode.call("execute_sql", {"sql": sql})) for episode in background_episodes]
    await asyncio.sleep(0)
    try:
        yield
    finally:
        await asyncio.gather(*(episode.close() for episode in background_episodes))
        await asyncio.gather(*calls, return_exceptions=True)


def find_busy_workers(parent=None):
    """Return the running SQLite worker processes that have used more CPU time than startup takes."""
    workers = []
    for process in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "sqlite/worker.py" in " ".join(process.cmdline()) and process.status() == psutil.STATUS_RUNNING:
                workers += [process] * (process.cpu_times().user > 0.15)
    return workers


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_sqlite_is_killed_inside_one_function_call(open_shop_host, run_episode):
    scripts = [("execute_sql", LTRIM), ("submit_sql", LTRIM), ("submit_sql", f"DELETE FROM items; {LTRIM}")]
    async with open_shop_host(grading="exact", sql_timeout=0.3) as host:
        for text in await asyncio.gather(*(call_tool(host, *script) for script in scripts)):
            assert "timed out after 0.3 seconds" in text
        await wait_until(lambda: not find_busy_workers())
        for sql in (COUNT, f"UPDATE items SET price = 1; {COUNT}"):
            assert (await run_episode(host, sql)).phase1_passed


async def test_closing_an_episode_kills_its_sql(open_shop_host):
    async with open_shop_host() as host:
        async with run_concurrently(host, 1, LTRIM):
            await wait_until(find_busy_workers)
        await wait_until(lambda: not find_busy_workers())


@pytest.mark.slow
async def test_the_private_server_is_stopped_inside_one_function_call(download, open_folder, run_episode):
    server_directory = open_folder / "trimming"
    settings = {"data_dir": download(stored_as="dumps"), "server_dir": server_directory, "sql_timeout": 0.3}
    async with Host(["bird_interact"], settings=settings) as host:
        assert "timed out" in await call_tool(host, "execute_sql", POSTGRES_LTRIM)
        (pid_file,) = server_directory.glob("*/server/data/postmaster.pid")
        socket_directory = pid_file.read_text().splitlines()[4]
        with psycopg.connect(host=socket_directory, user="root", dbname="postgres", autocommit=True) as connection:
            ltrim_query = "SELECT FROM pg_stat_activity WHERE query LIKE 'SELECT length%'"
            await wait_until(lambda: not connection.execute(ltrim_query).rowcount, timeout=40)
            assert (await run_episode(host, COUNT)).phase1_passed
            connection.execute("SELECT 1")  # the server has not restarted


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL], ids=lambda stop_signal: stop_signal.name)
@pytest.mark.slow
async def test_terminated_host_leaves_no_processes_or_files(download, start_host, tmp_path, stop_signal):  # noqa: F811
    (temporary := tmp_path / "temporary").mkdir()
    flags = "--plugin", "bird_interact", "--set", f"data_dir={download()}", "--set", "grading=exact"
    host = start_host(*flags, "--grace-period", 0, env={"TMPDIR": str(temporary)})
    async with Client(host.url) as client:
        episode = await client.open_episode()
        call = asyncio.create_task(episode.call("submit_sql", {"sql": f"DELETE FROM items; {LTRIM}"}))
        await wait_until(lambda: find_busy_workers(host.process.pid))
        descendants = psutil.Process(host.process.pid).children(recursive=True)
        assert list(temporary.glob("*/*.sqlite"))
        host.process.send_signal(stop_signal)
        await wait_until(lambda: host.process.poll() is not None and all(map(has_exited, descendants)))
        call.cancel()
        await asyncio.gather(call, return_exceptions=True)
    assert not list(temporary.glob("gym-host-bird-*"))


@pytest.mark.slow
def test_eval_exits_after_sql_that_would_run_for_minutes(download, tmp_path):
    settings = "--set", f"data_dir={download({'sol_sql': LTRIM}, {})}", "--set", "sql_timeout=0.3"
    process = run_gym_host(
        "eval", "--plugin", "bird_interact", *settings, "--agent", "reference", "-o", tmp_path / "out"
    )
    assert process.returncode == 0, process.stderr
    rollouts = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert sorted(rollout["reward"] for rollout in rollouts) == [0, 1]


async def test_memory_and_temporary_files_are_bounded(open_shop_host, run_episode, engine):
    large = MEGABYTE[engine]
    oversized_queries = [
        f"{ENDLESS} {large} FROM n ORDER BY i DESC",
        f"{make_numbers_cte(1)} SELECT {', '.join([large] * 500)} FROM n",
        f"{ENDLESS} count(*) FROM (SELECT DISTINCT i, {large} AS cell FROM n) AS different",
        f"DELETE FROM items; {ENDLESS} {large} FROM n ORDER BY i DESC",
        {
            "SQLite": f"CREATE TEMP TABLE hoard AS {ENDLESS} {large} FROM n",
            "PostgreSQL": f"SET work_mem = '1TB'; {ENDLESS} {large} FROM n ORDER BY i DESC",
        }[engine],
    ]
    async with open_shop_host(grading="exact", max_memory_bytes=32 * MIB, max_temp_bytes=8 * MIB) as host:
        for sql in oversized_queries:
            text = await call_tool(host, "submit_sql", sql)
            assert any(bound in text for bound in ("bytes of memory", "temp_file_limit", "is larger than")), sql[:200]
        assert (await run_episode(host, COUNT)).phase1_passed


@pytest.mark.slow
async def test_correct_submission_passes_under_cpu_contention(open_shop_host, run_episode, engine):
    """The query needs a fraction of `sql_timeout` in CPU time, but exceeds it in wall time on two contended CPUs."""
    background_episodes = {"SQLite": 28, "PostgreSQL": 11}[engine]  # with more, the test would mostly queue
    correct_sql = f"{make_numbers_cte(400_000)} SELECT count(*) FROM n"
    cross_join = f"{make_numbers_cte(2000)} SELECT count(*) FROM n AS a, n AS b, n AS c"
    async with open_shop_host({"sol_sql": "SELECT 400000"}, sql_timeout=1) as host:
        assert (await run_episode(host, correct_sql)).phase1_passed
        async with run_concurrently(host, background_episodes, cross_join):
            assert (await run_episode(host, correct_sql)).phase1_passed


@pytest.mark.parametrize("engine", ["PostgreSQL"])
@pytest.mark.slow
async def test_slow_sql_cannot_exhaust_the_reader_pool(open_shop_host, run_episode, engine):
    async with open_shop_host(sql_timeout=3600) as host, run_concurrently(host, 16, "SELECT pg_sleep(3600)"):
        assert (await run_episode(host, "SELECT 4 FROM pg_sleep(0.4)")).phase1_passed


async def test_blocked_event_loop_does_not_count_toward_sql_timeout(open_shop_host, engine):
    async with open_shop_host(sql_timeout=0.6) as host:
        await call_tool(host, "execute_sql", COUNT)
        call = asyncio.create_task(
            call_tool(host, "execute_sql", f"{make_numbers_cte(100_000)} SELECT count(*) FROM n")
        )
        await asyncio.sleep(0.01)
        time.sleep(0.7)
        assert "\n100000\n" in await call


async def test_exact_grading_runs_and_normalizes_each_gold_once(open_shop_host, run_episode, monkeypatch):
    runs, normalized_columns = [], []

    def record_calls(method):
        def wrapper(self, state, *, gold=False):
            runs.extend([method.__name__] * gold)
            return method(self, state, gold=gold)

        return wrapper

    for name in ("session", "copy"):
        monkeypatch.setattr(Databases, name, record_calls(getattr(Databases, name)))
    normalize_rows = exact._normalize_rows
    monkeypatch.setattr(
        exact,
        "_normalize_rows",
        lambda result, *rest: normalized_columns.append(result.columns) or normalize_rows(result, *rest),
    )
    double = "UPDATE items SET price = price * 2"
    tasks = {"sol_sql": "SELECT price AS sale_timestamp FROM items"}, {"category": "Management", "sol_sql": double}
    async with open_shop_host(*tasks, grading="exact") as host:
        for _ in range(2):
            results = await asyncio.gather(
                *(run_episode(host, "SELECT price FROM items", task_id="t0") for _ in range(3))
            )
            results.append(await run_episode(host, double.replace("2", "3"), double, task_id="t1"))
            assert all(result.phase1_passed for result in results)
    assert (runs, normalized_columns.count(("sale_timestamp",))) == (["session", "copy"], 1)


async def test_an_error_in_a_later_row_is_not_reported_as_a_memory_limit(open_shop_host):
    async with open_shop_host() as host:
        text = await call_tool(
            host, "execute_sql", f"{make_numbers_cte(9)} SELECT abs(-9223372036854775800 - i) FROM n"
        )
    assert "integer overflow" in text


@pytest.mark.slow
def test_a_full_temporary_directory_stops_the_run_instead_of_failing_the_submission(download, tmp_path):
    gold = f"CREATE TABLE large AS {make_numbers_cte(9)} SELECT {MEGABYTE['SQLite']} AS cell FROM n"
    (small_directory := tmp_path / "small").mkdir()
    script = 'export TMPDIR="$0"; mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"'
    namespace = ["unshare", "-rm", "sh", "-c", script, small_directory]
    if not shutil.which("unshare") or subprocess.run([*namespace, "true"], capture_output=True).returncode:
        pytest.skip("this system cannot mount a tmpfs in a user namespace")
    flags = "--set", f"data_dir={download({'category': 'Management', 'sol_sql': gold})}", "--agent", "reference"
    command = [*namespace, sys.executable, "-m", "gym_host", "eval", "--plugin", "bird_interact", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and "set TMPDIR" in result.stderr, result.stderr
