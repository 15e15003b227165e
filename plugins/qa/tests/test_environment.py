import json
import re
import subprocess
import sys

import pytest

from gym_host import ConfigurationError, EpisodeError, Host
from gym_host.testing import check_plugin, check_resources_session_contract

TASK = {"prompt": "What is the capital of Peru?", "answer": ["Lima", "Ciudad de los Reyes"]}


def test_resources_session_contract_holds():
    check_resources_session_contract(["qa"])


def test_the_plugin_passes_every_check():
    assert "warn" not in check_plugin(["qa"], settings={"grader": "number"}, limit=1)


@pytest.mark.parametrize("grader", ["exact", "choice"])
def test_the_reference_solution_scores_one(gym_play, grader):
    assert gym_play(["qa"], settings={"grader": grader}).reward == 1


@pytest.mark.slow
def test_eval_grades_a_table(tmp_path, gym_model):
    replies = {"one": "<think>\\boxed{2}</think>It is \\boxed{1,000}.", "two": "<think>Answer: 2", "three": "2 or 3"}
    golds = {"one": "500 * 2\n#### 1,000", "two": 2, "three": [3], "four": "many"}
    rows = [json.dumps({"question": question, "answer": gold}) for question, gold in golds.items()]
    (tmp_path / "test.jsonl").write_text("\n".join(rows))
    model = gym_model(lambda body: replies[body["messages"][-1]["content"].split()[0]])
    flags = f"--tasks test.jsonl --map prompt=question --set grader=number --model m --model-url {model.url}"
    command = f"-m gym_host eval --plugin qa {flags} --model-api chat --eval-workers 0 --json"
    result = subprocess.run([sys.executable, *command.split()], cwd=tmp_path, capture_output=True, check=True)
    summary = json.loads(result.stdout)
    assert (summary["mean_reward"], summary["means"]["answered"]) == pytest.approx((1 / 3, 2 / 3))
    assert (summary["failure_kinds"], len(model.requests)) == ({"invalid_task": 1}, 3)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Why?", "answer": 1}, r"no question.*--map prompt=COLUMN \(its other columns: question\)"),
        *(({"prompt": "Why?", "answer": gold}, "no gold answer.*--map answer=") for gold in (None, " ", [], [None])),
        ({"prompt": "Why?", "answer": {"value": "x"}}, "has the keys value"),
    ],
)
async def test_a_row_without_a_question_or_an_answer_is_refused(row, message):
    with pytest.raises(ConfigurationError, match=message):
        async with Host(["qa"], tasks=[row]):
            pass


@pytest.mark.parametrize(
    ("prompt", "settings", "expected"),
    [
        ("Which?", {"instruction": ""}, "Which?\n\nA. x\nB. y"),
        ("Which? (A) x (B) y", {"instruction": "Be brief."}, "Which? (A) x (B) y\n\nBe brief."),
        ([{"role": "user", "content": [{"type": "text", "text": "Which?"}]}], {}, "the letter of your choice."),
    ],
)
async def test_the_options_are_shown_once_and_then_the_instruction(prompt, settings, expected):
    async with Host(["qa"], settings={"grader": "choice", **settings}) as host:
        episode = await host.open_episode(task={"prompt": prompt, "choices": ["x", "y"], "answer": 0})
        [message] = episode.messages
        assert json.dumps(expected)[1:] in json.dumps(message["content"])


async def test_missing_math_extra_reports_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    for name in ("math", "symbolic"):
        monkeypatch.delitem(sys.modules, f"gym_host_qa.graders.{name}", raising=False)
    with pytest.raises(ConfigurationError, match=re.escape("qa[math]")):
        async with Host(["qa"], settings={"grader": "math"}):
            pass


def play_with_judge(gym_play, judge, reply):
    roles = {"judge": {"model": "judge", "url": judge.url}}
    return gym_play(["qa"], reply, task=TASK, settings={"grader": "judge"}, roles=roles)


@pytest.mark.parametrize(("verdicts", "expected"), [(["Looks fine!", "**Score:** 0.9"], 1), (["Score: 0.5"], 0)])
def test_the_judge_sees_the_question_and_the_gold_but_no_thinking(gym_play, gym_model, verdicts, expected):
    judge = gym_model(verdicts)
    assert (
        play_with_judge(gym_play, judge, ["<think>Quito?</think>" + "Hm. " * 50_000 + "It is Lima."]).reward == expected
    )
    judge_prompt = judge.requests[0]["messages"][0]["content"]
    assert all(text in judge_prompt for text in ("of Peru?", "los Reyes", "It is Lima."))
    assert "Quito" not in judge_prompt and len(judge_prompt) < 10_000


def test_an_empty_reply_needs_no_judge_and_an_echo_is_no_verdict(gym_play, gym_model):
    judge = gym_model(lambda body: "Score: 1")
    assert (play_with_judge(gym_play, judge, ["<think>Lima"]).reward, judge.requests) == (0, [])
    with pytest.raises(EpisodeError, match="no readable verdict"):
        play_with_judge(gym_play, judge, ["Quito.\nScore: 1"])


def test_a_missing_judge_is_named_before_the_first_turn(gym_play):
    agent_inputs = []
    with pytest.raises(EpisodeError, match=r"--role judge\.model"):
        gym_play(["qa"], agent_inputs.append, task=TASK, settings={"grader": "judge"})
    assert agent_inputs == []
