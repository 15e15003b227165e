"""A rollout records the episode accurately, and a replay grades only the recorded conversation."""

import itertools
import json
from pathlib import Path

import pytest

from gym_host.testing import ScriptedModel
from helpers.fake_clock import LIMIT

QUIZ = Path(__file__).with_name("quiz.py")
OUT = ("-o", "out.jsonl", "--json")
KEY = "sk-0123456789abcdefXYZq"
TALK = """
from pydantic import BaseModel
from gym_host import *

class Counting:
    def __init__(self, client): self.client, self.heard = client, 0
    async def reply(self, turn):
        self.heard += 1
        text = await self.client.text(turn.answer)
        return None if "[END]" in text else f"Customer: {text}"

class Talk(BaseEnvironmentServer):
    name = "talk"
    class Settings(BaseModel):
        user_model: str = "m"
        user_model_url: str
        own_user: bool = False
    def tasks(self): return [{"task_id": "t", "prompt": "Hello."}]
    def lifespan(self):
        self.client = ModelClient(ModelSettings(url=self.settings.user_model_url, retries=0))
        return self.client
    async def run(self, request, cleanup):
        agent = await self.seed_agent(request, None, cleanup)
        user = Counting(self.client) if self.settings.own_user else ModelUser(self.client, "Ask.")
        turns = await converse(agent, user, max_turns=5)
        echoed = len(turns) > 1 and turns[-1].answer == agent.history[-2]["content"]
        return Grade(reward=echoed * float(await self.client.text("Judge.")), heard=getattr(user, "heard", None))
    async def solve(self, task, turn): return turn.text

@hookimpl
def gym_environments(): return [Talk]
"""


@pytest.fixture
def talk(command, background):
    """Return a function that builds the plugin's arguments from the simulated user's and the judge's replies."""
    Path("talk.py").write_text(TALK)

    def arguments(user, judge="1"):
        replies = iter(user)
        model = background(ScriptedModel(lambda body: judge if "Judge." in str(body) else next(replies)))
        return ("--plugin", "talk.py", "--set", f"user_model_url={model.url}"), model

    return arguments


@pytest.mark.parametrize("user", ["ModelUser", "its own", "ModelUser, with no outputs recorded"])
def test_a_simulated_users_replies_are_played_back_and_the_judge_is_asked_again(command, talk, rows, user):
    own = ("--set", f"own_user={user == 'its own'}")
    plugin, _ = talk(["Say 17.", "Say 4.", "[END]"])
    assert command("eval", *plugin, *own, "--agent", "reference", *OUT).json["mean_reward"] == 1
    (row,) = rows()
    if "no outputs" in user:
        del row["response"]["simulator_outputs"]
        Path("out.jsonl").write_text(json.dumps(row))
    plugin, model = talk(itertools.repeat("Say something else."), judge="0.5")
    report = command("replay", "out.jsonl", *plugin, *own, "-o", "new.jsonl", "--json").json
    (new,) = rows("new.jsonl")
    assert (report["diverged"], len(model.requests), new["reward"], new["heard"]) == (0, 1, 0.5, row["heard"])


@pytest.mark.parametrize(("decision", "turn_count"), [("Yes", 2), ("No", 1)])
def test_a_replay_repeats_the_decision_on_text_beside_the_stop_word(command, talk, rows, decision, turn_count):
    plugin, _ = talk(["Say 17. [END]", decision])
    command("eval", *plugin, "--agent", "reference", *OUT)
    plugin, model = talk([])
    report = command("replay", "out.jsonl", *plugin, "-o", "new.jsonl", "--json").json
    assert (report["diverged"], len(model.requests), rows("new.jsonl")[0]["reward"]) == (0, 1, turn_count - 1)
    assert len(rows()[0]["response"]["simulator_outputs"]) == 1


