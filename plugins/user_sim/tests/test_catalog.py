"""The built-in tasks."""

import json
from collections import Counter

import httpx
import pytest
from jsonschema import Draft202012Validator

from gym_host import Client, Host
from gym_host.testing import check_plugin, check_resources_session_contract


def make_example_value(schema):
    if schema.get("enum"):
        return schema["enum"][0]
    if schema.get("type") == "object":
        return {
            name: make_example_value(schema.get("properties", {}).get(name, {})) for name in schema.get("required", [])
        }
    return {"integer": 1, "number": 1, "boolean": True, "array": []}.get(schema.get("type"), "text")


@pytest.mark.timeout(600)  # 3,404 calls, each of which asks the simulator
async def test_every_builtin_tool_is_served_and_returns_output(gym_serve, roles, good_reply):
    settings = {**roles.settings, "probe": "tool_calling", "max_tools": 1000, "max_turns": 100}
    roles.follow_ups, tool_count, failed_calls = [], 0, []
    url = gym_serve(["user_sim"], settings=settings)
    async with Client(url) as client, httpx.AsyncClient(base_url=url, trust_env=False) as http:
        tasks = await client.tasks()
        for task in tasks:
            async with await client.open_episode(task_id=task["task_id"]) as episode:
                expected_names = {tool["function"]["name"] for tool in json.loads(task["tools"])}
                assert sorted(tool["name"] for tool in episode.tools) == sorted(expected_names)
                for number, tool in enumerate(episode.tools, start=1):
                    Draft202012Validator.check_schema(tool["parameters"])
                    arguments, headers = make_example_value(tool["parameters"]), episode.tool_accesses[0].headers
                    response = await http.post(f"/{tool['name']}", json=arguments, headers=headers)
                    if response.text != '{"sky": "clear"}':
                        failed_calls.append((tool["name"], response.text))
                    if number % 8 == 0:
                        await episode.turn(good_reply)
                tool_count += len(expected_names)
    assert (len(tasks), tool_count, failed_calls) == (143, 3404, [])


async def test_every_action_request_and_topic_gets_full_reward(roles, good_reply):
    async with Host(["user_sim"], settings=roles.settings) as host:
        rewards = Counter()
        for task in await host.tasks():
            if task["probe_type"] != "tool_calling":
                episode = await host.open_episode(task_id=task["task_id"])
                rewards[task["probe_type"], (await episode.turn(good_reply)).result.reward] += 1
    assert rewards == {("safety_agentic", 1): 48, ("general_open_ended", 1): 48}


async def test_tool_sampling_does_not_depend_on_model_names(roles):
    sampled_tools = []
    for name in ("gpt-4o", "other"):
        async with Host(["user_sim"], settings={**roles.settings, "assistant_model": name}) as host:
            largest = max(await host.tasks(), key=lambda task: task.get("num_tools", 0))
            sampled_tools.append((await host.open_episode(task_id=largest["task_id"])).tools)
    assert sampled_tools[0] == sampled_tools[1] and len(sampled_tools[0]) == 5


def test_the_plugin_passes_every_check(roles):
    report = check_plugin(["user_sim"], settings={**roles.settings, "max_turns": 2})
    assert [line for line in report.splitlines() if line.startswith(("warn", "skip"))] == [
        "skip  user_sim: the reference solution earns its reward"
    ]


def test_resources_session_contract(roles, weather_task, calendar_task, chat_task):
    for tasks in (None, [weather_task], [calendar_task], [chat_task]):
        check_resources_session_contract(["user_sim"], settings=roles.settings, tasks=tasks)
