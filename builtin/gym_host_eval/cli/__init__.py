"""The commands that read or write rollouts files."""
