"""How episodes end, and what is cleaned up."""

import asyncio
import math

import pytest

from gym_host import EpisodeError, Grade, Host
from gym_host.testing import ScriptedModel
from helpers.environments import define_environment
from helpers.fake_clock import LIMIT
from helpers.servers import http_host, open_episode, submit_turn
from helpers.waiting import wait_until


def make_environment(finish, cleaned=None):
    """An environment that takes one turn and returns `finish()`. Its cleanups append their names to `cleaned`."""

    async def run(self, request, cleanup):
        for name in ("first", "second"):
            cleanup.register_cleanup(name, lambda name=name: cleaned is None or cleaned.append(name))
        agent = await self.seed_agent(request, None, cleanup)
        await agent.respond()
        return finish()

    return define_environment(run)


def make_raiser(error):
    def finish():
        raise error

    return finish


def return_nan_grade():
    grade = Grade(reward=1)
    grade.reward = math.nan
    return grade


def return_passing_grade():
    return Grade(reward=1)


async def get_final_state(environment, **limits):
    async with Host([environment], **limits) as host:
        return await (await host.open_episode()).turn("Done.")


@pytest.mark.parametrize(
    ("finish", "expected_message", "terminal"),
    [
        (make_raiser(ZeroDivisionError("oops")), "ZeroDivisionError: oops", True),
        (make_raiser(ConnectionResetError("gone")), "gone", False),
        (make_raiser(SystemExit(3)), "SystemExit", True),
        (make_raiser(asyncio.CancelledError()), "cancelled", False),
        (make_raiser(EpisodeError("the judge is down")), "the judge is down", False),
        (make_raiser(EpisodeError("bad row", terminal=True)), "bad row", True),
        (lambda: Grade(reward=math.nan), "finite", True),
        (return_nan_grade, "NaN", True),
        (lambda: Grade(reward=1, thing=object()), "thing", True),
        (lambda: Grade(reward=1, tool_calls=[]), "rename", True),
        (lambda: 1.0, "must return a Grade, not float", True),
    ],
)
async def test_grader_error_fails_the_episode_without_a_reward(finish, expected_message, terminal):
    cleaned = []
    state = await get_final_state(make_environment(finish, cleaned))
    assert (state.status, state.result) == ("failed", None)
    assert expected_message in state.failure.failure_reason
    assert (state.failure.terminal, state.failure.stage) == (terminal, "verification")
    assert cleaned == ["second", "first"]


async def test_nan_in_an_extra_grade_field_becomes_null():
    grade = Grade(reward=0.5, precision=math.nan, parts={"style": [math.inf, 1.5]}, note="NaN")
    result = (await get_final_state(make_environment(lambda: grade))).result
    assert (result.reward, result.precision, result.parts, result.note) == (0.5, None, {"style": [None, 1.5]}, "NaN")


async def test_extra_grade_fields_are_in_the_result():
    result = (await get_final_state(make_environment(lambda: Grade(reward=0.5, mask_sample=True, why="half")))).result
    assert (result.reward, result.mask_sample, result.why) == (0.5, True, "half")


@pytest.mark.parametrize("ending", ["graded", "deleted", "idle_timeout", "episode_timeout", "shutdown"])
async def test_cleanups_run_once_in_reverse_on_every_ending(clock, ending):
    cleaned = []
    limits = {ending: LIMIT} if ending.endswith("timeout") else {}
    async with Host([make_environment(return_passing_grade, cleaned)], **limits) as host:
        episode = await host.open_episode()
        if ending == "graded":
            await episode.turn("Done.")
        elif ending == "deleted":
            await episode.close()
            await episode.close()
        elif limits:
            clock.advance(LIMIT)
            await wait_until(lambda: cleaned)
            failure = (await episode.refresh()).failure
            assert (failure.failure_kind, failure.terminal) == (ending, False)
    assert cleaned == ["second", "first"]


async def test_client_disconnect_from_run_ends_the_episode():
    cleaned, requested = [], asyncio.Event()

    async def respond_late(body):
        requested.set()
        await wait_until(lambda: cleaned)
        return "Too late."

    async with (
        ScriptedModel(respond_late) as model,
        http_host(make_environment(return_passing_grade, cleaned), model_url=model.url) as http,
    ):
        request = asyncio.create_task(http.post("/run", json={"task_id": "t"}))
        await requested.wait()
        request.cancel()
        await wait_until(lambda: cleaned == ["second", "first"])


async def test_failed_or_hanging_cleanup_is_isolated_and_retried_on_close():
    ran = []

    def fail_once():
        ran.append("flaky")
        if ran.count("flaky") == 1:
            raise OSError("busy")

    async def hang_once():
        ran.append("hanging")
        if ran.count("hanging") == 1:
            await asyncio.Event().wait()

    async def run(self, request, cleanup):
        cleanup.register_cleanup("sound", lambda: ran.append("sound"))
        cleanup.register_cleanup("flaky", fail_once)
        cleanup.register_cleanup("hanging", hang_once)
        await (await self.seed_agent(request, None, cleanup)).respond()
        return Grade(reward=1)

    async with Host([define_environment(run)], cleanup_timeout=0.3) as host:
        episode = await host.open_episode()
        assert (await episode.turn("Done.")).result.reward == 1
        await episode.close()
        await episode.close()
    assert ran == ["hanging", "flaky", "sound", "hanging", "flaky"]


async def test_caught_model_outage_still_fails_the_episode():
    async def run(self, request, cleanup):
        try:
            await (await self.seed_agent(request, None, cleanup)).respond()
        except EpisodeError:
            return Grade(reward=0)

    async with (
        ScriptedModel([ScriptedModel.http(503)]) as model,
        http_host(define_environment(run), model_url=model.url, model_retries=0) as http,
    ):
        answer = (await http.post("/run", json={"task_id": "t"})).json()
    assert "reward" not in answer
    assert answer["_ng_failure_terminal"] is False


async def test_each_episode_gets_a_copy_of_the_task():
    async def run(self, request, cleanup):
        request.task.seen.append(1)
        return Grade(reward=len(request.task.seen))

    async with Host([define_environment(run, rows=[{"task_id": "t", "seen": []}])]) as host:
        assert [(await host.open_episode()).state.result.reward for _ in range(2)] == [1, 1]


async def test_idle_timeout_releases_episode_slots(clock):
    cleaned = []
    async with Host(
        [make_environment(return_passing_grade, cleaned)], max_episodes=2, idle_timeout=LIMIT, queue_timeout=LIMIT
    ) as host:
        for _ in range(2):
            await host.open_episode()
        queued = asyncio.create_task(host.open_episode())
        assert not (await asyncio.wait([queued], timeout=0.05))[0]
        clock.advance(LIMIT)
        await queued
        assert cleaned[:2] == ["second", "first"]
        clock.advance(LIMIT)
        await wait_until(lambda: len(cleaned) == 6)
    assert len(cleaned) == 6


@pytest.mark.parametrize("limit", [{"max_queued": 0}, {"queue_timeout": 0.05}])
async def test_host_at_max_episodes_returns_503_with_retry_after(limit):
    async with http_host("example_counter", agent="reference", max_episodes=1, **limit) as http:
        state, _ = await open_episode(http)
        refused = await http.post("/v1/episodes")
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert (await http.post("/run", json={"task_id": "add-3"})).json()["_ng_failure_terminal"] is False
        await submit_turn(http, state)
        await open_episode(http)
