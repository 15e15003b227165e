"""`openenv_remote` in front of gym-host's own OpenEnv server: the reward and the failures come through."""

import asyncio
from contextlib import asynccontextmanager

import pytest

import gym_host as gh
from gym_host.testing import serve
from helpers.image_plugin import PHOTO

from .remote_helpers import PLUGINS


@gh.environment(tasks=[{"task_id": "a", "prompt": "Look."}, {"task_id": "b", "prompt": "Look again."}])
async def gallery(episode):
    async def look() -> list:
        """Look at the picture."""
        return ["A picture.", PHOTO]

    async def leave() -> gh.ToolResult:
        """Leave the room."""
        return gh.ToolResult("You have left.", ends="turn")

    agent = await episode.agent(tools=[look, leave], instructions="Be brief.")
    await agent.respond()
    turn = await agent.respond("Which colour was it?")
    if turn.answer == "outage":
        raise gh.EpisodeError("the judge is down")
    return gh.Grade(reward=(turn.answer == "red") + 0.25, mask_sample=turn.answer == "mask")


@asynccontextmanager
async def open_proxied_episode(plugin, name, task=None, limits=None, **settings):
    async with (
        serve(["openenv", plugin], **(limits or {})) as url,
        gh.Host(PLUGINS, settings={"url": f"{url}/v1/plugins/openenv/{name}", **settings}) as host,
        await host.open_episode(task=task) as episode,
    ):
        yield episode


async def test_messages_tools_images_and_turns_are_relayed():
    async with open_proxied_episode(gallery, "gallery", {"reset": {"task_id": "b"}}) as episode:
        assert episode.messages == [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Look again."},
        ]
        assert (await episode.call("look", {})).output == ["A picture.", PHOTO]
        assert (await episode.call("leave", {})).output == "You have left.\n\nWhich colour was it?"
        result = (await episode.turn("red")).result
    assert (result.reward, result.mask_sample, result.ending) == (1.25, False, "done")


async def test_mask_and_failure_are_propagated():
    async with open_proxied_episode(gallery, "gallery") as episode:
        assert (await episode.turn("Seen.")).messages == [{"role": "user", "content": "Which colour was it?"}]
        assert (await episode.turn("mask")).result.mask_sample
    async with open_proxied_episode(gallery, "gallery") as episode:
        await episode.turn("Seen.")
        failure = (await episode.turn("outage")).failure
    assert "the judge is down" in failure.failure_reason
    assert not failure.terminal


@pytest.mark.parametrize(("settings", "stop"), [({}, False), ({}, "max_output_tokens"), ({"max_steps": 1}, False)])
async def test_work_is_graded_however_the_agent_stops(settings, stop):
    async with open_proxied_episode(
        "example_counter", "example_counter", {"reset": {"task_id": "add-3"}}, **settings
    ) as episode:
        await episode.call("increment_counter", {"count": 3})
        assert (await episode.turn("Done.", stop=stop)).result.reward == 1


@pytest.mark.parametrize("ended_seconds", [60, 0.01])
async def test_an_episode_that_the_host_timed_out_is_a_retryable_failure(ended_seconds):
    async with open_proxied_episode(
        gallery, "gallery", limits={"idle_timeout": 0.3, "ended_seconds": ended_seconds}
    ) as episode:
        await asyncio.sleep(0.6)
        assert not (await episode.turn("Seen.")).failure.terminal


@gh.environment(tasks=[{"prompt": "Work."}])
async def shifts(episode):
    """Three turns. Each piece of work earns 1, from -1."""

    async def work(seconds: float = 0) -> str:
        """Do a piece of work."""
        await asyncio.sleep(seconds)
        return "Worked."

    agent = await episode.agent(tools=[work])
    for prompt in (None, "More.", "More.\nLast turn."):
        await agent.respond(prompt)
    return sum(call.status == "ran" for call in episode.calls) - 1


@pytest.mark.parametrize("call_count", [0, 2])
@pytest.mark.parametrize(
    ("settings", "stop"),
    [({}, True), ({}, "max_output_tokens"), ({"max_steps": 2}, False), ({"reply_field": ""}, False)],
)
async def test_an_agent_that_stops_between_turns_gets_the_hosts_own_grade(settings, stop, call_count):
    async with open_proxied_episode(shifts, "shifts", **settings) as episode:
        for _ in range(call_count):
            await episode.call("work", {})
        while (state := await episode.turn("Done.", stop=stop)).status == "waiting":
            pass
    assert (state.result.reward, state.result.ending) == (call_count - 1, "done")


async def test_tool_timeout_keeps_negative_reward_and_later_prompts():
    async with open_proxied_episode(shifts, "shifts", limits={"tool_timeout": 0.05}) as episode:
        assert "time limit" in (await episode.call("work", {"seconds": 60})).text
        prompts = [(await episode.turn("Done.")).messages[0]["content"] for _ in range(2)]
        assert prompts == ["More.", "More.\nLast turn."]
        assert (await episode.turn("Done.")).result.reward == -1
