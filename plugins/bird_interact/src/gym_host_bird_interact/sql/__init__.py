"""Static analysis of SQL text."""
