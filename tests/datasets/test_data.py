"""Task files in each format, as programs and people write them, and `--map`."""

import bz2
import csv
import datetime as dt
import gzip
import io
import json
import lzma
import os
import sys
import threading
import uuid
import zipfile
from compression import zstd
from decimal import Decimal
from itertools import islice
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, field_validator

from gym_host import ConfigurationError, Host, Task
from gym_host.datasets import file_content
from gym_host.datasets.columns import apply_column_map
from gym_host.datasets.task_files import enumerate_list_rows, iter_tasks_with_ids, read_file_rows
from gym_host.episodes.tasks import to_task_row
from helpers.strategies import json_values

ROWS = [{"prompt": 'Say "hi", twice;\nthen stop.', "answer": "007"}, {"prompt": "Café | 茶?", "answer": "1,000"}]
TEXT = st.text(st.sampled_from('ab0 ,;|\t"\n\\é茶\u2028\x0c'), max_size=6)


def load_tasks(path, task_type=Task, **columns):
    return list(
        dict(iter_tasks_with_ids(apply_column_map(read_file_rows(path, task_type), columns), task_type)).values()
    )


def get_task_fields(tasks):
    return [{key: value for key, value in to_task_row(task).items() if key != "task_id"} for task in tasks]


@pytest.fixture(scope="module")
def read_tasks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")

    def read_tasks(content, name="t.csv", task_type=Task, **columns):
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_tasks(directory / name, task_type, **columns)

    return read_tasks


def format_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def encode_parquet(rows):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows) if isinstance(rows, list) else pa.table(rows), buffer)
    return buffer.getvalue()


FILE_CONTENTS = {
    "jsonl": "\n".join(map(json.dumps, ROWS)).encode(),
    "json": json.dumps(ROWS, indent=2).encode(),
    "ndjson": json.dumps(ROWS).encode("utf-16"),
    "csv": format_csv(ROWS).encode("utf-8-sig"),
    "tsv": format_csv(ROWS, delimiter="\t").encode(),
    "txt": format_csv(ROWS, delimiter="\t").encode("utf-16"),
    "parquet": encode_parquet(ROWS),
}


@pytest.mark.parametrize("file_format", FILE_CONTENTS)
@pytest.mark.parametrize(
    "compress",
    [bytes, gzip.compress, bz2.compress, lzma.compress, zstd.compress],
    ids=lambda compress: compress.__module__,
)
def test_all_formats_give_same_tasks_from_any_file_name_or_pipe(read_tasks, tmp_path, file_format, compress):
    content, expected = compress(FILE_CONTENTS[file_format]), [Task(**row) for row in ROWS]
    for name in ("t", "t.gz", *(f"t.{suffix}" for suffix in FILE_CONTENTS)):
        assert read_tasks(content, name) == expected

    def write_slowly():
        with pipe.open("wb", buffering=0) as file:
            file.writelines([content[:1], content[1:]])

    os.mkfifo(pipe := tmp_path / "pipe")
    (writer := threading.Thread(target=write_slowly)).start()
    assert load_tasks(pipe) == expected
    writer.join()


@settings(max_examples=25)
@given(
    st.lists(st.dictionaries(st.text(max_size=3), json_values(), max_size=3), min_size=1, max_size=3),
    st.sampled_from(["\n", "\r", "\r\n\ufeff", "\u00a0\n\x0c\n"]),
    st.sampled_from(["t.jsonl", "t.csv", "t"]),
)
def test_json_lines_and_an_array_give_their_rows_unchanged(read_tasks, rows, newline, name):
    expected = list(dict(iter_tasks_with_ids(enumerate_list_rows(rows, "rows"), Task)).values())
    assert read_tasks(newline + newline.join(json.dumps(row, ensure_ascii=False) for row in rows), name) == expected
    assert read_tasks(json.dumps(rows, indent=1), name) == expected


