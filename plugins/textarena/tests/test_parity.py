"""The same seed and moves give the text and the reward that TextArena itself gives."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

import gym_host as gh
from gym_host_textarena.catalog import ALL_GAME_IDS, get_family

TOO_SLOW = ("Sokoban-v0-medium", "Sudoku-v0-hard")
SEEDS = 3
RESCALED_GAMES = ("2048", "Bandit", "Blackjack", "PegJump", "RushHour")


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    path = tmp_path_factory.mktemp("upstream") / "games.json"
    games = [game for game in ALL_GAME_IDS if game not in TOO_SLOW]
    script = Path(__file__).with_name("record_upstream.py")
    subprocess.run([sys.executable, script, path, str(SEEDS), *games], check=True, stdout=subprocess.DEVNULL)
    return json.loads(path.read_text())


def get_move_echoes(move):
    """The ways in which games repeat the player's move. The last comes from arguments in the wrong order."""
    move = move if "[" in move else f"[{move}]"
    return ["", f"\n[Player] {move}", f"\n[GAME] {move}", "\n[Player ObservationType.PLAYER_ACTION] 0"]


def get_expected_reward(recording, fixes):
    reward = recording["reward"]
    if isinstance(reward, str):
        return 0
    return max(reward, -1) if fixes else reward


@pytest.mark.parametrize("fixes", [False, True])
async def test_interleaved_episodes_match_sequential_upstream_games(recordings, fixes, capfd):
    assert len(recordings) >= 64
    rng = random.Random(0)
    async with gh.Host(["textarena"], settings={"games": "all", "size": SEEDS, "fixes": fixes}) as host:
        active_games = []
        for recording in recordings:
            episode = await host.open_episode(task={"game": recording["game"], "seed": recording["seed"]})
            assert episode.messages == [{"role": "user", "content": recording["texts"][0].removeprefix("\n")}]
            active_games.append((recording, episode, 0))
        while active_games:
            recording, episode, turn = active_games.pop(rng.randrange(len(active_games)))
            label, move = (recording["game"], recording["seed"], turn), recording["moves"][turn]
            random.seed(turn)  # as another plugin may
            before = random.getstate()
            state = await episode.turn(move)
            assert random.getstate() == before
            if turn + 1 < len(recording["moves"]):
                [message] = state.messages
                assert recording["texts"][turn + 1] in [
                    f"{echo}\n{message['content']}" for echo in get_move_echoes(move)
                ], label
                active_games.append((recording, episode, turn + 1))
            elif not fixes or get_family(recording["game"]) not in RESCALED_GAMES:
                assert state.result.reward == get_expected_reward(recording, fixes), label
    assert capfd.readouterr().out == ""  # RushHour and LogicPuzzle print


def test_recordings_cover_wins_losses_and_string_rewards(recordings):
    assert len({get_family(recording["game"]) for recording in recordings if recording["reward"] == 1}) >= 8
    assert any(recording["reward"] == -1 for recording in recordings)
    string_reward_games = {
        get_family(recording["game"]) for recording in recordings if isinstance(recording["reward"], str)
    }
    assert string_reward_games and string_reward_games <= {"Countdown", "Cryptarithm", "Slitherlink", "ThreeCardMonte"}
