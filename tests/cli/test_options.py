"""Flags, variables and the config file; and the errors for invalid values."""

import json
import re
import socket

import pytest

from gym_host.testing import ScriptedModel
from helpers.commands import run_gym_host

PLUGIN = """
from pydantic import BaseModel
from gym_host import Environment, Grade, hookimpl

class Shown(Environment):
    name = "shown"

    class Settings(BaseModel):
        a: int
        b: str

    async def run(self, request, cleanup):
        return Grade(reward=1, given=self.settings.model_dump())

@hookimpl
def gym_environments():
    return [Shown]
"""


def test_flag_overrides_variable_which_overrides_config_file(command, tmp_path, monkeypatch, gym_model):
    (directory := tmp_path / "elsewhere").mkdir()
    (directory / "shown.py").write_text(PLUGIN)
    (directory / "t.jsonl").write_text('{"task_id": "beside the config"}')
    text = 'plugin = ["shown.py"]\ntasks = "t.jsonl"\nmax-calls = 1\nmax_steps = 1\ntool_timeout = 1\n'
    (directory / "host.toml").write_text(f"{text}[set]\na = 1\nb = 1", encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv("GYM_HOST_MAX_STEPS", "2")
    monkeypatch.setenv("GYM_HOST_TOOL_TIMEOUT", "2")
    flags = ("--tool-timeout", 3, "--set", "b=x=y", "--model-url", gym_model([]).url, "-o", "out.jsonl")
    result = command("eval", "--config", directory / "host.toml", *flags)
    assert result.status == 0, result.err
    rollout = json.loads((tmp_path / "out.jsonl").read_text())
    assert [rollout["run"]["setup"][key] for key in ("max_calls", "max_steps", "tool_timeout")] == [1, 2, 3]
    assert (rollout["task_id"], rollout["given"]) == ("beside the config", {"a": 1, "b": "x=y"})


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"max_call = 1", "did you mean 'max_calls'"), (b"a = ", "not valid UTF-8 TOML"), (b"set = 1", "set a table")],
)
def test_invalid_config_error_names_the_file(command, tmp_path, content, message):
    (tmp_path / "host.toml").write_bytes(content)
    result = command("tasks", "--config", "host.toml")
    assert result.status == 2 and re.search(f"host.toml.*{message}", result.err)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tool-timeout", "soon"], "--tool-timeout is wrong"),
        (["--tool-timeout", "nan"], "--tool-timeout is wrong"),
        (["--model-url", "localhost:8080"], "--model-url is wrong: must be an address"),
        (["--set", "level"], "write --set KEY=VALUE"),
    ],
)
def test_invalid_flag_error_names_the_flag(command, arguments, message):
    result = command("eval", "--plugin", "example_counter", *arguments)
    assert result.status == 2 and message in result.err


def test_configuration_error_prints_one_line_and_exits_with_2():
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        result = run_gym_host("--plugin", "example_counter", "--port", occupied.getsockname()[1])
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "choose another --host or --port" in result.stderr


@pytest.mark.slow
def test_collated_tasks_are_a_task_file_with_the_same_ids(tmp_path):
    first = run_gym_host("tasks", "--plugin", "example_counter").stdout
    row = json.loads(first.splitlines()[0])
    assert (row["task_id"], row["task_source"], row["expected_count"]) == ("add-3", "example_counter", 6)
    assert row["responses_create_params"]["input"][0]["content"] == "Add 1, then 2."
    assert len(row["responses_create_params"]["tools"]) == 2
    (tmp_path / "tasks.jsonl").write_text(first)
    again = run_gym_host("tasks", "--plugin", "example_counter", "--tasks", tmp_path / "tasks.jsonl").stdout
    assert list(map(json.loads, again.splitlines())) == list(map(json.loads, first.splitlines()))


def test_help_lists_common_options_first_and_limits_last(command):
    text = command("eval", "--help").out
    first, *_, last = sections = text[text.index("Options:") :].split("\n\n")
    assert re.findall(r"^  (?:-\w, )?(--[\w-]+)", first, re.MULTILINE)[:4] == [
        "--plugin",
        "--tasks",
        "--set",
        "--model",
    ]
    assert last.startswith("Limits:") and "--max-calls" in last and len(sections) > 5
    assert "<bool>" not in text and re.search("--json  +Print", text)
    assert "--version" in command("--help").out
    assert re.fullmatch(r"gym-host \d\S+\n", command("--version").out)


@pytest.mark.parametrize(
    ("api", "other", "status", "body"),
    [
        ("responses", "chat", 404, "404 page not found"),
        ("responses", "chat", 405, '{"detail": "Method Not Allowed"}'),
        ("responses", "chat", 501, "Not Implemented"),
        ("responses", "chat", 200, '{"error": "Unexpected endpoint or method. (POST /v1/responses)"}'),
        ("chat", "responses", 404, "This model is only supported in v1/responses and not in v1/chat/completions."),
        ("chat", "responses", 400, 'model "gpt-5.4" is not accessible via the /chat/completions endpoint'),
        ("responses", None, 404, '{"error": {"message": "No such model", "code": "model_not_found"}}'),
    ],
)
def test_a_server_with_only_the_other_api_gets_a_hint(command, gym_model, api, other, status, body):
    model = gym_model(lambda request: ScriptedModel.http(status, body))
    result = command("eval", "--plugin", "example_counter", "--model-url", model.url, "--model-api", api)
    assert result.status == 2 and re.findall(r"give --model-api (\w+)", result.err) == ([other] if other else [])
