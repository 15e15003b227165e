"""`--map` templates, `--columns` and `--rows-key`, and mappings other than `dict` as tasks."""

import builtins
import csv
import io
import json
from types import MappingProxyType

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host import ConfigurationError, Grade, Host, Task, TaskToolset, environment, evaluate
from gym_host.datasets.columns import apply_column_map
from gym_host.datasets.task_file_options import TaskFileOptions
from gym_host.datasets.task_files import enumerate_list_rows, iter_tasks_with_ids, read_file_rows
from gym_host.episodes.tasks import to_task_row

ROW = {
    "body": "Ann has {12} pears.",
    "question": "How many?",
    "answer": 12,
    "empty": None,
    "meta": {"b": [1], "a": "é"},
}
MAPPING_TYPES = [MappingProxyType, *filter(None, [getattr(builtins, "frozendict", None)])]


@pytest.fixture(scope="module")
def read_rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "tasks"

    def read(text, column_map=None, **options):
        path.write_text(text)
        rows = apply_column_map(read_file_rows(path, Task, TaskFileOptions(**options)), column_map or {})
        tasks = (to_task_row(task) for _, task in iter_tasks_with_ids(rows, Task))
        return [{key: value for key, value in task.items() if key != "task_id"} for task in tasks]

    return read


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{body} {question}", "Ann has {12} pears. How many?"),
        ("{answer}", "12"),
        ("{empty}{question}", "How many?"),
        ("{meta.b.0} {meta}", '1 {"b": [1], "a": "é"}'),
        (r"\boxed{{{answer}}} {{}} \n", r"\boxed{12} {} \n"),
    ],
)
def test_template_joins_columns_as_text(read_rows, template, expected):
    assert read_rows(json.dumps(ROW), {"prompt": template}) == [{**ROW, "prompt": expected}]


@given(st.text(), st.text())
def test_template_never_interprets_a_value(first, second):
    [(_, row)] = apply_column_map([("row", {"a": first, "b": second})], {"prompt": "{a}|{b}"})

    assert row["prompt"] == f"{first}|{second}"


def test_column_with_braces_takes_precedence_over_template(read_rows):
    assert read_rows("x,{x},y{\n1,2,3", {"prompt": "{x}", "z": "y{"})[0] == {
        "x": "1",
        "{x}": "2",
        "y{": "3",
        "prompt": "2",
        "z": "3",
    }


def test_template_over_a_json_cell_stays_text(read_rows):
    messages = json.dumps([{"role": "system", "content": "Obey."}])

    assert read_rows(f"id\tbody\n1\t{messages}", {"prompt": "{body}"})[0]["prompt"] == messages


@pytest.mark.parametrize(
    ("column_map", "message"),
    [
        ({"prompt": "{body} {qestion}"}, "no column 'qestion' .* did you mean 'question'"),
        ({"prompt": "{body.__class__}"}, "no column 'body.__class__'"),
        ({"prompt": "{answer:>9}"}, "no column 'answer:>9'"),
        ({"prompt": "{body"}, "the { at character 1 .* write {{ and }}"),
        ({"prompt": "{body} {}"}, "the { at character 8"),
        ({"messages": "question"}, "has a prompt, .* write --map prompt=question"),
    ],
)
def test_invalid_map_is_rejected(read_rows, column_map, message):
    with pytest.raises(ConfigurationError, match=message):
        read_rows(json.dumps({**ROW, "prompt": "Hi"}), column_map)


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ('First, add "2".\t1,000\nThen, go.\t7\n', "q,a", [['First, add "2".', "1,000"], ["Then, go.", "7"]]),
        (
            '"Which, of these?",A,B,B\n[x] is?,0,0,A',
            "q,A,B,a",
            [["Which, of these?", "A", "B", "B"], ["[x] is?", "0", "0", "A"]],
        ),
        ("[1] Why?;2,5\n{x} is?;3", "q, a", [["[1] Why?", "2,5"], ["{x} is?", "3"]]),
        ("Hello, you\nBye", "q", [["Hello, you"], ["Bye"]]),
        ("Hi,1,,\n,,,\nHo,2,,", "q,a", [["Hi", "1"], ["Ho", "2"]]),
    ],
)
def test_columns_name_a_table_without_header(read_rows, text, columns, expected):
    rows = read_rows(text, columns=columns)

    assert [list(row.values()) for row in rows] == expected
    assert list(rows[0]) == columns.replace(" ", "").split(",")


