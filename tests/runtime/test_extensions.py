"""What plugins add to other plugins' episodes."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from gym_host import ConfigurationError, EpisodeError, Host, TaskToolset, episode_tool, hookimpl


def build_plugin(name, **hooks):
    return SimpleNamespace(name=name, **{hook: hookimpl(function) for hook, function in hooks.items()})


class Notes:
    def __init__(self):
        self.count = 0

    @episode_tool
    async def note(self):
        self.count += 1
        return self.count


NOTES = build_plugin("notes", gym_toolsets=lambda: [Notes])


async def test_a_toolset_is_built_for_every_episode_beside_the_environments_tools():
    async with Host(["example_counter", NOTES]) as host:
        for _ in range(2):
            episode = await host.open_episode()
            assert [tool["name"] for tool in episode.tools] == ["increment_counter", "get_counter_value", "note"]
            assert (await episode.call("note")).output == 1


async def test_probe_serves_a_toolset_without_an_environment():
    async with Host([NOTES]) as host:
        episode = await host.open_episode()
        assert (await episode.call("note")).output == 1
        assert (await episode.turn("Done.")).result.mask_sample


async def test_lifespan_encloses_the_episode_and_the_finish_hook():
    events = []

    class Pooled:
        class Settings(BaseModel):
            size: int = 1

        @classmethod
        @asynccontextmanager
        async def lifespan(cls, settings):
            events.append("pool opened")
            yield f"pool of {settings.size}"
            events.append("pool closed")

        def __init__(self, pool):
            self.pool = pool

        async def __aenter__(self):
            events.append("entered")

        async def __aexit__(self, *exception):
            events.append("left")

        @episode_tool
        async def which_pool(self):
            return self.pool

    async def record_rollout(rollout):
        events.append((rollout["format_version"], rollout["environment"], rollout["task_id"], rollout["reward"]))

    pooled = build_plugin("pooled", gym_toolsets=lambda: [Pooled], gym_episode_finished=record_rollout)
    async with Host(["example_counter", pooled], settings={"size": "4"}) as host:
        episode = await host.open_episode()
        assert (await episode.call("which_pool")).output == "pool of 4"
        await episode.turn("Done.")
    assert events == ["pool opened", "entered", "left", (1, "example_counter", "add-3", 0), "pool closed"]


async def test_failing_finish_hook_does_not_affect_the_episode(caplog):
    def record_rollout(rollout):
        rollout["tool_calls"].clear()
        raise OSError("disk full")

    async with Host(["example_counter", build_plugin("export", gym_episode_finished=record_rollout)]) as host:
        episode = await host.open_episode()
        await episode.call("increment_counter", {"count": 3})
        result = (await episode.turn("Done.")).result
    assert (result.reward, len(result.tool_calls)) == (1, 1)
    assert "gym_episode_finished of plugin 'export' failed" in caplog.text


async def test_tool_name_conflict_between_toolsets_fails_startup():
    with pytest.raises(ConfigurationError, match=r"'note' of plugin 'again' clashes .* of plugin 'notes'"):
        await Host([NOTES, build_plugin("again", gym_toolsets=lambda: [Notes])]).__aenter__()


@pytest.mark.parametrize(("name", "other"), [("verify", "route /verify"), ("get_weather", "plugin 'example_weather'")])
async def test_tool_name_conflict_from_a_task_fails_only_that_episode(name, other):
    def build_toolset(task, environment):
        return TaskToolset([{"name": task.tool}], lambda *_: environment.name) if hasattr(task, "tool") else None

    async with Host(["example_weather", build_plugin("extra", gym_task_toolsets=build_toolset)]) as host:
        with pytest.raises(EpisodeError, match=f"tool '{name}' of plugin 'extra' clashes with .*{other}") as raised:
            await host.open_episode(task={"prompt": "Hi", "tool": name})
        assert not raised.value.failure.is_fatal
        episode = await host.open_episode(task={"prompt": "Hi", "tool": "where"})
        assert (await episode.call("where")).output == "example_weather"
        assert len((await host.open_episode()).tools) == 1
