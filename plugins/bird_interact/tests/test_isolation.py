import asyncio

import pytest

from helpers.waiting import wait_until

COUNT = "SELECT count(*) FROM items"
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT "
TWO_PHASES = {"follow_up": {"query": "Again.", "sol_sql": "SELECT 0"}}
on_postgres = pytest.mark.parametrize("engine", ["PostgreSQL"])


async def call_tool(host, tool, sql):
    async with await host.open_episode() as episode:
        return (await episode.call(tool, {"sql": sql})).text


async def test_execute_sql_cannot_write(open_shop_host, engine):
    writes = ["DELETE FROM items", "SELECT 1; DELETE FROM items", "WITH x AS (SELECT 1) DELETE FROM items"]
    if engine == "PostgreSQL":
        writes += [
            "WITH gone AS (DELETE FROM items RETURNING 1) SELECT * FROM gone",
            "EXPLAIN ANALYZE DELETE FROM items",
            "SELECT * INTO other FROM items",
            "SELECT * FROM items FOR UPDATE",
            "SELECT lo_create(0)",
            "SELECT set_config('search_path', '', false)",
            "SELECT pg_advisory_lock(1)",
        ]
    async with open_shop_host() as host:
        for sql in writes:
            assert (await call_tool(host, "execute_sql", sql)).startswith("SQL error"), sql
        assert "\n4\n" in await call_tool(host, "execute_sql", COUNT)


async def test_sql_has_no_file_access_or_privileges(open_shop_host, engine, open_folder, tmp_path):
    readable, target = open_folder / f"note-{engine}", tmp_path / "written"
    readable.write_text("1")
    refused = {
        "SQLite": [f"ATTACH '{target}' AS other", f"VACUUM INTO '{target}'", "PRAGMA writable_schema = ON"],
        "PostgreSQL": [
            f"SELECT pg_read_file('{readable}')",
            f"SELECT lo_import('{readable}')",
            f"COPY items (id) FROM '{readable}'",
            "COPY items TO PROGRAM 'true'",
            "COPY items FROM STDIN",
            "SELECT * FROM pg_authid",
            "SET ROLE root",
            "CREATE ROLE another",
            "CREATE EXTENSION dblink",
            "DROP DATABASE shop_template",
            "SELECT pg_terminate_backend(pg_backend_pid())",
            "DELETE FROM items; PREPARE TRANSACTION 'left'",
        ],
    }
    async with open_shop_host(TWO_PHASES) as host:
        for sql in refused[engine]:
            assert (await call_tool(host, "submit_sql", sql)).startswith("Incorrect. SQL error"), sql
    assert not target.exists()


async def test_time_rows_and_bytes_are_bounded(open_shop_host, engine):
    large = "repeat('x', 50000)" if engine == "PostgreSQL" else "hex(zeroblob(25000))"
    async with open_shop_host(TWO_PHASES, grading="exact", sql_timeout=0.4) as host:
        assert "timed out after 0.4 seconds" in await call_tool(host, "execute_sql", ENDLESS + "count(*) FROM n")
        assert "timed out" in await call_tool(host, "submit_sql", f"DELETE FROM items; {ENDLESS} count(*) FROM n")
        async with asyncio.timeout(60):  # on a busy machine this may also exceed sql_timeout
            while "timed out" in (verdict := await call_tool(host, "submit_sql", COUNT)):
                pass
        assert verdict.startswith("Correct")
    async with open_shop_host(TWO_PHASES, grading="exact", max_rows=500, max_result_bytes=20_000_000) as host:
        assert "more than 500 rows" in await call_tool(host, "submit_sql", ENDLESS + "i FROM n")
        assert "larger than 20,000,000 bytes" in await call_tool(host, "submit_sql", f"{ENDLESS} {large} FROM n")
        assert "\n100\n\n" in await call_tool(host, "execute_sql", ENDLESS + "i FROM n")
        assert "at most 100000 characters" in await call_tool(host, "submit_sql", "SELECT 1" + " " * 100_000)
        assert (await call_tool(host, "submit_sql", COUNT)).startswith("Correct")


