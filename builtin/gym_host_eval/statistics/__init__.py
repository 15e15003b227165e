"""Summaries and comparisons of rollouts."""
