"""Tools that appear in a later turn."""

import pytest

import gym_host as gh
from gym_host.testing import ScriptedModel, serve


def early() -> str:
    """Is there from the start."""
    return "early ran"


def late() -> str:
    """Appears in the second turn."""
    return "late ran"


class Later(gh.Environment):
    name = "later"

    def tasks(self):
        yield {"task_id": "good", "prompt": "Begin.", "hidden": ["late"]}
        yield {"task_id": "misspelt", "prompt": "Begin.", "hidden": ["lat"]}
        yield {"task_id": "short", "prompt": "Begin.", "hidden": ["late"]}

    async def run(self, request, cleanup):
        served = await self.serve_tools(request, [early, late], cleanup)
        served.hide(request.task.hidden)
        agent = await self.seed_agent(
            request, served, cleanup, max_steps=1 if request.task.task_id == "short" else None
        )
        await agent.respond()
        served.hide([])
        await agent.respond("Again.")
        await agent.respond("Once more.")
        return gh.Grade(reward=1)


def names(tools):
    return [tool["name"] for tool in tools]


def test_a_model_is_shown_each_turns_tools(gym_play):
    tool_names_by_request = []

    def script(body):
        tool_names_by_request.append(names(body["tools"]))
        return ScriptedModel.call("invented", {}) if len(tool_names_by_request) == 1 else "Done."

    result = gym_play([Later], script)
    assert tool_names_by_request == [["early"], ["early"], ["early", "late"], ["early", "late"]]
    assert result.response["output"][1]["output"].endswith("The tools are: early.")


async def test_a_caller_is_told_when_the_tools_change():
    async with serve([Later]) as url, gh.Client(url) as client:
        episode = await client.open_episode()
        assert names(episode.tools) == ["early"]
        assert (await episode.call("late")).text == "late ran"
        await episode.turn("Done.")
        assert names(episode.tools) == ["early", "late"]
        await episode.turn("Done.")
        assert names(episode.tools) == ["early", "late"]
        assert (await episode.turn("Done.")).result.reward == 1


async def test_hiding_a_tool_that_is_not_served_is_an_error():
    async with gh.Host([Later]) as host:
        with pytest.raises(gh.EpisodeError, match="'lat', but no tool is served"):
            await host.open_episode(task_id="misspelt")


def test_the_rollout_lacks_tools_that_the_agent_stopped_too_soon_to_see(gym_play):
    result = gym_play([Later], ["Done."], task_id="short")
    assert names(result.responses_create_params["tools"]) == ["early"]
