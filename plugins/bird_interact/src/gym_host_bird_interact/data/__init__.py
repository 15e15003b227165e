"""Loaders for the benchmark's files."""