def test_conversation_interrupted_by_a_simulator_outage_is_not_regraded(command, talk, rows):
    plugin, _ = talk(["Say 17.", ScriptedModel.http(503)])
    command("eval", *plugin, "--agent", "reference", "--retries", 0, *OUT)
    plugin, model = talk(["[END]"])
    command("replay", "out.jsonl", *plugin, "-o", "new.jsonl")
    assert rows("new.jsonl") == rows() and len(rows()[0]["turns"]) == 2 and model.requests == []


@pytest.mark.parametrize("change", ["step=3", "extra_turns=1"])
def test_a_conversation_that_diverged_gets_no_grade(command, quiz, rows, change):
    command("eval", *quiz("a"), "--agent", "reference", *OUT)
    done = command("replay", "out.jsonl", "--plugin", QUIZ, "--set", change, "-o", "new.jsonl")
    (old,), (new,) = rows(), rows("new.jsonl")
    assert (done.status, "reward" in new, new["failure"]["failure_kind"]) == (1, False, "replay_diverged")
    assert (new["response"], new["run"]["regraded_from"]) == (old["response"], 1) and "diverged" in done.err


def test_call_that_timed_out_also_times_out_in_the_replay(command, portal, clock, rows):
    hanging = "Path('called').touch()\n        await asyncio.sleep(600)\n        self.total += arg"
    Path("slow.py").write_text(QUIZ.read_text().replace("self.total += arg", hanging))
    Path("tasks.jsonl").write_text('{"prompt": "Go.", "turns": 2}')
    plugin = ("--plugin", "slow.py", "--tasks", "tasks.jsonl")
    portal.start_task_soon(clock.advance_when, Path("called").exists, LIMIT)
    summary = command("eval", *plugin, "--agent", "reference", "--episode-timeout", LIMIT, *OUT).json
    assert (summary["mean_reward"], summary["stop_reasons"]) == (0, {"episode_timeout": 1})
    (rollout,) = rows()
    assert rollout["tool_calls"][0]["duration_ms"] >= LIMIT * 1000
    rollout["tool_calls"][0]["duration_ms"] = 50  # the replay waits this long by the real clock
    Path("out.jsonl").write_text(json.dumps(rollout) + "\n")
    assert command("replay", "out.jsonl", *plugin, "--json").json["changed"] == 0


