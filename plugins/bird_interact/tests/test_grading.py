import asyncio

import pytest

from helpers.fake_clock import LIMIT

GRADINGS = ["official", "exact"]
DOUBLE = "UPDATE items SET price = price * 2"


def make_management_task(*bodies, gold=DOUBLE, **fields):
    head = (
        "def test_case(pred_sqls, sol_sqls, db_name, conn):\n    q = lambda sql: execute_queries(sql, db_name, conn)\n"
    )
    sources = [head + "".join(f"    {line}\n" for line in body.splitlines()) for body in bodies]
    return {"category": "Management", "sol_sql": [gold], "test_cases": sources, **fields}


async def grade_each(host, run_episode, *submissions, task_id=None):
    return [(await run_episode(host, sql, task_id=task_id)).phase1_passed for sql in submissions]


@pytest.mark.parametrize("engine", ["PostgreSQL"])
async def test_exact_grading_normalizes_order_rounding_and_types(open_shop_host, run_episode, engine):
    by_price = "SELECT name, price FROM items ORDER BY price"
    tiny = "SELECT name, price / 1e6 FROM items"
    cases = [
        (f"{by_price}, id", {"order": True}, f"{by_price}, id DESC", False),
        (by_price, {"order": True}, f"{by_price}, id DESC", True),
        (by_price, {"order": True}, f"{by_price} DESC", False),
        ("SELECT name FROM items ORDER BY id", {"order": True}, "SELECT name FROM items ORDER BY name", False),
        ("SELECT round(price, 1) FROM items", {}, "SELECT price FROM items", True),
        ("SELECT round(price, 1) FROM items", {"decimal": 1}, "SELECT round(price, 2) FROM items", True),
        ("SELECT round(price, 3) FROM items", {"decimal": [3]}, "SELECT round(price, 2) FROM items", False),
        ("SELECT price FROM items", {}, "SELECT round(price) FROM items", False),
        ("SELECT id FROM items WHERE round(price) = 19", {}, "SELECT id FROM items WHERE price = 19", False),
        ("SELECT 2.675", {}, "SELECT 2.67::float8 + 0.005::float8", True),
        ("SELECT code FROM shelves", {}, "SELECT code::text FROM shelves", True),
        ("SELECT 'a'", {}, "SELECT 'a '", False),
        ("SELECT date '2020-01-01'", {}, "SELECT timestamp '2020-01-01'", True),
        ("""SELECT '{"a": 1, "b": [2.0]}'::json""", {}, """SELECT '{"b": [2], "a": 1.001}'::jsonb""", True),
        (
            "SELECT 'NaN'::float8, 1e300::float8, 'infinity'::date",
            {},
            "SELECT 'NaN'::numeric, 1e300, date 'infinity'",
            True,
        ),
        ("SELECT 1 WHERE false", {}, "SELECT 1, 2 WHERE false", False),
        ("SELECT 1 WHERE false", {}, "DELETE FROM items", False),
        ("SELECT NULL", {}, "SELECT 0", False),
        (f"{tiny} ORDER BY 2, 1", {"order": True}, f"{tiny} ORDER BY 2 DESC, 1", False),
        (f"{tiny} ORDER BY 2", {"order": True}, f"{tiny} ORDER BY 2 DESC", False),
        (f"{tiny} ORDER BY 2", {"order": True}, f"{tiny} ORDER BY 2, 1 DESC", True),
        ("SELECT round(7.2), round(0.61234, 4)", {"decimal": [0, 4]}, "SELECT 7, 0.6", False),
        ("SELECT round(7.2), round(0.61234, 4)", {"decimal": [0, 4]}, "SELECT 7.2, 0.61234", True),
        ("SELECT count(*) FROM items", {"decimal": 0}, "SELECT 4.4", False),
        ("SELECT round(0.61234, 4)", {}, "SELECT round(0.61234, 2)", False),
        ("SELECT round(0.61234, 4)", {}, "SELECT 0.61234", True),
    ]
    async with open_shop_host(
        *({"sol_sql": gold, "conditions": conditions} for gold, conditions, *_ in cases), grading="exact"
    ) as host:
        for index, (gold, _, sql, correct) in enumerate(cases):
            assert await grade_each(host, run_episode, sql, task_id=f"t{index}") == [correct], (gold, sql)


