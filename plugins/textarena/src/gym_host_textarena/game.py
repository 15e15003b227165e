"""A wrapper around one TextArena game."""

import functools
import pickle
import random
from typing import Any, Self

import textarena
from textarena.wrappers import ActionFormattingWrapper

from gym_host import run_in_process
from gym_host_textarena.catalog import SLOW_TO_START, get_family
from gym_host_textarena.fixes import FIXES
from gym_host_textarena.isolation import isolate_game, use_random_generator

MAX_MOVE_LENGTH = 10_000
"""In characters. Some games' regexes take quadratic time in the length of a move."""
_INVALID_MOVE = ""
"""Every game rejects it."""


class Game:
    """A running game. It shares no state with other games."""

    def __init__(self, env: Any, generator: random.Random) -> None:
        self._env = ActionFormattingWrapper(env)
        self._state = env.state
        self._generator = generator
        # FifteenPuzzle calls this on a win, but only games of several players have it.
        env.state.set_winners = self._set_winners

    @classmethod
    async def start(cls, game_id: str, seed: int, *, fixes: bool) -> Self:
        isolate_game(game_id)
        if game_id in SLOW_TO_START:
            env, generator = pickle.loads(await run_in_process(_create_pickled_game, game_id, seed))
        else:
            env, generator = _create_game(game_id, seed)
        if fixes and (fix := FIXES.get(get_family(game_id))):
            fix(env)
        return cls(env, generator)

    @property
    def is_over(self) -> bool:
        return bool(self._state.done)

    @property
    def reward(self) -> float:
        """The final reward. Four games return an invalid-move message instead of a number, which counts as 0."""
        reward = self._state.rewards[0]
        return 0.0 if isinstance(reward, str) else float(reward)

    @property
    def end_reason(self) -> str:
        """The game's message about why it ended."""
        reward = self._state.rewards[0]
        return f"Invalid Move: {reward}" if isinstance(reward, str) else str(self._state.game_info[0]["reason"])

    @property
    def forfeited(self) -> bool:
        """Whether invalid moves ended the game."""
        return bool(self._state.game_info[0]["invalid_move"])

    def read_new_text(self) -> str:
        """Return the game's messages since the last call, without its echo of the player's move."""
        return "\n".join(
            f"[GAME] {text}"
            for sender, text, kind in self._state.get_current_player_observation()
            if sender == textarena.GAME_ID and kind is not textarena.ObservationType.PLAYER_ACTION
        )

    def play(self, move: str) -> None:
        with use_random_generator(self._generator):
            try:
                self._env.step(move[-MAX_MOVE_LENGTH:])
            except ValueError, IndexError:  # int() rejects a number, or Set gets the last card three times
                self._env.step(_INVALID_MOVE)

    def forfeit(self) -> None:
        """End the game, if it is running, by invalid moves. TextArena has no other way to resign."""
        for _ in range(self._state.error_allowance + 1):
            if not self.is_over:
                self.play(_INVALID_MOVE)

    def _set_winners(self, player_ids: list[int], reason: str) -> None:
        self._state.set_outcome(1.0, reason)


def _create_game(game_id: str, seed: int) -> tuple[Any, random.Random]:
    isolate_game(game_id)
    generator = random.Random(seed)
    with use_random_generator(generator):
        env = textarena.make(f"{game_id}-raw")
        try:
            env.reset(num_players=1, seed=seed)
        except ZeroDivisionError:  # LightsOut, when its shuffle leaves every light off
            return _create_game(game_id, seed + 2**32)
    return env, generator


@functools.lru_cache(maxsize=256)
def _create_pickled_game(game_id: str, seed: int) -> bytes:
    """Create the game in a subprocess, which caches the result for the task's other rollouts."""
    return pickle.dumps(_create_game(game_id, seed))
