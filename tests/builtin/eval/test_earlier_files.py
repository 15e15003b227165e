"""Files that the commits baf5c10 and a9901e8 wrote with a scripted model. The last or middle rollout of each failed."""

import json
import shutil
from pathlib import Path

import pytest

import gym_host
from gym_host.testing import ScriptedModel

FIXTURES = Path(__file__).with_name("fixtures")
COUNTER = ("--plugin", "example_counter")
BIRD = ("--plugin", "bird_interact")
QA = ("--plugin", "qa", "--tasks", FIXTURES / "number_tasks.jsonl")
QA_CHOICE = ("--plugin", "qa", "--tasks", FIXTURES / "choice_tasks.jsonl")
# By file: its plugin's flags, its rewards, and the setting whose default has changed since.
FILES = {
    "baf5c10/example_counter": (COUNTER, [1, 0], None),
    "a9901e8/example_counter": (COUNTER, [1, 0], None),
    "baf5c10/bird_interact": (BIRD, [0.7], "grading=official"),
    "a9901e8/bird_interact": (BIRD, [0.7], "grading=official"),
    "a9901e8/qa": (QA, [1, 0], "grader=exact"),
    "a9901e8/qa_choice": (QA_CHOICE, [1, 0], None),
}


@pytest.fixture(params=FILES)
def name(request, tmp_path):
    shutil.copy(FIXTURES / f"{request.param}.jsonl", tmp_path / "out.jsonl")
    return request.param


def test_summary_and_export_read_the_file(command, name, rows):
    rewards = FILES[name][1]
    summary = command("summary", "out.jsonl", "--json").json
    assert (summary["graded"], summary["failures"]) == (len(rewards), 1)
    assert summary["mean_reward"] == pytest.approx(sum(rewards) / len(rewards))
    assert "1 failed" in command("export", "out.jsonl", "-o", "sft.jsonl").err
    assert [row["messages"][-1]["role"] for row in rows("sft.jsonl")] == ["assistant"] * len(rewards)


def test_replay_uses_the_recorded_settings(command, name, rows):
    plugin, rewards, setting = FILES[name]
    done = command("replay", "out.jsonl", *plugin, "-o", "new.jsonl", "--json")
    assert (done.status, done.json["replayed"], done.json["changed"]) == (0, len(rewards), 0)
    if setting:
        key, value = setting.split("=")
        assert rows("new.jsonl")[0]["run"]["setup"][f"{plugin[1]}.{key}"] == value


def test_resume_plays_only_the_failure_with_the_recorded_api(command, name, rows, background):
    plugin, rewards, setting = FILES[name]
    model, graded = background(ScriptedModel(["Done."])), [row for row in rows() if "failure" not in row]
    arguments = ("eval", *plugin, "--model", "scripted", "--model-url", model.url, "--limit", len(rewards) + 1)
    arguments += ("-o", "out.jsonl", "--json", *(("--set", "grader=choice") if plugin is QA_CHOICE else ()))
    if setting:
        refused = command(*arguments)
        assert refused.status == 2 and f"run it with --set {setting}." in refused.err
        arguments += ("--set", setting)
    assert "--model-api responses" in command(*arguments, "--model-api", "chat").err
    summary = command(*arguments).json
    assert (summary["graded"], summary["failures"]) == (len(rewards) + 1, 0)
    assert rows()[:-1] == graded and ["input" in request for request in model.requests] == [True]
    assert command("summary", "out.jsonl").status == 0


def test_evaluate_takes_the_api_from_the_file_in_a_worker(tmp_path, background):
    path = shutil.copy(FIXTURES / "a9901e8/example_counter.jsonl", tmp_path)
    model = background(ScriptedModel(["Done."]))
    result = gym_host.evaluate("example_counter", model="scripted", model_url=model.url, limit=3, output=path)
    assert [rollout["run"]["setup"]["model_api"] for rollout in result.rollouts] == ["responses"] * 3


def test_a_choice_run_whose_gold_was_misread_is_refused(command, tmp_path, background):
    tasks = [json.loads(line) for line in (FIXTURES / "choice_tasks.jsonl").read_text().splitlines()]
    Path("tasks.jsonl").write_text("".join(json.dumps({**task, "answer": task["answer"] + 1}) + "\n" for task in tasks))
    shutil.copy(FIXTURES / "a9901e8/qa_choice.jsonl", "out.jsonl")
    model = ("--model", "scripted", "--model-url", background(ScriptedModel([])).url)
    done = command("eval", "--plugin", "qa", "--tasks", "tasks.jsonl", *model, "-o", "out.jsonl")
    assert done.status == 2 and 'qa.gold was "auto" and is now "position"' in done.err and "gold=index" in done.err
