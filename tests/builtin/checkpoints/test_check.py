"""`gym-host check` on environments that do and do not restore."""

import random
import re

import gym_host as gh
from gym_host.testing import check_plugin
from helpers.restorable_plugin import TASKS, Tickets


def define_guessing(draw_secret, *, has_solution=True, restorable=True):
    @gh.environment(tasks=TASKS, restorable=restorable)
    async def guessing(episode):
        secret = draw_secret(episode)

        async def ping() -> str:
            """Return a constant."""
            return "pong"

        async def reveal() -> int:
            """Return the secret, if the environment has a solution."""
            return secret if has_solution else 0

        turn = await (await episode.agent(tools=[ping, reveal])).respond()
        return turn.text == str(secret)

    async def solve(task, turn):
        await turn.call("ping")
        return (await turn.call("reveal")).output

    if has_solution:
        guessing.solution(solve)
    return guessing


def get_section(environment):
    try:
        report = check_plugin([environment], disable="nemo_gym")
    except AssertionError as error:
        report = str(error)
    return re.search(r"^\w+ +guessing: a fork restores its parent's state\n(?: .*\n)*", report, re.MULTILINE)[0]


def test_secret_from_episode_random_passes():
    assert get_section(define_guessing(lambda episode: episode.random.randrange(10**6, 10**9))).startswith("ok")


def test_difference_that_the_replay_check_finds_is_not_repeated():
    section = get_section(define_guessing(lambda _: random.randrange(10**6, 10**9)))
    assert section.startswith("skip") and "does not restore" in section and "episode.random" in section


def test_snapshot_that_omits_state_is_named():
    class Forgetful(Tickets):
        def __init__(self):
            self.issued, self.count = [], 0

        @gh.episode_tool
        async def issue(self) -> int:
            """Count a call."""
            self.count += 1
            return self.count

    @gh.environment(tasks=TASKS)
    async def guessing(episode):
        await (await episode.agent(tools=Forgetful())).respond()
        return 0

    assert "the variable Forgetful.count has another value" in get_section(guessing)


def test_hidden_state_that_no_output_shows_is_named():
    section = get_section(define_guessing(lambda _: random.randrange(10**6, 10**9), has_solution=False))
    assert section.startswith("warn") and "the variable secret has another value" in section


def test_unrestorable_environment_is_skipped():
    assert get_section(define_guessing(lambda _: 10**6, restorable=False)).startswith("skip")
