"""The HTTP server: the gateway, authentication, tool calls, health and metrics. Plugins add every other route."""
