"""Searching the tasks, and their previews."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host import Task
from gym_host.datasets.search import build_preview, find_matching_tasks
from helpers.servers import http_host
from helpers.strategies import json_values

IMAGE_PART = {"type": "input_image", "image_url": "data:image/png;base64,iVBORcat"}


async def test_search_covers_all_tasks_and_is_paginated():
    rows = [
        {"task_id": f"t{n}", "prompt": f"Count to {n}.", "initial_count": 0, "expected_count": n} for n in range(2500)
    ]
    rows[3]["prompt"] = "Like T24, but in the Straße."
    async with http_host("example_counter", tasks=rows) as http:

        async def search_tasks(search, **query):
            page = (await http.get("/v1/tasks", params={"search": search, **query})).json()
            return [task["task_id"] for task in page["tasks"]], page["total"], page["next_offset"]

        assert await search_tasks(" T2499 ") == (["t2499"], 1, None)
        assert await search_tasks("2499. COUNT") == (["t2499"], 1, None)
        assert await search_tasks("strasse") == (["t3"], 1, None)
        assert await search_tasks("t24", limit=2) == (["t24", "t240"], 112, 2)
        assert await search_tasks("t24", offset=111) == (["t3"], 112, None)
        assert await search_tasks("nowhere") == await search_tasks("initial_count") == ([], 0, None)
        assert await search_tasks(" ", limit=1) == (["t0"], 2500, 1)
        missing = await http.post("/v1/episodes", json={"task_id": "t24999"})
        assert missing.status_code == 404 and "did you mean 't2499'?" in missing.text


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Two\n  lines."}, "Two lines."),
        ({"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]}, "Why?"),
        ({"prompt": [{"role": "user", "content": [IMAGE_PART, {"type": "input_text", "text": "What?"}]}]}, "What?"),
        ({"amb_user_query": "Count them.", "selected_database": "a_database_with_a_long_name"}, "Count them."),
        (
            {"task_id": "a-long-id-of-a-task", "theme": "Travel", "kind": "a", "image": IMAGE_PART["image_url"]},
            "Travel",
        ),
        ({"seed": 3}, ""),
        ({"prompt": "x" * 201}, "x" * 200 + "…"),
    ],
)
def test_preview_shows_task_question(row, expected):
    assert build_preview(Task(**row)) == expected


def test_preview_scrolls_to_match_and_search_ignores_images():
    task = Task(prompt="Think first. " * 50 + "Where is the cat?")
    assert build_preview(task, "CAT").startswith("…") and build_preview(task, "CAT").endswith("Where is the cat?")
    assert list(find_matching_tasks([task, Task(task_id="1", picture=IMAGE_PART)], "cat")) == [task]


@given(json_values(), st.text(min_size=1, max_size=20))
def test_search_finds_text_at_any_depth(other, text):
    task = Task(task_id="1", other=other, nested={"in": [{"here": text}]})
    assert task in find_matching_tasks([task], text)
    assert len(build_preview(task, text)) <= 202