@given(
    st.lists(st.fixed_dictionaries({"prompt": TEXT.map("x{}".format), "note": TEXT}), min_size=1, max_size=4),
    st.sampled_from(",;|\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sets(st.sampled_from(["sep", "index", "empty columns", "empty rows"])),
)
def test_spreadsheet_export_parses_like_clean_csv(read_tasks, rows, separator, quoting, newline, encoding, extras):
    grid = [["prompt", "note"], *([row["prompt"], row["note"]] for row in rows)]
    if "index" in extras:
        grid = [[index or "", *cells] for index, cells in enumerate(grid)]
    if "empty columns" in extras:
        grid = [[*cells, "", ""] for cells in grid]
    if "empty rows" in extras:
        grid = [row for cells in grid for row in ([""] * len(cells), cells, [])]
    text = io.StringIO()
    text.write(f"sep={separator}\n" * ("sep" in extras))
    csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n").writerows(grid)
    try:
        assert get_task_fields(read_tasks(text.getvalue().replace("\n", newline).encode(encoding))) == rows
    except ConfigurationError as error:
        assert separator == "\t" and "can be one row with a quoted line break" in str(error)


@given(
    st.sampled_from(list(FILE_CONTENTS.values())),
    st.booleans(),
    st.integers(0, 999),
    st.binary(max_size=3),
    st.booleans(),
)
def test_corrupt_file_loads_or_error_names_file(read_tasks, content, is_compressed, index, noise, is_truncated):
    content = gzip.compress(content, mtime=0) if is_compressed else content
    index %= len(content)
    try:
        read_tasks(content[:index] + noise + content[index + 1 :] * (not is_truncated), "damaged")
    except ConfigurationError as error:
        assert "damaged" in str(error)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (" prompt ,n \n Hi,1 ", [{"prompt": " Hi", "n": "1 "}]),
        ('prompt, n\n"a, b", "1, 2"', [{"prompt": "a, b", "n": "1, 2"}]),
        ("Prompt;Price, net\nHi;1,5", [{"prompt": "Hi", "Price, net": "1,5"}]),
        ("prompt,n\nHi,1,\nHo,2,", [{"prompt": "Hi", "n": "1"}, {"prompt": "Ho", "n": "2"}]),
        ('prompt\tn\n"Hi" I said\t1\n"Ho\t5"x', [{"prompt": '"Hi" I said', "n": "1"}, {"prompt": '"Ho', "n": '5"x'}]),
        ('prompt\tn\n"Hi\t1\nHo\t2', [{"prompt": '"Hi', "n": "1"}, {"prompt": "Ho", "n": "2"}]),
        ('prompt\tn\nHi\t"if a:\n\tb"', [{"prompt": "Hi", "n": "if a:\n\tb"}]),
        ('prompt\nHi, you\n"a,\nb"\n"Ho", I said', [{"prompt": text} for text in ("Hi, you", "a,\nb", '"Ho", I said')]),
        ("question\nHi\nHo, you\nHa", [{"question": text} for text in ("Hi", "Ho, you", "Ha")]),
        ("question,kind\nHi,prompt", [{"question": "Hi", "kind": "prompt"}]),
        ("[id],PAR1\n1,2", [{"[id]": "1", "PAR1": "2"}]),
        ("PAR1,b\n1,2", [{"PAR1": "1", "b": "2"}]),
        ("prompt,n\n", []),
        pytest.param(f"prompt,n\n{'x' * 200_000},1", [{"prompt": "x" * 200_000, "n": "1"}], id="large cell"),
        pytest.param('prompt;n\n"x' + "\n," * 300 + '";1', [{"prompt": "x" + "\n," * 300, "n": "1"}], id="long cell"),
    ],
)
def test_irregular_tables_are_parsed(read_tasks, text, rows):
    assert get_task_fields(read_tasks(text)) == rows


def test_totals_row_is_rejected(read_tasks):
    assert len(read_tasks("prompt,n\nTotal,1\nHi,2")) == len(read_tasks("prompt,n\nHi,1\nSum 2 + 3,5")) == 2
    assert len(read_tasks("prompt,n\nminus,-\nsum,+")) == len(read_tasks("prompt,n\nHi,1\nTotal?,5")) == 2
    with pytest.raises(ConfigurationError, match="line 3 is a row of totals"):
        read_tasks("prompt,n\nHi,1\nTotal,1")


