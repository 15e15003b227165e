"""Tasks: their ids, their opening input, and the files that hold them."""

import asyncio
import json
import re
from typing import ClassVar

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, model_validator

from gym_host import ConfigurationError, Environment, Grade, Host, HostError, Task
from gym_host.testing import ScriptedModel
from helpers.null_padding import pad_with_nulls
from helpers.servers import http_host
from helpers.strategies import json_values


class SumTask(Task):
    total: int = 0


def make_recording_environment(task_type):
    class RecordingEnvironment(Environment[task_type]):
        name = "recording"
        received_tasks: ClassVar[list] = []

        async def run(self, request, cleanup):
            self.received_tasks.append(request.task)
            return Grade(reward=0)

    return RecordingEnvironment


def load_rows(tasks, task_type):
    """The rows that a host lists. Each is checked to open under its id."""

    async def list_rows():
        async with Host([environment := make_recording_environment(task_type)], tasks=tasks) as host:
            rows = await host.tasks()
            for row in rows:
                await host.open_episode(task_id=row["task_id"])
        assert [task.task_id for task in environment.received_tasks] == [row["task_id"] for row in rows]
        return rows

    return asyncio.run(list_rows())


@pytest.fixture(scope="module")
def read_rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("tasks") / "tasks.jsonl"

    def read_rows(content):
        path.write_bytes(content)
        return load_rows(path, SumTask)

    return read_rows


@pytest.mark.parametrize(
    ("row", "task_id"),
    [
        ({"id": "d", "instance_id": "c", "problem_id": "b", "task_id": "a"}, "a"),
        ({"id": "d", "instance_id": "c", "problem_id": "b"}, "b"),
        ({"id": "d", "instance_id": "c", "task_id": None}, "c"),
        ({"id": 0}, "0"),
        ({"task_data": {"id": "nested"}}, "nested"),
    ],
)
def test_task_id_comes_from_first_id_field_present(row, task_id):
    assert Task.model_validate(row).task_id == task_id


def test_generated_id_depends_on_content_and_ignores_run_parameters():
    def task_id(text, temperature, **fields):
        parameters = {"input": text, "temperature": temperature}
        return Task.model_validate({"responses_create_params": parameters, **fields}).task_id

    assert task_id("Hi", 0) == task_id("Hi", 1, _ng_task_index=4) != task_id("Ho", 0)
    assert task_id("Hi", 0) != task_id("Hi", 0, answer=1)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi"},
        {"prompt": [{"role": "user", "content": "Hi"}]},
        {"messages": [{"role": "user", "content": "Hi"}]},
        {"responses_create_params": {"input": "Hi"}},
        {"task_data": {"prompt": "Hi"}},
    ],
)
def test_all_prompt_formats_give_same_opening_input(row):
    assert Task.model_validate(row).opening_input() == [{"type": "message", "role": "user", "content": "Hi"}]


def load_task_ids(rows, task_type=Task):
    return [row["task_id"] for row in load_rows(list(rows), task_type)]


@pytest.mark.parametrize(
    "make_row", [dict, Task, lambda **row: {**row, "task_id": None}, lambda **row: {"task_data": row}]
)
def test_identical_rows_without_ids_are_separate_tasks(make_row):
    hi, ho = Task(prompt="Hi").task_id, Task(prompt="Ho").task_id
    assert load_task_ids(make_row(prompt=text) for text in ("Hi", "Ho", "Hi", "Hi")) == [hi, ho, f"{hi}-2", f"{hi}-3"]


class NamedTask(Task):
    @model_validator(mode="before")
    @classmethod
    def _id_from_name(cls, row):
        return {**row, "task_id": row["name"]}


@pytest.mark.parametrize(
    ("row", "task_type"),
    [
        ({"task_id": "0123456789abcdef"}, Task),
        ({"task_data": {"id": "0123456789abcdef"}}, Task),
        (Task(task_id="a"), Task),
        ({"name": "a"}, NamedTask),
    ],
)
def test_duplicate_explicit_ids_are_rejected(row, task_type):
    with pytest.raises(ConfigurationError, match="is also that of task 1"):
        load_task_ids([row, row], task_type)


