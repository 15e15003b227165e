"""The server of `gym-host view`."""