def build_zip_archive(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, "")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("My tasks\n\nprompt,n\nHi,1", "line 1 is above the header in line 3"),
        ("My tasks\nprompt\nHi", "line 1 is above the header in line 2"),
        ("Tasks, May 2026\nprompt,n\nHi,1", "line 1 is above the header in line 2"),
        ("My tasks\nquestion;n\nHi;1", "line 1 has one cell, and line 2 has 2; .*title"),
        ("My tasks,\nquestion,n\nHi,1", "line 2 has a value in column 2, which has no name in line 1; .*title"),
        ("What is 2 + 2?,4\nAnd 3 + 3?,6", "seems to have no header"),
        ("prompt,n,n\nHi,1,2", "line 1: 2 columns are named 'n'"),
        ("Prompt,PROMPT\nHi,Ho", "several columns can be the field prompt"),
        (",prompt\nfirst,Hi", "line 2 has a value in column 1"),
        ("prompt,n\nHi,1\nHo", "line 3 has one cell, and the header in line 1 has 2"),
        ('prompt,n\n"a\nb",1\nHi, you,1', "line 4 has 3 cells"),
        ("prompt,n,note\nHi, you,1,\nHo,2,", "line 2 has 4 cells"),
        ("prompt,n\nHi,1\nprompt,n", "line 3 repeats the header"),
        ("|prompt|n|\n|---|---|\n|Hi|1|", "line 2 only underlines"),
        ("prompt,n\n,-\nHi,1", "line 2 only underlines"),
        ('prompt,n\nHi,"1\nHo,2', "line 2: a quote is never closed"),
        ('prompt,n\n"Hi,1\n"Ho",2', "line 2: a quote is closed in line 3 before its cell ends"),
        ('"prompt,n\nHi,1', "line 1: a quote is never closed"),
        ('prompt\tn\n"Hi\t1\nHo 5"\t2', "lines 2 to 3 can be one row"),
        ("a,b;c\n1,2;3", "both ',' and ';' can be the separator"),
        ("prompt,n\nHi,1\nCafé,2".encode("cp1252"), "line 3 is not UTF-8"),
        ("prompt,n\nHi,1".encode("utf-16-le"), "line 1 is not UTF-8"),
        ("prompt,n\nHi,1".encode("utf-16")[:-1], "UTF-16"),
        ('\n[\n{"a": 1}\n{"a": 2}]', "not valid JSON: .* line 4"),
        ('[{"a": 1}, 2]', "item 2: a task must be a JSON object"),
        (json.dumps({"version": 1, "data": ROWS}, indent=1), "its rows under 'data'"),
        (json.dumps({"a": ROWS[0], "b": ROWS[1]}, indent=1), "a row under each key"),
        (json.dumps({"prompt": {"0": "Hi"}}, indent=1), "one object of columns"),
        (build_zip_archive("[Content_Types].xml"), "a workbook, such as .xlsx"),
        (build_zip_archive("tasks.csv"), "a zip archive"),
        (b"\xff\xff\xff\xff\x78\0\0\0", "an Arrow file"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (gzip.compress(FILE_CONTENTS["jsonl"])[:-9], "gzip file that is cut short"),
        (gzip.compress(FILE_CONTENTS["csv"])[:-8] + bytes(8), "damaged gzip file"),
        (zstd.compress(FILE_CONTENTS["jsonl"])[:-9], "zstd file that is cut short"),
        (lzma.compress(FILE_CONTENTS["csv"])[:-8] + bytes(8), "damaged lzma file"),
        (gzip.compress(gzip.compress(FILE_CONTENTS["csv"])), "line 1 is not UTF-8 text"),
        ("<!DOCTYPE html>\n<html>", "a web page"),
        (FILE_CONTENTS["parquet"][:-9], "Parquet file that is damaged or cut short"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_malformed_or_ambiguous_file_error_names_cause(read_tasks, content, message):
    with pytest.raises(ConfigurationError, match=f"unnamed.*{message}"):
        read_tasks(content, "unnamed")


def test_json_lines_error_quotes_comment_line(read_tasks):
    with pytest.raises(ConfigurationError, match="line 1 is not valid JSON: it starts with '// Tasks, v2'"):
        read_tasks('// Tasks, v2\n{"a": 1, "b": 2}', "t.jsonl")


def test_single_line_wrapper_is_rejected_as_json_but_loads_as_json_lines(read_tasks, caplog):
    with pytest.raises(ConfigurationError, match="its rows under 'data'"):
        read_tasks(json.dumps({"data": ROWS}), "t.json")
    assert get_task_fields(read_tasks(json.dumps({"data": ROWS}), "t.jsonl")) == [{"data": ROWS}]
    assert "is read as one task" in caplog.text
    assert get_task_fields(read_tasks(json.dumps({"prompt": "Hi", "data": ROWS}, indent=1))) == [
        {"prompt": "Hi", "data": ROWS}
    ]


@pytest.mark.parametrize("line", [b'{"prompt": "Hi"}\n', b"prompt\n"])
def test_rows_are_streamed_and_decompressed_size_is_limited(tmp_path, monkeypatch, line):
    monkeypatch.setattr(file_content, "MAX_UNPACKED_BYTES", 50_000)
    (path := tmp_path / "t.gz").write_bytes(gzip.compress(line * 10_000))
    rows = read_file_rows(path)
    assert len(list(islice(rows, 3))) == 3
    with pytest.raises(ConfigurationError, match="unpacks to more than 50,000 bytes"):
        list(rows)


class Point(BaseModel):
    x: int


class TypedTask(Task):
    count: int = 5
    share: float | None = None
    hard: bool = False
    level: Literal[1, 2] = 1
    code: str | int = "none"
    answers: str | list[str] = "none"
    anything: Any = None
    point: Point | None = None
    sizes: list[int] = Field(default_factory=list, alias="all_sizes")
    tags: list[str] = Field(default_factory=list)

    @field_validator("tags", mode="before")
    @classmethod
    def _split_tags(cls, value):
        return value.split("+") if isinstance(value, str) else value


MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("field", "cell", "value"),
    [
        ("count", " 007 ", 7),
        ("count", "", 5),
        ("share", "1e-3", 0.001),
        ("share", " ", None),
        ("hard", "TRUE ", True),
        ("level", "2", 2),
        ("code", "007", "007"),
        ("code", "", "none"),
        ("answers", '["a"]', ["a"]),
        ("answers", "[1, 2]", "[1, 2]"),
        ("anything", "[1]", "[1]"),
        ("point", '{"x": 1}', Point(x=1)),
        ("all_sizes", "[1, 2]", [1, 2]),
        ("tags", "a+b", ["a", "b"]),
        ("messages", json.dumps(MESSAGES), MESSAGES),
        ("prompt", json.dumps(MESSAGES), MESSAGES),
        ("prompt", '[{"a": 1}]', '[{"a": 1}]'),
        ("prompt", "42", "42"),
        ("undeclared", "007", "007"),
        ("undeclared", "", ""),
    ],
)
def test_declared_field_converts_cell_with_and_without_map(read_tasks, field, cell, value):
    for column, columns in ((field, {}), ("column", {field: "column"})):
        text = format_csv([{"n": "1", column: cell}])
        (task,) = read_tasks(text, task_type=TypedTask, **columns)
        assert getattr(task, field.removeprefix("all_")) == value
        assert task.task_id == read_tasks(text, **columns)[0].task_id


class RequiredFieldTask(TypedTask):
    goal: int


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"goal": ""}, "goal: Field required .*the cell is empty"),
        ({"goal": "1,000"}, "goal: Input should be a valid integer.*the cell has '1,000'"),
        ({"goal": "1.000"}, "goal: '1.000' can be 1 or 1000"),
        ({"share": "NaN"}, "share: 'NaN' is not a finite number"),
        ({"messages": str(MESSAGES)}, "messages: Input should be a valid list.*which is not JSON"),
    ],
)
def test_invalid_cell_error_names_line_and_field(read_tasks, cells, message):
    with pytest.raises(ConfigurationError, match=f"line 2: {message}"):
        read_tasks(format_csv([{"prompt": "Hi", "goal": "1", **cells}]), task_type=RequiredFieldTask)


