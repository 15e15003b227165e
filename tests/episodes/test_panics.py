"""Whatever a plugin raises or returns, its episode ends and is cleaned up. A Rust library's panic is no `Exception`."""

import asyncio
from types import SimpleNamespace

import pytest

from gym_host import AgentOutput, BaseAgent, EpisodeError, Grade, Host, TypedToolset, episode_tool, hookimpl
from helpers.environments import define_environment, define_tool_environment
from helpers.servers import http_host


class Panic(BaseException):
    pass


def panic():
    raise Panic("index out of bounds")


async def test_panic_in_run_fails_the_episode_and_runs_all_cleanups():
    cleaned = []

    async def run(self, request, cleanup):
        cleanup.register_cleanup("outer", lambda: cleaned.append("outer"))
        cleanup.register_cleanup("inner", panic)
        panic()

    async with Host([define_environment(run)]) as host:
        with pytest.raises(EpisodeError, match="Panic: index out of bounds"):
            await host.open_episode()
    assert cleaned == ["outer"]


@pytest.mark.parametrize("tool", ["on_the_loop", "in_a_thread"])
async def test_panic_in_a_tool_is_recorded_and_releases_the_lock(tool):
    class Tools:
        @episode_tool
        async def on_the_loop(self) -> None:
            panic()

        @episode_tool
        def in_a_thread(self) -> None:
            panic()

    async with Host([define_tool_environment(Tools)]) as host:
        episode = await host.open_episode()
        assert [(await episode.call(tool)).is_error for _ in range(2)] == [True, True]
        assert [call["status"] for call in (await episode.turn("Done.")).result.tool_calls] == ["raised"] * 2


@pytest.mark.parametrize("error", [GeneratorExit, StopIteration, SystemExit, KeyboardInterrupt])
async def test_builtin_control_exception_in_a_tool_thread_is_recorded(error):
    class Tools:
        @episode_tool
        def fail(self) -> None:
            raise error

    async with Host([define_tool_environment(Tools)]) as host:
        episode = await host.open_episode()
        await episode.call("fail")
        assert (await episode.turn("Done.")).result.tool_calls[0]["status"] == "raised"


async def test_panic_in_episode_finished_hook_is_logged(caplog):
    class Listener:
        @hookimpl
        def gym_episode_finished(self, rollout):
            panic()

    async def run(self, request, cleanup):
        await (await self.seed_agent(request, None, cleanup)).respond()
        return Grade(reward=1)

    async with Host([define_environment(run), Listener()]) as host:
        assert (await (await host.open_episode()).turn("Done.")).result.reward == 1
    assert "gym_episode_finished" in caplog.text


class Unprintable(EpisodeError):
    def __init__(self):
        pass

    def __str__(self):
        raise RuntimeError("no words")


MALFORMED_ERRORS = {
    "a number as the kind": (lambda: EpisodeError("x", kind=503), "503", False),
    "terminal is None": (lambda: EpisodeError("x", terminal=None), None, False),
    "a list as the kind": (lambda: EpisodeError(None, kind=["a"], terminal="yes"), "['a']", True),
    "a broken subclass": (Unprintable, None, False),
    "a task group's": (lambda: ExceptionGroup("group", [EpisodeError("x", kind="judge_down")]), "judge_down", False),
}


@pytest.mark.parametrize("place", ["run", "tool"])
@pytest.mark.parametrize(("make", "kind", "terminal"), MALFORMED_ERRORS.values(), ids=MALFORMED_ERRORS)
async def test_malformed_episode_error_fails_the_episode_and_reaches_toolset_aexit(place, make, kind, terminal):
    error, exit_arguments = make(), []

    class Tools:
        async def __aenter__(self):
            return self

        async def __aexit__(self, kind, error, traceback):
            exit_arguments.append(error)
            return True

        @episode_tool
        async def fail(self) -> None:
            raise error

    async def run(self, request, cleanup):
        served = await self.serve_tools(request, TypedToolset(Tools()), cleanup)
        await (await self.seed_agent(request, served, cleanup)).respond()
        raise error

    async with Host([define_environment(run)]) as host:
        episode = await host.open_episode()
        if place == "tool":
            await episode.call("fail")
        failure = (await episode.turn("Done.")).failure
    assert (failure.failure_kind, failure.terminal) == (kind, terminal)
    assert exit_arguments == [error.exceptions[0] if isinstance(error, ExceptionGroup) else error]


@pytest.mark.parametrize("error", [KeyboardInterrupt, GeneratorExit, asyncio.CancelledError, StopAsyncIteration])
async def test_builtin_control_exception_from_a_plugin_fails_the_episode(error):
    cleaned = []

    def fail():
        raise error

    class Listener:
        @hookimpl
        def gym_episode_finished(self, rollout):
            fail()

    async def run(self, request, cleanup):
        cleanup.register_cleanup("outer", lambda: cleaned.append("outer"))
        cleanup.register_cleanup("inner", fail)
        fail()

    async with Host([define_environment(run), Listener()]) as host:
        with pytest.raises(EpisodeError):
            await host.open_episode()
    assert cleaned == ["outer"]


@pytest.mark.parametrize(
    "output",
    [AgentOutput([5]), AgentOutput(None), AgentOutput(stop_reason=5), AgentOutput([{"x": object()}]), 5],
)
async def test_invalid_agent_output_fails_the_episode(output):
    class InvalidOutputAgent(BaseAgent):
        name = "odd"

        async def respond(self, state, input):
            return output

    plugin = SimpleNamespace(gym_agents=hookimpl(lambda: [InvalidOutputAgent]))
    async with http_host("example_counter", plugin, agent="odd") as http:
        assert (await http.post("/run", json={"task_id": "add-3"})).json()["_ng_failure_terminal"] is True


async def test_toolset_aexit_gets_no_exception_after_a_grade():
    exit_arguments = []

    class Tools:
        async def __aenter__(self):
            return self

        async def __aexit__(self, *exception):
            exit_arguments.append(exception)

        @episode_tool
        async def nothing(self) -> None: ...

    async with Host([define_tool_environment(Tools)]) as host:
        await (await host.open_episode()).turn("Done.")
    assert exit_arguments == [(None, None, None)]
