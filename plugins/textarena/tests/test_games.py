"""Handling of invalid moves, and rewards for junk and for stopping early."""

import asyncio
import itertools

import pytest
import textarena
from hypothesis import given, settings
from hypothesis import strategies as st

from gym_host_textarena.catalog import (
    ALL_GAME_IDS,
    DEFAULT_GAME_IDS,
    IDLE_REWARDS,
    SLOW_TO_START,
    get_family,
    is_solvable,
)
from gym_host_textarena.game import MAX_MOVE_LENGTH, Game

FAST_GAME_IDS = [game for game in ALL_GAME_IDS if game not in SLOW_TO_START]
NO_LIGHTS_SEED, FEW_LIGHTS_SEED = 10067, 107  # for LightsOut
HUGE_NUMBER = "9" * 5000
UNPARSEABLE_MOVES = [
    f"[{HUGE_NUMBER}]",
    f"[{HUGE_NUMBER} 1]",
    f"[{HUGE_NUMBER} 1 b]",
    f"[{HUGE_NUMBER} 1 1]",
    f"[h {HUGE_NUMBER} 1]",
    "[², 1, 2]",
    "\0",
    "[\n]",
]
WORDS = st.sampled_from([*"0123 4,+-*/²٣ACXOSh", "12", "up", "left", "red", "hit", "stand", "continue", HUGE_NUMBER])
MOVES = st.builds(str.join, st.sampled_from([" ", ", ", ""]), st.lists(WORDS, max_size=4)) | st.text(max_size=9)


def start_game(game, seed=0, fixes=True):
    return asyncio.run(Game.start(game, seed, fixes=fixes))


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(FAST_GAME_IDS), st.integers(0, 2**70), st.booleans(), st.lists(MOVES, max_size=12))
def test_arbitrary_moves_end_with_bounded_reward(game_id, seed, fixes, moves):
    game = start_game(game_id, seed, fixes)
    for move in moves:
        if not game.is_over:
            assert game.read_new_text()
            game.play(move)
    game.forfeit()
    assert game.is_over and game.end_reason and -24 <= game.reward <= 20


@pytest.mark.parametrize("game_id", DEFAULT_GAME_IDS)
async def test_unparseable_move_is_invalid(game_id):
    for move in UNPARSEABLE_MOVES:
        game = await Game.start(game_id, 0, fixes=True)
        game.play(move)
        assert game.read_new_text().count("You attempted an invalid move") == 1, move[:20]
        game.play(move)
        assert game.forfeited


@pytest.mark.parametrize("game_id", FAST_GAME_IDS)
async def test_immediate_forfeit_gets_at_most_idle_reward(game_id):
    for seed in range(8):
        game = await Game.start(game_id, seed, fixes=True)
        game.forfeit()
        assert game.reward <= IDLE_REWARDS[get_family(game_id)] + 1e-9


@pytest.mark.parametrize("game", ["Countdown", "Cryptarithm", "Slitherlink", "ThreeCardMonte"])
async def test_string_reward_counts_as_zero(play_game, game):
    result = await play_game(game, ["what?", "what?", "never asked for"])
    assert (result.reward, result.forfeited, result.stop_reason) == (0, True, "completed")
    assert "action" in result.ending


@pytest.mark.parametrize(
    ("game", "moves", "reward"),
    [("Secretary", ["[continue]"], -1), ("PegJump", ["[12 5]"], 1 / 13), ("Cryptarithm", ["[S 1]", "[E 2]"], 0)],
)
async def test_stopping_gets_same_reward_as_invalid_moves(play_game, game, moves, reward):
    stopped, forfeited = await play_game(game, moves), await play_game(game, [*moves, "?", "?"])
    assert stopped.reward == forfeited.reward == pytest.approx(reward)
    assert "stopped" in stopped.ending and "Invalid Move" in forfeited.ending


async def test_only_the_end_of_a_very_long_reply_is_read(play_game):
    """These games' regexes would take minutes on the whole reply."""
    for game, start in (("PegJump", "[1"), ("TowerOfHanoi", "[A")):
        assert (await play_game(game, [start + " " * 1_000_000 + "?"])).forfeited
    assert (await play_game("Bandit", ["[" * 1_000_000])).forfeited
    assert (
        await play_game("TowerOfHanoi", ["so " * MAX_MOVE_LENGTH + "[A C][A B][C B][A C][B A][B C][A C]"])
    ).reward == 1


@pytest.mark.parametrize("fixes", [True, False])
async def test_bandit_rewards_best_button(play_game, fixes):
    means = (await Game.start("Bandit-v0", 0, fixes=False))._state.game_state["ground_truth"]
    best, worst = max(means, key=means.get), min(means, key=means.get)
    rewards = [
        (await play_game("Bandit", ["[red]"] * 20 + [f"[{last}]"], fixes=fixes)).reward for last in (best, worst)
    ]
    assert rewards == ([1, 0] if fixes else [0, means[best] - means[worst]])


