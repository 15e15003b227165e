"""`grader=auto` and `gold=auto` are resolved once, from every row of the task file."""

import json
import subprocess
import sys

import pytest

from gym_host import ConfigurationError, Host
from gym_host_qa.environment import QAEnvironment
from gym_host_qa.settings import QASettings
from gym_host_qa.tasks import QATask

TREES = ["oak", "elm", "ash", "yew"]


def build_rows(golds, **columns):
    return [{"task_id": f"t{index}", "prompt": "Which?", "answer": gold, **columns} for index, gold in enumerate(golds)]


def resolve_settings(rows, **settings):
    environment = QAEnvironment()
    environment.settings = QASettings(**settings)
    return environment.resolve_settings(QATask(**row) for row in rows)


@pytest.mark.parametrize(
    ("golds", "columns", "expected"),
    [
        ([42.0, "1,000", "-1/2", "$5", "8%", "(3.5)", "5 km", "2 + 2\n#### 4", [1, 2], "025"], {}, "number"),
        *(
            ([1, gold], {}, "exact")
            for gold in ("Lima", "Apollo 11", "3 Musketeers", True, "2024-01-05", "[0, 1]", "3M Co")
        ),
        ([5, 7], {"a": 2, "b": 3}, "number"),
        (["A", "B"], {}, "exact"),
    ],
)
def test_grader_is_detected_from_gold_answers(golds, columns, expected):
    assert resolve_settings(build_rows(golds, **columns)) == {"grader": expected}


@pytest.mark.parametrize(
    ("golds", "columns", "expected"),
    [
        (["A", "(c)", "B. elm", "Z"], {"choices": TREES}, "letter"),
        ([1, 0, 3], {"choices": TREES}, "index"),
        (["1", "4", "2"], {"choices": TREES}, "position"),
        ([1, 2, 3, 4], {"choices": [1, 2, 3, 4]}, "position"),
        ([1, 2, 8], {"choices": [2, 1, 8, 4]}, "text"),
        (["oak", "Yew"], {"Options": json.dumps(TREES)}, "text"),
        (["A", "O"], {"choices": ["O", "A", "B"]}, "text"),
        (["1", "2"], {"choices": {"text": TREES, "label": list("1234")}}, "letter"),
        (["A", "B"], {"choice0": "oak", "choice1": "elm"}, "letter"),
        (["(A)", "(B)"], {"prompt": "Which?\nOptions:\n(A) oak\n(B) elm"}, "letter"),
    ],
)
def test_gold_format_is_detected_from_all_rows(golds, columns, expected):
    assert resolve_settings(build_rows(golds, **columns)) == {"grader": "choice", "gold": expected}


@pytest.mark.parametrize(
    ("golds", "columns", "message"),
    [
        ([1, 2, 3], {"choices": TREES}, "ambiguous.*'t0' is option B as index and option A as position"),
        ([1, 2, 3], {"choices": [1, 2, 3, 4]}, "gold=index or gold=position or gold=text"),
        ([1, 4], {"choices": [4, 3, 2, 1]}, "gold=position or gold=text"),
        (["A", "B"], {"choices": ["O", "A", "B"]}, "gold=letter or gold=text"),
        ([0, 4], {"choices": TREES}, "4 of task 't1' is no index.*0 of task 't0' is no position|no format"),
        (["fir"], {"choices": TREES}, "no gold answer is"),
        (["A"], {"first": "oak", "second": "elm"}, "'t0': neither its columns nor its question has options"),
        (["A"], {"choices": "oak or elm"}, "must be a list"),
    ],
)
async def test_ambiguous_or_incomplete_file_is_refused(golds, columns, message):
    with pytest.raises(ConfigurationError, match=message):
        async with Host(["qa"], tasks=build_rows(golds, **columns), settings={"grader": "choice"}):
            pass


def test_explicit_settings_are_kept():
    rows = build_rows([1, 2], choices=TREES)
    assert resolve_settings(rows, gold="position") == {"grader": "choice"}
    assert resolve_settings(rows, grader="number") == {}


