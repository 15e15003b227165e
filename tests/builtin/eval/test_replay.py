"""`gym-host replay`, on rollouts from each protocol and agent."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from gym_host import hookimpl
from gym_host.testing import ScriptedModel, serve
from helpers.servers import create_http_client, open_episode, submit_turn

QUIZ = Path(__file__).with_name("quiz.py")
REPLAY = ("replay", "out.jsonl", "--plugin", QUIZ)
ADD = ScriptedModel.call("add", {"amount": 1})


@pytest.fixture
def recorded(command, quiz):
    tasks = quiz("a", {"task_id": "b", "target": 2, "turns": 2}, {"task_id": "c", "fault": "raises"})
    assert command("eval", *tasks, "--agent", "reference", "-o", "out.jsonl", "--concurrency", 1).status == 0


def get_differences(done):
    return {
        entry["task_id"]: [(found["place"], found["recorded"], found["replayed"]) for found in entry["differences"]]
        for entry in done.json["rollouts"]
    }


def recorder(rollouts):
    return SimpleNamespace(gym_episode_finished=hookimpl(lambda rollout: rollouts.append(rollout)))


def test_unchanged_plugin_replays_without_differences(command, recorded):
    done = command(*REPLAY)
    assert done.status == 0
    assert (
        done.out == "Replayed 2 rollouts: nothing changed. Skipped 1 recorded failure.\nMean reward: 1.000 -> 1.000\n"
    )


def test_a_changed_grader_is_reported_and_the_file_regraded(command, recorded, rows):
    before = rows()
    for _ in range(2):
        done = command(*REPLAY, "--set", "grader=strict", "-o", "new.jsonl", "--json")
        assert (done.status, get_differences(done)) == (1, {"a": [("reward", 1, 0)], "b": [("reward", 1, 0)]})
    assert 'quiz.grader was "exact" and is now "strict"' in done.err
    new = rows("new.jsonl")
    assert rows() == before and new[2] == before[2]
    assert [(row["reward"], row["run"]["regraded_from"]) for row in new[:2]] == [(0, 1), (0, 1)]
    assert {**new[1], "reward": 1, "run": None} == {**before[1], "run": None}
    again = command("replay", "new.jsonl", "--plugin", QUIZ, "--set", "grader=strict")
    assert again.status == 0 and "grader was" not in again.err


def test_changed_tool_is_reported_at_the_first_differing_call(command, recorded):
    assert (
        "quiz, task b, rollout 0\n  call 1 (add): 2 -> 6\n  reward: 1.0 -> 0.0\n"
        in command(*REPLAY, "--set", "step=3").out
    )


def test_grader_exception_is_a_failure_and_its_message_is_escaped(command, recorded, rows):
    done = command(*REPLAY, "--set", "grader=broken", "-o", "new.jsonl")
    assert done.status == 1 and r"reward: 1.0 -> failed: RuntimeError: the grader \x1b[31mbroke" in done.out
    assert "\x1b" not in done.out + done.err
    assert all("failure" in row and "reward" not in row for row in rows("new.jsonl"))


def test_extra_turns_are_reported_as_a_difference(command, recorded):
    assert get_differences(command(*REPLAY, "--set", "extra_turns=5", "--json"))["b"] == [("number of turns", 2, 3)]


def test_tasks_that_are_given_replace_the_recorded_ones(command, recorded, quiz, rows):
    done = command(
        "replay", "out.jsonl", *quiz({"task_id": "a", "target": 9, "prompt": "Run."}), "-o", "new.jsonl", "--json"
    )
    assert get_differences(done) == {"a": [("input of turn 1", "Go.", "Run."), ("reward", 1, 0)]}
    assert rows("new.jsonl")[0]["task"]["target"] == 9


def test_a_long_output_is_shown_where_it_differs(command, recorded, rows):
    rollout = rows()[0]
    rollout["responses_create_params"]["input"][0]["content"] = "x" * 500 + "old\x9b"
    rollout["task"]["prompt"] = "x" * 500 + "new"
    Path("out.jsonl").write_text(json.dumps(rollout))
    assert f'...{"x" * 30}old\\x9b" -> ...{"x" * 30}new"' in command(*REPLAY).out


def test_invalid_arguments_leave_the_files_unchanged(command, recorded, tmp_path):
    content = Path("out.jsonl").read_bytes()
    Path("other.jsonl").write_bytes(content)
    Path("empty.jsonl").touch()
    for arguments, expected_message in [
        ((*REPLAY, "-o", "./out.jsonl"), "would overwrite"),
        ((*REPLAY, "-o", "other.jsonl"), "replay did not write"),
        (("replay", "out.jsonl", "--plugin", "example_counter", "-o", "new.jsonl"), "rollouts of 'quiz'"),
        (("replay", "missing.jsonl", "--plugin", QUIZ), "cannot read missing.jsonl"),
        (("replay", "empty.jsonl", "--plugin", QUIZ), "holds no rollouts"),
    ]:
        done = command(*arguments)
        assert done.status == 2 and expected_message in done.err
    assert Path("out.jsonl").read_bytes() == Path("other.jsonl").read_bytes() == content
    assert not Path("new.jsonl").exists()


MODELS = {
    "faulty calls": (
        {},
        [
            [ScriptedModel.call("add", text) for text in ('{"amount":', "", "[1]", "{}")],
            ScriptedModel.call("nope"),
            ADD,
            "Done.",
        ],
    ),
    "ended by a tool": ({"turns": 3}, ["First.", [ADD, ScriptedModel.call("submit"), ADD]]),
    "out of steps within a turn": ({"turns": 2, "max_steps": 2}, [ADD, ADD]),
    "out of steps between turns": ({"turns": 3, "max_steps": 2}, [ADD, "Done."]),
}


@pytest.mark.parametrize(("task", "script"), MODELS.values(), ids=MODELS)
def test_grader_receives_the_same_model_turns_as_in_the_recording(command, quiz, background, rows, task, script):
    model = background(ScriptedModel(script))
    assert command("eval", *quiz(task), "--model-url", model.url, "-o", "out.jsonl").status == 0
    done = command(*REPLAY, "-o", "new.jsonl")
    assert done.status == 0, done.out
    assert rows("new.jsonl")[0]["heard"] == rows()[0]["heard"]


def test_caller_driven_episodes_replay(command, portal, rows):
    rollouts = []

    async def play():
        async with serve([QUIZ, recorder(rollouts)]) as url, create_http_client(url) as http:
            task = {"task_id": "t", "prompt": "Go.", "turns": 2, "target": 3}
            state, headers = await open_episode(http, task=task)
            await http.post("/add", headers=headers, content=b'{"amount": "\\ud83d\xff"}')
            await http.post(
                "/add", headers=headers, content=b'{"amount": 1, "deep": %b}' % (b"[" * 198 + b"1" + b"]" * 198)
            )
            await submit_turn(http, state, [ADD])
            await submit_turn(http, state, "First.")
            await http.post("/add", headers=headers, json={"amount": 1})
            await submit_turn(http, state, [ADD], stop="max_steps")  # this call is not run
            state, _ = await open_episode(http, task=task)
            await submit_turn(http, state, stop=True)

    portal.call(play)
    Path("out.jsonl").write_text("".join(json.dumps(rollout) + "\n" for rollout in rollouts))
    done = command(*REPLAY, "-o", "new.jsonl", "--json")
    assert (done.json["replayed"], get_differences(done)) == (2, {})
    assert [(row["reward"], row["heard"]) for row in rows("new.jsonl")] == [
        (1, [["First.", 3, False], ["", 1, True]]),
        (0, rollouts[1]["heard"]),
    ]


BORROWING = """
import os
from gym_host import Client, Environment, Grade, hookimpl

