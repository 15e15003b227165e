"""No submission or way of stopping lets an agent replace its grade with a masked sample or a failure."""

import asyncio

import aiohttp
import pytest

from gym_host.testing import ScriptedModel, serve
from helpers.fake_clock import LIMIT

DOUBLE = "UPDATE items SET price = price * 2"
TWO_PHASES = {"follow_up": {"query": "And the shelves?", "sol_sql": "SELECT 2"}}
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"


def make_management_task(*bodies, gold=DOUBLE):
    sources = [f"def test_case(pred, sol, db, conn):\n    {body}" for body in bodies]
    return {"category": "Management", "sol_sql": gold, "test_cases": sources}


async def test_routine_body_that_differs_from_gold_is_incorrect(open_shop_host, run_episode, engine):
    trigger = {
        "SQLite": "CREATE TRIGGER t AFTER INSERT ON items BEGIN {}; END",
        "PostgreSQL": "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {}; RETURN NEW; END $$;"
        "CREATE TRIGGER t AFTER INSERT ON items FOR EACH ROW EXECUTE FUNCTION f()",
    }[engine]
    gold, no_op = trigger.format(DOUBLE), trigger.format("DELETE FROM items WHERE false")
    async with open_shop_host({"category": "Management", "sol_sql": gold}, grading="exact") as host:
        results = [await run_episode(host, *submissions) for submissions in ([gold.lower()], [no_op], [])]
    assert [(result.phase1_passed, result.mask_sample, result.broken_gold) for result in results] == [
        (True, False, False),
        *[(False, False, False)] * 2,
    ]


async def test_a_task_that_cannot_be_graded_is_masked_for_every_agent(open_shop_host, run_episode, engine):
    doubled = "assert execute_queries('SELECT price FROM items WHERE id = 3')[0] == [(9,)]"
    tasks = [
        {"sol_sql": "SELECT secret"},
        {"category": "Management", "sol_sql": "DELETE FROM items WHERE false"},
        make_management_task(doubled, "import not_installed"),
        make_management_task("execute_queries(sol)", gold="SELECT secret"),
    ]
    async with open_shop_host(*tasks, grading="exact") as host:
        for index in range(len(tasks)):
            for submissions in ([], [""], ["SELEC"], ["SELECT 1"], [DOUBLE + ";"]):
                result = await run_episode(host, *submissions, task_id=f"t{index}")
                assert (result.mask_sample, result.broken_gold) == (True, True), (index, submissions)


@pytest.mark.parametrize("grading", ["official", "exact"])
async def test_submission_that_breaks_test_code_is_incorrect(open_shop_host, run_episode, grading):
    bodies = ["if pred != sol: import not_installed", "if pred != sol: import os; os._exit(1)"]
    splitting_body = "execute_queries(pred[0].split(';')[1:]); execute_queries(sol)"
    async with open_shop_host(*map(make_management_task, [*bodies, splitting_body]), grading=grading) as host:
        for task_id in ("t0", "t1", "t2"):
            result = await run_episode(host, "CREATE TABLE items2 (a); DROP TABLE IF EXISTS items", task_id=task_id)
            assert (result.reward, result.mask_sample, result.broken_gold) == (0, False, False), task_id


@pytest.mark.parametrize("grading", ["official", "exact"])
async def test_failing_preprocess_sql_is_invalid_task_for_every_agent(open_shop_host, grading):
    async with open_shop_host({"preprocess_sql": "SELECT nope"}, grading=grading) as host:
        for submissions in ([], ["SELECT 4"]):
            episode = await host.open_episode()
            for sql in submissions:
                await episode.call("submit_sql", {"sql": sql})
            state = await episode.refresh()
            assert (state.failure or (await episode.turn()).failure).failure_kind == "invalid_task"


