"""The cases of `catalogues.py` for `textarena`: cheap games, so that the host's overhead is visible."""

import textarena

from catalogues import Case
from gym_host import Host

SIZE = 100


def make_case(game: str, moves: list[str], *, checks_memory: bool) -> Case:
    """The last of the moves ends the game, at any seed."""

    def run_direct(number: int) -> object:
        env = textarena.make(game)
        env.reset(num_players=1, seed=number % SIZE)
        for move in moves:
            env.get_observation()
            env.step(move)
        return env.close()

    async def run_hosted(host: Host, number: int) -> int:
        episode = await host.open_episode(task_id=f"{game}:{number % SIZE}")
        for move in moves:
            state = await episode.turn(move)
        assert state.result is not None and not state.result.forfeited
        return len(moves)

    return Case(game, {"games": game, "size": SIZE}, run_direct, run_hosted, checks_memory=checks_memory)


def get_cases() -> list[Case]:
    return [
        make_case("ThreeCardMonte-v0", ["[1]"], checks_memory=False),
        make_case("Blackjack-v0", ["[Stand]"] * 5, checks_memory=True),
        make_case("Bandit-v0", ["[red]"] * 21, checks_memory=False),
    ]
