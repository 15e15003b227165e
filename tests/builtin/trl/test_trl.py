"""`gym_host.trl`, called as `GRPOTrainer` calls it. tests/interop/trl has the trainer itself."""

import asyncio
import inspect
import json
import subprocess
import sys
from contextlib import ExitStack
from typing import Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host import ConfigurationError, EpisodeError, Grade, TaskToolset, ToolResult, TypedToolset, episode_tool
from gym_host.trl import environment_factory, episode_reward
from helpers.environments import define_environment
from helpers.waiting import wait_until

PROMPT = [{"role": "user", "content": "Go."}]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def create_local_factory(stack):
    return lambda *plugins, **options: stack.enter_context(environment_factory(plugins, **options))


@pytest.fixture(params=["in process", "over HTTP"])
def create_factory(request, stack, create_local_factory, gym_serve):
    def connect(*plugins, first_turn_only=False, **options):
        url = gym_serve(plugins, **options)
        return stack.enter_context(environment_factory(url=url, first_turn_only=first_turn_only))

    return create_local_factory if request.param == "in process" else connect


def start_rollout(factory, row):
    instance = factory()
    instance.reset(**row)
    return instance


async def compute_rewards(*instances, answer="Done."):
    completions = [[{"role": "assistant", "content": answer}]] * len(instances)
    return await episode_reward(prompts=[], completions=completions, environments=instances, trainer_state=None)


def make_counting_environment(events):
    async def run(self, request, cleanup):
        async def on_cleanup():
            events.append(-1)

        events.append(1)
        cleanup.register_cleanup("leave", on_cleanup)
        await (await self.seed_agent(request, None, cleanup)).respond()
        return Grade(reward=1)

    return define_environment(run)


async def test_calls_run_in_order_in_their_own_episodes(create_factory):
    factory = create_factory("example_counter")
    row = factory.rows()[0]
    assert row["prompt"] == [{"role": "user", "content": "Add 1, then 2."}]
    correct, incorrect = start_rollout(factory, row), start_rollout(factory, row)
    public = [name for name, _ in inspect.getmembers(type(correct), inspect.isfunction) if not name.startswith("_")]
    assert public == ["get_counter_value", "increment_counter", "reset"]
    calls = [correct.increment_counter(count=count) for count in (1, 10, -10, 2)]
    assert await asyncio.gather(*calls, incorrect.get_counter_value()) == ["4", "14", "4", "6", "3"]
    assert "count" in await incorrect.increment_counter(amount=3)
    assert await compute_rewards(correct, incorrect, object()) == [1, 0, None]
    assert incorrect.reset(**row) is None
    await incorrect.increment_counter(count=3)
    assert await compute_rewards(incorrect) == [1]


async def test_grader_receives_final_answer(create_factory):
    factory = create_factory("probe")
    for answer, reward in [("It has shipped.", 1), ("No idea.", 0)]:
        instance = start_rollout(factory, factory.rows()[0])
        assert await instance.get_order(id=7) == '{"status":"shipped"}'
        assert await compute_rewards(instance, answer=answer) == [reward]


async def test_row_without_task_column_is_used_as_task(create_local_factory):
    row = {"task_id": "add-3", "prompt": PROMPT, "initial_count": 0, "expected_count": 9, "messages": None}
    instance = start_rollout(create_local_factory("example_counter"), row)
    assert (await instance.increment_counter(count=9), await compute_rewards(instance)) == ("9", [1])


def test_empty_prompt_is_completed_and_mismatched_prompt_warns_once(create_local_factory, caplog):
    factory = create_local_factory("example_counter")
    row, instance = factory.rows()[0], factory()
    assert instance.reset(**{**row, "prompt": [{"role": "user", "content": ""}]}) == "Add 1, then 2."
    assert instance.reset(**{**row, "prompt": [{"role": "user", "content": "Add 1, then 2. Be brief."}]}) is None
    assert not caplog.records
    assert [instance.reset(**{**row, "prompt": PROMPT}) for _ in range(2)] == [None, None]
    assert caplog.text.count("lacks part") == 1