@pytest.mark.parametrize("engine", ["PostgreSQL"])
@pytest.mark.parametrize("grading", ["official", "exact"])
async def test_submission_that_breaks_its_connection_is_incorrect(open_shop_host, run_episode, engine, grading):
    submissions = [
        "SET idle_session_timeout = 1",
        "SET idle_in_transaction_session_timeout = 1; SELECT 1",
        "SET client_encoding = 'SJIS'; SET DateStyle = German; SELECT 'é', now()",
        "DROP TABLE items; SELECT (repeat('[', 900) || repeat(']', 900))::json",
        "DO $$ BEGIN RAISE USING ERRCODE = 'admin_shutdown'; END $$",
    ]
    tasks = {}, {"category": "Management", "sol_sql": DOUBLE}, make_management_task("assert pred == sol")
    async with open_shop_host(*tasks, grading=grading) as host:
        for task_id in ("t0", "t1", "t2"):
            for sql in submissions:
                result = await run_episode(host, sql, task_id=task_id)
                assert (result.reward, result.mask_sample, result.tool_calls[0]["status"]) == (0, False, "ran"), sql


async def test_submission_that_exceeds_tool_timeout_is_incorrect(open_shop_host, run_episode, engine, clock, tmp_path):
    marker_file = tmp_path / "timed out once"
    retrying_task = make_management_task(
        f"while pred != sol: execute_queries('SELECT * FROM slow'); open({str(marker_file)!r}, 'w')"
    )
    async with open_shop_host(retrying_task, limits={"tool_timeout": LIMIT}, sql_timeout=0.5) as host:
        await run_episode(host, DOUBLE)
        episode = await host.open_episode()
        await clock.outlast(episode.call("submit_sql", {"sql": f"CREATE VIEW slow AS {ENDLESS}"}), marker_file.exists)
        result = (await episode.turn("Done.")).result
    assert (result.reward, result.mask_sample, result.tool_calls[0]["status"]) == (0, False, "timed_out")


async def test_cancelling_ask_user_is_not_an_outage(open_shop_host):
    asked, released = asyncio.Event(), asyncio.Event()

    async def respond_when_released(body):
        asked.set()
        await released.wait()
        return "Hm."

    async with ScriptedModel(respond_when_released) as model, open_shop_host(user_model_url=model.url) as host:
        episode = await host.open_episode()
        call = asyncio.create_task(episode.call("ask_user", {"question": "?"}))
        await asked.wait()
        call.cancel()
        await asyncio.gather(call, return_exceptions=True)
        released.set()
        assert (await episode.turn()).result.reward == 0


@pytest.mark.parametrize("engine", ["PostgreSQL"])
@pytest.mark.parametrize("grading", ["official", "exact"])
async def test_transient_gold_failure_is_an_outage(open_shop_host, engine, run_as_superuser, grading):
    gold = "SELECT 4 / count(*) FROM pg_roles WHERE rolname = 'recovered'"
    async with open_shop_host({"sol_sql": gold}, grading=grading) as host:
        episode = await host.open_episode()
        await episode.call("submit_sql", {"sql": "SELECT 4"})
        run_as_superuser("CREATE ROLE recovered")
        failure = (await episode.turn()).failure
        run_as_superuser("DROP ROLE recovered")
    assert (failure.failure_kind, failure.terminal) == ("database_outage", False)


@pytest.mark.parametrize("mode", ["a-interact", "c-interact"])
async def test_reward_is_kept_after_max_output_tokens(download, mode):
    incomplete_fields = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    truncated_response = ScriptedModel.http(
        200, {"output": [{"type": "message", "role": "assistant", "content": "So"}], **incomplete_fields}
    )
    right, wrong = (ScriptedModel.call("submit_sql", {"sql": sql}) for sql in ("SELECT 4", "SELECT 5"))
    settings = {"mode": mode, "grading": "exact", "data_dir": download(TWO_PHASES)}
    async with (
        ScriptedModel([truncated_response, wrong, truncated_response, right, truncated_response]) as model,
        serve(["bird_interact"], settings=settings, model_url=model.url, model_api="responses") as url,
        aiohttp.ClientSession() as http,
    ):
        results = [await (await http.post(f"{url}/run", json={"instance_id": "t0"})).json() for _ in range(3)]
    assert [result["reward"] for result in results] == [0, 0, 0.7]
    assert {(result["stop_reason"], result["mask_sample"]) for result in results} == {("max_output_tokens", False)}
