"""Hook specifications, and the discovery, loading and configuration of plugins."""