async def test_null_padded_messages_and_parameters_equal_plain_ones():
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    other = {"id": "c2", "type": "function", "function": {"name": "g", "arguments": {"b": 2}}}
    parts = [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    messages = [
        {"role": "user", "content": parts},
        {"role": "assistant", "tool_calls": [call, other]},
        {"role": "tool", "tool_call_id": "c1", "content": "1"},
        {"type": "function_call_output", "call_id": "c2", "output": "2"},
    ]
    schema = {"properties": {"a": {"type": ["string", "null"], "default": None}}}
    parameters = [
        {"input": messages, "reasoning": {"effort": "low"}, "text": {"format": {"schema": schema}}},
        {"reasoning": {"summary": "auto"}, "text": {"format": {"schema": {"required": []}}}, "temperature": 0},
    ]
    rows = [{"responses_create_params": params} for params in parameters] + [
        {"messages": messages},
        {"prompt": messages},
    ]
    for row, padded_row in zip(rows, pad_with_nulls(rows), strict=True):
        task, plain = Task(**padded_row), Task(**row)
        assert task.opening_input() == plain.opening_input()
        assert task.responses_create_params == padded_row["responses_create_params"]
    async with (
        ScriptedModel(lambda body: "Done.") as model,
        http_host("probe", model_url=model.url, model_api="responses") as http,
    ):
        for request_parameters in (*parameters, *pad_with_nulls(parameters)):
            await http.post("/run", json={"prompt": "Hi", "responses_create_params": request_parameters})
    assert len(model.requests) == 4 and model.requests[2:] == model.requests[:2]
    assert model.requests[2]["text"] == parameters[0]["text"]


class Step(BaseModel):
    size: int = 1


class WalkTask(Task):
    steps: list[Step | str] = []  # noqa: RUF012
    prices: dict[str, int] = {}  # noqa: RUF012
    limit: int | None = 5
    goal: int


@pytest.mark.parametrize("nest", [dict, lambda row: {"task_data": row}])
async def test_rejected_null_is_dropped_and_id_hashes_raw_row(nest):
    row = nest({"steps": [{"size": None}], "prices": {"a": 1, "b": None}, "limit": None, "goal": 3})
    async with Host([environment := make_recording_environment(WalkTask)]) as host:
        await host.open_episode(task=row)
        with pytest.raises(HostError, match="goal: Field required"):
            await host.open_episode(task=nest({"goal": None}))
    (task,) = environment.received_tasks
    assert (task.steps, task.prices, task.limit) == ([Step()], {"a": 1}, None)
    assert task.task_id == Task(**row).task_id


@given(
    st.lists(st.tuples(st.text(), json_values()), min_size=1, max_size=4),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n", "\r\n \t\r\n"]),
    st.booleans(),
)
def test_bom_and_newline_variants_load_same_rows(read_rows, contents, bom, newline, has_final_newline):
    rows = [{"task_id": str(n), "prompt": text, "total": n, "extra": extra} for n, (text, extra) in enumerate(contents)]
    text = bom + newline.join(json.dumps(row, ensure_ascii=False) for row in rows) + newline * has_final_newline
    assert read_rows(text.encode()) == rows


@given(st.binary(max_size=40) | json_values().map(lambda value: json.dumps(value).encode()))
def test_arbitrary_bytes_load_or_error_names_location(read_rows, content):
    try:
        rows = read_rows(content)
    except ConfigurationError as error:
        assert re.search(r"tasks\.jsonl(.* (line|item) \d| holds no tasks| is a .*(damaged|cut short))", str(error))
    else:
        assert all(row["task_id"] for row in rows)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"total": "many"}', "line 3: total: Input should be a valid integer"),
        (b'{"messages": [{"role": "robot"}]}', "line 3: messages: item 0 needs a type, or a role"),
        (b'{"total": 1', "line 3 is not valid JSON"),
        (b'{"x": NaN}', "line 3 is not valid JSON: NaN"),
        (b"[1]", "line 3: a task must be a JSON object"),
        (b'{"prompt": "caf\xe9"}', "line 3 is not UTF-8"),
        (b'{"id": "a"}', "line 3: task_id 'a' is also that of .*line 1"),
    ],
)
def test_invalid_row_error_names_file_line_and_field(read_rows, line, message):
    with pytest.raises(ConfigurationError, match=f"tasks.jsonl, {message}"):
        read_rows(b'{"id": "a"}\n\n' + line)


def test_surrogate_in_task_id_is_escaped():
    assert Task(task_id="caf\udce9").task_id == "caf\\udce9"
    assert Task(task_id="café").task_id == "café"
