"""`resolve_settings()`: settings with the value "auto" are resolved once, from every task of the source."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from gym_host import ConfigurationError, Host, evaluate
from gym_host.concurrency.logs import EpisodeFormatter

PLUGIN = """
from typing import Literal
from pydantic import BaseModel
from gym_host import ConfigurationError, Environment, Grade, hookimpl

class Scaled(Environment):
    name = "scaled"

    class Settings(BaseModel, frozen=True):
        scale: Literal["auto", "small", "large"] = "auto"

    def tasks(self):
        return [{"task_id": "own", "prompt": "?", "value": 1}]

    def resolve_settings(self, tasks):
        largest = max(int(task.value) for task in tasks)
        if largest == 10:
            raise ConfigurationError("10 is ambiguous; use --set scale=small.")
        return {"scale": "large" if largest > 10 else "small"}

    async def run(self, request, cleanup):
        await (await self.seed_agent(request, None, cleanup)).respond()
        return Grade(reward={"small": 1, "large": 2}[self.settings.scale])

    async def solve(self, task, turn):
        return "done"

@hookimpl
def gym_environments():
    return [Scaled]
"""


def format_rows(*values):
    return "".join(
        json.dumps({"task_id": f"t{index}", "prompt": "?", "value": value}) + "\n" for index, value in enumerate(values)
    )


@pytest.fixture
def plugin(tmp_path):
    path = tmp_path / "scaled.py"
    path.write_text(PLUGIN)
    return path


@pytest.fixture
def run_evaluation(plugin, tmp_path):
    def run(text, **options):
        (tmp_path / "tasks.jsonl").write_text(text)
        tasks = tmp_path / "tasks.jsonl"
        return evaluate(plugin, tasks=tasks, agent="reference", eval_workers=0, progress=False, **options)

    return run


@pytest.mark.parametrize(
    ("choice", "task_ids"),
    [
        ({}, {"t0", "t1", "t2", "t3"}),
        ({"limit": 1}, {"t0"}),
        ({"where": "value=2"}, {"t1"}),
        ({"task_id": "t1"}, {"t1"}),
        ({"limit": 2, "sample": 2}, {"t0", "t1"}),
    ],
)
def test_resolved_value_does_not_depend_on_selection(run_evaluation, caplog, choice, task_ids):
    rollouts = run_evaluation(format_rows(1, 2, 3, 99), **choice).rollouts

    assert {rollout["task_id"] for rollout in rollouts} == task_ids
    assert {(rollout["reward"], rollout["run"]["setup"]["scaled.scale"]) for rollout in rollouts} == {(2, "large")}
    assert caplog.text.count("scale=large") == 1


def test_shards_resolve_to_the_same_value(run_evaluation):
    shards = [run_evaluation(format_rows(*[1] * 9, 99), shard=f"{index}/2").rollouts for index in range(2)]

    assert [rollout["reward"] for shard in shards for rollout in shard] == [2] * 10


def test_explicit_setting_reads_no_further_than_the_limit(run_evaluation):
    evaluation = run_evaluation(format_rows(1, 99) + "broken\n", limit=1, settings={"scale": "small"})

    assert evaluation.summary["mean_reward"] == 1


def test_ambiguous_file_is_refused(run_evaluation):
    with pytest.raises(ConfigurationError, match=r"'scaled' cannot resolve .* 10 is ambiguous"):
        run_evaluation(format_rows(1, 10), limit=1)


def test_resume_is_refused_when_the_resolved_value_changes(run_evaluation, tmp_path):
    run_evaluation(format_rows(1), output=tmp_path / "out.jsonl")

    with pytest.raises(ConfigurationError, match=r'scaled.scale was "small" and is now "large"'):
        run_evaluation(format_rows(1, 99), output=tmp_path / "out.jsonl")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return None", "must return a mapping"),
        ("return {'scale': 'huge'}", "scale: Input should be"),
        ("return {'size': 1}", "size is not set to auto"),
        ("try:\n    list(tasks)\nexcept Exception:\n    pass\nreturn {}", r"^\S*tasks.jsonl, line 2 is not valid JSON"),
    ],
)
async def test_faulty_resolver_is_reported(plugin, tmp_path, body, message):
    start = "    def resolve_settings(self, tasks):\n"
    plugin.write_text(PLUGIN.replace(start, start + textwrap.indent(body, " " * 8) + "\n"))
    (tmp_path / "tasks.jsonl").write_text(format_rows(1) + "broken\n")

    with pytest.raises(ConfigurationError, match=message):
        async with Host([plugin], tasks=tmp_path / "tasks.jsonl"):
            pass


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/stdin"), reason="needs /dev/stdin")  # noqa: PTH110
def test_workers_share_a_pipe_and_the_value_is_printed_once(plugin):
    arguments = ["eval", "--plugin", plugin, "--tasks", "/dev/stdin", "--agent", "reference", "--json"]
    process = subprocess.run(
        [sys.executable, "-m", "gym_host", *arguments, "--eval-workers", "2", "--limit", "3"],
        input=format_rows(1, 2, 3, 99),
        capture_output=True,
        text=True,
        check=True,
    )

    assert json.loads(process.stdout)["mean_reward"] == 2
    assert process.stderr.count("scale=large") == 1


def test_replay_uses_the_recorded_value(run_evaluation, command, plugin, tmp_path):
    run_evaluation(format_rows(1, 99), limit=1, output=tmp_path / "out.jsonl")

    report = command("replay", "out.jsonl", "--plugin", plugin, "--json").json

    assert (report["changed"], report["mean_reward"]) == (0, 2)


@pytest.mark.slow
def test_serving_workers_share_a_pipe_and_the_value_is_printed_once(plugin):
    arguments = ["--plugin", plugin, "--tasks", "/dev/stdin", "--workers", "2", "--port", "0"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-m", "gym_host", *arguments], text=True, **pipes) as process:
        process.stdin.write(format_rows(1, 2, 99))
        process.stdin.close()
        banner = process.stdout.readline()
        process.terminate()
        log = process.stderr.read()

    assert "scaled (3 tasks)" in banner, log
    assert log.count("scale=large") == 1


def test_resolved_value_is_printed_without_time_or_level(run_evaluation, caplog):
    run_evaluation(format_rows(1, 99))
    (record,) = [record for record in caplog.records if "scale=large" in record.getMessage()]
    assert EpisodeFormatter("%(asctime)s %(levelname)s %(message)s").format(record).startswith("gym-host: ")
