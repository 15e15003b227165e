"""`Host` and `Client` behave the same."""

import asyncio
import json

import pytest

from gym_host import Client, ConfigurationError, EpisodeError, Host, HostError, ToolResult
from gym_host.testing import serve
from helpers.commands import run_gym_host
from helpers.environments import define_environment


async def fail_setup(self, request, cleanup):
    raise EpisodeError("the database is down")


@pytest.fixture(params=["Host", "Client"])
async def host(request):
    plugins = ["example_counter", define_environment(fail_setup, "broken")]
    if request.param == "Host":
        async with Host(plugins) as host:
            yield host
    else:
        async with serve(plugins) as url, Client(url) as client:
            yield client


async def test_task_ids_are_those_of_the_rows(host):
    assert await host.task_ids("example-counter") == ["add-3", "subtract-4", "double", "reach-100"]
    assert await host.task_ids() == [row["task_id"] for row in await host.tasks()]


@pytest.mark.parametrize("shield", [True, False])
async def test_call_status_distinguishes_errors(host, shield):
    episode = await host.open_episode(environment="example_counter")
    names = ("get_counter_value", "increment_counter", "nothing")
    assert [(await episode.call(name, shield=shield)).status for name in names] == [200, 422, 404]


async def test_cancelling_an_open_ends_its_episode():
    started, cleaned = asyncio.Event(), asyncio.Event()

    async def hang_in_setup(self, request, cleanup):
        cleanup.register_cleanup("note", cleaned.set)
        started.set()
        await asyncio.Future()

    async with Host([define_environment(hang_in_setup)], max_episodes=3) as host:
        assert host.options["max_episodes"] == 3
        opening = asyncio.create_task(host.open_episode())
        await started.wait()
        opening.cancel()
        await asyncio.wait_for(cleaned.wait(), 20)


async def test_an_episode_is_played_and_graded(host):
    episode = await host.open_episode(environment="example_counter", task_id="add-3")
    assert episode.messages == [{"role": "user", "content": "Add 1, then 2."}]
    assert [tool["function"]["name"] for tool in episode.chat_tools] == [tool["name"] for tool in episode.tools]
    assert await episode.call("increment_counter", {"count": 3}) == ToolResult(6)
    state = await episode.turn("Done.")
    assert (state.status, state.result.reward) == ("finished", 1)
    with pytest.raises(HostError) as refusal:
        await episode.call("get_counter_value")
    assert refusal.value.status == 410


@pytest.mark.parametrize("name", ["nothing", "..", "a/b", "v1/episodes", "run", "mcp", "", "\ud83d"], ids=ascii)
async def test_invalid_tool_name_or_arguments_give_an_error_result(host, name):
    episode = await host.open_episode(environment="example_counter")
    result = await episode.call(name)
    assert result.is_error
    assert "increment_counter" in result.text
    assert (await episode.call("increment_counter", {"count": float("nan")})).is_error


async def test_tasks_are_listed_and_a_custom_task_can_be_opened(host):
    assert [entry["name"] for entry in await host.environments()] == ["example_counter", "broken"]
    row = (await host.tasks("example_counter"))[0]
    async with await host.open_episode(environment="example_counter", task={**row, "initial_count": 50}) as episode:
        assert (await episode.call("get_counter_value")).output == 50
    assert (episode.state.failure.failure_kind, episode.state.failure.cause) == ("cancelled", "unknown")


@pytest.mark.parametrize(("stop", "reason"), [(True, "stopped"), (1, "stopped"), ("max_steps", "max_steps")])
async def test_caller_can_set_the_stop_reason(host, stop, reason):
    episode = await host.open_episode(environment="example_counter")
    with pytest.raises(HostError, match=r"stop.*'max_output_tokens'"):
        await episode.turn("Done.", stop="completed")
    call = {"type": "function_call", "call_id": "c", "name": "get_counter_value", "arguments": "{}"}
    result = (await episode.turn([call], stop=stop)).result
    assert (result.stop_reason, result.tool_calls) == (reason, [])


async def test_rejected_request_and_setup_failure_raise(host):
    with pytest.raises(HostError, match="did you mean 'add-3'"):
        await host.open_episode(environment="example_counter", task_id="add3")
    with pytest.raises(EpisodeError, match="the database is down"):
        await host.open_episode(environment="broken")


def test_unknown_option_is_named_in_the_error():
    with pytest.raises(ConfigurationError, match="tool_timout"):
        Host(["example_counter"], tool_timout=5)


async def test_dropped_response_is_retried_without_repeating_the_request():
    requests = []

    async def relay(reader, writer):
        """Forward one request, and drop every second response."""
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(head.lower().split(b"content-length:")[1].split()[0]))
        requests.append(head.split()[1])
        from_host, to_host = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
        to_host.write(head[:-2] + b"Connection: close\r\n\r\n" + body)
        reply = await from_host.read()
        if len(requests) % 2 == 0:
            writer.write(reply)
        writer.close()
        to_host.close()

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as proxy:
        public = f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        async with serve(["example_counter"], public_url=public, max_episodes=1) as url, Client(public) as client:
            episode = await client.open_episode()
            assert (await episode.call("increment_counter", {"count": 3})).output == 6
            result = (await episode.turn("Done.")).result
    assert (result.reward, len(result.tool_calls), len(requests)) == (1, 1, 6)


def test_collated_row_keeps_a_generated_opening(tmp_path):
    plugin = tmp_path / "made_up.py"
    plugin.write_text(
        "from gym_host import BaseEnvironmentServer, hookimpl\n"
        "class MadeUp(BaseEnvironmentServer):\n"
        "    name = 'made_up'\n"
        "    def tasks(self): return [{'task_id': 'bare'}, {'task_id': 'own', 'prompt': 'Mine.'}]\n"
        "    async def run(self, request, cleanup):\n"
        "        await (await self.seed_agent(request, None, cleanup)).respond(request.task.prompt or 'Invented.')\n"
        "@hookimpl\n"
        "def gym_environments(): return [MadeUp]\n"
    )
    bare, own = map(json.loads, run_gym_host("tasks", "--plugin", plugin).stdout.splitlines())
    assert bare["prompt"] == bare["responses_create_params"]["input"]
    assert (bare["prompt"][0]["content"], own["prompt"]) == ("Invented.", "Mine.")
