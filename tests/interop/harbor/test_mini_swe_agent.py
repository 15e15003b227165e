"""mini-swe-agent runs in the task's container, and leaves a server running for the tests."""

import shutil
from pathlib import Path

import pytest

from gym_host import evaluate_async
from gym_host.testing import ScriptedModel
from interop.harbor.feature_tasks import START_SERVER, TASKS

SCRIPT = Path(__file__).parents[3] / "examples/mini_swe_agent/play.sh"


@pytest.mark.parametrize(("command", "reward"), [(START_SERVER, 1), ("true", 0.5)], ids=["server", "no server"])
async def test_mini_swe_agent_solves_a_task_that_needs_a_running_server(service, tmp_path, command, reward):
    TASKS["server"].write(tmp_path / "server")
    commands = ["echo 42 >/app/answer", command, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo Done."]
    async with ScriptedModel([ScriptedModel.call("bash", {"command": line}) for line in commands]) as model:
        evaluation = await evaluate_async(
            ["harbor"],
            settings={"tasks_dir": tmp_path / "server", "cache_dir": tmp_path / "cache"},
            agent="command",
            agent_command=str(SCRIPT),
            agent_bind=[SCRIPT.parent, Path(shutil.which("mini")).parents[1]],
            model_proxy=True,
            model="org/scripted",
            model_url=model.url,
            retries=0,
            output=tmp_path / "out.jsonl",
        )
    (rollout,) = evaluation.rollouts
    assert (rollout.get("reward"), rollout.get("stop_reason")) == (reward, "completed"), rollout.get("failure")
    assert rollout["run"]["setup"]["harbor.backend"] == "docker"
    patch = next(entry for entry in rollout["attached_files"] if entry["name"] == "changes.patch")
    assert "+++ b/answer" in (tmp_path / patch["path"]).read_text()
