"""Outgoing HTTP: the connection pool, proxies and retries."""
