"""Tasks, environments, conversations and the episode lifecycle."""
