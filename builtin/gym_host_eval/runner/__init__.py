"""Run the rollouts of an evaluation, with retries and resuming."""
