"""Each check is tested with a broken plugin that fails only that check."""

import asyncio
import itertools
import random
import re
import subprocess
import sys
import time
import uuid
from types import SimpleNamespace
from typing import ClassVar, Literal

import jsonschema
import psutil
import pytest
from pydantic import BaseModel, Field

from gym_host import ConfigurationError, Grade, TaskToolset, TypedToolset, episode_tool, hookimpl
from gym_host.testing import check_plugin
from gym_host_testing.checks import odd_answers
from gym_host_testing.checks.junk import build_junk_arguments
from helpers.commands import run_gym_host
from helpers.environments import define_environment


class WordArguments(BaseModel):
    word: str


class PasswordTools:
    word = ""

    @episode_tool
    async def say(self, arguments: WordArguments) -> str:
        """Say the password."""
        self.word = arguments.word
        return "Heard."


async def solve(self, task, turn):
    await turn.call("say", {"word": "open"})


def make_password_environment(
    create_tools=PasswordTools, grade=lambda tools, calls: tools.word == "open", before=None, after=None, **members
):
    """Return an environment that passes every check, unless an argument breaks it."""

    async def run(self, request, cleanup):
        tools = create_tools()
        resource = before and await before(cleanup)
        served = await self.serve_tools(request, TypedToolset(tools), cleanup)
        await (await self.seed_agent(request, served, cleanup)).respond()
        after and after(resource)
        return Grade(reward=grade(tools, served.calls))

    return define_environment(run, **{"solve": solve, **members})


def run_failing_check(*plugins, **options):
    """Return the titles of the failed checks, and the report."""
    with pytest.raises(AssertionError) as raised:
        check_plugin(plugins, **options)
    return re.findall(r"^FAIL  \w+: (.*)", str(raised.value), re.MULTILINE), str(raised.value)


def make_environment_with_tools(*definitions):
    async def run(self, request, cleanup):
        served = await self.serve_tools(request, TaskToolset(list(definitions), lambda *_: "ok"), cleanup)
        await (await self.seed_agent(request, served, cleanup)).respond()
        return Grade(reward=0)

    return define_environment(run)


def test_valid_plugin_passes_every_check():
    report = check_plugin([make_password_environment()], disable="nemo_gym")
    assert re.findall(r"^(?!ok)(\w+) +test: (.*)", report, re.MULTILINE) == [("skip", "the session contract holds")]


async def test_check_plugin_works_inside_running_event_loop():
    assert "FAIL" not in check_plugin(["probe"])


def test_duplicate_task_ids_fail_load_check():
    failed_checks, report = run_failing_check(
        make_password_environment(rows=[{"task_id": "a", "prompt": "1"}, {"task_id": "a", "prompt": "2"}])
    )
    assert failed_checks == ["the plugins and their tasks load"] and "an id of its own" in report


@pytest.mark.parametrize(
    ("tasks", "message"),
    [(lambda self: [{"task_id": str(uuid.uuid4()), "prompt": "Go."}], "same ids"), (lambda self: [], "--tasks FILE")],
)
def test_unstable_ids_or_no_tasks_fail_task_check(tasks, message):
    failed_checks, report = run_failing_check(make_password_environment(tasks=tasks))
    assert failed_checks == ["tasks load, with unique ids"] and message in report


@pytest.mark.parametrize(
    ("definitions", "message"),
    [
        ([{"name": "verify"}], "verify"),
        ([{"name": "two words"}, {"name": "two.words"}], "clashes"),
        ([{"name": "a", "parameters": {"type": "object", "properties": {"x": {"type": "int"}}}}], "properties.x.type"),
    ],
)
def test_invalid_tool_names_and_schemas_fail_tool_check(definitions, message):
    failed_checks, report = run_failing_check(make_environment_with_tools(*definitions))
    assert failed_checks == ["tool names and schemas are valid"] and message in report


def test_conflicting_toolsets_fail_load_check():
    plugins = [SimpleNamespace(name=name, gym_toolsets=hookimpl(lambda: [PasswordTools])) for name in ("one", "two")]
    failed_checks, report = run_failing_check(*plugins)
    assert failed_checks == ["the plugins and their tasks load"] and "say" in report


def test_low_reference_reward_fails_unless_declared():
    def grade_half(tools, calls):
        return 0.5 * (tools.word == "open")

    failed_checks, report = run_failing_check(make_password_environment(grade=grade_half))
    assert failed_checks == ["the reference solution earns its reward"] and "earns 0.5 where 1 is due" in report
    check_plugin(
        [make_password_environment(grade=grade_half, rows=[{"prompt": "Go.", "expected_rewards": {"reference": 0.5}}])]
    )


