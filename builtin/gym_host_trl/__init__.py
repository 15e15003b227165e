"""Training with TRL's GRPO trainers. Importing this does not import TRL."""

from gym_host_trl.factory import EnvironmentFactory, environment_factory
from gym_host_trl.rewards import episode_reward
from gym_host_trl.whole_episodes import RolloutFunc, rollout_func

__all__ = ["EnvironmentFactory", "RolloutFunc", "environment_factory", "episode_reward", "rollout_func"]
