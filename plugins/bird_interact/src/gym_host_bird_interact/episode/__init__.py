"""The rules of an episode, and its tools."""
