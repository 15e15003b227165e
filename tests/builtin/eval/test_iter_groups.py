import asyncio
import itertools
import json
from collections import Counter
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import pytest

import gym_host as gh
from gym_host.testing import ScriptedModel, serve
from helpers.waiting import wait_until


def define_environment(name, play=None, task_count=6):
    """Tasks whose id ends in 0 always earn 1. The rewards of the others differ."""
    counter = itertools.count()
    tasks = [
        {"task_id": f"{name}{index}", "prompt": "Go.", "split": "test" if index == 5 else "train"}
        for index in range(task_count)
    ]

    @gh.environment(tasks=tasks, name=name)
    async def environment(episode):
        if play:
            await play(episode)
        return 1 if episode.task.task_id.endswith("0") else next(counter)

    environment.solution(lambda task, turn: "")
    return environment


def create_host(*environments):
    return gh.Host(environments or [define_environment("a"), define_environment("b")], agent="reference")


async def take_ids(groups, count):
    return [(await anext(groups)).task_id for _ in range(count)]


async def test_weights_mix_environments_and_each_epoch_covers_the_split():
    async with create_host(*map(define_environment, "abc")) as host:
        groups = host.iter_groups(group_size=2, concurrency=2, weights={"a": 3, "b": 1}, where={"split": "train"})
        task_ids = await take_ids(groups, 20)
    assert Counter(task_ids) == {f"{name}{index}": count for name, count in [("a", 3), ("b", 1)] for index in range(5)}


async def test_seed_fixes_the_order():
    async with create_host() as host:
        first, again, other = [
            await take_ids(host.iter_groups(group_size=1, concurrency=1, seed=seed), 24) for seed in (1, 1, 2)
        ]
    assert first == again != other
    assert first[:12] != first[12:] and sorted(first[:12]) == sorted(first[12:])


async def test_slow_group_does_not_delay_others_and_a_busy_consumer_pauses_the_stream():
    started, ended = [], []

    async def play(episode):
        started.append(episode.task.task_id)
        try:
            if episode.task.task_id == started[0]:
                await asyncio.Event().wait()
        finally:
            ended.append(episode.task.task_id)

    async with create_host(define_environment("a", play, 100)) as host:
        task_ids = await take_ids(groups := host.iter_groups(group_size=2, concurrency=6), 5)
        assert started[0] not in task_ids
        await wait_until(lambda: len(ended) == 14)
        await asyncio.sleep(0.05)
        assert len(started) == 5 * 2 + 6
    assert len(ended) == len(started)
    assert [group async for group in groups] == []


async def test_skip_uniform_drops_counts_and_draws_less_often():
    played = Counter()

    async def play(episode):
        played[episode.task.task_id] += 1

    async with create_host(define_environment("a", play, 2)) as host:
        groups = host.iter_groups(group_size=2, concurrency=2, skip_uniform=True)
        assert await take_ids(groups, 64) == ["a1"] * 64
    assert groups.skipped_count == played["a0"] / 2 == 7


@pytest.mark.parametrize("skip_uniform", [False, True])
async def test_state_dict_resumes_the_same_order(skip_uniform):
    options = {"group_size": 2, "concurrency": 2, "weights": {"a": 2, "b": 1}, "skip_uniform": skip_uniform}
    async with create_host() as host:
        groups = host.iter_groups(**options)
        await take_ids(groups, 17)
        state = json.loads(json.dumps(groups.state_dict()))
        expected = await take_ids(groups, 40)
        resumed = host.iter_groups(**options)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert await take_ids(resumed, 40) == expected
        assert resumed.skipped_count == groups.skipped_count
        groups.load_state_dict(state)
        assert await take_ids(groups, 40) == expected


async def test_resume_plays_the_groups_that_were_open():
    async with create_host() as host:
        groups = host.iter_groups(group_size=1, concurrency=4)
        task_ids = await take_ids(groups, 3)
        resumed = host.iter_groups(group_size=1, concurrency=1)
        resumed.load_state_dict(groups.state_dict())
        assert len({*task_ids, *await take_ids(resumed, 9)}) == 12
        with pytest.raises(gh.ConfigurationError, match="not a result of state_dict"):
            resumed.load_state_dict({"seed": "x"})
        other_split = host.iter_groups(where="split=test")
        other_split.load_state_dict(groups.state_dict())
        with pytest.raises(gh.ConfigurationError, match="for other tasks of 'a'"):
            await anext(other_split)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"aa": 1}}, "no environment 'aa'"),
        ({"weights": {"a": -1}}, "weights"),
        ({"weights": {"a": 0}}, "positive weight"),
        ({"where": {"split": "tset"}}, "tset"),
        ({"concurrency": 0}, "concurrency"),
        ({"group_size": 1, "skip_uniform": True}, "raise group_size"),
    ],
)
async def test_invalid_arguments(options, message):
    async with create_host() as host:
        with pytest.raises((gh.ConfigurationError, gh.HostError), match=message):
            await anext(host.iter_groups(**options))


async def test_broken_environment_in_a_mix_stops_the_stream():
    async def fail(episode):
        raise RuntimeError("a bug")

    async with create_host(define_environment("a"), define_environment("b", fail)) as host:
        groups = host.iter_groups(group_size=2, concurrency=2, skip_uniform=True)
        with pytest.raises(gh.ConfigurationError, match=r"20 groups of b in a row failed: .*a bug"):
            await take_ids(groups, 100)
    assert groups.state_dict()["environments"]["b"]["backoffs"] == {}


async def test_stream_continues_after_the_model_is_corrected():
    not_found = ScriptedModel.http(404, {"error": {"message": "The model `typo` does not exist.", "code": 404}})
    async with (
        ScriptedModel(lambda body: not_found if body["model"] == "typo" else "Done.") as model,
        gh.Host(["example_counter"], model_url=model.url) as host,
    ):
        groups = host.iter_groups(group_size=1, concurrency=2, model="typo")
        with pytest.raises(gh.ConfigurationError, match="typo"):
            await anext(groups)
        groups.model = "step-1"
        assert (await anext(groups)).rollouts[0]["run"]["setup"]["model"] == "step-1"


async def test_client_waits_for_a_restarted_host(monkeypatch, caplog):
    monkeypatch.setattr("gym_host_eval.groups.iterator.OUTAGE_POLL_SECONDS", 0.02)
    plugins = [define_environment("a")]
    async with AsyncExitStack() as first_host:
        url = await first_host.enter_async_context(serve(plugins, agent="reference"))
        async with gh.Client(url, retries=0) as client:
            groups = client.iter_groups(group_size=1, concurrency=1, where=["split=train"])
            task_ids = await take_ids(groups, 1)
            await first_host.aclose()
            remaining = asyncio.create_task(take_ids(groups, 4))
            await wait_until(lambda: "The host is unavailable" in caplog.text)
            async with serve(plugins, agent="reference", port=urlsplit(url).port):
                assert len({*task_ids, *await remaining}) == 5