class Borrowing(Environment):
    name = "borrowing"

    def tasks(self):
        return [{"task_id": "t", "prompt": "Go."}]

    async def run(self, request, cleanup):
        async with Client(os.environ["COUNTER_URL"]) as client:
            task = {"prompt": "Go.", "initial_count": int(os.environ["COUNTER_START"]), "expected_count": 4}
            episode = await client.open_episode(task=task)
            await (await self.seed_agent(request, episode.tool_accesses[:1], cleanup)).respond()
            return Grade(reward=(await episode.turn("Done.")).result.reward)

    async def solve(self, task, turn):
        await turn.call("increment_counter", {"count": 1})

@hookimpl
def gym_environments():
    return [Borrowing]

@hookimpl
def gym_episode_finished(rollout):
    with open("heard", "a") as file:
        file.write("x")
"""


def test_remote_tools_are_replayed_from_the_transcript(command, background, rows, monkeypatch):
    Path("borrowing.py").write_text(BORROWING)
    monkeypatch.setenv("COUNTER_URL", background(serve(["example_counter"])))
    monkeypatch.setenv("COUNTER_START", "3")
    assert command("eval", "--plugin", "borrowing.py", "--agent", "reference", "-o", "out.jsonl").status == 0
    replay = ("replay", "out.jsonl", "--plugin", "borrowing.py", "--json")
    assert (get_differences(command(*replay, "-o", "new.jsonl")), rows("new.jsonl")[0]["reward"]) == ({}, 1)
    monkeypatch.setenv("COUNTER_START", "10")
    assert [found[1:] for found in get_differences(command(*replay))["t"]] == [("4", "11"), (1, 0)]
    assert Path("heard").read_text() == "x"
