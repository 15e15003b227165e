"""Replay recorded rollouts against an environment."""
