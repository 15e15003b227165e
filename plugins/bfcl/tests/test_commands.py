"""The plugin through the CLI, `Host` and `evaluate()`."""

import importlib.metadata
import json
import subprocess
import sys

import pytest

import gym_host as gh
from gym_host.testing import ScriptedModel, check_plugin, check_resources_session_contract
from gym_host_bfcl import upstream
from gym_host_bfcl.categories import MULTI_TURN

CONTEXT_OVERFLOW = ScriptedModel.http(400, {"error": {"code": "context_length_exceeded", "message": "Too long."}})


def run_cli(*arguments):
    return subprocess.run([sys.executable, "-m", "gym_host", *arguments], capture_output=True, text=True, check=False)


def test_plugin_passes_check():
    check_plugin(["bfcl"])


@pytest.mark.parametrize("category", ["parallel", "irrelevance", "multi_turn_miss_func"])
def test_resources_session_contract(category):
    check_resources_session_contract(["bfcl"], settings={"categories": category})


@pytest.mark.parametrize(
    ("categories", "count"),
    [("parallel", 200), ("parallel, live_parallel,parallel", 216), ('["multi_turn"]', 800), (["live_relevance"], 16)],
)
async def test_categories_setting_selects_tasks(categories, count):
    async with gh.Host(["bfcl"], settings={"categories": categories}) as host:
        assert (await host.environments())[0]["tasks"] == count


@pytest.mark.parametrize(
    ("categories", "message"), [("simple_java", "'simple_java' is not a supported"), ("", "no cat")]
)
async def test_invalid_category_error_lists_valid_categories(categories, message):
    with pytest.raises(gh.ConfigurationError, match=f"{message}.*simple_python"):
        async with gh.Host(["bfcl"], settings={"categories": categories}):
            pass


def test_missing_bfcl_eval_error_has_install_command():
    hide = "import importlib.metadata as m; f = m.distribution; m.distribution = lambda n: f(n.replace('bfcl-', 'x'))"
    main = "from gym_host.cli.main import main; main()"
    argv = [sys.executable, "-c", f"{hide}; {main}", "tasks", "--plugin", "bfcl"]
    process = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert process.returncode == 2
    assert upstream.INSTALL in process.stderr
    assert "Traceback" not in process.stderr


def test_loading_bfcl_eval_creates_no_directories():
    assert run_cli("tasks", "--plugin", "bfcl", "--limit", "1").returncode == 0
    assert not importlib.metadata.distribution("bfcl-eval").locate_file("result").exists()


@pytest.mark.parametrize("task_id", ["irrelevance_0", "simple_python_0", "multi_turn_miss_param_0"])
def test_context_overflow_gets_zero_reward(gym_play, task_id):
    result = gym_play(
        ["bfcl"], [CONTEXT_OVERFLOW], task_id=task_id, settings={"categories": task_id.rpartition("_")[0]}
    )
    assert (result.reward, result.stop_reason) == (0, "context_length_exceeded")


def test_evaluation_reports_per_category_accuracy_and_replays(gym_model, tmp_path):
    def script(body):
        if body["messages"][-1]["role"] != "user":
            return "Done."
        if "triangle" in json.dumps(body["tools"]):
            return ScriptedModel.call("calculate_triangle_area", {"base": 10, "height": 5})
        name = body["tools"][-1]["function"]["name"]
        return [ScriptedModel.call(*call) for call in [(name, {"x": 1}), ("invented", {}), (name, "{"), ("ls", {})]]

    ids = ["simple_python_0", "simple_python_1", "irrelevance_0", *(f"{name}_0" for name in MULTI_TURN)]
    file = tmp_path / "rollouts.jsonl"
    run = gh.evaluate("bfcl", model="m", model_url=gym_model(script).url, task_id=ids, output=file, progress=False)
    assert run.summary["graded"] == len(ids)
    assert run.summary["metrics"] == {
        "accuracy/simple_python": 0.5,
        **{f"accuracy/{name}": 0 for name in ["irrelevance", *MULTI_TURN]},
    }
    replayed = run_cli("replay", str(file), "--plugin", "bfcl")
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr
