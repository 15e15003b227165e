"""`/run` never ignores a top-level `model` or `sampling`, and converts a table's cells on request."""

import pytest

from gym_host import Task, environment
from helpers.servers import http_host

TYPED = {"episode_id": {"rollout_id": "r"}, "task": {"task_id": {"taskset": "echo", "task_id": "own"}}}
OPTIONS = [{"model": "other"}, {"sampling": {"temperature": 0}}, {"temperature": 0}, {"max_tokens": 5}]


class EchoTask(Task):
    choices: str | list[str] = ""
    points: int = 1


def make_environment(**own_columns):
    @environment(tasks=[{"task_id": "own", "prompt": "Hi", **own_columns}], task_type=EchoTask)
    async def echo(episode):
        await (await episode.agent()).respond()
        return len(episode.task.choices) + episode.task.points

    echo.solution(lambda task, turn: "Done.")
    return echo


@pytest.mark.parametrize("body", [TYPED, {"task_id": "own"}, {"prompt": "Hi"}], ids=["typed", "id", "flat"])
async def test_top_level_agent_option_is_refused(body):
    async with http_host(make_environment(), agent="reference", model="served") as http:
        for option in OPTIONS:
            response = await http.post("/run", json=body | option)
            assert response.status_code == 422 and repr(*option) in response.json()["detail"]
        response = await http.post("/run", json=body | {"model": "served", "sampling": None})
        assert response.status_code == 200


@pytest.mark.parametrize(
    ("own_columns", "row"),
    [
        ({"model": "Civic"}, {"model": "Golf"}),
        ({}, {"model": "Golf", "_ng_task_index": 0}),
        ({}, {"task_data": {"model": "Golf"}}),
        ({}, {"temperature": 21, "sampling": "stratified"}),
    ],
)
async def test_dataset_column_with_the_name_of_an_option_is_accepted(own_columns, row):
    async with http_host(make_environment(**own_columns), agent="reference") as http:
        response = await http.post("/run", json={"prompt": "Hi", **row})

    assert response.json()["reward"] == 1


async def test_table_row_is_converted_by_the_task_class():
    task = {**TYPED["task"], "task_input": {"prompt": "Hi", "choices": '["a", "b"]', "points": ""}}
    async with http_host(make_environment(), agent="reference") as http:
        response = await http.post("/run", json={**TYPED, "task": task, "table_row": True})

    assert response.json()["result"]["reward"] == 3
