"""The real wandb and MLflow libraries, with offline stores or a closed loopback port."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from gym_host import read_rollouts
from gym_host_tracking.record import COLUMNS

pytestmark = [pytest.mark.timeout(600), pytest.mark.filterwarnings("default")]

SECRET = "sk-0123456789abcdefghijklmn"
PLUGIN = """
import os, pydantic, gym_host as gh

class Quiz(gh.Environment):
    name = "quiz"

    class Settings(pydantic.BaseModel):
        api_key: str = ""

    def tasks(self):
        for number in range(3):
            yield {"task_id": str(number), "prompt": f"Task {number}."}

    async def run(self, request, cleanup):
        print("connecting with", self.settings.api_key)
        if request.task.task_id == "2":
            raise gh.EpisodeError(f"refused {self.settings.api_key}", terminal=True)  # it has no failure_kind
        served = await self.serve_tools(request, [], cleanup)
        await (await self.seed_agent(request, served, cleanup)).respond()
        return gh.Grade(reward=int(request.task.task_id))

    async def solve(self, task, turn):
        return "x" * 2000 + self.settings.api_key

    def metrics(self, rollouts):
        return {"f1 (a/b)": 0.25, "key": self.settings.api_key}

@gh.hookimpl
def gym_environments():
    return [Quiz]
"""


@pytest.fixture(autouse=True)
def closed_url(tmp_path, monkeypatch):
    """Isolate both libraries from the user's accounts, and return the URL of a port that refuses connections."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_", "GYM_HOST_"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    Path("quiz.py").write_text(PLUGIN)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = "http://{}:{}".format(*reserved.getsockname())
        variables = {
            "HOME": str(tmp_path / "home"),
            "DO_NOT_TRACK": "true",
            "WANDB_BASE_URL": url,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_MODE": "offline",
            "MLFLOW_ALLOW_FILE_STORE": "true",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield url


def run_eval(tracker, *arguments, timeout=200):
    options = ("--agent", "reference", "--set", f"api_key={SECRET}", "--cleanup-timeout", str(timeout), "--json")
    command = (sys.executable, "-m", "gym_host", "eval", "--plugin", "quiz.py", "--plugin", tracker, "-o", "out.jsonl")
    result = subprocess.run([*command, *options, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr


def check_table(table, row_count):
    assert (table["columns"], len(table["data"])) == ([*COLUMNS], row_count)
    rows = {row[1]: dict(zip(COLUMNS, row, strict=True)) for row in table["data"]}
    assert [rows[task_id]["reward"] for task_id in "012"] == [0, 1, None]
    assert (rows["1"]["prompt"], len(rows["1"]["reply"])) == ("Task 1.", 1000)
    assert rows["2"]["prompt"] == "Task 2."
    assert rows["1"]["reply"].endswith("[secret]") and "refused [secret]" in rows["2"]["failure"]


def check_no_secret(directory):
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    assert paths and not [path for path in paths if SECRET.encode() in path.read_bytes()]


def test_wandb_logs_setup_summary_and_table_without_secrets():
    _, stderr = run_eval("wandb")
    assert "gym_evaluation_finished" not in stderr, stderr
    (directory,) = Path("wandb").glob("offline-run-*")
    (table_path,) = directory.glob("files/media/table/rollouts*.json")
    check_table(json.loads(table_path.read_text()), 3)
    data = next(directory.glob("*.wandb")).read_bytes()
    for expected in (b"quiz for reference", b'"agent":"reference"', b"reward_interval.low", b"metrics.f1 (a/b)"):
        assert expected in data
    assert b"mean_reward\x82\x01\x030.5" in data  # a protobuf item's key, and its field 16, `value_json`
    check_no_secret(directory)
    check_no_secret(".gym-host")


def test_mlflow_logs_one_run_across_a_resume_without_secrets():
    from mlflow import MlflowClient

    run_eval("mlflow")
    summary, stderr = run_eval("mlflow", "--repeats", "2")
    assert "gym_evaluation_finished" not in stderr, stderr
    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("gym-host").experiment_id])
    assert (run.info.run_name, run.info.status) == ("quiz for reference", "FINISHED")
    assert run.data.params["setup.agent"] == "reference"
    expected = {"mean_reward": 0.5, "episodes": 6, "metrics.f1 _28a_2Fb_29": 0.25}
    assert {key: run.data.metrics[key] for key in expected} == expected
    assert run.data.metrics["reward_interval.low"] == summary["reward_interval"][0]
    check_table(json.loads(Path.from_uri(f"{run.info.artifact_uri}/rollouts.json").read_text()), 6)
    check_no_secret("mlruns")


@pytest.mark.parametrize("worker_count", ["0", "1"])
@pytest.mark.parametrize("tracker", ["wandb", "mlflow"])
def test_tracker_that_is_down_loses_no_rollout(tracker, worker_count, closed_url, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", closed_url)
    summary, stderr = run_eval(tracker, "--eval-workers", worker_count, timeout=10)
    assert f"gym_evaluation_finished of plugin '{tracker}'" in stderr
    assert (summary["mean_reward"], len(list(read_rollouts("out.jsonl")))) == (0.5, 3)
