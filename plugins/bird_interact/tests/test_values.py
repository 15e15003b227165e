"""The expected values are those that psycopg2 2.9 gives."""

from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import psycopg
import pytest

from gym_host import ConfigurationError, Host
from gym_host_bird_interact.databases.postgres.values import RowReader

UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
VALUES = {
    "date 'infinity'": date(9999, 12, 31),
    "date '-infinity'": date(1, 1, 1),
    "timestamp 'infinity'": datetime(9999, 12, 31, 23, 59, 59, 999999),
    "timestamptz '-infinity'": datetime(1, 1, 1, tzinfo=UTC),
    "timestamptz '2020-01-01 00:00+00'": datetime(2020, 1, 1, 8, tzinfo=timezone(timedelta(hours=8))),
    "time '24:00'": time(0),
    "timetz '24:00+02'": time(0, tzinfo=timezone(timedelta(hours=2))),
    "interval '1 year 2 mons -3 days +04:05:06.789'": timedelta(days=422, seconds=14706, microseconds=789000),
    "interval '-0.000001 s'": timedelta(microseconds=-1),
    "'{[1,2),[4,5)}'::int4multirange": "{[1,2),[4,5)}",
    "ARRAY['{}'::datemultirange]": '{"{}"}',
    "ARRAY[date 'infinity', NULL]": [date(9999, 12, 31), None],
    "ARRAY[[time '24:00']]": [[time(0)]],
    "'[0:1]={1.50,2}'::numeric[]": [Decimal("1.50"), Decimal("2")],
    """ARRAY['NULL', NULL, 'a"b']""": ["NULL", None, 'a"b'],
    "ARRAY[inet '10.0.0.1']": ["10.0.0.1"],
    "ARRAY[jsonb '[1]']": [[1]],
    "ARRAY['1'::int2vector]": [1],
    f"ARRAY[uuid '{UUID}']": f"{{{UUID}}}",
    "ARRAY[point(1, 2)]": '{"(1,2)"}',
    "ARRAY[B'101']": "{101}",
    "ARRAY[ROW(1, 'a')]": '{"(1,a)"}',
    "ARRAY['pg_class'::regclass]": "{pg_class}",
}
PRINTED = {
    "ARRAY[int4range(1, 5), 'empty']": "[NumericRange(1, 5, '[)'), NumericRange(empty=True)]",
    "daterange(NULL, 'infinity')": "DateRange(None, datetime.date(9999, 12, 31), '()')",
}
WITHOUT_A_PYTHON_VALUE = {"date '0044-03-15 BC'": "0044-03-15 BC", "date '10000-01-01'": "10000-01-01"}


def test_postgres_values_match_psycopg2(database_url):
    expected = {sql: repr(value) for sql, value in (VALUES | WITHOUT_A_PYTHON_VALUE).items()} | PRINTED
    with psycopg.connect(database_url, options="-c timezone=Asia/Hong_Kong") as connection:
        result = connection.execute(f"SELECT {', '.join(expected)}").pgresult
    row = RowReader(result).convert([result.get_value(0, index) for index in range(result.nfields)])
    assert dict(zip(expected, map(repr, row), strict=True)) == expected


@pytest.mark.parametrize("engine", ["PostgreSQL"])
async def test_values_reach_test_code(open_shop_host, run_episode, engine):
    source = """def test_case(*_):
        data, span, nothing = pred_query_result[0]
        assert (data.tobytes(), span.lower, span.upper, nothing.isempty) == (b"ab", 1, 5, True)"""
    sql = "SELECT bytea 'ab', int4range(1, 5), 'empty'::daterange"
    async with open_shop_host({"category": "Management", "sol_sql": sql, "test_cases": [source]}) as host:
        for setting in ("", "SET bytea_output = 'escape';", "SET client_encoding = 'EUC_TW';"):
            assert (await run_episode(host, setting + sql)).phase1_passed, setting


async def test_a_sqlite_error_that_is_not_utf8_is_an_sql_error(open_shop_host):
    sql = "SELECT json_extract('{}', CAST(x'ff' AS TEXT))"
    calls = [("execute_sql", sql), ("submit_sql", sql), ("submit_sql", f"DELETE FROM items WHERE ({sql})")]
    async with open_shop_host() as host:
        episode = await host.open_episode()
        for tool, text in calls:
            answer = (await episode.call(tool, {"sql": text})).text
            assert "SQL error: " in answer and "\ufffd" in answer


async def test_corrupt_sqlite_file_is_reported_despite_non_utf8_error(download):
    file = (directory := download()) / "shop/shop.sqlite"
    file.write_bytes(file.read_bytes().replace(b"CREATE TABLE items", b"CREATE \xffABLE items"))
    with pytest.raises(ConfigurationError, match=r"shop\.sqlite is not a SQLite database"):
        async with Host(["bird_interact"], settings={"data_dir": directory}):
            pass
