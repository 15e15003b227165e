"""In `shop`, the prices are nail 0.125, glue 4.5, tape 4.5 and saw 19.449. The first and last are on shelf 1."""

import sqlite3
from contextlib import closing
from itertools import permutations, product

import pytest

BY_PRICE = "SELECT name FROM items ORDER BY price"
SECOND = f"{BY_PRICE} LIMIT 1 OFFSET 1"
EITHER = ["glue", "tape"], ["nail", "saw", "glue tape", ""]
WITH_NAIL = ["nail glue", "nail tape", "tape nail"], ["glue tape", "nail saw", "nail nail", "nail glue tape"]

# Each case is (gold SQL, correct answers, incorrect answers).
COMMON_CASES = [
    (SECOND, *EITHER),
    (f"{BY_PRICE} LIMIT 2; -- cheapest", *WITH_NAIL),
    (
        f"{BY_PRICE} -- up\nLIMIT (1 + 1) OFFSET (SELECT count(*) / 2 FROM items)",
        ["glue saw", "tape saw"],
        ["glue tape"],
    ),
    (f"{BY_PRICE}, id LIMIT 1 OFFSET 1", ["glue"], ["tape"]),
    (f"{BY_PRICE} LIMIT 0", [""], ["nail"]),
    ("SELECT name AS n FROM items i ORDER BY abs(i.price - 5) LIMIT 1", *EITHER),
    ("SELECT name FROM items ORDER BY nullif(shelf, 2) NULLS FIRST LIMIT 1", *EITHER),
    ("SELECT name FROM items WHERE price = 4.5 LIMIT 1", *EITHER),
    ("SELECT name FROM items ORDER BY shelf LIMIT 2 OFFSET 1", ["saw glue", "tape nail"], ["nail saw", "glue tape"]),
    ("SELECT max(name) FROM items GROUP BY shelf ORDER BY count(*) DESC LIMIT 1", ["saw", "tape"], ["glue"]),
    ("SELECT name FROM items ORDER BY rank() OVER (ORDER BY shelf DESC) LIMIT 1", *EITHER),
    (
        "WITH c AS (SELECT * FROM items) SELECT name FROM c ORDER BY price LIMIT 1 OFFSET (SELECT min(id) FROM c)",
        *EITHER,
    ),
    (f"WITH c AS ({SECOND}) SELECT name FROM c", *EITHER),
    (f"WITH c AS ({BY_PRICE} LIMIT 2) SELECT name FROM c", *WITH_NAIL),
    (
        f"WITH c AS ({BY_PRICE} LIMIT 2), d (n) AS (SELECT * FROM c ORDER BY name LIMIT 1) SELECT n FROM d",
        ["glue", "nail"],
        ["tape"],
    ),
    (
        "WITH c AS (SELECT * FROM items) SELECT name FROM c WHERE id = (SELECT id FROM c ORDER BY price > 9 LIMIT 1)",
        ["nail", "glue", "tape"],
        ["saw"],
    ),
    (f"SELECT * FROM ({SECOND}) a UNION ALL SELECT 'nail'", *WITH_NAIL),
    ("SELECT name FROM (SELECT name FROM items ORDER BY shelf DESC) a LIMIT 1", *EITHER),
    ("SELECT (SELECT name FROM items WHERE shelf = s.id ORDER BY price LIMIT 1) FROM shelves s", *WITH_NAIL),
    (f"SELECT 1; {SECOND}", *EITHER),
]
CASES_BY_ENGINE = {
    "SQLite": [
        (f"{BY_PRICE} LIMIT 1, 1", *EITHER),
        (f"{BY_PRICE} LIMIT -1 OFFSET 2", ["glue saw", "tape saw"], ["glue tape"]),
        ("SELECT column1 FROM (VALUES ('a'), ('A'), ('b')) ORDER BY 1 COLLATE NOCASE LIMIT 1", ["a", "A"], ["b"]),
        ("SELECT name AS offset FROM items ORDER BY length(offset) DESC LIMIT 1", ["nail", "tape"], ["saw"]),
    ],
    "PostgreSQL": [
        (f"{BY_PRICE} OFFSET 1 ROW FETCH FIRST ROW ONLY", *EITHER),
        (f"{BY_PRICE} FETCH NEXT 2 ROWS ONLY", *WITH_NAIL),
        (f"{BY_PRICE} FETCH FIRST 2 ROWS WITH TIES", ["nail glue tape"], ["nail glue"]),
        (f"{BY_PRICE} OFFSET 2", ["glue saw", "tape saw"], ["glue tape"]),
        (f"{BY_PRICE} OFFSET 1 LIMIT 1", *EITHER),
        (f"({SECOND})", *EITHER),
        (f"({SECOND}) UNION ({BY_PRICE} LIMIT 1)", *WITH_NAIL),
        ("SELECT to_json(name) AS j FROM items ORDER BY price LIMIT 1 OFFSET 1", *EITHER),
        ("SELECT DISTINCT ON (shelf) name FROM items ORDER BY shelf, price LIMIT 1", ["nail"], ["saw", "glue"]),
    ],
}


def make_rows_query(names):
    return " UNION ALL ".join(f"SELECT '{name}'" for name in names.split()) or "SELECT '' WHERE false"


