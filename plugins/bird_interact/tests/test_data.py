import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host import ConfigurationError, EpisodeError, Host
from gym_host_bird_interact.data.dataset import Dataset
from gym_host_bird_interact.data.files import validate_row
from gym_host_bird_interact.data.records import Record

TASK_FILE = "bird_interact_data.jsonl"
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["sol_sql", "decimal", "term"]), inner),
    max_leaves=4,
)


def test_ground_truth_is_merged_by_instance_id(download, tmp_path):
    follow_up = {"query": "More?", "category": "Management", "sol_sql": []}
    directory = download({"sol_sql": [], "test_cases": ["old"], "follow_up": follow_up}, {})
    rows = [{"instance_id": "t0", "sol_sql": ["A"], "follow_up": {"sol_sql": "B"}}, {"instance_id": "elsewhere"}]
    (tmp_path / "gt").write_text("\n".join(map(json.dumps, rows)))
    merged, untouched = Dataset(directory, tmp_path / "gt").records.values()
    assert (merged.sol_sql, merged.test_cases) == (("A",), ())
    assert (merged.follow_up.sol_sql, merged.follow_up.query, merged.follow_up.is_query) == (("B",), "More?", False)
    assert untouched.sol_sql == ("SELECT count(*) FROM items",)


def test_nulls_bom_and_crlf_do_not_change_the_dataset(download):
    irregular_fields = {"follow_up": None, "conditions": {"decimal": [4, -1, 2]}, "amb_user_query": "a\u2028b"}
    directory = download({**irregular_fields, "knowledge_ambiguity": [{"term": "x", "deleted_knowledge": None}]})
    clean = Dataset(directory)
    for path in [directory / TASK_FILE, *directory.glob("shop/shop_*")]:
        text = path.read_text().replace("\\u2028", "\u2028").replace("\n", "\r\n")
        path.write_bytes(("\ufeff" + text + ("" if path.suffix == ".txt" else "\r\n \r\n")).encode())
    reloaded = Dataset(directory)
    assert reloaded.records == clean.records and vars(reloaded.database_docs["shop"]) == vars(
        clean.database_docs["shop"]
    )
    assert reloaded.records["t0"].conditions.decimal == (4, 2)


@given(st.dictionaries(st.sampled_from(sorted(Record.model_fields)), VALUES, max_size=3))
def test_any_row_validates_or_error_names_the_field(fields):
    try:
        record = validate_row(
            Record, {"instance_id": "t", "selected_database": "d", "amb_user_query": "", **fields}, "here"
        )
    except ConfigurationError as error:
        assert str(error).removeprefix("here: fix the field ").startswith(tuple(fields))
    else:
        assert all(isinstance(script, str) for phase in record.phases for script in phase.sol_sql)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (TASK_FILE, None, "There is no bird_interact_data.jsonl or mini_interact.jsonl"),
        (TASK_FILE, b"", "contains no tasks"),
        (TASK_FILE, b'\n{"instance_id": ', "line 2 is not valid JSON"),
        (TASK_FILE, b"[]", "line 1 must contain a JSON object"),
        (TASK_FILE, b"\xff\xfe{", "is not UTF-8"),
        (TASK_FILE, b'{"instance_id": "t", "selected_database": "../x"}', "line 1: fix the field selected_database"),
        ("shop/shop_kb.jsonl", None, r"Cannot read .*shop_kb\.jsonl"),
        ("shop/shop.sqlite", None, "neither postgre_table_dumps/ nor shop/shop.sqlite"),
        ("shop/shop.sqlite", b"version https://git-lfs.github.com/spec/v1\n", "is not a SQLite database"),
        ("gt", b'{"instance_id": "other"}', "matches none of the tasks"),
        ("gt", b'{"instance_id": "t0", "sol_sqls": ["SELECT 1"]}', "No row of .* has a sol_sql"),
        ("gt", b'{"instance_id": "t0"}\n{"instance_id": "t0", "sol_sql": "x"}', "line 2 repeats the instance_id 't0'"),
    ],
)
async def test_invalid_file_fails_startup(download, name, content, message):
    directory = download()
    (directory / name).unlink() if content is None else (directory / name).write_bytes(content)
    settings = {"data_dir": directory, "ground_truth": directory / name if name == "gt" else None}
    with pytest.raises(ConfigurationError, match=message):
        await Host(["bird_interact"], settings=settings).__aenter__()


async def test_ground_truth_requires_data_dir(tmp_path):
    with pytest.raises(ConfigurationError, match="ground_truth needs data_dir"):
        await Host(["bird_interact"], settings={"ground_truth": tmp_path}).__aenter__()


async def test_ungradable_task_error_names_the_cause(open_shop_host):
    async with open_shop_host({"sol_sql": []}) as host:
        with pytest.raises(EpisodeError, match="ask the benchmark's authors") as raised:
            await host.open_episode()
        assert raised.value.terminal
        with pytest.raises(EpisodeError, match="no task with the instance_id 't9'"):
            await host.open_episode(task={"instance_id": "t9"})