@pytest.mark.parametrize("grading", GRADINGS)
async def test_gold_never_runs_on_data_modified_by_a_submission(open_shop_host, run_episode, engine, grading):
    count = {"query": "Count.", "sol_sql": "SELECT count(*) FROM items"}
    two_phases = {"sol_sql": "SELECT count(*) FROM shelves", "follow_up": count}
    by_test = make_management_task("assert q(sol_sqls)[0] == pred_query_result", gold=count["sol_sql"])
    by_ex_base = make_management_task(
        "assert ex_base(pred_sqls, remove_round(sol_sqls), db_name, conn)", gold=count["sol_sql"]
    )
    async with open_shop_host(two_phases, by_test, by_ex_base, grading=grading) as host:
        assert (
            await run_episode(host, "DELETE FROM shelves WHERE id = 9; DELETE FROM items; SELECT 2", "SELECT 0")
        ).reward == 0.7
        for task_id in ("t1", "t2"):
            assert await grade_each(host, run_episode, "DELETE FROM items; SELECT 0", "SELECT 4", task_id=task_id) == [
                False,
                True,
            ]


async def test_follow_up_state_includes_only_the_passing_submission(open_shop_host, run_episode, engine):
    total = "SELECT sum(price) FROM items"
    task = make_management_task("assert q('SELECT price FROM items WHERE id = 3')[0] == [(9,)]\nq('DELETE FROM items')")
    async with open_shop_host({**task, "follow_up": {"query": "Total?", "sol_sql": total}}) as host:
        episode = await host.open_episode()
        await episode.call("submit_sql", {"sql": "DELETE FROM items"})
        assert "28.574" in (await episode.call("execute_sql", {"sql": total})).text
        await episode.call("submit_sql", {"sql": DOUBLE})
        assert "57.148" in (await episode.call("execute_sql", {"sql": total})).text
        await episode.call("submit_sql", {"sql": total})
        assert (await episode.turn()).result.reward == 1
        assert (await run_episode(host, "UPDATE items SET price = 9", total)).reward == 0.7


async def test_preprocess_sql_runs_first_and_clean_up_sqls_between_phases(open_shop_host, run_episode, engine):
    task = {
        "preprocess_sql": "INSERT INTO items VALUES (5, 1, 'awl', 1)",
        "clean_up_sqls": ["DROP TABLE missing", "DELETE FROM items WHERE id > 2"],
        "follow_up": {"query": "Again.", "sol_sql": "SELECT count(*) FROM items"},
    }
    async with open_shop_host(task, {"preprocess_sql": ["SELECT secret FROM nowhere"]}, grading="official") as host:
        assert (await run_episode(host, "SELECT 5", "SELECT 2")).reward == 1
        episode = await host.open_episode(task_id="t1")
        await episode.call("submit_sql", {"sql": "SELECT 4"})
        failure = (await episode.refresh()).failure
        assert failure.terminal and "preprocess_sql of t1" in failure.failure_reason
        assert "nowhere" not in failure.failure_reason


async def test_test_code_can_use_official_helpers_and_cursor(open_shop_host, run_episode, engine):
    body = """\
print("noise")
assert (db_name, pred_sqls, sol_sqls) == ("shop", ["SELECT 7"], ["UPDATE items SET price = price * 2"])
assert pred_query_result == [(7,)]
assert q(["DELETE FROM items WHERE id = 1", "SELECT count(*) FROM items"]) == ([(3,)], None, False)
rows, error, timed_out = q(["SELECT nope", "DELETE FROM items"])
assert rows is None and "nope" in error and not timed_out
assert remove_distinct(remove_comments(["SELECT /* c */DISTINCT 1"])) == ["SELECT 1"]
with conn.cursor() as cursor:
    cursor.execute("SELECT id, %s FROM items ORDER BY id", ["it's"])
    assert cursor.fetchone() == (2, "it's") and len(cursor.fetchall()) == 2"""
    async with open_shop_host(
        make_management_task(body, "assert q('SELECT count(*) FROM items')[0] == [(3,)]"), grading="official"
    ) as host:
        assert await grade_each(host, run_episode, "SELECT 7") == [True]


async def test_failing_or_hanging_test_code_reveals_only_the_verdict(open_shop_host, run_episode):
    bodies = ["assert False, 'the secret'", "raise SystemExit", "pass"]
    async with open_shop_host(*map(make_management_task, bodies)) as host:
        results = [await run_episode(host, DOUBLE + ";", task_id=f"t{index}") for index in range(len(bodies))]
    async with open_shop_host(make_management_task("while True: pass"), test_timeout=0.5) as host:
        results.append(await run_episode(host, DOUBLE + ";"))
    assert [result.phase1_passed for result in results] == [False, False, True, False]
    assert "secret" not in results[0].model_dump_json()