async def test_stopping_blackjack_early_never_increases_reward(play_game):
    gains = {}
    for fixes, seed in itertools.product((True, False), range(12)):
        early, complete = [
            await play_game("Blackjack", ["[Stand]"] * hands, seed=seed, fixes=fixes) for hands in (4, 5)
        ]
        gains[fixes] = max(gains.get(fixes, -1), early.reward - complete.reward)
    assert gains[True] == 0 < gains[False]


@pytest.mark.parametrize(("fixes", "reward"), [(True, 0), (False, 7 / 8)])
async def test_cryptarithm_does_not_reward_wrong_digits(play_game, fixes, reward):
    moves = [f"[{letter} {digit}]" for digit, letter in enumerate("SENDMOR", 1)] + ["[S 1]"] * 100
    assert (await play_game("Cryptarithm", moves, fixes=fixes)).reward == reward


@pytest.mark.parametrize(("fixes", "reward"), [(True, 0), (False, 20)])
async def test_set_rejects_same_card_three_times(play_game, fixes, reward):
    assert (await play_game("Set", ["[1, 1, 1]"] * 20, fixes=fixes)).reward == reward
    assert (await play_game("Set", ["[12, 12, 12]"] * 2, fixes=fixes)).reward == 0


@pytest.mark.parametrize("game_id", ["2048-v0", "PegJump-v0", "RushHour-v0"])
async def test_start_position_is_not_progress(game_id):
    rewards = {True: [], False: []}
    for fixes, seed in itertools.product(rewards, range(4)):
        game = await Game.start(game_id, seed, fixes=fixes)
        game.forfeit()
        rewards[fixes].append(game.reward)
    assert set(rewards[True]) == {0} and max(rewards[False]) > 0


async def test_is_solvable_matches_parity_of_fifteen_puzzle_board():
    """A board is solvable if its permutation has the parity of the empty cell's distance from the last cell."""
    for seed in range(40):
        tiles = [
            tile or 16 for row in (await Game.start("FifteenPuzzle-v0", seed, fixes=True))._env.board for tile in row
        ]
        swap_count = sum(first > second for first, second in itertools.combinations(tiles, 2))
        distance = 6 - sum(divmod(tiles.index(16), 4))
        assert is_solvable("FifteenPuzzle-v0", seed) == (swap_count % 2 == distance % 2)


async def test_fifteen_puzzle_can_be_won():
    game = await Game.start("FifteenPuzzle-v0", 0, fixes=False)
    game._env.board[:] = [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12], [13, 14, None, 15]]
    game.play("[left]")
    assert (game.is_over, game.reward, game.forfeited) == (True, 1, False)


async def test_lights_out_starts_at_a_seed_that_leaves_no_light_on(play_game):
    with pytest.raises(ZeroDivisionError):
        textarena.make("LightsOut-v0").reset(num_players=1, seed=NO_LIGHTS_SEED)
    assert (await play_game("LightsOut", ["?"], seed=NO_LIGHTS_SEED)).reward == 0


async def test_lights_out_stays_above_the_lowest_reward(play_game):
    moves = ["[1 1]", "[1 3]", "[3 1]", "[3 3]", "[2 2]"]
    rewards = [
        (await play_game("LightsOut", moves, seed=FEW_LIGHTS_SEED, fixes=fixes)).reward for fixes in (True, False)
    ]
    assert rewards[1] < rewards[0] == -1


async def test_several_moves_in_one_reply_are_played_in_the_order_written():
    """TextArena plays them in an order that depends on PYTHONHASHSEED."""
    game = await Game.start("LogicPuzzle-v0", 0, fixes=False)
    grid = next(iter(game._env.game_board.values()))
    moves = [f"[{name} {item} X]" for name, items in grid.items() for item in items]
    game.play(" ".join(moves))
    assert [line for line in game.read_new_text().splitlines() if "is valid" in line] == [
        f"[GAME] {move} is valid." for move in moves
    ]

    game = await Game.start("Crosswords-v0", 0, fixes=False)
    rows = game._state.game_state["solution"]
    moves = [f"[{r} {c} {cell}]" for r, row in enumerate(rows) for c, cell in enumerate(row) if cell != "."]
    game.play("".join([*moves[:5], "[99 99 a]", *moves[5:]]))
    game.forfeit()
    assert game.reward == 5 / len(moves)


async def test_fixes_are_on_by_default(play_game):
    assert (await play_game("Set", ["[1, 1, 1]"] * 20)).reward == 0
