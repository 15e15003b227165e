"""Responses items, their Chat form, the model client, and the classification of server errors."""
