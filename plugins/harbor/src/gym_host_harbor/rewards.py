"""Parses the reward files that tests write, and combines the rewards of a task's steps."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import mean

Rewards = dict[str, float]
"""Rewards by name. The key `reward` is always present."""


REWARD_FILES = ("reward.json", "reward.txt")


@dataclass(frozen=True, slots=True)
class SolutionResult:
    """What the tests wrote for one step of a task's own solution."""

    reward: float
    reward_files: list[str]


def read_bounded_rewards(
    files: Mapping[str, bytes], solution: SolutionResult | None, max_reward: float | None
) -> Rewards:
    """Like `read_rewards`, but distrust what the solution did not produce, since the code under test may write it."""
    if solution is None:
        rewards = read_rewards(files)
    elif trusted_files := {name: files[name] for name in solution.reward_files if name in files}:
        rewards = read_rewards(trusted_files)
    else:
        raise ValueError(f"wrote no {' or '.join(solution.reward_files)} in /logs/verifier")
    limit = solution.reward if max_reward is None and solution else max_reward
    if limit is None:
        return rewards
    if limit <= 1 < rewards["reward"]:  # not on the task's scale, so it earns nothing
        raise ValueError(f"wrote the reward {rewards['reward']:g}, which exceeds {limit:g}; see --set max_reward=")
    return rewards | {"reward": min(rewards["reward"], limit)}


def read_rewards(files: Mapping[str, bytes]) -> Rewards:
    """Parse the reward files. The message of a `ValueError` completes a sentence that starts with "the tests"."""
    if "reward.json" not in files:
        if "reward.txt" not in files:
            raise ValueError("wrote no reward.txt or reward.json in /logs/verifier")
        return _parse_reward_file("reward.txt", files)
    rewards = _parse_reward_file("reward.json", files)
    if "reward" in rewards:
        return rewards
    if len(rewards) > 1 and "reward.txt" in files:
        return _parse_reward_file("reward.txt", files) | rewards
    if len(rewards) > 1 and not all(0 <= value <= 1 for value in rewards.values()):  # such as `passed` and `total`
        raise ValueError(
            f"wrote a reward.json with no `reward`, and numbers outside 0 to 1 that have no mean: {str(rewards)[:100]}"
        )
    return {"reward": mean(rewards.values())} | rewards


def _parse_reward_file(name: str, files: Mapping[str, bytes]) -> dict[str, float]:
    try:
        text = files[name].decode("utf-8-sig")
        parsed = json.loads(text) if name == "reward.json" else float(text)
        rewards = parsed if isinstance(parsed, dict) else {"reward": parsed}
        if rewards and all(isinstance(value, int | float) and math.isfinite(value) for value in rewards.values()):
            return {key: float(value) for key, value in rewards.items()}
    except ValueError, OverflowError, RecursionError:
        pass
    expected = "named finite numbers" if name == "reward.json" else "one finite number"
    raise ValueError(f"wrote a {name} that is not {expected}: {files[name][:100].decode(errors='replace')!r}")


def meets_thresholds(rewards: Rewards, thresholds: Mapping[str, float]) -> bool:
    return all(rewards.get(key, -math.inf) >= value for key, value in thresholds.items())


def combine_rewards(
    step_rewards: Sequence[Rewards], step_count: int, strategy: str, fallback_reward: float = 0.0
) -> Rewards:
    """Steps that did not run count as `fallback_reward`, so that stopping early cannot raise the score."""
    all_rewards = [*step_rewards, *[{"reward": fallback_reward}] * (step_count - len(step_rewards))]
    counted = all_rewards[-1:] if strategy == "final" else all_rewards
    keys = dict.fromkeys(key for rewards in counted for key in rewards)
    return {key: mean(rewards.get(key, 0.0) for rewards in counted) for key in keys}
