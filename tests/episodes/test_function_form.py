"""`@environment`: the README's plugin over every protocol, and what the function gets and may return."""

import json
import re
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import BaseModel

from gym_host import ConfigurationError, EpisodeError, Grade, Host, Task, environment
from gym_host.testing import ScriptedModel, check_plugin
from helpers.commands import run_gym_host
from helpers.mcp_client import connect
from helpers.servers import http_host, open_episode, submit_turn

TASKS = [{"prompt": "Go."}]
ADD = ScriptedModel.call("increment", {"by": 3})


@pytest.fixture
def counter(tmp_path):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    (path := tmp_path / "counter.py").write_text(re.findall('title="counter.py"\n(.*?)```', readme, re.DOTALL)[0])
    return path


def test_readme_plugin_is_evaluated_and_passes_checks(counter, gym_model):
    model = gym_model([ADD, "Done.", "I would rather not."])
    done = run_gym_host(
        "eval", "--plugin", counter, "--model-url", model.url, "--repeats", 2, "--concurrency", 1, "--json"
    )
    assert json.loads(done.stdout)["mean_reward"] == 0.5
    schema = {"properties": {"by": {"type": "integer"}}, "required": ["by"], "additionalProperties": False}
    [tool] = (spec["function"] for spec in model.requests[0]["tools"])
    assert (tool["description"], tool["parameters"]) == ("Add to the counter.", {"type": "object", **schema})
    assert "warn" not in check_plugin([counter])


async def test_readme_plugin_has_separate_state_per_episode_over_http_and_mcp(counter):
    async with http_host(counter) as http:
        [listed] = (await http.get("/v1/environments")).json()["environments"]
        assert (listed["name"], listed["description"]) == ("counter", "Bring a counter to its target.")
        (first, token), (second, other_token) = await open_episode(http), await open_episode(http)
        assert (await http.post("/increment", json={"by": 3}, headers=token)).json() == 3
        async with connect(str(http.base_url.join("/mcp")), other_token, "legacy") as client:
            assert (await client.call_tool("increment", {"by": 1})).content[0].text == "1"
        assert [(await submit_turn(http, state))["result"]["reward"] for state in (first, second)] == [1, 0]


async def test_readme_plugin_runs_as_a_resources_session(counter):
    row = {"responses_create_params": {"input": "Add 3."}, "target": 3}
    async with http_host(counter) as http:
        await http.post("/seed_session", json=row)
        await http.post("/increment", json={"by": 3})
        assert (await http.post("/verify", json={**row, "response": {"output": []}})).json()["reward"] == 1


def make_constant_environment(value):
    @environment(tasks=TASKS)
    async def fixed(episode):
        await (await episode.agent()).respond()
        return value

    return fixed


@pytest.mark.parametrize(
    ("value", "reward"), [(True, 1), (0, 0), (-2.5, -2.5), (Decimal("0.5"), 0.5), (Grade(reward=3), 3)]
)
def test_returned_bool_number_or_grade_sets_the_reward(gym_play, value, reward):
    assert gym_play([make_constant_environment(value)], ["Hi."]).reward == reward


@pytest.mark.parametrize(
    ("value", "expected_message"), [(None, "not NoneType"), ("1", "not str"), (float("nan"), "must be finite")]
)
def test_invalid_return_value_fails_the_episode(gym_play, value, expected_message):
    with pytest.raises(EpisodeError, match=rf"invalid grade: fixed\(\) .*{expected_message}"):
        gym_play([make_constant_environment(value)], ["Hi."])


def test_episode_exposes_task_settings_calls_and_cleanup(gym_play):
    class Sum(Task):
        total: int

    class Settings(BaseModel):
        size: int = 1

    def sums(settings):
        yield {"prompt": "Go.", "total": str(settings.size)}

    cleaned = []

    @environment(tasks=sums, settings=Settings, task_type=Sum, name="my-sums")
    async def play(episode):
        episode.cleanup.register_cleanup("note", lambda: cleaned.append(True))
        before = episode.calls

        async def look() -> str:
            return "nothing"

        await (await episode.agent(tools=[look], max_steps=1)).respond()
        return Grade(reward=episode.task.total, size=episode.settings.size, calls=[len(before), len(episode.calls)])

    @play.solution
    async def solve(task, turn):
        return (await turn.call("look")).text

    for script, reason in ((None, "completed"), ([ScriptedModel.call("look")] * 2, "max_steps")):
        result = gym_play([play], script, environment="my-sums", settings={"size": 4})
        assert (result.reward, result.size, result.calls, result.stop_reason) == (4, 4, [0, 1], reason)
    assert cleaned == [True, True]


@pytest.mark.parametrize(
    ("opening", "system"), [([], "Be brief."), (["Be kind."], "Be brief.\n\nBe kind."), (["Be brief."], "Be brief.")]
)
async def test_instructions_are_one_system_message_before_the_first_input(opening, system):
    @environment
    async def brief(episode):
        agent = await episode.agent(instructions="Be brief.")
        await agent.respond()
        await agent.respond("More.")
        return 1

    messages = [*({"role": "system", "content": text} for text in opening), {"role": "user", "content": "Go."}]
    async with Host([brief]) as host:
        episode = await host.open_episode(task={"messages": messages})
        assert episode.messages == [{"role": "system", "content": system}, messages[-1]]
        assert (await episode.turn("Hi.")).messages == [{"role": "user", "content": "More."}]
        row = {"responses_create_params": {"input": "Go.", "instructions": "".join(opening)}}
        assert (await host.open_episode(task=row)).messages == episode.messages


MODULE = """
from gym_host import environment

@environment(tasks="rows.jsonl")
async def first(episode):
    return 1

@environment(tasks=iter([{"prompt": "Go."}] * 3))
async def second(episode):
    return 1

alias = first

class Measured(second):
    def metrics(self, rollouts):
        return {}
"""


async def test_module_registers_each_environment_once_with_relative_task_paths(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "A"}\n{"prompt": "B"}\n')
    (tmp_path / "two.py").write_text(MODULE)
    async with Host([tmp_path / "two.py"]) as host:
        listed = [(entry["name"], entry["tasks"], entry["has_metrics"]) for entry in await host.environments()]
    assert listed == [("first", 2, False), ("second", 3, True)]


async def play_without_arguments():
    return 1


@pytest.mark.parametrize(
    ("build", "expected_message"),
    [
        (lambda: environment(lambda episode: 1), "async def"),
        (lambda: environment(play_without_arguments), r"must take \(episode\)"),
        (lambda: environment(TASKS), "takes keywords"),
        (lambda: environment(settings={"size": 1}), "Pydantic model"),
        (lambda: environment(task_type=BaseModel), "subclass of gym_host.Task"),
        (lambda: make_constant_environment(1).solution(play_without_arguments), r"must take \(task, turn\)"),
    ],
)
def test_invalid_decorator_arguments_raise_configuration_error(build, expected_message):
    with pytest.raises(ConfigurationError, match=expected_message):
        build()
