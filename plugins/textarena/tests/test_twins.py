"""A game that is forked and killed at random steps ends as its uninterrupted twin does."""

import gym_host as gh
from helpers.commands import start_host  # noqa: F401
from helpers.twins import RestartableHost, check_twins


async def test_twins(start_host, tmp_path):  # noqa: F811
    def draw_steps(generator, task):
        if task["game"].startswith("2048"):  # it draws a new tile after every move
            return [f"[{move}]" for move in generator.choices(["up", "down", "left", "right"], k=10)]
        return [f"[{number}]" for number in generator.sample(range(1, 21), 8)]

    settings = ("--set", "games=2048-v0,GuessTheNumber-v0", "--set", "size=3")
    host = RestartableHost(start_host, tmp_path / "state", "--plugin", "textarena", *settings)
    assert len(set(await check_twins(host, draw_steps))) > 1


async def test_task_without_a_seed_has_a_new_puzzle_that_a_fork_keeps():
    async with gh.Host(["textarena"], settings={"size": 1}) as host:
        first, second = [await host.open_episode(task={"game": "FifteenPuzzle-v0"}) for _ in range(2)]
        assert (await first.fork()).input == first.input != second.input
