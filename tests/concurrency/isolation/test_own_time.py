"""Time limits exclude the delay that other episodes cause. The clock is real, and normal work is far below them."""

import asyncio
import inspect
import itertools
import json
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host import EpisodeError, Grade, Host, ModelClient, ModelSettings, episode_tool
from gym_host.concurrency.spans import Spans
from helpers.commands import run_gym_host
from helpers.environments import define_environment, define_tool_environment


class Tools:
    @episode_tool
    async def quick(self) -> None:
        await asyncio.sleep(0.05)

    @episode_tool
    async def short_timeout(self) -> None:
        async with asyncio.timeout(0.5):
            for _ in range(5):
                await asyncio.sleep(0.01)

    @episode_tool
    async def block_loop(self) -> None:
        for _ in range(300):
            time.sleep(0.1)
            await asyncio.sleep(0)

    @episode_tool
    def sleep(self) -> None:
        time.sleep(0.1)

    @episode_tool
    async def sleep_in_thread(self) -> None:
        await asyncio.to_thread(self.sleep)

    @episode_tool
    async def sleep_in_many_threads(self) -> None:
        await asyncio.gather(*(asyncio.to_thread(self.sleep) for _ in range(50)))

    @episode_tool
    def compute(self) -> None:
        started = time.thread_time()
        while time.thread_time() - started < 0.05:
            pass


async def slow_grader(self, request, cleanup):
    await (await self.seed_agent(request, None, cleanup)).respond()
    time.sleep(1.5)
    return Grade(reward=1)


def create_host(*others, **limits):
    return Host([define_tool_environment(Tools), define_environment(slow_grader, "slow"), *others], **limits)


async def gather_with_slow_grader(host, *work):
    slow = await host.open_episode(environment="slow")
    return (await asyncio.gather(*work, slow.turn("Done.")))[:-1]


async def play_tool_call(episode, tool):
    await episode.call(tool)
    return await episode.turn("Done.")


async def open_episodes(host, count):
    return [await host.open_episode(environment="test") for _ in range(count)]


def get_statuses(states):
    return {call["status"] for state in states for call in state.result.tool_calls}


@pytest.mark.parametrize("limit", ["tool_timeout", "episode_timeout", "idle_timeout"])
async def test_blocking_grader_is_logged_and_does_not_time_out_other_episodes(limit, caplog):
    async with create_host(**{limit: 1}) as running:
        states = await gather_with_slow_grader(
            running, *(play_tool_call(episode, "quick") for episode in await open_episodes(running, 15))
        )
    assert get_statuses(states) == {"ran"} and {state.result.stop_reason for state in states} == {"completed"}
    line = inspect.getsourcelines(slow_grader)[1] + 2
    assert f"of slow is holding the event loop, and so every episode, at {__file__}, line {line}." in caplog.text


async def test_blocking_grader_does_not_time_out_other_model_calls_or_cleanups(gym_model):
    async def answer(body):
        await asyncio.sleep(0.05)
        return "1"

    settings, cleaned = ModelSettings(url=gym_model(answer).url, timeout=1, retries=0), []

    async def clean():
        await asyncio.sleep(0.05)
        cleaned.append(True)

    async def run(self, request, cleanup):
        cleanup.register_cleanup("slow", clean)
        answer = (await (await self.seed_agent(request, None, cleanup)).respond()).answer
        return Grade(reward=float(await judge.text("Well?")) if answer == "Judge." else 1)

    async with (
        ModelClient(settings) as judge,
        create_host(define_environment(run, "judged"), cleanup_timeout=1) as running,
    ):
        await judge.text("So that its library is loaded.")
        turns = [(await running.open_episode(environment="judged")).turn(text) for text in ("Judge.", "Done.")]
        assert [state.result.reward for state in await gather_with_slow_grader(running, *turns)] == [1, 1]
    assert cleaned == [True, True]


async def test_blocking_the_loop_counts_towards_the_calls_own_timeout():
    async with create_host(tool_timeout=0.5) as running:
        blocker, neighbour = await open_episodes(running, 2)
        states = await asyncio.gather(play_tool_call(blocker, "block_loop"), play_tool_call(neighbour, "quick"))
    assert [get_statuses([state]) for state in states] == [{"timed_out"}, {"ran"}]


