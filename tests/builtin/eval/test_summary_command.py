"""`gym-host summary`, its options, and the tokens that it adds up."""

import json
from pathlib import Path

import pytest

from gym_host.testing import ScriptedModel
from gym_host_eval.statistics.groups import sort_groups
from gym_host_eval.statistics.options import SummaryOptions
from gym_host_eval.statistics.summary import Summary
from helpers.rollout_lines import make_rollout, write_rollouts

FIXTURES = Path(__file__).with_name("fixtures")
REFERENCE = ("--agent", "reference", "--repeats", 3, "--json")
TASKS = [
    {"task_id": "a", "passes": 1},
    {"task_id": "b", "fault": "raises"},
    {"task_id": "c", "fault": "masked"},
    {"task_id": "d", "outages": 1},
    {"task_id": "e", "passes": 2},
]


def run_summary(done):
    assert done.status == 0, done.err
    return json.loads(done.out)


def strip_metrics(report):
    parts = {name: {**part, "metrics": {}} for name, part in report["environments"].items()}
    return {**report, "metrics": {}, "environments": parts}


def test_summary_equals_that_of_eval_for_one_file_and_for_shards(command, quiz, monkeypatch):
    monkeypatch.setattr("gym_host.http_client.retries._INITIAL_BACKOFF", 0.001)
    combined = run_summary(command("eval", *quiz(*TASKS), *REFERENCE, "-o", "whole"))
    for shard in (0, 1):
        run_summary(command("eval", *quiz(*TASKS[shard::2]), *REFERENCE, "-o", f"shard{shard}"))
    assert (combined["graded"], combined["masked"], combined["failures"]) == (9, 3, 3) and combined["metrics"]
    assert run_summary(command("summary", "whole", "--json")) == strip_metrics(combined)
    assert run_summary(command("summary", "shard1", "shard0", "--json")) == strip_metrics(combined)
    refused = command("summary", "whole", "shard0")
    assert (refused.status, refused.out) == (2, "") and "would count twice" in refused.err


def test_file_written_with_allow_changes_requires_allow_changes(command, quiz):
    run_summary(command("eval", *quiz("a"), *REFERENCE, "-o", "out"))
    mixed = run_summary(command("eval", *quiz("a", "b"), *REFERENCE, "-o", "out", "--set", "step=2", "--allow-changes"))
    assert "quiz.step is 1 and 2" in command("summary", "out").err
    assert run_summary(command("summary", "out", "--json", "--allow-changes")) == strip_metrics(mixed)


@pytest.mark.parametrize("name", ["version_1.jsonl", "padded_version_1.jsonl"])
def test_files_of_earlier_releases_are_summarized(command, name):
    report = run_summary(command("summary", FIXTURES / name, "--json", "--group-by", "task_id"))
    lines = (FIXTURES / name).read_bytes().splitlines()
    assert report["episodes"] == sum(group["episodes"] for group in report["groups"].values()) == len(lines)


def test_group_statistics_cover_only_the_rollouts_of_that_group(command):
    def level(value):
        return {"task": {"meta": {"level": value}}}

    groups = {
        "2": [
            make_rollout("a", 1, **level(2)),
            make_rollout("a", 0, 1, **level(2)),
            make_rollout("a", 0.5, environment="other", **level(2)),
        ],
        "10": [
            make_rollout("b", None, **level(10)),
            make_rollout("c", 1, **level(10)),
            make_rollout("d", 1, mask_sample=True, **level(10)),
        ],
        "(none)": [make_rollout("e", 0), make_rollout("f", 1, **level(None))],
    }
    write_rollouts("a", *(rollout for name in sorted(groups) for rollout in groups[name]))
    report = run_summary(command("summary", "a", "--group-by", "meta.level", "--json"))
    assert (report["group_by"], list(report["groups"])) == ("meta.level", list(groups))
    for name, rollouts in groups.items():
        assert report["groups"][name].items() <= Summary(rollouts).report().items()
    assert (report["groups"]["10"]["mean_reward"], report["groups"]["10"]["mean_reward_floor"]) == (1, 0.333333333333)
    assert list(report["environments"]["other"]["groups"]) == ["2"]
    text = command("summary", "a", "--group-by", "meta.level").out
    assert "10      1.000 over 1 task; floor 0.333; 3 (1 graded, 1 masked, 1 failed); pass@1 1.000\n" in text
    assert list(run_summary(command("summary", "a", "--group-by", "environment", "--json"))["groups"]) == [
        "other",
        "quiz",
    ]


def test_a_replaced_failure_leaves_its_group():
    rollouts = [make_rollout("a", None, task={"level": "old"}), make_rollout("a", 1, task={"level": "new"})]
    groups = Summary(rollouts, options=SummaryOptions(group_by="level")).report()["groups"]
    assert {name: group["episodes"] for name, group in groups.items()} == {"new": 1}


def test_groups_are_in_natural_order():
    names = ["-3", "-1", "0.25", "0.5", "2", "10", "level 2", "level 10", "(none)"]
    assert sort_groups(sorted(names)) == names


def test_unknown_group_by_field_is_an_error_only_in_the_command(command):
    rollout = make_rollout("a", 1, task={"meta": {"level": 1}})
    done = command("summary", write_rollouts("a", rollout), "--group-by", "meta.levle")
    assert done.status == 2 and "--group-by meta.levle; did you mean 'meta.level'?" in done.err
    assert list(Summary([rollout], options=SummaryOptions(group_by="levle")).report()["groups"]) == ["(none)"]


