"""Tools that a loop collects, and serves before it has ended."""

from typing import Literal

import pytest

from gym_host import ConfigurationError, EpisodeError, Host, environment


@environment(tasks=[{"task_id": "second", "prompt": "Go."}, {"task_id": "first", "prompt": "Go."}])
async def collected(episode):
    tools = []
    for name, options in [("first", ("a", "b")), ("second", ("c", "d"))]:

        def choose(option: Literal[options]) -> str:
            """Choose an option."""
            return option

        choose.__name__ = name
        tools.append(choose)
        if name == episode.task.task_id:
            agent = await episode.agent(tools)
            break
    await agent.respond()
    return 1


async def test_tool_of_an_earlier_iteration_is_refused():
    async with Host([collected]) as host:
        with pytest.raises((ConfigurationError, EpisodeError), match=r"tool first .* 'options'"):
            await host.open_episode(task_id="second")


async def test_tool_of_the_current_iteration_keeps_its_options():
    async with Host([collected]) as host, await host.open_episode(task_id="first") as episode:
        options = [tool["parameters"]["properties"]["option"]["enum"] for tool in episode.tools]
    assert options == [["a", "b"]]