def test_parquet_values_become_json(read_tasks):
    noon = dt.datetime(2026, 1, 2, 12, tzinfo=dt.UTC)
    image = {"bytes": b"\x89PNG\r\n", "path": None}
    cases = [
        (pa.array(["café".encode()]), "café"),
        (pa.array([b"\0\xff"]), "data:application/octet-stream;base64,AP8="),
        (pa.array([[image]]), [{"bytes": "data:image/png;base64,iVBORw0K", "path": None}]),
        (pa.array([noon]), "2026-01-02T12:00:00Z"),
        (pa.array([noon], pa.timestamp("ms", "+01:00")), "2026-01-02T12:00:00Z"),
        (pa.array([{"at": 1}], pa.struct({"at": pa.timestamp("ns")})), {"at": "1970-01-01T00:00:00.000000001"}),
        (pa.array([noon.date()]), "2026-01-02"),
        (pa.array([noon.time()]), "12:00:00"),
        (pa.array([dt.timedelta(seconds=90)]), "PT1M30S"),
        (pa.array([Decimal("0.00000010")]), "0.00000010"),
        (pa.array([[0.1, float("nan"), float("-inf"), None]], pa.list_(pa.float32(), 4)), [0.1, None, "-inf", None]),
        (pa.array([[(1, b"a")]], pa.map_(pa.int8(), pa.binary())), {"1": "a"}),
        (pa.array(["a"]).dictionary_encode(), "a"),
        (pa.array([uuid.UUID(int=1).bytes], pa.uuid()), str(uuid.UUID(int=1))),
        (pa.array(['{"a": [1]}'], pa.json_()), {"a": [1]}),
        (pa.array([None], pa.struct({"a": pa.list_(pa.null())})), None),
        (pa.array([2**64 - 1], pa.uint64()), 2**64 - 1),
    ]
    (task,) = read_tasks(encode_parquet({f"c{index}": column for index, (column, _) in enumerate(cases)}))
    assert list(task.model_extra.values()) == [value for _, value in cases]
    with pytest.raises(ConfigurationError, match="row 2: the column 'm' cannot be read: a map has one key twice"):
        read_tasks(encode_parquet({"m": pa.array([[], [(1, 1), (1, 2)]], pa.map_(pa.int8(), pa.int8()))}))


