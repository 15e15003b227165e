"""The viewer's routes for agent programs, summary options, empty files and suites."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from gym_host_eval.statistics.stored_metrics import store_metrics
from gym_host_eval.viewer.agent_calls import list_agent_calls
from gym_host_eval.viewer.index import FollowedFile
from helpers.viewer_files import make_call_items, make_program_rollout, make_rollout, open_viewer, write_rollouts


@pytest.mark.parametrize(
    ("output", "error"),
    [
        ('{\n  "returncode": 2,\n  "output": "no"\n}', "exit code 2"),
        ('{"returncode": 0, "output": "Exit code 1"}', None),
        ("Chunk ID: 1\nWall time: 0.1 seconds\nProcess exited with code 1\nOutput:\n", "exit code 1"),
        ([{"type": "input_text", "text": "Error: the tool call failed.\n\nExit code 127\nnot found"}], "exit code 127"),
        ("Error: the tool call failed.\n\nFile does not exist.", "error"),
        ("The manual says:\nExit code 1 means failure.", None),
        (None, None),
    ],
)
def test_a_failed_command_is_recognized_in_each_programs_format(output, error):
    assert [call.error for call in list_agent_calls(make_program_rollout(*make_call_items("sh", {}, output)))] == [
        error
    ]


async def test_agent_calls_are_counted_once_and_can_be_filtered(tmp_path):
    program = make_program_rollout(
        *make_call_items("bash", {"command": "false"}, "Exit code 1"),
        *make_call_items("bash", {"command": "true"}, ""),
        *make_call_items("mcp__gym__add", {"count": 1}, "4"),
        tool_calls=[{"name": "add", "arguments": {"count": 1}, "output": 4, "is_error": False, "status": "ran"}],
    )
    async with open_viewer(write_rollouts(tmp_path / "out", make_rollout("other", 1), program)) as get:
        (row,) = (await get("rollouts", tool="bash", tool_errors=True))["rows"]
        assert (row["task_id"], row["calls"], row["errors"]) == ("t", 3, 1)
        assert (await get("overview"))["agent_tools"] == {"bash": {"calls": 2, "errors": 1}}


def run_eval(command, *flags):
    done = command("eval", "--plugin", "example_counter", "--agent", "reference", "-o", "out.jsonl", "--json", *flags)
    return json.loads(done.out)


def test_overview_has_the_figures_of_the_latest_eval(command):
    printed = run_eval(command, "--pass-threshold", 2, "--group-by", "initial_count")
    with closing(FollowedFile(Path("out.jsonl"))) as file:
        overview = file.index.build_overview()
        assert all(overview[key] == printed[key] for key in ("pass_at_k", "pass_threshold", "groups", "group_by"))
        printed = run_eval(command)
        file.refresh()
        overview = file.index.build_overview()
        assert (overview["pass_at_k"], "groups" in overview) == (printed["pass_at_k"], False)


async def test_runs_that_are_grouped_differently_are_compared(tmp_path):
    a, b = (write_rollouts(tmp_path / name, make_rollout("t", reward)) for name, reward in (("a", 0), ("b", 1)))
    store_metrics(a, {"environments": {}, "group_by": "task_id"})
    async with open_viewer(a, b) as get:
        assert (await get("overview"))["group_by"] == "task_id"
        assert (await get("comparison"))["difference"] == 1


async def test_comparison_with_an_empty_file_fills(tmp_path):
    b = write_rollouts(tmp_path / "b")
    async with open_viewer(write_rollouts(tmp_path / "a", make_rollout("t", 0)), b) as get:
        assert "b has no rollouts yet" in (await get("comparison"))["detail"]
        write_rollouts(b, make_rollout("t", 1))
        await get("overview", file="b")
        assert (await get("comparison"))["won"] == 1


async def test_each_result_of_a_suite_opens_its_run(tmp_path):
    for reward in range(6):
        (tmp_path / f"org%2F{reward}").mkdir()
        write_rollouts(tmp_path / f"org%2F{reward}/quiz.jsonl", make_rollout("t", reward))
    async with open_viewer(tmp_path) as get:
        results = (await get("report"))["report"]["results"]
        assert [result["model"] for result in results] == [f"org/{reward}" for reward in range(6)]
        assert [(await get("overview", run=result["run"]))["mean_reward"] for result in results * 2] == [*range(6)] * 2
        assert "has no run" in (await get("overview", run="missing.jsonl"))["detail"]
        write_rollouts(tmp_path / "org%2F0/quiz.jsonl", make_rollout("t", 0), make_rollout("u", 1))
        assert (await get("report"))["report"]["results"][0]["mean_reward"] == 0.5