async def test_failed_and_masked_episodes_get_no_reward_without_raising(create_factory, caplog):
    async def run(self, request, cleanup):
        if request.task.task_id == "set-up":
            raise EpisodeError("the database is down")
        await (await self.seed_agent(request, None, cleanup)).respond()
        return Grade(reward=1 / (request.task.task_id != "grader"), mask_sample=request.task.task_id == "masked")

    tasks = [{"task_id": name, "prompt": PROMPT} for name in ("good", "masked", "grader", "set-up")]
    factory = create_factory(define_environment(run, rows=tasks))
    assert len(factory.rows()) == 3
    assert await compute_rewards(*(start_rollout(factory, task) for task in tasks)) == [1, None, None, None]
    assert "no reward: the database is down" in caplog.text and "no reward: ZeroDivisionError" in caplog.text


async def test_turn_ending_tool_returns_next_turn_input(create_factory):
    class Tools:
        @episode_tool
        async def ask(self) -> ToolResult:
            """Ask the user."""
            return ToolResult("Asked.", ends="turn")

    async def run(self, request, cleanup):
        agent = await self.seed_agent(request, await self.serve_tools(request, TypedToolset(Tools()), cleanup), cleanup)
        turns = [await agent.respond(), await agent.respond("Blue."), await agent.respond("Sure?")]
        return Grade(reward=[(len(turn.output), turn.stopped) for turn in turns] == [(2, False), (1, False), (0, True)])

    factory = create_factory(define_environment(run), first_turn_only=True)
    instance = start_rollout(factory, factory.rows()[0])
    assert await instance.ask() == "Asked.\n\nBlue."
    assert await compute_rewards(instance) == [1]
    assert "has ended" in await instance.ask()


@pytest.mark.parametrize(("calls_tool", "expected"), [(False, "first_turn_only=True"), (True, "adds tools")])
async def test_factory_rejects_user_turns_and_later_tools(create_factory, calls_tool, expected):
    async def ask() -> ToolResult:
        """Ask the user."""
        return ToolResult("Asked.", ends="turn")

    async def submit() -> None:
        """Submit."""

    async def run(self, request, cleanup):
        served = await self.serve_tools(request, [ask, submit], cleanup)
        agent = await self.seed_agent(request, served, cleanup)
        for hidden in (["submit"], []):
            served.hide(hidden)
            await agent.respond("Go.")
        return Grade(reward=0)

    factory = create_factory(define_environment(run))
    instance = start_rollout(factory, factory.rows()[0])
    if calls_tool:
        await instance.ask()
    with pytest.raises(ConfigurationError, match=f"{expected}.*rollout_func|rollout_func.*{expected}"):
        await compute_rewards(instance)


def test_resetting_and_closing_end_the_episodes(create_factory):
    events = []
    factory = create_factory(make_counting_environment(events))
    instance = factory()
    for _ in range(3):
        instance.reset(prompt=PROMPT)
        assert sum(events) == 1
    factory.close()
    assert events == [1, -1] * 4


async def test_episodes_expire_after_trainer_process_exits(gym_serve):
    events = []
    script = (
        "import os, sys; from gym_host.trl import environment_factory\n"
        "instance = environment_factory(url=sys.argv[1])()\n"
        f"for _ in range(3): instance.reset(prompt={PROMPT})\n"
        "os._exit('torch' in sys.modules or 'trl' in sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", script, gym_serve([make_counting_environment(events)], idle_timeout=0.3)], check=True
    )
    await wait_until(lambda: events == [1, -1] * 4)


