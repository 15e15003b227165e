import json
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

from gym_host import Host
from gym_host.testing import ScriptedModel, check_plugin, serve
from gym_host_bird_interact.data.dataset import SAMPLE, Dataset

MODES = ["a-interact", "c-interact"]
RECORDS = Dataset(SAMPLE).records


def run_gym_host(*arguments):
    command = [sys.executable, "-m", "gym_host", *map(str, arguments), "--plugin", "bird_interact"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize(("mode", "grading"), [("a-interact", "official"), ("c-interact", "exact")])
@pytest.mark.slow
def test_the_reference_agent_scores_the_maximum(tmp_path, mode, grading):
    settings = ["--set", f"mode={mode}", "--set", f"grading={grading}"]
    summary = json.loads(
        run_gym_host("eval", "--agent", "reference", *settings, "-o", tmp_path / "out.jsonl", "--json")
    )
    assert summary["episodes"] == len(RECORDS) >= 12
    assert summary["metrics"] == {"mean_reward": 1, "phase1_pass_rate": 1, "phase2_pass_rate": 1}


def test_output_file_without_user_sampling_settings_resumes(tmp_path):
    earlier_rollouts = Path(__file__).with_name("earlier_rollouts.jsonl").read_text()
    (file := tmp_path / "out.jsonl").write_text(earlier_rollouts)
    summary = json.loads(
        run_gym_host("eval", "--set", "grading=official", "--agent", "reference", "-o", file, "--json")
    )
    assert summary["episodes"] == len(RECORDS) and file.read_text().startswith(earlier_rollouts)


@pytest.mark.parametrize("mode", MODES)
async def test_missing_or_trivial_submission_scores_zero(mode, run_episode):
    async with Host(["bird_interact"], settings={"mode": mode}) as host:
        for task_id in RECORDS:
            result = await run_episode(host, task_id=task_id)
            assert (result.reward, result.mask_sample, result.sample, result.user) == (0, False, True, "deterministic")
            episode = await host.open_episode(task_id=task_id)
            assert (await episode.call("submit_sql", {"sql": "SELECT 1"})).text.startswith("Incorrect.")


async def test_no_follow_up_passes_by_repeating_the_first_answer(run_episode):
    async with Host(["bird_interact"]) as host:
        for task_id, record in RECORDS.items():
            assert (await run_episode(host, *[record.gold_submission] * 2, task_id=task_id)).reward == 0.7


async def test_the_user_explains_every_annotated_term():
    async with Host(["bird_interact"], settings={"patience": 9}) as host:
        for task_id, record in RECORDS.items():
            episode = await host.open_episode(task_id=task_id)
            for annotation in record.annotations:
                reply = await episode.call("ask_user", {"question": f"What do you mean by '{annotation.term}'?"})
                assert annotation.sql_snippet in reply.text


@pytest.mark.parametrize("mode", MODES)
def test_listed_tasks_contain_no_ground_truth(mode):
    listed = run_gym_host("tasks", "--set", f"mode={mode}", "--tasks", SAMPLE / "bird_interact_data.jsonl")
    assert [json.loads(line)["instance_id"] for line in listed.splitlines()] == list(RECORDS)
    for secret in ("sol_sql", "sql_snippet", "test_case", "secs > 2700", "more than 45 minutes", "those trips earn"):
        assert secret not in listed


async def test_model_completes_a_conversation_through_run_endpoint():
    first, follow_up = (phase.gold_submission for phase in RECORDS["sample_1"].phases)
    script = [
        ScriptedModel.call("ask_user", {"question": "What are long trips?"}),
        *(ScriptedModel.call("submit_sql", {"sql": sql}) for sql in ("SELECT 1", first, follow_up)),
    ]
    async with (
        ScriptedModel(script) as model,
        serve(["bird_interact"], settings={"mode": "c-interact"}, model_url=model.url) as url,
        aiohttp.ClientSession() as http,
        http.post(f"{url}/run", json={"instance_id": "sample_1"}) as response,
    ):
        assert (await response.json())["reward"] == 0.8


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_the_plugin_passes_its_checks(mode):
    check_plugin(["bird_interact"], settings={"mode": mode})
