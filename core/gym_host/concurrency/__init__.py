"""Timeouts, the thread and process pools, and the event-loop monitor."""
