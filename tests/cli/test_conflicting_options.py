"""An option is never dropped in favour of a later one, and `--where` never drops an environment unasked."""

import json

import pytest

PLUGIN = """
from gym_host import environment

@environment(tasks=[{"task_id": "a1", "split": "train"}, {"task_id": "a2", "split": "test"}])
async def first(episode): ...

@environment(tasks=[{"task_id": "b1", "split": "train"}, {"task_id": "b2", "split": "dev"}])
async def second_one(episode): ...

@environment(tasks=[{"task_id": "c1"}])
async def unsplit(episode): ...
"""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval --model a --model=b", "--model is given twice"),
        ("eval -o a --output b", "--output is given twice"),
        ("export a.jsonl --format sft --format tokens", "--format is given twice"),
        ("tasks --set a=1 --set a=2", "--set a is given twice"),
        ("tasks --role judge.model=a --role judge.model=b", "--role judge.model is given twice"),
        ("tasks --map prompt=a --map prompt=b", "write --map 'prompt={A} {B}'"),
    ],
)
def test_option_with_two_values_is_refused(command, arguments, message):
    result = command(*arguments.split())

    assert result.status == 2 and message in result.err


def test_option_may_repeat_its_value(command):
    assert command("tasks", "--plugin", "probe", "--rows", "--rows", "--limit", 1, "--limit=1").status == 0


@pytest.fixture
def list_tasks(command, tmp_path):
    (tmp_path / "three.py").write_text(PLUGIN)
    return lambda arguments: command("tasks", "--rows", "--plugin", "three.py", *arguments.split())


@pytest.mark.parametrize("limit", ["", "--limit 1"])
def test_where_names_an_environment_without_the_field(list_tasks, limit):
    result = list_tasks(f"--where split=train {limit}")

    assert result.status == 2
    assert "environment 'unsplit' has the field 'split'" in result.err and "--where first.split=VALUE" in result.err


@pytest.mark.parametrize(
    ("arguments", "expected_ids"),
    [
        ("--where first.split=test", ["a2", "b1", "b2", "c1"]),
        ("--where first.split=test --where second-one.split=train", ["a2", "b1", "c1"]),
        ("--where split=train --where environment=first --where environment=second_one", ["a1", "b1"]),
        ("--where split=train --task-id a1 --task-id a2", ["a1"]),
    ],
)
def test_where_filters_the_named_environments(list_tasks, arguments, expected_ids):
    result = list_tasks(arguments)

    assert [json.loads(line)["task_id"] for line in result.out.splitlines()] == expected_ids, result.err


def test_value_that_the_named_environment_lacks_is_an_error(list_tasks):
    assert "in first, no task has 'dev' as its split" in list_tasks("--where first.split=dev").err