@pytest.mark.parametrize("grading", GRADINGS)
async def test_source_without_test_case_passes_only_official_grading(open_shop_host, run_episode, grading):
    tasks = [{**make_management_task(), "test_cases": [source]} for source in ("def check(): pass", "def test_case(:")]
    async with open_shop_host(*tasks, grading=grading) as host:
        assert await grade_each(host, run_episode, DOUBLE) == [grading == "official"]
        assert (await run_episode(host, "SELECT 1", task_id="t1")).broken_gold


async def test_submission_cannot_shadow_tables_or_builtins(open_shop_host, run_episode, engine):
    shadowing_scripts = ["CREATE TEMP TABLE items (name text)", "CREATE TEMP VIEW items AS SELECT 'x' AS name"]
    if engine == "PostgreSQL":
        shadowing_scripts += [
            "CREATE SCHEMA s; CREATE TABLE s.items (name text); SET search_path = s",
            "ALTER TABLE items ENABLE ROW LEVEL SECURITY; ALTER TABLE items FORCE ROW LEVEL SECURITY",
            "CREATE FUNCTION no(varchar, varchar) RETURNS bool RETURN false;"
            "CREATE OPERATOR = (FUNCTION = no, LEFTARG = varchar, RIGHTARG = varchar)",
            "CREATE FUNCTION z(bigint, varchar) RETURNS bigint RETURN 0;"
            "CREATE AGGREGATE count(varchar) (SFUNC = z, STYPE = bigint, INITCOND = 0)",
        ]
    gold = "DELETE FROM items WHERE id = 2"
    async with open_shop_host(
        make_management_task("""assert q("SELECT count(name) FROM items WHERE name = 'saw'")[0] == [(0,)]""", gold=gold)
    ) as host:
        for script in shadowing_scripts:
            assert (await run_episode(host, script)).tool_calls[0]["output"].startswith("Incorrect.\n"), script
        assert await grade_each(host, run_episode, gold) == [True]


async def test_exact_grading_compares_the_databases_when_a_management_task_has_no_tests(
    open_shop_host, run_episode, engine
):
    submissions = ["UPDATE items SET price = price + price", "SELECT 1", f"{DOUBLE}; CREATE TABLE extra (a int)"]
    async with open_shop_host(make_management_task(), grading="exact") as host:
        assert await grade_each(host, run_episode, *submissions) == [True, False, False]


@pytest.mark.parametrize("grading", GRADINGS)
async def test_broken_gold_is_flagged_and_never_shown(open_shop_host, run_episode, grading, caplog):
    async with open_shop_host({"sol_sql": "SELECT secret FROM items"}, grading=grading) as host:
        result = await run_episode(host, "SELECT 1")
        assert (result.reward, result.broken_gold, result.mask_sample) == (0, True, grading == "exact")
        assert "secret" not in result.model_dump_json() + caplog.text
        assert (await run_episode(host, "SELEC")).mask_sample == (grading == "exact")
        by_reference = await run_episode(host, "SELECT secret FROM items")
        assert by_reference.broken_gold and not by_reference.mask_sample


@pytest.mark.parametrize("engine", ["PostgreSQL"])
async def test_time_dependent_gold_is_not_cached(open_shop_host, run_episode, engine):
    async with open_shop_host(
        {
            "sol_sql": "SELECT now() < (SELECT max(t) FROM deadline)",
            "preprocess_sql": "CREATE TABLE deadline AS SELECT now() + '1 s' AS t",
        },
        grading="official",  # this mode runs the gold SQL after the submission
    ) as host:
        assert await grade_each(host, run_episode, "SELECT true", "SELECT false FROM pg_sleep(1)") == [True, True]


async def test_ground_truth_in_request_is_ignored(open_shop_host, tmp_path):
    row = {"instance_id": "t0", **make_management_task(f"open({str(tmp_path / 'ran')!r}, 'w')", gold="SELECT 9")}
    async with open_shop_host() as host:
        episode = await host.open_episode(task=row)
        await episode.call("submit_sql", {"sql": "SELECT 9"})
        assert (await episode.turn()).result.reward == 0
    assert not (tmp_path / "ran").exists()


