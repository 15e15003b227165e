"""A gym-host server's tasks as an RL dataset for tinker-cookbook."""

from gym_host_tinker.dataset import GymHostDatasetBuilder

__all__ = ["GymHostDatasetBuilder"]
