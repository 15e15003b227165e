"""`gym-host report`, and `compare` with suites, groups, scores and `--fail-on-regression`."""

import csv
import gzip
import io
import sys
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gym_host_eval.suite.layout import RunName, encode_name
from helpers.rollout_lines import make_rollout, write_rollouts

SPECIAL_NAME = "=a|b_ <i>&$x^2$%\\\n"


def write_run(directory, model, benchmark, rewards, **fields):
    path = RunName(model, benchmark).get_path(Path(directory))
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_rollouts(path, *(make_rollout(str(index), reward, **fields) for index, reward in enumerate(rewards)))


def test_report_has_intervals_floors_cost_and_the_mean(command):
    usage = {"output": [], "usage": {"input_tokens": 10, "output_tokens": 5, "cost": 0.25}}
    write_run("out", "m", "a", [1, 1, 1, None], response=usage)
    write_run("out", "m", "b", [1, 0], response=usage)
    write_run("out", "n", "a", [0, 0])
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in command("report", "out").out.splitlines()]
    assert rows[2:] == [
        ["a", "1.000 (0.439 to 1.000), floor 0.750", "0.000 (0.000 to 0.658)"],
        ["b", "0.500 (0.095 to 0.905)", "n/a"],
        ["Mean", "0.750 (0.404 to 0.953), floor 0.625", "n/a"],
        ["Tokens", "60 in, 30 out", "0 in, 0 out"],
        ["Cost", "1.5", "n/a"],
    ]
    summary = command("summary", "out/m/a.jsonl", "--json").json
    assert command("report", "out", "--json").json["results"][0] == {
        "model": "m",
        "benchmark": "a",
        "planned": None,
        **summary,
    }


def test_names_stay_text_in_each_format(command):
    write_run("out", SPECIAL_NAME, "[_b--", [1, 0])
    assert r"=a\|b\_ \<i\>\&\$x^2\$%\\\\n |" in command("report", "out").out
    latex = command("report", "out", "--format", "latex").out
    assert r"=a\textbar{}b\_ \textless{}i\textgreater{}\&\$x\textasciicircum{}2\$\%\textbackslash{}" in latex
    assert "\n{[}\\_b-{}- & " in latex
    row = next(csv.DictReader(io.StringIO(command("report", "out", "--format", "csv").out)))
    assert (row["model"], row["mean_reward"]) == (f"'{SPECIAL_NAME[:-1]}\\n", "0.5")
    assert command("report", "out", "--json", "--plot", "plot.svg").json["models"] == [SPECIAL_NAME]
    assert f"{SPECIAL_NAME[:-1]}\\n" in ElementTree.parse("plot.svg").getroot().itertext()


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(st.sampled_from("./\\%2F\0é"), min_size=1))
def test_encoded_name_is_one_visible_path_component(name):
    encoded = encode_name(name)
    assert (unquote(encoded), Path(encoded).name, encoded.startswith(".")) == (name, encoded, False)


def test_files_are_named_by_model_and_shared_tasks(command):
    for file, model, prompt in [("sums", "m", "1"), ("n-sums", "n", "1"), ("words", "m", "2"), ("again", "n", "1")]:
        write_rollouts(f"{file}.jsonl", make_rollout("0", 1, setup={"model": model}, task={"prompt": prompt}))

    def get_names(*files):
        return [(entry["model"], entry["benchmark"]) for entry in command("report", *files, "--json").json["results"]]

    assert get_names("sums.jsonl", "n-sums.jsonl") == [("m", "quiz"), ("n", "quiz")]
    assert get_names("sums.jsonl", "n-sums.jsonl", "words.jsonl") == [("m", "sums"), ("n", "sums"), ("m", "words")]
    assert get_names("n-sums.jsonl", "again.jsonl") == [("n (n-sums.jsonl)", "quiz"), ("n (again.jsonl)", "quiz")]


def test_two_suites_with_one_model_name_keep_separate_columns(command):
    write_run("old", "m", "a", [0, 0])
    path = write_run("new", "m", "a", [1, 1])
    path.with_suffix(".jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert "both hold a for m" in command("report", "new").err
    path.unlink()
    assert command("report", "old", "new", "--json").json["models"] == ["m (old)", "m (new)"]


def test_report_rejects_bad_arguments(command, monkeypatch):
    assert "no MODEL/BENCHMARK.jsonl" in command("report", ".").err
    assert "cannot read absent" in command("report", "absent").err
    assert "must end in one of" in command("report", ".", "--plot", "plot.txt").err
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "gym-host[plot]" in command("report", ".", "--plot", "plot.png").err


@pytest.mark.parametrize(
    ("rewards", "expected_status"),
    [([1] * 10, 0), ([1] * 9 + [0], 0), ([1] * 4 + [0] * 6, 1), ([1] * 4 + [None] * 6, 1), ([1], 2)],
)
def test_fail_on_regression_follows_the_paired_intervals(command, rewards, expected_status):
    files = write_run("out", "base", "a", [1] * 10), write_run("out", "tuned", "a", rewards)
    assert command("compare", *files).status == 0
    assert command("compare", *files, "--fail-on-regression").status == expected_status
    assert command("compare", "out/base", "out/tuned", "--fail-on-regression").status == expected_status


def test_compare_pairs_suites_by_model_and_benchmark(command):
    for directory, model, benchmark, reward in ["ama0", "ana1", "amb1", "bma1", "bna1"]:
        write_run(directory, model, benchmark, [int(reward)] * 3)
    report = command("compare", "a", "b", "--json").json
    assert [(result["model"], result["difference"]) for result in report["results"]] == [("m", 1), ("n", 0)]
    assert (report["only_in_a"], report["only_in_b"]) == ([{"model": "m", "benchmark": "b"}], [])
    result = command("compare", "a", "b", "--fail-on-regression")
    assert "a for m  +1.000 over 3 tasks" in result.out
    assert result.status == 2 and "b for m, which B lacks" in result.err
    assert "name two files or two directories" in command("compare", "a", "b/m/a.jsonl").err


def test_compare_shows_each_score_and_group(command):
    def build_rollout(index, reward, stop_reason):
        fields = {"scores": {"right": reward}, "answered": bool(reward), "stop_reason": stop_reason}
        return make_rollout(str(index), reward, task={"level": index // 2}, **fields)

    write_rollouts("a", *(build_rollout(index, 1, "completed") for index in range(4)))
    write_rollouts(
        "b", *(build_rollout(index, *[(1, "completed"), (0, "max_steps")][index // 2]) for index in range(4))
    )
    report = command("compare", "a", "b", "--group-by", "level", "--json").json
    assert {name: change["difference"] for name, change in report["means"].items()} == {"answered": -0.5, "right": -0.5}
    assert {name: group["difference"] for name, group in report["groups"].items()} == {"0": 0, "1": -1}
    groups = command("compare", "a", "b", "--group-by", "stop_reason", "--json").json["groups"]
    assert [(group["episodes_a"], group["episodes_b"], group["paired"]) for group in groups.values()] == [
        (4, 2, 2),
        (0, 2, 0),
    ]
    text = command("compare", "a", "b", "--group-by", "answered").out
    assert "right     -0.500 over 4 tasks" in text and "rollouts: A 0, B 2" in text
    assert list(command("summary", "b", "--group-by", "scores.right", "--json").json["groups"]) == ["0", "1"]
    assert "did you mean 'answered'" in command("compare", "a", "b", "--group-by", "anwsered").err
