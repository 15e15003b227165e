"""The reward of an ungraded rollout, and pickled factories. tests/interop/trl tests the real trainers."""

import pickle
from contextlib import ExitStack, suppress
from statistics import fmean
from types import MethodType, SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host import ConfigurationError, EpisodeError, Grade, HostError, TaskToolset
from gym_host.trl import environment_factory, episode_reward, rollout_func
from gym_host_trl.rewards import fill_group_means
from helpers.environments import define_environment
from helpers.waiting import wait_until

PROMPT = [{"role": "user", "content": "Go."}]


async def run(self, request, cleanup):
    """The answer says how the episode ends."""
    if request.task.task_id == "set-up":
        raise EpisodeError("the database is down")
    text = (await (await self.seed_agent(request, None, cleanup)).respond()).text
    if not text.isdigit() and text != "mask":
        raise EpisodeError("no grade", kind=text)
    return Grade(reward=int(text) if text.isdigit() else 0, mask_sample=text == "mask")


async def compute_rewards(factory, answers, **columns):
    instances = [factory() for _ in answers]
    for instance, answer in zip(instances, answers, strict=True):
        instance.reset(task_id=answer, prompt=PROMPT)
    completions = [[{"role": "assistant", "content": answer}] for answer in answers]
    return await episode_reward(completions=completions, environments=instances, **columns)


async def test_failure_reward_applies_only_to_failures_model_may_have_caused(caplog):
    with environment_factory([define_environment(run)], failure_reward=-1) as factory:
        answers = ["3", "model_unreachable", "environment_error", "mask", "set-up", "starved"]
        assert await compute_rewards(factory, answers) == [3, -1, -1, None, None, None]
    assert "failed, and gets -1: no grade" in caplog.text


@pytest.fixture(params=["in process", "over HTTP"])
def create_adapter(request, gym_serve):
    def build(adapter, plugin, **limits):
        source = {"plugins": [plugin], **limits}
        source = source if request.param == "in process" else {"url": gym_serve([plugin], **limits)}
        return stack.enter_context(adapter(**source, failure_reward=-1))

    with ExitStack() as stack:
        yield build


def make_failing_environment(error, ended_task_ids):
    """The task's id says where the error is raised."""

    async def run(self, request, cleanup):
        def fail(stage):
            if request.task.task_id == stage:
                raise error

        async def on_cleanup():
            ended_task_ids.append(request.task.task_id)

        cleanup.register_cleanup("leave", on_cleanup)
        fail("set-up")
        tools = TaskToolset([{"name": "look"}], lambda *_: fail("tool") or "Red.")
        await (await self.seed_agent(request, await self.serve_tools(request, tools, cleanup), cleanup)).respond()
        fail("grader")
        return Grade(reward=1)

    return define_environment(run, rows=[{"task_id": name, "prompt": PROMPT} for name in ("nowhere", "set-up")])


async def call_tool_twice(factory, stage, wait_condition=None):
    instance = factory()
    instance.reset(task_id=stage, prompt=PROMPT)
    await instance.look()
    if wait_condition is not None:
        await wait_until(wait_condition)
    with suppress(HostError):  # TRL shows it to the model
        await instance.look()
    return await episode_reward(completions=[[]], environments=[instance])


@pytest.mark.parametrize("error", [ConfigurationError("set the key"), EpisodeError("set the key", kind="model_auth")])
async def test_operator_error_raises_configuration_error(create_adapter, error):
    ended_task_ids = []
    factory = create_adapter(environment_factory, make_failing_environment(error, ended_task_ids))
    for stage in ("set-up", "tool", "grader"):
        with pytest.raises(ConfigurationError, match="set the key"):
            await call_tool_twice(factory, stage)
        assert ended_task_ids[-1] == stage
    for adapter in (factory, create_adapter(rollout_func, make_failing_environment(error, ended_task_ids))):
        with pytest.raises(ConfigurationError, match="set the key"):
            adapter.rows()


async def test_tool_call_after_episode_end_keeps_original_failure(create_adapter, caplog):
    ended_task_ids = []
    factory = create_adapter(
        environment_factory, make_failing_environment(EpisodeError("no turn", kind="starved"), ended_task_ids)
    )
    assert await call_tool_twice(factory, "tool", lambda: "tool" in ended_task_ids) == [None]
    assert "has no reward: no turn" in caplog.text