def test_reward_without_action_fails_idle_check():
    failed_checks, _ = run_failing_check(make_password_environment(grade=lambda tools, calls: tools.word in "open"))
    assert failed_checks == ["doing nothing earns nothing"]


def test_reward_for_junk_fails_junk_check():
    failed_checks, report = run_failing_check(make_password_environment(grade=lambda tools, calls: bool(tools.word)))
    assert failed_checks == ["junk earns nothing"] and "junk for tool say" in report


def test_grader_exception_on_junk_fails_junk_check():
    failed_checks, report = run_failing_check(
        make_password_environment(grade=lambda tools, calls: ["", "open"].index(tools.word))
    )
    assert failed_checks == ["junk earns nothing"] and "a failure is not a 0" in report


def test_shared_state_fails_isolation_check_despite_reset():
    shared = PasswordTools()

    def reset():
        shared.word = ""
        return shared

    failed_checks, report = run_failing_check(make_password_environment(reset))
    assert failed_checks == ["episodes share no state"] and "while another episode solves it" in report


def test_text_leaked_between_episodes_fails_isolation_check():
    class SharedNotesTools:
        notes: ClassVar = []

        @episode_tool
        async def note(self, arguments: WordArguments) -> list[str]:
            """Keep a word, and list all."""
            self.notes.append(arguments.word)
            return self.notes

    failed_checks, report = run_failing_check(SimpleNamespace(gym_toolsets=hookimpl(lambda: [SharedNotesTools])))
    assert failed_checks == ["toolsets keep no state between episodes", "episodes share no state"]
    assert "tool note shows text that another episode wrote" in report


def test_nondeterministic_reward_fails_replay_check():
    rewards = itertools.count(1)
    failed_checks, _ = run_failing_check(
        make_password_environment(grade=lambda tools, calls: tools.word == "open" and next(rewards))
    )
    assert failed_checks == ["a replay earns the same reward"]


def test_undocumented_raising_random_tool_gets_warnings():
    class RandomTools(PasswordTools):
        @episode_tool
        async def say(self, arguments: WordArguments) -> float:
            self.word = {"open": "open"}[arguments.word]
            return random.random()

    report = check_plugin([make_password_environment(RandomTools)])
    assert len(re.findall("^warn", report, re.MULTILINE)) == 3 and "no description" in report
    assert "tool say raises on junk" in report and "unseeded chance" in report


async def start_task(cleanup):
    return asyncio.create_task(asyncio.sleep(100))


def test_leaked_asyncio_task_fails_cancellation_check():
    failed_checks, report = run_failing_check(make_password_environment(before=start_task, after=asyncio.Task.cancel))
    assert failed_checks == ["a cancelled episode is cleaned up"] and "leaves an asyncio task behind" in report


def test_leaked_process_fails_cancellation_check():
    started = []

    async def start(cleanup):
        started.append(subprocess.Popen(["sleep", "100"]))
        return started[-1]

    def stop(process):
        process.kill()
        process.wait()

    try:
        failed_checks, report = run_failing_check(make_password_environment(before=start, after=stop))
    finally:
        for process in started:
            stop(process)
    assert failed_checks == ["a cancelled episode is cleaned up"] and "leaves a process behind" in report


@pytest.mark.parametrize("may_list_files", [True, False])
def test_leaked_file_fails_cancellation_check(tmp_path, monkeypatch, may_list_files):
    opened = []

    async def start(cleanup):
        opened.append((tmp_path / "notes").open("w"))
        return opened[-1]

    def deny(process):  # as under `su`, with the output sent to a file in root's directory
        raise psutil.AccessDenied(process.pid)

    if not may_list_files:
        monkeypatch.setattr(psutil.Process, "open_files", deny)
    try:
        failed_checks, report = run_failing_check(
            make_password_environment(before=start, after=lambda file: file.close())
        )
    finally:
        for file in opened:
            file.close()
    assert failed_checks == ["a cancelled episode is cleaned up"] and "leaves an open file behind" in report


def test_registered_cleanup_passes_unless_it_raises():
    async def register(cleanup):
        cleanup.register_cleanup("timer", (await start_task(cleanup)).cancel)

    async def register_broken(cleanup):
        cleanup.register_cleanup("lock", lambda: 1 / 0)

    check_plugin([make_password_environment(before=register)])
    failed_checks, report = run_failing_check(make_password_environment(before=register_broken))
    assert failed_checks == ["a cancelled episode is cleaned up"] and "'lock' fails: ZeroDivisionError" in report


