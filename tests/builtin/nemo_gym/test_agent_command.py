import json
from pathlib import Path

import pytest

from gym_host.testing import ScriptedModel
from helpers.commands import run_gym_host
from helpers.session_helpers import COUNTER, create_cookieless_client, make_counter_script, serve_host

CONFIG = Path(__file__).parents[3] / "examples/single_agent_turn.toml"


@pytest.mark.slow
async def test_sessions_and_runs_work_with_several_workers(start_host):
    async with ScriptedModel(make_counter_script(3)) as model, serve_host("example_counter") as resources:
        agent = start_host("agent", "--model-url", model.url, "--resources-url", resources.base_url, "--workers", 2)
        try:
            async with serve_host("example_counter", agent="remote", agent_url=agent.url) as http:
                for _ in range(6):
                    assert (await http.post("/run", json={"task_id": "add-3"})).json()["reward"] == 1
            async with create_cookieless_client(agent.url) as http:
                assert (await http.post("/run", json={**COUNTER, "prompt": "Add 3."})).json()["reward"] == 1
        finally:
            agent.process.terminate()
    assert agent.process.wait(30) == 0, agent.output


@pytest.mark.slow
def test_agent_command_without_model_prints_one_line_error():
    process = run_gym_host("agent", "--port", 0)
    assert (process.returncode, process.stderr.count("\n")) == (2, 1) and "--model" in process.stderr


@pytest.mark.slow
def test_example_config_runs_weather_example(gym_serve, gym_model, tmp_path):
    (tasks := tmp_path / "weather.jsonl").write_text(run_gym_host("tasks", "--plugin", "example_weather").stdout)
    cities = {row["prompt"]: row["cities"] for row in map(json.loads, tasks.read_text().splitlines())}

    def script(body):
        (tool,), (question, *answered) = body["tools"], body["messages"]
        calls = [ScriptedModel.call(tool["function"]["name"], {"city": city}) for city in cities[question["content"]]]
        return "Done." if answered else calls

    arguments = ["--set", f"resources_url={gym_serve(['example_weather'])}", "--model-url", gym_model(script).url]
    process = run_gym_host(
        "eval", "--config", CONFIG, "--tasks", tasks, *arguments, "-o", tmp_path / "out.jsonl", "--json"
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout).items() >= {"episodes": 5, "failures": 0, "mean_reward": 1}.items()
