import nltk
import pytest

import gym_host as gh


@pytest.fixture(autouse=True)
def forbid_nltk_download(monkeypatch):
    monkeypatch.setattr(nltk, "download", lambda *_, **__: pytest.fail("a game tried to download NLTK's data"))


@pytest.fixture
def play_game():
    """`await play_game(game, moves)` gives the result. The player stops after its last move."""

    async def play_game(game, moves, *, seed=0, **settings):
        async with gh.Host(["textarena"], settings={"size": 1, **settings}) as host:
            episode = await host.open_episode(task={"game": game, "seed": seed})
            for number, move in enumerate(moves, 1):
                state = await episode.turn(move, stop=number == len(moves))
                if state.status != "waiting":
                    break
            assert state.status == "finished", state
            return state.result

    return play_game