@given(
    st.lists(
        st.lists(st.text('ab0 ,;|"\n', max_size=5).map("x{}".format), min_size=3, max_size=3), min_size=1, max_size=4
    ),
    st.sampled_from(",;|\t"),
)
def test_headerless_export_is_read_exactly_or_rejected(read_rows, table, separator):
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(table)
    try:
        rows = read_rows(text.getvalue(), columns="p,q,r")
    except ConfigurationError as error:
        assert "can be" in str(error)
    else:
        assert [list(row.values()) for row in rows] == table


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("rows_key", ["examples", "splits.test"])
def test_rows_key_reads_an_array_in_an_object(read_rows, rows_key, indent):
    document = {"canary": "x", "id": 1, "examples": [ROW], "splits": {"test": [ROW]}}

    assert read_rows(json.dumps(document, indent=indent), rows_key=rows_key) == [ROW]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,1,x\nb,2,y", {"columns": "q,a"}, "line 1 has 3 cells, and --columns names 2"),
        ("a, b\t1\tx\nc, d\t2\ty", {"columns": "q,a"}, "line 1 has 3 cells, and --columns names 2"),
        ("a,1\nb,2\nc", {"columns": "q,a"}, "line 3 has one cell"),
        ("Why?\t1\nHow?\t2", {"columns": "prompt"}, "line 1 has 2 cells, and --columns names 1"),
        ("My tasks,\n,\nWhy?,1", {"columns": "q,a"}, "line 1 has only one value"),
        ("Question,Answer\nWhy?,1", {"columns": "prompt,answer"}, "line 1 is a header"),
        ('{"a": 1}', {"columns": "q,a"}, "--columns is for a CSV or TSV file, but .* is JSON"),
        ("q,a\nWhy?,1", {"rows_key": "data"}, "--rows-key is for a JSON file, but .* is a table"),
        ('{"examples": []}', {"rows_key": "data"}, "no key 'data' for --rows-key. It has 'examples'"),
        ('{"data": {"a": 1}}', {"rows_key": "data"}, "is not an array of rows"),
        ('{"data": [1]}', {"rows_key": "data"}, "item 1 of 'data': a task must be a JSON object"),
        ('{"data": []}\n{"data": []}', {"rows_key": "data"}, "is not one JSON object"),
        ('{\n"examples": [{"q": 1}]}', {}, "give --rows-key examples"),
    ],
)
def test_file_that_does_not_fit_the_options_is_rejected(read_rows, text, options, message):
    with pytest.raises(ConfigurationError, match=message):
        read_rows(text, **options)


@pytest.mark.parametrize("interface", ["flags", "variables", "config"])
def test_options_come_from_flags_variables_and_config(command, tmp_path, monkeypatch, interface):
    (tmp_path / "t.tsv").write_text("Ann has 2.\tHow many?\n")
    (tmp_path / "c.toml").write_text('columns = ["body", "question"]\nmap.prompt = "{body} {question}"')
    arguments = {
        "flags": ["--columns", "body,question", "--map", "prompt={body} {question}"],
        "variables": [],
        "config": ["--config", "c.toml"],
    }[interface]
    if interface == "variables":
        monkeypatch.setenv("GYM_HOST_COLUMNS", "body,question")
        monkeypatch.setenv("GYM_HOST_MAP", "prompt={body} {question}")

    result = command("tasks", "--rows", "--plugin", "probe", "--tasks", "t.tsv", *arguments)

    assert json.loads(result.out)["prompt"] == "Ann has 2. How many?", result.err