@pytest.mark.parametrize(
    ("file_rows", "task", "reply"),
    [
        (None, {"answer": "Lima"}, "Lima"),
        (None, {"answer": 42}, "42.0"),
        (None, {"answer": 4, "choices": TREES}, "D"),
        (build_rows([1, 4], choices=TREES), {"answer": 2, "choices": TREES}, "B"),
        (build_rows([1, 4], choices=TREES), {"answer": "Lima"}, "Lima"),
        (build_rows([1, 4]), {"answer": 0, "choices": TREES}, "A"),
        (build_rows([1, 4]), {"answer": "Lima"}, "Lima"),
    ],
)
def test_posted_task_uses_the_files_settings_if_they_fit(gym_play, file_rows, task, reply):
    options = {"tasks": file_rows} if file_rows else {}
    assert gym_play(["qa"], [f"Answer: {reply}"], task={"prompt": "Posted?", **task}, **options).reward == 1


def run_command(directory, arguments):
    command = [sys.executable, "-m", "gym_host", *arguments.split()]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)


@pytest.mark.slow
@pytest.mark.parametrize("selection", ["--limit 1 --eval-workers 0", "--task-id t0 --eval-workers 2"])
def test_eval_prints_records_and_replays_the_decision(tmp_path, gym_model, selection):
    (tmp_path / "tasks.csv").write_text("id,prompt,a,b,c,answer\nt0,Tree?,oak,cod,tin,1\nt1,Tree?,cod,tin,elm,3\n")
    model = gym_model(lambda body: "Answer: A")
    flags = f"--model m --model-url {model.url} --model-api chat --output out.jsonl --json {selection}"
    result = run_command(tmp_path, f"eval --plugin qa --tasks tasks.csv {flags}")
    assert json.loads(result.stdout)["mean_reward"] == 1
    assert "choice" in result.stderr and "position" in result.stderr
    assert "A. oak\nB. cod\nC. tin" in model.requests[0]["messages"][-1]["content"]
    setup = json.dumps(json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])["run"]["setup"])
    assert '"qa.grader": "choice"' in setup and '"qa.gold": "position"' in setup
    replay = run_command(tmp_path, "replay out.jsonl --plugin qa")
    assert replay.returncode == 0, replay.stdout + replay.stderr


@pytest.mark.slow
def test_eval_refuses_an_ambiguous_file_with_status_2(tmp_path):
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, build_rows([1, 2], choices=TREES))))
    result = run_command(tmp_path, "eval --plugin qa --tasks tasks.jsonl --agent reference")
    assert result.returncode == 2 and "--set gold=index or gold=position" in result.stderr


@pytest.mark.slow
def test_replay_resolves_gold_that_an_earlier_release_recorded_as_auto(tmp_path):
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, build_rows([0, 2], choices=TREES))))
    run_command(tmp_path, "eval --plugin qa --tasks tasks.jsonl --agent reference --eval-workers 0 -o out.jsonl")
    rollouts = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    for rollout in rollouts:
        rollout["run"]["setup"]["qa.gold"] = "auto"
        del rollout["run"]["setup"]["former_values"]
    (tmp_path / "old.jsonl").write_text("".join(f"{json.dumps(rollout)}\n" for rollout in rollouts))
    result = run_command(tmp_path, "replay old.jsonl --plugin qa")
    assert "Replayed 2 rollouts: nothing changed" in result.stdout


@pytest.mark.parametrize(
    ("prompt", "golds"),
    [
        ("Which?\nOptions:\n(A) oak\n(B) elm\nThink first.", ["elm", "oak"]),
        ("Is it A) oak or B) elm?", ["elm", "oak"]),
        ("Which? a. 30 b. 40", [40, 30]),
        ("Which?\nA. oak\nB. elm", [1, 0]),
        ("Which type?\nA. O\nB. A", ["A", "O"]),
    ],
)
def test_letter_of_inline_option_matches_gold_in_another_format(gym_play, prompt, golds):
    rows = build_rows(golds, prompt=prompt)
    assert [gym_play(["qa"], [f"Answer: {letter}"], tasks=rows, task_id="t0").reward for letter in "AB"] == [0, 1]


@pytest.mark.parametrize("prompt", ["Train A: 60 mph. Train B: 40 mph. Hours?", "How many speak?\nA: Hi\nB: Hello"])
def test_labels_in_question_are_not_options_of_number(prompt):
    assert resolve_settings(build_rows([2], prompt=prompt)) == {"grader": "number"}


@pytest.mark.parametrize("columns", [{"picks": TREES}, {"picks": "oak|elm"}, {"first": "oak", "second": "elm"}])
def test_letter_golds_with_unknown_option_columns_are_refused(columns):
    with pytest.raises(ConfigurationError, match="--map choices=COLUMN"):
        resolve_settings(build_rows(["A", "(B)"], **columns))
    assert resolve_settings(build_rows(["A", "Lima"], **columns)) == {"grader": "exact"}
