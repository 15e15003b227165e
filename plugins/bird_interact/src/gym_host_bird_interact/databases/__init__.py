"""Isolated execution of untrusted SQL on PostgreSQL and SQLite."""