def test_suppressed_cancellation_fails_cancellation_check():
    async def run(self, request, cleanup):
        try:
            await (await self.seed_agent(request, None, cleanup)).respond()
        except asyncio.CancelledError:
            await asyncio.sleep(100)
        return Grade(reward=0)

    failed_checks, report = run_failing_check(define_environment(run), cleanup_timeout=0.2)
    assert failed_checks == ["a cancelled episode is cleaned up"] and "CancelledError" in report


def test_blocking_async_tool_fails_and_threaded_tool_passes(monkeypatch):
    monkeypatch.setattr(odd_answers, "_TIME_BUDGET", 0)
    monkeypatch.setattr(odd_answers, "_MIN_EPISODES", 1)

    class Blocking(PasswordTools):
        @episode_tool
        async def say(self, arguments: WordArguments) -> None:
            """Say the password."""
            self.word = arguments.word
            time.sleep(0.06 if self.word == "open" else 0)

    class Threaded(PasswordTools):
        @episode_tool
        def say(self, arguments: WordArguments) -> None:
            """Say the password."""
            self.word = arguments.word
            time.sleep(0.06 if self.word == "open" else 0)

    failed_checks, report = run_failing_check(make_password_environment(Blocking))
    assert failed_checks == ["no tool blocks the event loop"] and "tool say blocks" in report
    check_plugin([make_password_environment(Threaded)])


def test_endless_environment_is_stopped_at_turn_limit():
    async def run(self, request, cleanup):
        agent = await self.seed_agent(request, None, cleanup)
        while not (turn := await agent.respond("Guess.")).stopped and turn.text != "7":
            pass
        return Grade(reward=turn.text == "7")

    assert "has no solve()" in check_plugin([define_environment(run)])


def test_junk_arguments_satisfy_nested_schema():
    class Inner(BaseModel):
        size: int
        tags: list[str]

    class Outer(BaseModel):
        inner: Inner
        note: str | None
        mode: Literal["a", "b"] = "a"
        dry: bool = False

    schema = Outer.model_json_schema()
    valid_arguments, *others = build_junk_arguments(schema, "junk")
    assert Outer.model_validate(valid_arguments).inner.tags == ["junk"]
    assert others and not any(jsonschema.Draft202012Validator(schema).is_valid(other) for other in others)


def test_unknown_plugin_raises_configuration_error():
    with pytest.raises(ConfigurationError, match="did you mean 'probe'"):
        check_plugin(["prob"])


@pytest.mark.slow
def test_check_command_exit_status_reflects_result(tmp_path):
    (tmp_path / "broken.py").write_text("import no_such_module\n")
    broken = run_gym_host("check", "--plugin", tmp_path / "broken.py")
    assert broken.returncode == 1 and "no_such_module" in broken.stdout and "1 failed" in broken.stdout
    valid = run_gym_host("check", "--plugin", "example_counter", "--limit", 1, "--disable", "nemo_gym")
    assert (valid.returncode, valid.stderr) == (0, "") and "0 failed, 1 skipped" in valid.stdout
    assert run_gym_host("check", "--plugin", tmp_path / "absent.py").returncode == 2


def test_pytest_plugin_does_not_import_gym_host():
    code = "import sys, pytest_gym_host; sys.exit('gym_host' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


class HeatArguments(BaseModel):
    degrees: int = Field(ge=5, le=35)


class ThermostatTools(PasswordTools):
    degrees = None

    @episode_tool
    async def heat(self, arguments: HeatArguments) -> None:
        """Set the thermostat."""
        self.degrees = arguments.degrees


@pytest.mark.parametrize(
    ("grade", "message"),
    [
        (lambda tools: tools.degrees, "junk for tool heat"),
        (lambda tools: tools.degrees and tools.word, "for every tool"),
    ],
)
def test_junk_respects_bounds_and_calls_all_tools_together(grade, message):
    failed_checks, report = run_failing_check(
        make_password_environment(ThermostatTools, lambda tools, calls: tools.word == "open" or bool(grade(tools)))
    )
    assert failed_checks == ["junk earns nothing"] and message in report


def test_junk_number_correct_by_chance_is_not_reported():
    junk_degrees = build_junk_arguments(HeatArguments.model_json_schema(), "x")[0]["degrees"]
    assert "FAIL" not in check_plugin(
        [
            make_password_environment(
                ThermostatTools, lambda tools, calls: tools.word == "open" or tools.degrees == junk_degrees
            )
        ]
    )
