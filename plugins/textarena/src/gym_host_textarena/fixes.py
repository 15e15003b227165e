"""Fixes for games whose reward contradicts their rules. Each patches one game instance."""

from collections.abc import Callable
from typing import Any


def _patch_bandit(env: Any) -> None:
    """Bandit never detects a correct choice, and rewards the regret: 0 for the best button, most for the worst."""
    set_outcome = env.state.set_outcome

    def set_corrected_outcome(reward: float, reason: str) -> None:
        is_best = reward == 0
        set_outcome(float(is_best), "You chose the best button." if is_best else reason)

    env.state.set_outcome = set_corrected_outcome


def _patch_blackjack(env: Any) -> None:
    """A draw counts as half a win for a player who gives up, and as nothing for one who plays to the end."""
    env._get_percentage_completion = lambda: env.state.game_state["results_summary"]["win"] / env.num_hands


def _patch_cryptarithm(env: Any) -> None:
    """At the move limit, Cryptarithm rewards each letter that has a digit, correct or not."""
    set_outcome = env.state.set_outcome
    env.state.set_outcome = lambda reward, reason: set_outcome(float(reward == 1), reason)


def _patch_set(env: Any) -> None:
    """The game accepts the same card three times as a Set."""
    parse = env._parse_action
    env._parse_action = lambda action: None if len(set(cards := parse(action) or ())) == 1 else cards


def _patch_initial_progress(env: Any) -> None:
    """These games reward the progress that the start position already has. Rescale it, so that the start is 0."""
    get_progress = env._get_percentage_completion
    initial = get_progress()
    env._get_percentage_completion = lambda: max(get_progress() - initial, 0) / (1 - initial) if initial < 1 else 0


FIXES: dict[str, Callable[[Any], None]] = {
    **dict.fromkeys(("2048", "PegJump", "RushHour"), _patch_initial_progress),
    "Bandit": _patch_bandit,
    "Blackjack": _patch_blackjack,
    "Cryptarithm": _patch_cryptarithm,
    "Set": _patch_set,
}
