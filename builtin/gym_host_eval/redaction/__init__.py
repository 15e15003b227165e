"""Keep secrets out of rollouts files."""
