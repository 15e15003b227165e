"""The supported games. TextArena imports a game only in `make()`, and some games download data on import."""

import random
from difflib import get_close_matches
from itertools import combinations

from textarena.envs.registration import ENV_REGISTRY

IDLE_REWARDS = {
    "2048": 1 / 16,
    "Bandit": -1,
    "Blackjack": 0,
    "Countdown": 0,
    "Crosswords": 0,
    "Cryptarithm": 0,
    "FifteenPuzzle": 0,
    "FrozenLake": 0,
    "GuessTheNumber": 0,
    "LightsOut": 0,
    "LogicPuzzle": 0,
    "Mastermind": 0,
    "Minesweeper": 0,
    "PegJump": 1 / 14,
    "RushHour": 3 / 4,
    "Secretary": -1,
    "Set": 0,
    "Slitherlink": 0,
    "Sokoban": 0,
    "Sudoku": 0,
    "ThreeCardMonte": 0,
    "TowerOfHanoi": 0,
    "UltimateTexasHoldem": -1,
}
"""Maps each supported game to its maximum reward for making no move, over all variants, seeds and settings."""

SLOW_TO_START = frozenset({"RushHour-v0", "Sokoban-v0", "Sokoban-v0-medium", "Sudoku-v0-hard"})
"""These search for a puzzle, which takes from a tenth of a second to over half a minute."""

_UNSUPPORTED_REASONS = {
    **dict.fromkeys(("Hangman", "WordLadder", "WordSearch", "Wordle"), "it downloads NLTK's data whenever it loads"),
    **dict.fromkeys(("GuessWho", "TwentyQuestions"), "it calls a remote model, through OpenRouter"),
    "BabyAiText": "it needs the packages gym and babyai_text, which TextArena does not install",
    "Klondike": "its source has a syntax error",
}


def get_family(game_id: str) -> str:
    """Return the game's name without its version and variant: `Sudoku` for `Sudoku-v0-hard`."""
    return game_id.partition("-")[0]


DEFAULT_GAME_IDS = tuple(f"{name}-v0" for name in IDLE_REWARDS)
LONG_GAME_IDS = frozenset({"2048-v0", "UltimateTexasHoldem-v0"})
"""A win takes about 1,000 and 3,000 moves, and the default `--max-steps` is 100."""
ALL_GAME_IDS = tuple(
    key for key in ENV_REGISTRY if get_family(key) in IDLE_REWARDS and not key.endswith(("-raw", "-train"))
)
_IDS_BY_LOWERCASE_NAME = {key.lower(): key for key in ALL_GAME_IDS} | {
    get_family(key).lower(): key for key in DEFAULT_GAME_IDS
}


def is_solvable(game_id: str, seed: int) -> bool:
    """FifteenPuzzle shuffles its tiles uniformly, so half of its boards have the wrong parity."""
    if get_family(game_id) != "FifteenPuzzle":
        return True
    tiles = [*range(1, 16), 0]
    random.Random(seed).shuffle(tiles)
    inversion_count = sum(first > second for first, second in combinations(filter(None, tiles), 2))
    return (inversion_count + tiles.index(0) // 4) % 2 == 1


def resolve_game_id(name: str) -> str:
    """Return TextArena's id for a case-insensitive game name or id. Raises `ValueError` if it is not supported."""
    name = name.strip()[:100]
    if game_id := _IDS_BY_LOWERCASE_NAME.get(name.lower()):
        return game_id
    variants = [key for key in ENV_REGISTRY if get_family(key).lower() == get_family(name).lower()]
    if not variants:
        close_matches = get_close_matches(name.lower(), _IDS_BY_LOWERCASE_NAME, n=1)
        hint = (
            f"did you mean {_IDS_BY_LOWERCASE_NAME[close_matches[0]]}?"
            if close_matches
            else f"the games are {', '.join(IDLE_REWARDS)}"
        )
        raise ValueError(f"there is no game {name!r}; {hint}")
    game = get_family(variants[0])
    if game in IDLE_REWARDS:
        supported = ", ".join(key for key in variants if key in ALL_GAME_IDS)
        raise ValueError(f"{name!r} is not supported; the variants of {game} are {supported}")
    raise ValueError(
        f"{game} is not supported, because {_UNSUPPORTED_REASONS.get(game, 'it is not a single-player game')}"
    )