def test_null_padded_parquet_messages_equal_plain_messages(read_tasks):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        *MESSAGES,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "1"},
    ]
    (task,) = read_tasks(encode_parquet([{"messages": messages, "count": None}]), task_type=TypedTask)
    assert (task.opening_input(), task.count) == (Task(messages=messages).opening_input(), 5)


def test_missing_pyarrow_error_names_extra(read_tasks, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ConfigurationError, match=r"extra gym-host\[parquet\]"):
        read_tasks(FILE_CONTENTS["parquet"])


def write_parquet_files(directory, names):
    for name in names.split():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(encode_parquet([{"prompt": name}]))


def test_parquet_directory_is_read_in_order_without_other_files(tmp_path, caplog):
    write_parquet_files(
        tmp_path, "n=1/p-10.parquet n=1/p-2.parquet n=2/latest.parquet README.md _SUCCESS .cache/a.parquet more.csv"
    )
    assert [(task.prompt, task.n) for task in load_tasks(tmp_path)] == [
        ("n=1/p-2.parquet", "1"),
        ("n=1/p-10.parquet", "1"),
        ("n=2/latest.parquet", "2"),
    ]
    assert "and not more.csv" in caplog.text


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train.parquet test.parquet", "several splits"),
        ("split=train/0.parquet split=validation/0.parquet", "several splits"),
        ("easy-00000-of-00001.parquet hard-00000-of-00001.parquet", "several splits"),
        ("main/test.parquet socratic/test.parquet", "several subsets"),
        ("test-00000-of-00003.parquet test-00002-of-00003.parquet", "has 2 of the files of a set of 3"),
        ("tasks.jsonl", "no .parquet files; .*such as .*tasks.jsonl"),
    ],
)
def test_mixed_or_incomplete_parquet_directory_is_rejected(tmp_path, names, message):
    write_parquet_files(tmp_path, names)
    with pytest.raises(ConfigurationError, match=message):
        load_tasks(tmp_path)