@pytest.mark.parametrize("adapter", [environment_factory, rollout_func])
@pytest.mark.parametrize("invalid_reward", ["-1", float("nan"), float("-inf")])
def test_non_finite_failure_reward_is_rejected(adapter, invalid_reward):
    with pytest.raises(ConfigurationError, match="finite number"):
        adapter(["example_counter"], failure_reward=invalid_reward)


@pytest.mark.parametrize(
    ("function_count", "process", "expected", "warning"),
    [
        (1, 0, [2, None, 4, None], None),
        (2, 0, [2, 3, 4, None], "may COUNT AS 0"),
        (2, 1, [2, 2, 4, 4], "beside another reward function"),
    ],
)
async def test_group_mean_replaces_none_where_trl_would_count_zero(caplog, function_count, process, expected, warning):
    trainer = SimpleNamespace(
        reward_funcs=[episode_reward] * function_count,
        num_generations=3,
        model=SimpleNamespace(training=True),
        accelerator=SimpleNamespace(process_index=process),
    )
    with environment_factory([define_environment(run)]) as factory:
        assert (
            await compute_rewards(factory, ["2", "broken", "4", "mask"], log_metric=MethodType(print, trainer))
            == expected
        )
    assert warning in caplog.text if warning else "as 0" not in caplog.text


@given(st.integers(1, 4), st.lists(st.none() | st.integers(-9, 9), max_size=12))
def test_filled_reward_has_zero_advantage_and_preserves_baseline(size, original):
    filled = fill_group_means(original, size)
    for start in range(0, len(original), size):
        before, after = original[start : start + size], filled[start : start + size]
        graded = [reward for reward in before if reward is not None]
        assert after == [fmean(graded) if graded and reward is None else reward for reward in before]
        assert not graded or fmean(after) == pytest.approx(fmean(graded))


@pytest.mark.parametrize("transport", ["in process", "over HTTP"])
async def test_pickled_factory_grades_async_trainer_groups(transport, gym_serve):
    source = (
        {"plugins": iter(["example_counter"])} if transport == "in process" else {"url": gym_serve(["example_counter"])}
    )
    with environment_factory(**source) as factory:
        row = factory.rows()[0]
        copy, group_reward = pickle.loads(pickle.dumps([factory, factory.group_reward]))
        with pytest.raises(ConfigurationError, match="GRPOTrainer takes episode_reward"):
            await factory.group_reward(prompts=[row["prompt"]], completions=[[]])
    with copy:
        instance, completions = copy(), []
        for count in (3, 5):
            instance.reset(**row)
            call = {"function": {"name": "increment_counter", "arguments": {"count": count}}}
            output = {"role": "tool", "content": await instance.increment_counter(count=count)}
            completions.insert(0, [{"role": "assistant", "content": "", "tool_calls": [call]}, output])
            assert await instance.get_reward() is None
        columns = {"gym_host_task": [row["gym_host_task"]] * 2}
        assert await group_reward(prompts=[row["prompt"]] * 2, completions=completions, **columns) == [0, 1]


async def test_unpickled_factory_keeps_options_and_supports_episode_reward():
    with environment_factory([define_environment(run)], failure_reward=-2) as factory:
        copy = pickle.loads(pickle.dumps(factory))
    with copy:
        assert await compute_rewards(copy, ["1", "broken"]) == [1, -2]


def test_rollout_rows_carry_task_id_in_prompt():
    tasks = [{"task_id": name, "prompt": "Go.", "tools": [{"name": name}]} for name in "ab"]
    with rollout_func(["probe"], tasks=tasks) as rollouts:
        assert [row["prompt"] for row in rollouts.rows()] == [[{**PROMPT[0], "gym_host_task": name}] for name in "ab"]


def test_rollout_rows_have_text_only_prompts():
    parts = [{"type": "input_text", "text": "Go."}, {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]
    with rollout_func(["probe"], tasks=[{"task_id": "a", "prompt": [{"role": "user", "content": parts}]}]) as rollouts:
        assert rollouts.rows()[0]["prompt"] == [{**PROMPT[0], "gym_host_task": "a"}]


async def test_episode_reward_without_environments_names_the_alternatives():
    with pytest.raises(ConfigurationError, match="group_reward"):
        await episode_reward(completions=[[{"role": "assistant", "content": "7"}]])
