"""Online RL: groups of rollouts that the host's agent plays for a trainer."""
