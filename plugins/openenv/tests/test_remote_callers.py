"""An MCP agent and TRL's adapter play the server, as `eval` does."""

import asyncio

import gym_host as gh
from gym_host.testing import serve
from gym_host.trl import environment_factory, episode_reward
from helpers.mcp_client import MODES, connect, dump_wire_format

from .remote_helpers import PLUGINS, RIGHT, WALK_SETTINGS
from .remote_server import WalkEnvironment, run_fake_server


async def test_mcp_agent_calls_remote_tools():
    with run_fake_server(WalkEnvironment) as server:
        async with serve(PLUGINS, settings={"url": server.url, **WALK_SETTINGS}) as url, gh.Client(url) as client:
            episode = await client.open_episode()
            access = next(
                candidate for candidate in episode.tool_accesses if isinstance(candidate, gh.MCPToolAccess)
            ).connection
            async with connect(access.url, access.headers, MODES[0]) as mcp:
                assert [tool.name for tool in (await mcp.list_tools()).tools] == ["take_action"]
                results = [dump_wire_format(await mcp.call_tool("take_action", RIGHT)) for _ in range(2)]
            assert [result["content"][0]["text"] for result in results] == ["position: 1", "position: 2"]
            assert (await episode.turn("Done.")).result.reward == 1


def test_trl_adapter_runs_concurrent_episodes():
    with (
        run_fake_server(WalkEnvironment, sessions=2) as server,
        environment_factory(PLUGINS, settings={"url": server.url, "size": 3, **WALK_SETTINGS}) as factory,
    ):
        row, batch = factory.rows()[0], [factory(), factory()]
        for rollout in batch:
            rollout.reset(**row)
        for rollout in (batch[0], batch[1], batch[0]):
            asyncio.run(rollout.take_action(**RIGHT))
        completions = [[{"role": "assistant", "content": "Done."}]] * 2
        assert asyncio.run(episode_reward(environments=batch, completions=completions)) == [1, -9]
