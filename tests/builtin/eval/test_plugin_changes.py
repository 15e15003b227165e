"""How `eval` and `replay` handle a plugin that has changed since its rollouts were written."""

from pathlib import Path

import pytest

SETTINGS = """
from pydantic import BaseModel, Field
from gym_host import BaseEnvironmentServer, EpisodeError, Grade, hookimpl
import os

class Sorter(BaseEnvironmentServer):
    name = "sorter"

    class Settings(BaseModel):
        sort_key: str = "customer_last_name"
        max_token: int = 5
        api_key: str = "first"
        judge_model: str = "judge"
        judge_model_url: str = "http://127.0.0.1:1"
        patience: int = Field(1, exclude=True)

    def tasks(self):
        return [{"task_id": "t", "prompt": os.environ.get("PROMPT", "Go.")}]

    async def run(self, request, cleanup):
        await (await self.seed_agent(request, None, cleanup)).respond()
        if os.environ.get("JUDGE") == "down":
            raise EpisodeError("the judge is down")
        return Grade(reward=1)

    async def solve(self, task, turn):
        return self.settings.sort_key

@hookimpl
def gym_environments():
    return [Sorter]
"""


@pytest.fixture
def sorter(command):
    Path("sorter.py").write_text(SETTINGS)
    arguments = ("--plugin", "sorter.py", "--agent", "reference", "-o", "out.jsonl")
    assert command("eval", *arguments).status == 0
    return arguments


def test_setting_with_a_secret_like_name_is_stored_and_compared(command, sorter):
    assert "customer_last_name" in Path("out.jsonl").read_text()
    refused = {"sort_key=other": True, "max_token=6": True, "judge_model=other": True}
    allowed = {"api_key=second": False, "judge_model_url=http://127.0.0.1:2": False, "patience=2": False}
    found = {change: command("eval", *sorter, "--set", change).status == 2 for change in refused | allowed}
    assert found == refused | allowed


def test_replay_reports_a_changed_task(command, sorter, monkeypatch):
    monkeypatch.setenv("PROMPT", "Run.")
    assert "another version of 1 task" in command("replay", "out.jsonl", "--plugin", "sorter.py").err


def test_an_outage_does_not_replace_a_regraded_file(command, sorter, monkeypatch):
    arguments = ("replay", "out.jsonl", "--plugin", "sorter.py", "-o", "new.jsonl")
    assert command(*arguments).status == 0
    before = Path("new.jsonl").read_bytes()
    monkeypatch.setenv("JUDGE", "down")
    done = command(*arguments)
    assert (done.status, Path("new.jsonl").read_bytes()) == (2, before) and "the judge is down" in done.err


def test_path_under_an_unknown_home_directory_is_reported_as_missing(command):
    done = command("eval", "--plugin", "probe", "--agent", "reference", "--tasks", "~no-such-user/tasks.jsonl")
    assert done.status == 2 and "~no-such-user" in done.err