async def assert_verdicts(open_shop_host, run_episode, cases, as_sql=str, **fields):
    async with open_shop_host(*({"sol_sql": gold, **fields} for gold, *_ in cases), grading="exact") as host:
        for index, (gold, correct, incorrect) in enumerate(cases):
            results = [
                (answer, await run_episode(host, as_sql(answer), task_id=f"t{index}"))
                for answer in (*correct, *incorrect)
            ]
            assert [answer for answer, result in results if result.phase1_passed] == correct, gold
            assert not any(result.broken_gold or result.tool_calls[0]["status"] != "ran" for _, result in results), gold


async def test_any_row_tied_at_a_limit_is_accepted(open_shop_host, run_episode, engine):
    await assert_verdicts(open_shop_host, run_episode, COMMON_CASES + CASES_BY_ENGINE[engine], make_rows_query)


async def test_ties_are_accepted_in_multi_column_results(open_shop_host, run_episode, engine):
    correct, incorrect = ["SELECT 'glue', 4.5", "SELECT 'tape', 4.5"], ["SELECT 'nail', 4.5", "SELECT 'tape', 4"]
    golds = [
        "SELECT name, price AS p FROM items ORDER BY p",
        "SELECT DISTINCT name, price FROM items, shelves ORDER BY 2",
        "SELECT * FROM (SELECT name, price FROM items) a ORDER BY price",
        "SELECT name, price FROM items WHERE id < 4 UNION SELECT name, price FROM items WHERE id > 2 ORDER BY price",
    ]
    cases = [(f"{gold} LIMIT 1 OFFSET 1", correct, incorrect) for gold in golds]
    rounded = "SELECT name, round(price / 7, 1) FROM items ORDER BY price LIMIT 1 OFFSET 1"
    cases += [(rounded, ["SELECT 'glue', 4.5 / 7", "SELECT 'tape', 4.5 / 7"], ["SELECT 'saw', 4.5 / 7"])]
    await assert_verdicts(open_shop_host, run_episode, cases)


async def test_only_tied_rows_may_be_reordered_in_ordered_results(open_shop_host, run_episode, engine):
    cases = [
        (f"{BY_PRICE} LIMIT 2", ["nail glue", "nail tape"], ["tape nail"]),
        (BY_PRICE, ["nail glue tape saw", "nail tape glue saw"], ["glue nail tape saw"]),
    ]
    await assert_verdicts(open_shop_host, run_episode, cases, make_rows_query, conditions={"order": True})


async def test_long_tie_is_resolved_in_table_larger_than_max_rows(open_shop_host, run_episode, engine):
    numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 900)"
    async with open_shop_host(
        {"sol_sql": f"{numbers} SELECT i FROM n ORDER BY i > 200 LIMIT 1"}, grading="exact", max_rows=300
    ) as host:
        assert [(await run_episode(host, f"SELECT {i}")).phase1_passed for i in (1, 200, 201)] == [True, True, False]


async def test_ties_are_accepted_in_management_tasks(open_shop_host, run_episode, engine):
    delete = "DELETE FROM items WHERE name = '{}'".format
    await assert_verdicts(
        open_shop_host,
        run_episode,
        [(f"DELETE FROM items WHERE name = ({SECOND})", *EITHER)],
        delete,
        category="Management",
    )
    insert = "INSERT INTO items (name, id) SELECT '{}', 9".format
    gold = "INSERT INTO items (name, id) SELECT name, 9 FROM items ORDER BY price LIMIT 1 OFFSET 1"
    await assert_verdicts(
        open_shop_host, run_episode, [(gold, ["glue", "tape"], ["saw"])], insert, category="Management"
    )
    test = "def test_case(pred, sol, db, conn): assert ex_base(pred, sol, db, conn)"
    await assert_verdicts(
        open_shop_host, run_episode, [(SECOND, *EITHER)], make_rows_query, category="Management", test_cases=[test]
    )


async def test_limit_on_a_sorted_view_is_not_a_tie(open_shop_host, run_episode, engine):
    view = f"CREATE VIEW ranked AS {BY_PRICE}"
    await assert_verdicts(
        open_shop_host,
        run_episode,
        [("SELECT * FROM ranked LIMIT 1", ["nail"], ["saw"])],
        make_rows_query,
        preprocess_sql=view,
    )


@pytest.mark.parametrize("ordered", [False, True])
async def test_accepted_answers_match_results_of_all_table_permutations(open_shop_host, run_episode, ordered):
    table = [("a", 1), ("b", 1), ("a", 2), ("c", 2), ("c", 2)]
    query = "SELECT column1 FROM (VALUES {}) ORDER BY column2 LIMIT {}"
    answers = [" ".join(names) for names in product("abc", repeat=2)]
    cases = []
    with closing(sqlite3.connect(":memory:")) as database:
        for limit in ("1, 2", "2, 2"):
            golds = [query.format(str(order)[1:-1], limit) for order in permutations(table)]
            possible = [[name for (name,) in database.execute(gold)] for gold in golds]
            normalize = list if ordered else sorted
            correct = [answer for answer in answers if normalize(answer.split()) in map(normalize, possible)]
            cases.append((golds[0], correct, [answer for answer in answers if answer not in correct]))
    await assert_verdicts(open_shop_host, run_episode, cases, make_rows_query, conditions={"order": ordered})