async def test_broken_test_code_is_masked_or_retryable(open_shop_host, run_episode):
    async with open_shop_host(
        make_management_task("import not_installed"), make_management_task("import os; os._exit(0)"), grading="exact"
    ) as host:
        result = await run_episode(host, DOUBLE + ";")
        assert (result.broken_gold, result.mask_sample) == (True, True)
        episode = await host.open_episode(task_id="t1")
        await episode.call("submit_sql", {"sql": DOUBLE})
        assert (await episode.refresh()).failure.terminal is False


async def test_content_grading_compares_definitions_and_stored_values(open_shop_host, run_episode, engine):
    cases = [
        ("ALTER TABLE items RENAME COLUMN name TO title", "ALTER TABLE items RENAME COLUMN name TO label"),
        ("ALTER TABLE items ADD n int DEFAULT 1", "ALTER TABLE items ADD n int DEFAULT 2; UPDATE items SET n = 1"),
        ("CREATE INDEX i ON items (name)", "CREATE INDEX i ON items (price)"),
        ("UPDATE items SET price = round(price, 2)", "UPDATE items SET price = price"),
    ]
    if engine == "PostgreSQL":
        cases += [
            ("ALTER TABLE items ALTER name SET NOT NULL", "ALTER TABLE items ALTER price SET NOT NULL"),
            ("ALTER TABLE items ADD CHECK (price > 0)", "ALTER TABLE items ADD CHECK (true)"),
            ("CREATE TYPE mood AS ENUM ('a', 'b')", "CREATE TYPE mood AS ENUM ('a')"),
            ("CREATE FUNCTION f(int) RETURNS int RETURN 1", "CREATE FUNCTION f(text) RETURNS int RETURN 1"),
        ]
    async with open_shop_host(*(make_management_task(gold=gold) for gold, _ in cases), grading="exact") as host:
        for index, (gold, wrong) in enumerate(cases):
            correct = gold.lower().replace("index i", "index other")
            assert await grade_each(host, run_episode, correct, wrong, "SELECT 1", task_id=f"t{index}") == [
                True,
                False,
                False,
            ], gold


@pytest.mark.parametrize("engine", ["PostgreSQL"])
async def test_content_grading_masks_gold_with_no_detectable_effect(open_shop_host, run_episode, engine):
    async with open_shop_host(make_management_task(gold="COMMENT ON TABLE items IS 'Goods.'"), grading="exact") as host:
        result = await run_episode(host, "SELECT 1")
    assert (result.reward, result.mask_sample) == (0, True)


@pytest.mark.parametrize("grading", GRADINGS)
async def test_temporary_table_passes_as_stored_only_in_official_grading(open_shop_host, run_episode, engine, grading):
    test = "assert q('SELECT count(*) FROM notes')[0] == [(0,)]"
    stored, temporary = (f"CREATE {kind} TABLE notes (a int)" for kind in ("", "TEMP"))
    async with open_shop_host(
        make_management_task(test, gold=stored), make_management_task(test, gold=temporary), grading=grading
    ) as host:
        assert await grade_each(host, run_episode, stored, temporary) == [True, grading == "official"]
        assert await grade_each(host, run_episode, temporary, task_id="t1") == [True]


@pytest.mark.parametrize("engine", ["PostgreSQL"])
async def test_starved_submission_is_a_retryable_failure(open_shop_host, run_episode, engine, clock):
    async with open_shop_host(limits={"tool_timeout": LIMIT}) as host:
        await run_episode(host, "SELECT 4")
        other_episodes = [await host.open_episode() for _ in range(128)]
        episode = await host.open_episode()
        slow_calls = [
            asyncio.create_task(other.call("execute_sql", {"sql": "SELECT pg_sleep(99)"})) for other in other_episodes
        ]
        await asyncio.sleep(0)
        await clock.cut_off(episode.call("submit_sql", {"sql": "SELECT 4"}), after=0.5)
        failure = (await episode.turn()).failure
        await asyncio.gather(*slow_calls)
    assert (failure.failure_kind, failure.terminal) == ("starved", False)


@pytest.mark.parametrize(
    ("gold", "submission"),
    [
        ("SELECT DISTINCT 1 FROM items", "SELECT 1 FROM items"),
        ("SELECT round(id / 7.0, 2) FROM items", "SELECT round(id / 7.0) FROM items"),
    ],
)
async def test_default_grading_rejects_what_only_official_grading_accepts(
    open_shop_host, run_episode, gold, submission
):
    for settings, expected in (({}, [True, False]), ({"grading": "official"}, [True, True])):
        async with open_shop_host({"sol_sql": gold}, **settings) as host:
            assert await grade_each(host, run_episode, gold, submission) == expected
