"""Compare BIRD-Interact episodes over HTTP with their bare SQL, and with a service that recreates its database.

Requires PostgreSQL and the `alien` database: set BIRD_DATA to the BIRD-Interact-Lite download, or to a directory that
contains it as `lite/`. Times are wall-clock medians of interleaved rounds. Every episode has a distinct task, so no
gold result is served from the cache.
"""

import asyncio
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import psycopg

from gym_host_bird_interact.databases.postgres.dumps import compute_load_order
from gym_host_bird_interact.databases.postgres.installation import PostgresInstallation
from harness import BENCHMARK_DIRECTORY, Report, build_post_request, find_free_port, main, read_response, run_gym_host

OPEN_EPISODES = 1000
TASKS_PER_CATEGORY = 2000
EXPLORATION_QUERIES = (
    "SELECT * FROM signals LIMIT 5",
    "SELECT signalclass, count(*) FROM signals GROUP BY 1",
    "SELECT coolsysstatus, powerstatus, count(*) FROM telescopes GROUP BY 1, 2",
)
CHECK = "SELECT count(*) FROM telescopes WHERE coolsysstatus = 'Critical' AND powerstatus <> 'Backup'"


@dataclass(frozen=True)
class Scenario:
    """The SQL of one episode, which explores and then submits `wrong`, `right` and `follow_up` in that order."""

    category: str
    wrong: str
    right: str
    follow_up: str

    def make_task(self, number: int) -> dict[str, Any]:
        test = f"def test_case(pred, sol, db, conn):\n    assert execute_queries({CHECK!r}, db, conn)[0] == [(0,)]"
        is_query = self.category == "Query"
        return {
            "instance_id": f"{self.category}_{number}",
            "selected_database": "alien",
            "amb_user_query": "A request.",
            "category": self.category,
            "sol_sql": self.right + (f" LIMIT {100 + number}" if is_query else ""),
            "test_cases": [] if is_query else [test],
            "follow_up": {"query": "A follow-up.", "sol_sql": f"{self.follow_up} LIMIT {100 + number}"},
        }


QUERY = Scenario(
    "Query",
    "SELECT signalclass, max(snrratio) FROM signals GROUP BY 1",
    "SELECT signalclass, avg(snrratio) FROM signals GROUP BY 1",
    "SELECT equipstatus, avg(snrratio) FROM signals JOIN telescopes ON telescref = telescregistry GROUP BY 1",
)
MANAGEMENT = Scenario(
    "Management",
    "UPDATE telescopes SET powerstatus = 'Backup' WHERE coolsysstatus = 'Warning'",
    "UPDATE telescopes SET powerstatus = 'Backup' WHERE coolsysstatus = 'Critical'",
    "SELECT powerstatus, count(*) FROM telescopes GROUP BY 1",
)


@contextmanager
def start_postgres(server_directory: Path, dumps: Path) -> Iterator[str]:
    """Start a server with PostgreSQL's defaults, including `max_connections=100`, and load `alien_template`."""
    installation, port = PostgresInstallation(), find_free_port()
    if installation.account:
        shutil.chown(server_directory, installation.account.pw_uid)
    data = ("-D", server_directory / "data")
    installation.run_as_server("initdb", *data, "-U", "root", "-A", "trust", "-E", "UTF8").check_returncode()
    options = f"-p {port} -h 127.0.0.1 -k '' -N 100"
    installation.run_as_server(
        "pg_ctl", "start", *data, "-l", server_directory / "log", "-o", options
    ).check_returncode()
    try:
        url = f"postgresql://root@127.0.0.1:{port}"
        installation.run("psql", f"{url}/postgres", "-c", "CREATE DATABASE alien_template").check_returncode()
        files = [argument for path in compute_load_order(dumps) for argument in ("-f", path)]
        installation.run("psql", f"{url}/alien_template", *files, "-c", "VACUUM ANALYZE").check_returncode()
        installation.run("psql", f"{url}/postgres", "-c", "CREATE DATABASE bare TEMPLATE alien_template")
        yield url
    finally:
        installation.run_as_server("pg_ctl", "stop", *data, "--mode=immediate")


