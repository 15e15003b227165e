"""Write each tutorial's files and run its commands unchanged."""

import re

import pytest

from helpers.tutorials import DOCS, MCP_SECTION, read_rewards, run_tutorial


@pytest.mark.slow
def test_environment_tutorial_runs_and_earns_the_documented_rewards(tmp_path, gym_play):
    stdout = run_tutorial("tutorial-environment.md", tmp_path)
    assert read_rewards(tmp_path / "reference.jsonl") == [1, 1, 1]
    assert read_rewards(tmp_path / "three.jsonl") == [0, 0, 0]
    assert "2 passed" in stdout and not re.search("^(warn|skip(?!.*session contract))", stdout, re.MULTILINE)
    for final_reply, reward in (("<think>4711 or 1234?</think>1234", 0), ("<think>1234?</think>4711", 1)):
        assert gym_play([tmp_path / "memo.py"], ["I see.", "I see.", final_reply]).reward == reward


@pytest.mark.slow
def test_evaluation_example_compares_two_runs_and_exports_training_data(tmp_path, gym_model):
    def generate_reply(body):
        question, has_system_prompt = body["messages"][-1]["content"], body["messages"][0]["role"] == "system"
        expected_answer = {"12": "42", "9": "5", "17": "391", "1001": "77"}[question.split()[2]]
        return f"The answer is {expected_answer if has_system_prompt or '+' in question or '9 -' in question else 0}."

    model = gym_model(generate_reply)
    opening = (DOCS / "evaluation.md").read_text().partition("## Flags")[0]
    (tmp_path / "page.md").write_text(opening)
    stdout = run_tutorial(tmp_path / "page.md", tmp_path, model.url)
    assert len(model.requests) == 32 and {request["temperature"] for request in model.requests} == {0.7}
    assert re.search(r"hard  0\.000.*B - A +\+0\.500.*won 2, lost 0, tied 2", stdout, re.DOTALL)
    assert len((tmp_path / "train.jsonl").read_text().splitlines()) == 24


@pytest.mark.slow
def test_toolset_tutorial_runs_and_adds_its_tool_to_another_environment(tmp_path):
    (tmp_path / "page.md").write_text(MCP_SECTION.sub("", (DOCS / "tutorial-toolset.md").read_text()))
    stdout = run_tutorial(tmp_path / "page.md", tmp_path)
    assert read_rewards(tmp_path / "glossary.jsonl") == [1]
    assert re.search("increment_counter.*look_up", stdout)