def test_suggested_glob_pattern_reads_one_split(tmp_path):
    write_parquet_files(
        tmp_path, "d/test-00000-of-00002.parquet d/test-00001-of-00002.parquet d/train-00000-of-00001.parquet"
    )
    with pytest.raises(ConfigurationError, match="several splits") as raised:
        load_tasks(tmp_path)
    assert [task.prompt[:6] for task in load_tasks(tmp_path / str(raised.value).split("'")[1])] == ["d/test"] * 2
    with pytest.raises(ConfigurationError, match="several splits"):
        load_tasks(tmp_path / "d" / "*.parquet")


def load_listed_tasks(rows, task_type=Task, **columns):
    return list(
        dict(iter_tasks_with_ids(apply_column_map(enumerate_list_rows(rows, "the list"), columns), task_type)).values()
    )


@given(st.dictionaries(st.sampled_from("abcd"), st.sampled_from("abc")), st.sampled_from([dict, Task]))
def test_map_reads_columns_from_original_row(columns, row_type):
    row = {"a": 1, "b": None, "c": [3]}
    expected = Task(**row | {field: row[column] for field, column in columns.items()})
    first, second = load_listed_tasks([row_type(**row), row_type(**row)], **columns)
    assert (first, second.task_id) == (expected, f"{expected.task_id}-2")


def test_map_supports_task_data_nested_paths_and_task_id():
    row = {"id": "old", "key": 7, "task_data": {"q": "Hi", "prompt": "Ho"}, "gold": {"text": ["4"]}, "a.b": 1}
    (task,) = load_listed_tasks([row], prompt="q", answer="gold.text.0", task_id="key", dotted="a.b")
    assert (task.task_id, task.prompt, task.answer, task.dotted, task.q) == ("7", "Hi", "4", 1, "Hi")
    (task,) = load_listed_tasks([TypedTask(task_id="a", all_sizes=[1], q="Hi")], TypedTask, prompt="q")
    assert (task.task_id, task.prompt, task.sizes) == ("a", "Hi", [1])


@pytest.mark.parametrize(
    ("rows", "columns", "message"),
    [
        ([{"QUESTION": "", "n": 1}], {"prompt": "question"}, r"did you mean 'QUESTION'\? It has 'QUESTION', 'n'"),
        ([{"q": "Hi"}, {}], {"prompt": "q"}, "task 2 of the list has no column 'q' for --map prompt=q"),
        ([{"gold": {"text": 1}}], {"answer": "gold.txt"}, "did you mean 'gold.text'"),
        ([{"key": ""}], {"task_id": "key"}, "has nothing in 'key'"),
        ([{"key": 1}, {"key": 1}], {"task_id": "key"}, "task_id '1' is also that of task 1"),
        (["Hi"], {"prompt": "q"}, "a task must be a JSON object"),
        ([], {"prompt": ""}, "needs two names"),
        ([], {"prompt": 1}, "needs two names"),
    ],
)
def test_invalid_map_error_names_cause(rows, columns, message):
    with pytest.raises(ConfigurationError, match=message):
        load_listed_tasks(rows, **columns)


async def test_host_runs_episode_from_mapped_csv(tmp_path):
    (path := tmp_path / "t.csv").write_text("Name;Question;Initial Count;goal\n007;Add 3.;1;4\n")
    columns = {"task_id": "Name", "prompt": "Question", "expected_count": "goal"}
    async with Host(["example_counter"], tasks=path, map=columns) as host:
        episode = await host.open_episode(task_id="007")
        assert (await episode.call("increment_counter", {"count": 3})).output == 4