def test_pass_threshold_changes_only_the_pass_rates(command):
    write_rollouts("a", make_rollout("a", 0.8), make_rollout("a", 0.79, 1))
    plain, lower = (run_summary(command("summary", "a", "--json", *flag)) for flag in ([], ["--pass-threshold", 0.8]))
    assert (plain["pass_at_k"], lower["pass_at_k"]) == ({"1": 0, "2": 0}, {"1": 0.5, "2": 1})
    assert (lower["pass_threshold"], lower["mean_reward"]) == (0.8, plain["mean_reward"])
    assert "a pass is a reward of 0.8 or more" in command("summary", "a", "--pass-threshold", 0.8).out
    assert "--pass-threshold is wrong" in command("summary", "a", "--pass-threshold", "nan").err


@pytest.mark.parametrize(("field", "expected"), [("right", 0.5), ("scores.right", 0.25), ("style", 0.25)])
def test_pass_field_replaces_the_reward_in_the_pass_rates(command, field, expected):
    grades = [{"right": True, "scores": {"right": 0}}, {"scores": {"right": 1}}, {"scores": {"style": 1}}, {}]
    write_rollouts("a", *(make_rollout(str(index), 0.5, **grade) for index, grade in enumerate(grades)))
    summary = command("summary", "a", "--pass-field", field, "--json").json
    assert (summary["pass_at_k"], summary["mean_reward"], summary["pass_field"]) == ({"1": expected}, 0.5, field)
    assert "did you mean 'right'" in command("summary", "a", "--pass-field", "rihgt").err


def test_control_characters_from_a_file_are_escaped(command):
    odd = "\x1b[2J\n\x9b"
    write_rollouts("a", make_rollout(odd, 1, task={odd: 1}, setup={odd: 1}))
    write_rollouts("b", make_rollout(odd, 0, 1, task={odd: 2}, setup={odd: 2}))
    for arguments in ("summary a --group-by task_id", "summary a --group-by zzz", "summary a b", "compare a b"):
        done = command(*arguments.split())
        assert r"\x1b[2J\n\x9b" in done.out + done.err and not {"\x1b", "\x9b"} & set(done.out + done.err)


COUNTS = {"prompt_tokens": 100, "completion_tokens": 40, "total_tokens": 140}
DETAILS = {"prompt_tokens_details": {"cached_tokens": 60}, "completion_tokens_details": {"reasoning_tokens": 30}}
SERVERS = {
    "OpenAI": (DETAILS, "200 in (120 cached), 80 out (60 reasoning)"),
    "OpenRouter": (
        {**DETAILS, "cost": 0.00125, "is_byok": False, "cost_details": {"upstream_inference_cost": None}},
        "200 in (120 cached), 80 out (60 reasoning); cost 0.0025",
    ),
    "a free model": ({"cost": 0}, "200 in, 80 out; cost 0"),
    "DeepSeek": ({**DETAILS, "prompt_cache_hit_tokens": 60}, "200 in (120 cached), 80 out (60 reasoning)"),
    "DeepSeek, no details": ({"prompt_cache_hit_tokens": 60}, "200 in (120 cached), 80 out"),
    "llama.cpp": ({"prompt_tokens_details": {"cached_tokens": 60}}, "200 in (120 cached), 80 out"),
    "vLLM": ({"prompt_tokens_details": None}, "200 in, 80 out"),
    "SGLang": ({"prompt_tokens_details": None, "reasoning_tokens": 30}, "200 in, 80 out (60 reasoning)"),
    "thinking only in the total": ({"total_tokens": 500}, "200 in, 80 out, 1,000 in all"),
}


@pytest.mark.parametrize("server", SERVERS)
def test_the_usage_of_each_server_reaches_the_summary(command, quiz, background, server):
    usage, text = SERVERS[server]
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Done."}}
    answer = {"choices": [choice], "usage": {**COUNTS, **usage}}
    model = background(ScriptedModel(lambda body: ScriptedModel.http(200, answer)))
    flags = ("--model", "m", "--model-url", model.url, "--model-api", "chat", "-o", "out", "--json")
    tokens = run_summary(command("eval", *quiz({"task_id": "a", "turns": 2}), *flags))["tokens"]
    assert ("cost" in tokens) == ("cost" in usage)
    assert f"Tokens        {text}\n" in command("summary", "out").out


def test_roles_have_costs_too_and_a_missing_cost_is_not_0(command):
    def build_usage_rollout(task, reward, **usage):
        usage = {"input_tokens": 5, "input_tokens_details": {"cached_tokens": 2}, **usage}
        return make_rollout(task, reward, response={"output": [], "usage": usage, "role_usage": {"judge": usage}})

    write_rollouts(
        "a",
        build_usage_rollout("a", 1, cost=0.1),
        build_usage_rollout("b", None, cost=0.2),
        build_usage_rollout("c", 1),
        build_usage_rollout("d", 1, cost="?"),
        make_rollout("e", 1),
    )
    report = run_summary(command("summary", "a", "--json"))
    assert report["tokens"] == report["role_tokens"]["judge"]
    assert [report["tokens"][key] for key in ("cached_tokens", "cost", "rollouts_without_cost")] == [8, 0.3, 2]
    assert "judge  20 in (8 cached), 0 out; cost 0.3, and unknown for 2 rollouts" in command("summary", "a").out