@pytest.mark.slow
@pytest.mark.parametrize(("tool", "threads"), [("sleep", 1), ("sleep_in_thread", 1), ("compute", 24)])
async def test_waiting_for_a_thread_or_the_gil_is_excluded_from_tool_timeout(tool, threads):
    async with create_host(tool_timeout=0.7, tool_threads=threads) as running:
        episodes = await open_episodes(running, max(threads, 12))
        assert get_statuses(await asyncio.gather(*(play_tool_call(episode, tool) for episode in episodes))) == {"ran"}


async def test_queueing_behind_own_threads_counts_towards_tool_timeout():
    async with create_host(tool_timeout=0.3, tool_threads=1) as running:
        assert get_statuses([await play_tool_call(*await open_episodes(running, 1), "sleep_in_many_threads")]) == {
            "timed_out"
        }


async def test_episode_whose_own_thread_holds_the_gil_is_not_starved():
    def backtrack():
        started = time.thread_time()
        for length in itertools.count(15):
            re.fullmatch("(a+)+b", "a" * length)
            if time.thread_time() - started > 1:
                return

    async def run(self, request, cleanup):
        await (await self.seed_agent(request, None, cleanup)).respond()
        await asyncio.to_thread(backtrack)
        raise TimeoutError

    async with Host([define_environment(run)]) as running:
        assert (await (await running.open_episode()).turn("Done.")).failure.failure_kind == "environment_error"


async def test_plugin_timeout_caused_by_another_episode_is_a_retryable_failure():
    async with create_host() as running:
        [state] = await gather_with_slow_grader(
            running, play_tool_call(*await open_episodes(running, 1), "short_timeout")
        )
    assert (state.failure.failure_kind, state.failure.terminal) == ("starved", False)


async def test_call_that_exceeds_the_delay_limit_fails_as_starved(monkeypatch):
    monkeypatch.setattr("gym_host.tools.runner._MIN_DELAY_LIMIT", 0)
    monkeypatch.setattr("gym_host.tools.runner._MAX_DELAY_FACTOR", 1)
    async with create_host(tool_timeout=0.3, tool_threads=1) as running:
        episodes = await open_episodes(running, 12)
        await asyncio.gather(*(episode.call("sleep") for episode in episodes), return_exceptions=True)
        assert (await episodes[-1].turn("Done.")).failure.failure_kind == "starved"


async def test_timeout_without_contention_is_an_environment_error():
    async def run(self, request, cleanup):
        raise TimeoutError

    async with create_host(define_environment(run, "late")) as running:
        with pytest.raises(EpisodeError) as raised:
            await running.open_episode(environment="late")
    assert raised.value.kind == "environment_error"


STARVING = """
from gym_host import *

class Starving(Environment):
    name = "starving"
    def tasks(self): return [{"task_id": "once"}, {"task_id": "always"}]
    async def solve(self, task, turn): ...
    async def run(self, request, cleanup):
        await (await self.seed_agent(request, None, cleanup)).respond("Go.")
        if request.task.task_id == "always" or not request.episode_id.attempt:
            raise EpisodeError("no turn came", kind="starved")
        return Grade(reward=1)

gym_environments = hookimpl(lambda: [Starving])
"""


def test_starved_attempts_are_excluded_from_mean_reward_floor(tmp_path):
    (plugin := tmp_path / "starving.py").write_text(STARVING)
    summary = json.loads(
        run_gym_host("eval", "--plugin", plugin, "--agent", "reference", "--retries", 1, "--json").stdout
    )
    assert (summary["mean_reward_floor"], summary["failure_kinds"], summary["played_again"]) == (1, {"starved": 1}, 0)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), max_size=8), st.integers(0, 99))
def test_spans_add_up_to_the_seconds_that_they_cover(gaps_and_lengths, start):
    spans, covered, now = Spans(), [], 0
    for gap, length in gaps_and_lengths:
        now += gap + length
        spans.add(now, length)
        covered += range(now - length, now)
    assert spans.get_seconds_since(start) == sum(second >= start for second in covered)
