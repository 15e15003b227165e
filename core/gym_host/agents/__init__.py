"""The agent interface, simulated users, and the simple and reference agents."""
