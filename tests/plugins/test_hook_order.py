"""All plugins share one pluggy manager, so order and wrappers work across them, and an error still names its plugin."""

import asyncio
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from gym_host import BaseAgent, ConfigurationError, EpisodeError, Grade, Host, TaskToolset, hookimpl
from helpers.environments import define_environment


def build_plugin(name, hook, function, **options):
    return SimpleNamespace(name=name, **{hook: hookimpl(function, **options)})


async def run_one_turn(self, request, cleanup):
    await (await self.seed_agent(request, None, cleanup)).respond()
    return Grade(reward=1)


def build_environment_plugin(name, **options):
    return build_plugin(name, "gym_environments", lambda: [define_environment(run_one_turn, name)], **options)


async def run_episode(*plugins):
    async with Host([define_environment(run_one_turn), *plugins]) as host:
        episode = await host.open_episode()
        return episode, await episode.turn("Done.")


async def test_hooks_run_in_plugin_order_unless_tryfirst_or_trylast():
    plugins = [
        build_environment_plugin("last", trylast=True),
        build_environment_plugin("a"),
        build_environment_plugin("b"),
        build_environment_plugin("first", tryfirst=True),
    ]
    async with Host(plugins) as host:
        listed = await host.environments()
    assert [(entry["name"], entry["plugin"]) for entry in listed] == [
        (name, name) for name in ("first", "a", "b", "last")
    ]


async def test_plain_and_async_listeners_keep_their_order_and_each_has_its_own_copy():
    events = []

    def build_listener(name):
        return lambda rollout: events.append((name, rollout.pop("reward")))

    async def listen_and_fail(rollout):
        await asyncio.sleep(0.01)
        build_listener("async")(rollout)
        raise OSError("disk full")

    hook = "gym_episode_finished"
    await run_episode(
        build_plugin("a", hook, listen_and_fail),
        build_plugin("b", hook, build_listener("b")),
        build_plugin("c", hook, build_listener("c"), tryfirst=True),
    )
    assert events == [("c", 1), ("async", 1), ("b", 1)]


async def test_wrapper_runs_around_listeners_and_cannot_change_the_result():
    events = []

    def redact(rollout):
        rollout["reward"] = None
        yield
        events.append("after")

    hook = "gym_episode_finished"
    listener = build_plugin("export", hook, lambda rollout: events.append(rollout["reward"]))
    _, state = await run_episode(listener, build_plugin("redact", hook, redact, wrapper=True))
    assert (events, state.result.reward) == ([None, "after"], 1)


async def test_a_wrapper_drops_and_adds_environments_and_owns_those_that_it_adds():
    class Settings(BaseModel):
        size: int = 1

    added = define_environment(run_one_turn, "added", Settings=Settings)

    def replace_environments():
        results = yield
        return [[cls for result in results for cls in result if cls.name != "dropped"], [added]]

    wrapper = build_plugin("filter", "gym_environments", replace_environments, wrapper=True)
    outer = build_plugin("outer", "gym_environments", return_results, wrapper=True)
    async with Host(
        [outer, build_environment_plugin("kept"), wrapper, build_environment_plugin("dropped")],
        settings={"filter.size": 2},
    ) as host:
        listed = await host.environments()
    assert [(entry["name"], entry["plugin"]) for entry in listed] == [("kept", "kept"), ("added", "filter")]


async def test_a_wrapper_sees_other_plugins_task_toolsets():
    def build_toolset_plugin(name):
        return build_plugin(name, "gym_task_toolsets", lambda task: TaskToolset([{"name": name}], print))

    def drop_first_result():
        return (yield)[1:]

    episode, _ = await run_episode(
        build_toolset_plugin("a"),
        build_toolset_plugin("b"),
        build_plugin("w", "gym_task_toolsets", drop_first_result, wrapper=True),
    )
    assert [tool["name"] for tool in episode.tools] == ["b"]


def raise_key_error():
    raise KeyError("oops")


def raise_in_generator():
    yield raise_key_error()


def return_results():
    return (yield)


def raise_after_yield():
    yield
    raise_key_error()


@pytest.mark.parametrize(
    ("function", "options"), [(raise_key_error, {}), (raise_in_generator, {}), (raise_after_yield, {"wrapper": True})]
)
async def test_startup_error_names_its_plugin_through_wrappers(function, options):
    outer = build_plugin("outer", "gym_environments", return_results, wrapper=True)
    with pytest.raises(ConfigurationError, match=r"^plugin 'failing' does not load: KeyError: 'oops' \(.*, line \d+\)"):
        await run_episode(
            outer, build_plugin("failing", "gym_environments", function, **options), build_environment_plugin("other")
        )


def omit_return():
    yield


def omit_yield():
    return []
    yield


@pytest.mark.parametrize(("function", "message"), [(omit_return, "must return the list"), (omit_yield, "yield")])
async def test_invalid_wrapper_error_names_its_plugin(function, message):
    outer = build_plugin("outer", "gym_environments", return_results, wrapper=True)
    with pytest.raises(ConfigurationError, match=f"^plugin 'failing' does not load: .*{message}"):
        await run_episode(outer, build_plugin("failing", "gym_environments", function, wrapper=True))


async def test_hookwrapper_is_refused_with_its_replacement():
    with pytest.raises(ConfigurationError, match="hookwrapper=True; use wrapper=True"):
        await run_episode(build_plugin("outer", "gym_environments", return_results, hookwrapper=True))


async def test_hook_error_during_an_episode_names_its_plugin(caplog):
    outer = build_plugin("outer", "gym_episode_finished", return_results, wrapper=True)
    _, state = await run_episode(
        outer, build_plugin("failing", "gym_episode_finished", raise_after_yield, wrapper=True)
    )
    assert state.result.reward == 1 and "gym_episode_finished of plugin 'failing' failed" in caplog.text
    with pytest.raises(EpisodeError, match="oops"):
        await run_episode(build_plugin("failing", "gym_task_toolsets", raise_key_error))
    assert "gym_task_toolsets of plugin 'failing' failed" in caplog.text


async def test_the_hooks_of_built_in_plugins_are_private():
    with pytest.raises(ConfigurationError, match="'gym_builtin_routes' is not a hook"):
        await run_episode(build_plugin("outsider", "gym_builtin_routes", lambda routes: None))


@pytest.mark.parametrize("parent", ["", "_"])
@pytest.mark.parametrize("child", ["", "_"])
async def test_an_agents_session_methods_have_two_spellings_which_may_be_mixed(parent, child):
    source = f"""
class Mixin:
    async def {parent}seed_agent_session_state(self, session): return ["parent"]
    async def {parent}close_agent_session_state(self, state): return state
class Parent(Mixin, BaseAgent):
    async def respond(self, state, input): ...
class Child(Parent):
    async def {child}seed_agent_session_state(self, session):
        return [*await super().{child}seed_agent_session_state(session), "child"]
"""
    exec(source, namespace := {"BaseAgent": BaseAgent})
    agent = namespace["Child"](None)
    assert await agent.close_agent_session(await agent.seed_agent_session(None)) == ["parent", "child"]


async def test_hook_receives_an_argument_that_has_a_default():
    def build_toolset(task, environment=None):
        return TaskToolset([{"name": type(environment).name}], print)

    episode, _ = await run_episode(build_plugin("tools", "gym_task_toolsets", build_toolset))
    assert [tool["name"] for tool in episode.tools] == [define_environment(run_one_turn).name]