def test_unclosed_factory_runs_cleanups_at_exit():
    script = f"""
import gym_host.trl
class Loud(gym_host.BaseEnvironmentServer):
    name = "loud"
    def tasks(self): return [dict(prompt="Go.")]
    async def run(self, request, cleanup):
        async def leave(): print("left")
        cleanup.register_cleanup("leave", leave)
        await (await self.seed_agent(request, None, cleanup)).respond()
gym_host.trl.environment_factory([Loud])().reset(prompt={PROMPT})
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stdout, process.stderr) == (0, "left\nleft\n", "")


async def test_expired_episode_gets_no_reward(create_factory):
    events = []
    instance = start_rollout(create_factory(make_counting_environment(events), idle_timeout=0.05), {"prompt": PROMPT})
    await wait_until(lambda: sum(events) == 0)
    assert await compute_rewards(instance) == [None]


def test_invalid_factory_usage_raises_configuration_error(create_local_factory):
    def create_probe_factory(*names):
        return create_local_factory("probe", tasks=[{"prompt": "Go.", "tools": [{"name": name}]} for name in names])

    for action, message in [
        (environment_factory, "either plugins or url"),
        (lambda: create_local_factory("probe", "example_counter"), "choose from example_counter, probe"),
        (lambda: create_local_factory("probe", environment="prob"), "did you mean 'probe'"),
        (lambda: create_probe_factory("reset"), "cannot serve the tool 'reset'"),
        (lambda: create_probe_factory("_hidden"), "cannot serve the tool '_hidden'"),
        (lambda: create_probe_factory("a", "b").rows(), "differ in their tools"),
        (lambda: start_rollout(create_probe_factory("a"), {"prompt": PROMPT}), "differ in their tools"),
        (lambda: start_rollout(create_probe_factory("a"), {"prompt": "Go."}), "list of messages"),
        (
            lambda: start_rollout(create_probe_factory("a"), {"prompt": [{"role": "user", "content": ""}]}),
            "train_dataset",
        ),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            action()


def make_single_tool_environment(name, schema):
    """An environment with one tool, which answers with the keys of its arguments."""

    async def run(self, request, cleanup):
        tools = TaskToolset([{"name": name, "parameters": schema}], lambda _, arguments: list(arguments))
        await (await self.seed_agent(request, await self.serve_tools(request, tools, cleanup), cleanup)).respond()
        return Grade(reward=0)

    return define_environment(run)


def test_tool_schema_becomes_type_hints(create_local_factory):
    properties = {
        "from": {"type": "string"},
        "unit": {"$ref": "#/$defs/Unit"},
        "days": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "extra": True,
    }
    schema = {"properties": properties, "required": ["from"], "$defs": {"Unit": {"enum": ["C", "F"]}}}
    method = getattr(type(create_local_factory(make_single_tool_environment("get-weather", schema))()), "get-weather")
    assert method.__annotations__ == {"from_": str, "unit": Literal["C", "F"], "days": int | None, "extra": Any}
    defaults = [parameter.default for parameter in inspect.signature(method).parameters.values()]
    assert defaults[1:] == [inspect.Parameter.empty, None, None, None]


@pytest.mark.slow
@given(st.lists(st.sampled_from(["self", "from", "from_", "a-b", "a_b", "1"]) | st.text(max_size=3), unique=True))
def test_every_argument_reaches_tool_under_original_key(keys):
    with environment_factory([make_single_tool_environment("t", {"properties": {key: {} for key in keys}})]) as factory:
        method = start_rollout(factory, {"prompt": PROMPT}).t
        assert json.loads(asyncio.run(method(**dict.fromkeys(inspect.signature(method).parameters, 1)))) == keys


async def test_full_or_unreachable_host_gives_no_reward(stack, start_host):
    host = start_host("--plugin", "example_counter", "--max-episodes", 1, "--queue-timeout", 0)
    factory = stack.enter_context(environment_factory(url=host.url, retries=0))
    row = {"gym_host_task": "add-3", "prompt": [{"role": "user", "content": "Add 1, then 2."}]}
    first, rejected = start_rollout(factory, row), start_rollout(factory, row)
    host.process.kill()
    host.process.wait()
    assert await compute_rewards(first, rejected) == [None, None]