async def test_host_accepts_task_file_options(tmp_path):
    (path := tmp_path / "t.json").write_text(json.dumps({"examples": [ROW]}))

    async with Host(["probe"], tasks=path, rows_key="examples", map={"prompt": "{question} {answer}"}) as host:
        assert (await host.open_episode()).input[0]["content"] == "How many? 12"
    with pytest.raises(ConfigurationError, match="2 columns are named 'a'"):
        Host(["probe"], tasks=path, columns=["a", "a"])
    with pytest.raises(
        ConfigurationError, match=r"--columns is for a CSV or TSV file, but the tasks come from tasks\(\)"
    ):
        await Host(["probe"], columns="a,b").__aenter__()


def test_reading_a_large_cell_leaves_the_csv_limit_unchanged(tmp_path):
    limit = csv.field_size_limit()
    (path := tmp_path / "t.csv").write_text(f"prompt,n\n{'x' * 200_000},1\nHi,2")
    rows = read_file_rows(path)

    assert len(next(rows)[1]["prompt"]) == 200_000
    assert csv.field_size_limit() == limit
    rows.close()


@pytest.mark.parametrize("mapping", MAPPING_TYPES)
def test_any_mapping_is_a_task_with_the_id_of_its_dict(mapping):
    def build_row(mapping_type):
        return mapping_type(
            {
                "task_data": mapping_type(
                    {"prompt": [mapping_type({"role": "user", "content": "Hi"})], "meta": mapping_type({"a": 1})}
                )
            }
        )

    frozen, plain = (
        dict(iter_tasks_with_ids(enumerate_list_rows([build_row(mapping_type)], "rows"), Task))
        for mapping_type in (mapping, dict)
    )

    assert frozen == plain
    assert [to_task_row(task)["meta"] for task in frozen.values()] == [{"a": 1}]


@pytest.mark.skipif(not hasattr(builtins, "frozendict"), reason="needs Python 3.15")
async def test_frozendict_works_as_task_definition_output_and_grade():
    frozen = builtins.frozendict
    schema = frozen(properties=frozen(n=frozen(type="integer", description=None)))

    @environment(tasks=[frozen(question=frozen(text="Hi"))])
    async def frozen_values(episode):
        tools = TaskToolset([frozen(name="echo", parameters=schema)], lambda name, arguments: frozen(arguments))
        await (await episode.agent(tools)).respond()
        return Grade(reward=1, details=frozen(a=frozen(b=1)))

    async with Host([frozen_values], map=frozen(prompt="question.text")) as host:
        episode = await host.open_episode()
        assert episode.tools[0]["parameters"]["properties"] == {"n": {"type": "integer"}}
        assert (await episode.call("echo", frozen(n=1))).output == {"n": 1}
        assert (await episode.turn("Done.")).result.details == {"a": {"b": 1}}


@pytest.mark.parametrize(
    "change", [{"columns": "b,a,expected_answer"}, {"map": {"prompt": "{a}"}}], ids=["columns", "map"]
)
def test_resume_with_other_options_is_rejected(tmp_path, change):
    (path := tmp_path / "t.csv").write_text("Ann has 2.,How many?,2\n")
    options = {"tasks": path, "columns": "a,b,expected_answer", "map": {"prompt": "{a} {b}"}, "agent": "reference"}
    options |= {"output": tmp_path / "out.jsonl", "eval_workers": 0, "progress": False}

    assert [evaluate("probe", **options).summary["episodes"] for _ in range(2)] == [1, 1]
    with pytest.raises(ConfigurationError, match=f"{next(iter(change))} was"):
        evaluate("probe", **options | change)


def test_check_command_accepts_task_file_options(command, tmp_path):
    (tmp_path / "t.json").write_text(json.dumps({"examples": [{**ROW, "expected_answer": "twelve"}]}))

    result = command(
        *["check", "--plugin", "probe", "--tasks", "t.json", "--rows-key", "examples", "--map", "prompt={body}"]
    )

    assert result.status == 0, result.out + result.err
