"""Parsing of a server's response to `GET /models`."""

from gym_host.models.items import Item
from gym_host.serialization import decode_lenient

_CONTEXT_FIELDS = ("max_model_len", "n_ctx", "context_length", "context_window", "max_context_length")
"""The fields of vLLM and SGLang, llama.cpp (in `meta`), OpenRouter, Groq and Mistral, in that order."""


def read_context_length(body: bytes, model: str | None) -> int | None:
    """Return the context length of `model`, or of the only model. A LoRA adapter has that of its `parent`."""
    try:
        payload = decode_lenient(body)
    except ValueError:
        return None
    models = payload.get("data") if isinstance(payload, dict) else payload
    entries = [entry for entry in models if isinstance(entry, dict)] if isinstance(models, list) else []
    entry = _find_entry(entries, model) or (entries[0] if len(entries) == 1 else {})
    return _get_length(entry) or _get_length(_find_entry(entries, entry.get("parent")))


def _find_entry(entries: list[Item], model: object) -> Item:
    return next((entry for entry in entries if model is not None and entry.get("id") == model), {})


def _get_length(entry: Item) -> int | None:
    fields = {**entry["meta"], **entry} if isinstance(entry.get("meta"), dict) else entry
    return next((length for length in map(fields.get, _CONTEXT_FIELDS) if type(length) is int and length > 0), None)