@on_postgres
async def test_sql_cannot_disable_or_catch_its_timeout(open_shop_host, engine, run_as_superuser):
    uncancellable_sql = """SET statement_timeout = 0;
        DO $$ BEGIN LOOP BEGIN PERFORM pg_sleep(60); EXCEPTION WHEN query_canceled THEN END; END LOOP; END $$"""
    async with open_shop_host(sql_timeout=0.3) as host:
        assert "timed out" in await call_tool(host, "submit_sql", uncancellable_sql)
        await wait_until(
            lambda: not run_as_superuser("SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'"), timeout=20
        )


async def test_eight_rollouts_of_one_task_each_see_only_their_own_changes(open_shop_host, engine):
    async def run_rollout(host, number):
        episode = await host.open_episode()
        sql = f"UPDATE items SET name = 'mark {number}'; {COUNT}"
        assert (await episode.call("submit_sql", {"sql": sql})).text.startswith("Correct")
        return (await episode.call("execute_sql", {"sql": "SELECT DISTINCT name FROM items"})).text.split("\n")[2:-2]

    async with open_shop_host(TWO_PHASES) as host:
        names_by_rollout = await asyncio.gather(*(run_rollout(host, number) for number in range(8)))
        assert names_by_rollout == [[f"mark {number}"] for number in range(8)]
        assert "mark" not in await call_tool(host, "execute_sql", "SELECT name FROM items")


@on_postgres
async def test_episode_cannot_block_or_read_queries_of_another(open_shop_host, engine, run_as_superuser):
    async with open_shop_host() as host:
        slow = [await host.open_episode() for _ in range(2)]
        calls = [
            asyncio.create_task(slow[0].call("submit_sql", {"sql": "LOCK items; SELECT pg_sleep(60), 'private'"})),
            asyncio.create_task(slow[1].call("execute_sql", {"sql": "SELECT pg_sleep(60), 'private'"})),
        ]
        async with asyncio.timeout(20):
            await wait_until(
                lambda: len(run_as_superuser("SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'")) >= 2,
                timeout=20,
            )
            assert (await call_tool(host, "submit_sql", f"UPDATE items SET price = 1; {COUNT}")).startswith("Correct")
        others = await call_tool(
            host, "execute_sql", "SELECT query FROM pg_stat_activity WHERE pid <> pg_backend_pid()"
        )
        assert "insufficient privilege" in others and "private" not in others and "count" not in others
        for episode in slow:
            await episode.close()
        await asyncio.gather(*calls, return_exceptions=True)


@on_postgres
async def test_no_database_role_or_setting_outlives_the_host(open_shop_host, engine, run_as_superuser):
    list_names = "SELECT datname FROM pg_database UNION ALL SELECT rolname FROM pg_roles ORDER BY 1"
    before = run_as_superuser(list_names)
    async with open_shop_host() as host:
        persistent_changes = (
            "ALTER ROLE CURRENT_USER SET search_path = ''; ALTER ROLE CURRENT_USER PASSWORD 'x'; DELETE FROM items"
        )
        assert await call_tool(host, "submit_sql", persistent_changes) == "Incorrect.\n\nBudget left: 9"
        assert (await call_tool(host, "submit_sql", f"SET work_mem = '1MB'; {COUNT}")).startswith("Correct")
    assert run_as_superuser(list_names) == before
    assert run_as_superuser("SELECT FROM pg_db_role_setting") == []
    owned = "SELECT count(*), (SELECT tableowner FROM pg_tables WHERE tablename = 'items') FROM items"
    assert run_as_superuser(owned, dbname="shop_template") == [(4, "root")]


@on_postgres
@pytest.mark.slow
async def test_a_thousand_open_episodes_fit_in_a_hundred_connections(open_shop_host, engine):
    async with open_shop_host() as host:
        episodes = [await host.open_episode() for _ in range(1000)]
        answers = await asyncio.gather(*(episode.call("submit_sql", {"sql": COUNT}) for episode in episodes))
    assert all(answer.text.startswith("Correct") for answer in answers)
