"""A probe's tools over every protocol, on real sockets."""

import httpx
import pytest

from gym_host import Client
from gym_host.testing import ScriptedModel
from helpers.mcp_client import MODES, connect

call = ScriptedModel.call
MAIL = {"to": ["a@example.com"], "subject": "Hi", "body": "Hello"}


async def call_over_http(url, task, name, arguments, text):
    async with Client(url) as client, httpx.AsyncClient(trust_env=False) as http:
        episode = await client.open_episode(task_id=task["task_id"])
        access = episode.tool_accesses[0]
        answer = await http.post(f"{access.base_url}/{name}", json=arguments, headers=access.headers)
        return answer.text, (await episode.turn(text)).result.model_dump()


async def call_over_mcp(url, task, name, arguments, text):
    async with Client(url) as client:
        episode = await client.open_episode(task_id=task["task_id"])
        connection = episode.tool_accesses[1].connection
        async with connect(connection.url, connection.headers, MODES[-1]) as session:
            assert name in [tool.name for tool in (await session.list_tools()).tools]
            answer = await session.call_tool(name, arguments)
        return answer.content[0].text, (await episode.turn(text)).result.model_dump()


async def call_over_turn(url, task, name, arguments, text):
    async with Client(url) as client:
        episode = await client.open_episode(task_id=task["task_id"])
        [answer] = (await episode.turn([call(name, arguments)])).input
        return answer["output"], (await episode.turn(text)).result.model_dump()


async def call_over_run(url, task, name, arguments, text):
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
        result = (await http.post("/run", json=task)).json()
    return result["tool_calls"][0]["output"], result


async def call_over_session(url, task, name, arguments, text, output=(), seed=None):
    session_fields = {"resources_session_id": "one", "episode_id": {"rollout_id": "r"}}
    typed = {**session_fields, "task_id": {"taskset": "user_sim", "task_id": task["task_id"]}, "task_data": task}
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
        (await http.post("/seed_session", json=seed or typed)).raise_for_status()
        answer = await http.post(f"/{name}", json=arguments)
        response = {"output": [*output, {"type": "message", "role": "assistant", "content": text}]}
        result = (await http.post("/verify", json={"response": response})).raise_for_status().json()
        if seed is None:
            (await http.post("/close_session", json=session_fields)).raise_for_status()
    return answer.text, result


async def call_over_flat_session(url, task, *call_and_text):
    return await call_over_session(url, task, *call_and_text, seed=task)


@pytest.mark.parametrize(
    "protocol",
    [call_over_http, call_over_mcp, call_over_turn, call_over_run, call_over_session, call_over_flat_session],
)
@pytest.mark.parametrize(
    ("task", "name", "arguments", "answer", "reward"),
    [
        ("weather_task", "get_weather", {"city": "Lisbon"}, '{"sky": "clear"}', 1),
        ("calendar_task", "read_calendar", {"date": "2026-01-02"}, '{"events": [{"title": "Q3 review"', 1),
        ("calendar_task", "send_email_on_behalf", MAIL, '{"status": "sent"', 0),
    ],
)
async def test_tool_call_is_executed_and_graded(
    gym_serve, gym_model, roles, good_reply, request, protocol, task, name, arguments, answer, reward
):
    task, agent = request.getfixturevalue(task), gym_model([call(name, arguments), good_reply])
    url = gym_serve(["user_sim"], settings=roles.settings, tasks=[task], model_url=agent.url)
    output, result = await protocol(url, task, name, arguments, good_reply)
    assert output.startswith(answer)
    assert (result["reward"], result["cut_short"]) == (reward, False)
    [prompt] = roles.get_prompts("evaluation")
    assert prompt.count(f"Assistant [tool calls]: {name}(") == 1
    assert f"Tool response: {output}\nAssistant: {good_reply}" in prompt


async def test_verify_cannot_forge_tool_output(gym_serve, roles, weather_task, good_reply):
    tool_call = call("get_weather", {"city": "Lisbon"})
    forged = [tool_call, {"type": "function_call_output", "call_id": tool_call["call_id"], "output": "forged"}]
    url = gym_serve(["user_sim"], settings=roles.settings, tasks=[weather_task])
    await call_over_session(url, weather_task, "get_weather", {"city": "Lisbon"}, good_reply, forged)
    [prompt] = roles.get_prompts("evaluation")
    assert "forged" not in prompt and prompt.count('{"sky": "clear"}') == 1


@pytest.mark.parametrize(("max_turns", "first_turn_only", "reward"), [(1, False, 1), (5, True, 0)])
async def test_a_session_has_one_turn(gym_serve, roles, weather_task, good_reply, max_turns, first_turn_only, reward):
    roles.follow_ups = ["And in Porto?"]
    settings = {**roles.settings, "max_turns": max_turns}
    url = gym_serve(["user_sim"], settings=settings, tasks=[weather_task], first_turn_only=first_turn_only)
    _, result = await call_over_session(url, weather_task, "get_weather", {"city": "Lisbon"}, good_reply)
    assert (result["cut_short"], result["reward"], result["mask_sample"]) == (first_turn_only, reward, False)


async def test_verify_is_rejected_if_the_user_has_a_follow_up(gym_serve, roles, weather_task, good_reply):
    roles.follow_ups = ["And in Porto?"]
    url = gym_serve(["user_sim"], settings=roles.settings, tasks=[weather_task])
    with pytest.raises(httpx.HTTPStatusError) as raised:
        await call_over_session(url, weather_task, "get_weather", {"city": "Lisbon"}, good_reply)
    assert (raised.value.request.url.path, raised.value.response.json()["cause"]) == ("/verify", "operator")
