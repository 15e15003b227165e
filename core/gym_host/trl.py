"""Adapters for TRL's trainers: the documented names of the built-in package `gym_host_trl`."""

from gym_host_trl import EnvironmentFactory, RolloutFunc, environment_factory, episode_reward, rollout_func

__all__ = ["EnvironmentFactory", "RolloutFunc", "environment_factory", "episode_reward", "rollout_func"]
