import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host_bird_interact.grading.official import rewrite
from gym_host_bird_interact.sql.limits import find_sorted_queries
from gym_host_bird_interact.sql.outputs import find_sort_columns, remove_output_rounding
from gym_host_bird_interact.sql.statements import get_single_query, split_clauses, split_statements
from gym_host_bird_interact.sql.tokens import tokenize

FRAGMENTS = [
    "select ",
    "round",
    "(",
    ")",
    ",",
    ";",
    "'",
    '"',
    "$$",
    "--",
    "/*",
    "*/",
    "\n",
    " order by ",
    " limit ",
    " offset ",
    "with ",
    " as ",
    "1",
    "e",
    "é",
    "²",
]
RANDOM_SQL = st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join)
DIALECTS = st.sampled_from(["PostgreSQL", "SQLite"])


@given(RANDOM_SQL, DIALECTS)
def test_parsers_return_only_spans_of_arbitrary_input(text, dialect):
    position = 0
    for token in tokenize(text, dialect):
        assert position <= token.start < token.end and text[token.start : token.end].lower() == token.text.lower()
        position = token.end
    assert all(statement in text for statement in split_statements(text, dialect))
    assert "".join("".join(split_clauses(text, dialect)).split()) == "".join(text.split())
    assert len(remove_output_rounding(text, dialect)) <= len(text) >= len(rewrite(text))
    assert set(find_sort_columns(text, ["e"], dialect) or ()) <= {0}
    assert all(text[query.start : query.end].startswith(query.body) for query in find_sorted_queries(text, dialect))


@given(st.text(), DIALECTS)
def test_string_literal_is_never_split(text, dialect):
    statement = "SELECT '{}'".format(text.replace("'", "''"))
    assert split_statements(f"{statement}; -- one\n{statement};", dialect) == [statement] * 2


@pytest.mark.parametrize(
    ("script", "dialect", "count"),
    [
        ("DO $a$ ; $$ ; $a$; SELECT E'\\';' /* /* ; */ ; */", "PostgreSQL", 2),
        (
            "CREATE TRIGGER t AFTER INSERT ON a BEGIN SELECT CASE WHEN 1 THEN 2 END; SELECT 2; END; SELECT [;]",
            "SQLite",
            2,
        ),
        (" ; -- nothing", "SQLite", 0),
    ],
)
def test_split_statements_ignores_nested_semicolons(script, dialect, count):
    assert len(split_statements(script, dialect)) == count
    assert get_single_query(script, dialect) is None


@pytest.mark.parametrize(
    ("script", "rewritten"),
    [
        ("SELECT Distinct a, COUNT(DISTINCT b), DISTINCT\tc", "SELECT a, COUNT(DISTINCT b), DISTINCT\tc"),
        ("a /* /* b */ */ -- c\r\n\n \nd -- e", "a  */ \r\nd -- e"),
        ("2 * ROUND ( round(f(a, b) + 1, 3) , g(1, 2))", "2 * f(a, b) + 1"),
        ("SELECT background(x), ROUND(", "SELECT backgx, ROUND("),
    ],
)
def test_the_official_rewrite_keeps_its_quirks(script, rewritten):
    assert rewrite(script) == rewritten