class RecreatingBaseline:
    """Reproduces the official service's database operations with the same client programs, without its HTTP layer."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._environment = {
            **os.environ,
            "PATH": f"{os.environ['PATH']}{os.pathsep}{PostgresInstallation().directory}",
        }

    async def run_episode(self, scenario: Scenario) -> None:
        def list_grading_statements(sql: str, gold: str) -> list[str]:
            return [sql, CHECK] if sql.startswith("UPDATE") else [sql, sql, gold]

        self._recreate("work", "alien_template", *EXPLORATION_QUERIES)
        self._recreate("work", "alien_template", *list_grading_statements(scenario.wrong, scenario.right))
        self._recreate("work", "alien_template")
        self._recreate("work", "alien_template", *list_grading_statements(scenario.right, scenario.right))
        self._recreate("work", "alien_template", scenario.right)
        self._recreate("snapshot", "work")
        self._recreate("work", "snapshot", *list_grading_statements(scenario.follow_up, scenario.follow_up))
        self._drop("work")
        self._drop("snapshot")

    def _recreate(self, name: str, template: str, *statements: str) -> None:
        self._drop(name)
        self._run("createdb", f"--maintenance-db={self._url}/postgres", "--template", template, name)
        if statements:
            with psycopg.connect(f"{self._url}/{name}", autocommit=True) as connection:
                for statement in statements:
                    connection.execute(statement)

    def _drop(self, name: str) -> None:
        evict = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'"
        self._run("psql", f"{self._url}/postgres", "-c", evict)
        self._run("dropdb", f"--maintenance-db={self._url}/postgres", "--if-exists", name)

    def _run(self, *command: str) -> None:
        subprocess.run(command, check=True, capture_output=True, env=self._environment)


class EpisodeClient:
    """Runs episodes over one keep-alive connection."""

    def __init__(self, streams: tuple[asyncio.StreamReader, asyncio.StreamWriter], numbers: Iterator[int]) -> None:
        self._reader, self._writer = streams
        self._numbers = numbers

    async def run_episode(self, scenario: Scenario) -> None:
        await self.finish(scenario, await self.open(scenario))

    async def open(self, scenario: Scenario) -> Any:
        return json.loads(await self._post("/v1/episodes", {"task_id": f"{scenario.category}_{next(self._numbers)}"}))

    async def finish(self, scenario: Scenario, opened: Any) -> None:
        headers = opened["tool_accesses"][0]["headers"]
        for sql in EXPLORATION_QUERIES:
            await self._post("/execute_sql", {"sql": sql}, headers)
        for sql in (scenario.wrong, scenario.right, scenario.follow_up):
            await self._post("/submit_sql", {"sql": sql}, headers)
        state = json.loads(await self._post(f"/v1/episodes/{opened['id']}/turns", {"output": "Done."}))
        if state.get("result", {}).get("reward") != 1 or sum(c["is_error"] for c in state["result"]["tool_calls"]) != 1:
            raise RuntimeError(f"the episode went wrong: {state}")

    async def _post(self, path: str, body: Any, headers: dict[str, str] | None = None) -> bytes:
        self._writer.write(build_post_request(path, body, headers))
        return (await read_response(self._reader))[1]


async def measure_median_ms(rounds: int, *candidates: tuple[Callable[[], Awaitable[None]], int]) -> list[float]:
    """Return the median duration of each (operation, repeat count) pair. The first round is a warm-up."""
    times: list[list[float]] = [[] for _ in candidates]
    for number in range(rounds + 1):
        for samples, (run_operation, repeats) in zip(times, candidates, strict=True):
            for _ in range(repeats):
                start = time.perf_counter()
                await run_operation()
                samples += [1000 * (time.perf_counter() - start)] * (number > 0)
            await asyncio.sleep(0.5 * (repeats > 1))  # let background tasks finish before the next candidate
    return [statistics.median(samples) for samples in times]


async def compare(report: Report, port: int, url: str) -> None:
    numbers = count()
    clients = [EpisodeClient(await asyncio.open_connection("127.0.0.1", port), numbers) for _ in range(200)]
    client, baseline = clients[0], RecreatingBaseline(url)
    with psycopg.connect(f"{url}/bare", autocommit=True, prepare_threshold=None) as connection:

        async def run_bare_sql() -> None:
            for sql in (*EXPLORATION_QUERIES, QUERY.wrong, QUERY.right, QUERY.right, QUERY.follow_up, QUERY.follow_up):
                connection.execute(sql).fetchall()

        sql, hosted = await measure_median_ms(5, (run_bare_sql, 30), (lambda: client.run_episode(QUERY), 30))
        report.add_result("query episode: its eight statements alone", sql, "ms")
        report.add_result("query episode: gym-host over HTTP", hosted, "ms")
        report.add_result("query episode: gym-host / bare SQL", hosted / sql, "x", at_most=2.3)
        report.add_result(
            "query episode: recreating", *await measure_median_ms(2, (lambda: baseline.run_episode(QUERY), 1)), "ms"
        )

        # Twelve consecutive episodes exhaust the spare clones, so the cost of cloning is included.
        hosted, recreating = await measure_median_ms(
            3, (lambda: client.run_episode(MANAGEMENT), 12), (lambda: baseline.run_episode(MANAGEMENT), 1)
        )
        report.add_result("management episode: gym-host over HTTP", hosted, "ms")
        report.add_result("management episode: recreating", recreating, "ms")
        report.add_result("management episode: recreating / gym-host", recreating / hosted, "x", at_least=5)

        scenarios = [QUERY if number % 19 else MANAGEMENT for number in range(OPEN_EPISODES)]
        pending = iter([(scenario, await client.open(scenario)) for scenario in scenarios])

        async def finish_pending(worker_client: EpisodeClient) -> None:
            for scenario, opened in pending:
                await worker_client.finish(scenario, opened)

        start, peak = time.perf_counter(), 0
        all_workers = asyncio.gather(*map(finish_pending, clients))
        while not (await asyncio.wait([all_workers], timeout=0.1))[0]:
            peak = max(peak, connection.execute("SELECT FROM pg_stat_activity WHERE client_port > 0").rowcount)
        await all_workers
        label = f"{OPEN_EPISODES:,} open episodes, 5% management"
        report.add_result(f"{label}: finished", OPEN_EPISODES / (time.perf_counter() - start), "a second")
        report.add_result(f"{label}: most connections", peak, at_most=100)


async def measure(report: Report) -> None:
    data = Path(os.environ.get("BIRD_DATA") or BENCHMARK_DIRECTORY.parent.parent / "shared" / "bird").resolve()
    data = data / "lite" if (data / "lite").is_dir() else data
    if not (dumps := data / "postgre_table_dumps" / "alien_template").is_dir():
        raise SystemExit(f"There is no {dumps}: set BIRD_DATA to the BIRD-Interact-Lite download.")
    with tempfile.TemporaryDirectory(dir="/tmp") as name, start_postgres(server_directory := Path(name), dumps) as url:
        (server_directory / "alien").symlink_to(data / "alien")
        rows = (scenario.make_task(number) for scenario in (QUERY, MANAGEMENT) for number in range(TASKS_PER_CATEGORY))
        (server_directory / "bird_interact_data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = (
            "--set",
            f"data_dir={server_directory}",
            "--set",
            f"database_url={url}/postgres",
            "--set",
            "patience=4",
        )
        settings += ("--set", "grading=official")
        with run_gym_host("--plugin", "bird_interact", *settings) as host:
            await compare(report, host.port, url)


if __name__ == "__main__":
    main(measure)
