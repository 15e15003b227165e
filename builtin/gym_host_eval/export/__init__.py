"""Converts rollouts to training data. `files` selects and writes them, and each format has a module."""