def test_credential_in_a_task_is_redacted_and_the_file_resumes_and_replays(command, quiz, rows, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", KEY)
    tasks = quiz({"task_id": "a", "url": f"https://shop/?key={KEY}"}, {"task_id": "b", "key": KEY, "fault": "raises"})
    run = ("eval", *tasks, "--agent", "reference", "--concurrency", 1, *OUT)
    command(*run)
    before = rows()
    assert before[0]["task"]["url"] == "https://shop/?key=[secret]"
    for task_arguments in (tasks, tasks[:2]):
        assert command("replay", "out.jsonl", *task_arguments, "-o", "new.jsonl").status == 0
        assert KEY not in Path("out.jsonl").read_text() + Path("new.jsonl").read_text()
    monkeypatch.delenv("SHOP_API_KEY")
    assert (command(*run).status, rows()) == (0, before)
    quiz({"task_id": "a", "url": f"https://other/?key={KEY}"})
    assert "has changed" in command(*run).err


def test_a_command_agent_records_no_model(command, quiz, rows):
    done = command("eval", *quiz("a"), "--agent", "command", "--agent-command", "echo hi", "--model", "big", *OUT)
    assert "big" not in json.dumps(rows()) and "does not use --model" in done.err


def to_first_release_format(rollout, **setup):
    """Return the line in the format of the first release, which had none of the later keys."""
    run = {key: rollout["run"][key] for key in ("setup", "episode_id", "started_at", "duration_ms")}
    run["setup"] = {
        "model": None,
        "model_api": "responses",
        "max_steps": 100,
        "agent_url": None,
        **run["setup"],
        **setup,
    }
    if "failure" in rollout:
        rollout = {key: rollout[key] for key in ("format_version", "environment", "task_id", "rollout_index", "task")}
    return {**rollout, "run": run}


def test_a_file_that_has_the_unused_model_and_a_tasks_credential_resumes(command, quiz, rows, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", KEY)
    agent = ("--agent", "command", "--agent-command", "echo hi", "--model", "big")
    run = ("eval", *quiz({"task_id": "a", "key": KEY}), *agent, *OUT)
    command(*run)
    Path("out.jsonl").write_text(
        json.dumps(to_first_release_format(rows()[0], model="big")).replace("[secret]", KEY) + "\n"
    )
    assert command(*run, "--repeats", 2).json["graded"] == 2


@pytest.mark.parametrize(
    ("reason", "stage", "flags", "floor"),
    [
        ("the model at http://x/v1/responses answered 402: Insufficient Balance", "agent", (), 1),
        ("the model at http://x/v1/responses answered 400: no", "agent", ("--retry-failed",), 0),
        ("no database", "seed", ("--retry-failed",), 1),
    ],
)
def test_failure_without_a_cause_is_classified_by_its_stage_and_reason(
    command, quiz, rows, reason, stage, flags, floor
):
    run = ("eval", *quiz("a"), "--agent", "reference", *OUT)
    command(*run)
    failure = {"failure_reason": reason, "terminal": True, "stage": stage, "failure_kind": "model_error"}
    old = {**to_first_release_format({**rows()[0], "failure": failure}), "failure": failure}
    Path("out.jsonl").write_text(json.dumps(old) + "\n")
    summary = command(*run, *flags).json
    assert (summary["mean_reward"], summary["mean_reward_floor"]) == (1, floor)


def test_a_call_with_empty_arguments_that_was_rejected_replays_as_it_was(command, quiz, rows):
    command("eval", *quiz("a"), "--agent", "reference", *OUT)
    (row,) = rows()
    rejected = {"name": "submit", "arguments": " ", "output": "rejected", "is_error": True, "status": "rejected"}
    row["tool_calls"].insert(0, rejected)
    row["turns"][0]["tool_calls"] += 1
    Path("out.jsonl").write_text(json.dumps(to_first_release_format(row)))
    assert command("replay", "out.jsonl", "--plugin", QUIZ).status == 0


def test_system_exit_in_a_plugin_task_fails_only_that_episode(command):
    Path("leaving.py").write_text("""
import asyncio, sys
from gym_host import *

class Leaving(BaseEnvironmentServer):
    name = "leaving"
    def tasks(self): return [{"task_id": "stay"}, {"task_id": "leave"}]
    async def solve(self, task, turn): ...
    async def run(self, request, cleanup):
        async def step():
            if request.task.task_id == "leave": sys.exit(3)
        await asyncio.gather(step())
        return Grade(reward=1)

gym_environments = hookimpl(lambda: [Leaving])
""")
    done = command("eval", "--plugin", "leaving.py", "--agent", "reference", "--json")
    assert (done.status, done.json["graded"], done.json["failure_kinds"]) == (0, 1, {"environment_error": 1})


@pytest.mark.parametrize(
    ("recorded", "status"),
    [({"key": "[secret]"}, 0), ({"key": "customer_value", "pad": None}, 0), ({"key": "other", "pad": None}, 1)],
)
def test_outputs_that_an_earlier_release_redacted_or_padded_still_replay(command, rows, recorded, status):
    responses = [{"name": "f", "output": {"key": "customer_value"}}]
    task = {"prompt": "Go.", "tools": [{"name": "f"}], "tool_responses": responses, "expected_calls": ["f"]}
    Path("tasks.jsonl").write_text(json.dumps(task))
    command("eval", "--plugin", "probe", "--tasks", "tasks.jsonl", "--agent", "reference", *OUT)
    [rollout] = rows()
    rollout["tool_calls"][0]["output"] = recorded
    Path("out.jsonl").write_text(json.dumps(rollout) + "\n")
    assert command("replay", "out.jsonl", "--plugin", "probe").status == status
