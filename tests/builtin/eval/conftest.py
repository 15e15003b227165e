"""Commands run in this process; the servers that they talk to run in a thread."""

import json
from contextlib import ExitStack
from pathlib import Path

import pytest
from anyio.from_thread import start_blocking_portal


@pytest.fixture
def portal():
    with start_blocking_portal() as portal:
        yield portal


@pytest.fixture
def background(portal):
    """Enter an async context manager in another thread, until the test ends."""
    with ExitStack() as stack:
        yield lambda manager: stack.enter_context(portal.wrap_async_context_manager(manager))


@pytest.fixture
def quiz(tmp_path):
    """Return a function that builds the arguments that serve the quiz plugin with these tasks."""

    def arguments(*tasks):
        rows = [
            {"task_id": task, "prompt": "Go."} if isinstance(task, str) else {"prompt": "Go.", **task} for task in tasks
        ]
        (tmp_path / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return ["--plugin", Path(__file__).with_name("quiz.py"), "--tasks", tmp_path / "tasks.jsonl"]

    return arguments


@pytest.fixture
def rows(tmp_path):
    """Return a function that parses a rollouts file as plain JSON Lines."""
    return lambda name="out.jsonl": [json.loads(line) for line in (tmp_path / name).read_bytes().splitlines()]
