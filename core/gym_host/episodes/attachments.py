"""Files that an episode keeps with its result, such as the agent's patch."""

import base64
import hashlib
from collections.abc import Mapping
from typing import Any

from gym_host.concurrency.context import EpisodeContext, current_episode
from gym_host.errors import ConfigurationError
from gym_host.serialization import encode_text

ATTACHED_FILES = "attached_files"
"""The field of a result that lists them."""


def attach(name: str, content: str | bytes) -> bool:
    """Keep a file with the current episode's result, replacing an earlier one of that name.

    Return `False` if it does not fit in `--max-attachment-bytes`. The result then has only its name and size.
    """
    if not (isinstance(name, str) and name and isinstance(content, str | bytes)):
        raise ConfigurationError("attach() takes a name that is not empty, and the content as text or bytes.")
    if (episode := current_episode.get()) is None:
        raise ConfigurationError("attach() is called outside an episode; call it in run() or in a tool.")
    data = encode_text(content) if isinstance(content, str) else content
    files = episode.attachments = episode.attachments or {}
    files.pop(name, None)
    fits = episode.max_attachment_bytes > 0 and len(data) <= _get_free_bytes(episode)
    files[name] = data if fits else len(data)
    return fits


def _get_free_bytes(episode: EpisodeContext) -> int:
    files = (episode.attachments or {}).values()
    return episode.max_attachment_bytes - sum(len(data) for data in files if isinstance(data, bytes))


def serialize_attachments(episode: EpisodeContext) -> dict[str, Any]:
    """Return the result's `attached_files` field, or no field if nothing was attached."""
    if not episode.attachments:
        return {}
    entries = [
        {"name": name, "size": data}
        if isinstance(data, int)
        else {"name": name, "size": len(data), "sha256": hashlib.sha256(data).hexdigest(), **encode_content(data)}
        for name, data in episode.attachments.items()
    ]
    return {ATTACHED_FILES: entries}


def get_attachments(rollout: Mapping[str, Any]) -> list[dict[str, Any]]:
    entries = rollout.get(ATTACHED_FILES)
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def encode_content(data: bytes) -> dict[str, str]:
    """Return `{"text": ...}` for UTF-8, or else `{"base64": ...}`."""
    try:
        return {"text": data.decode()}
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(data).decode()}


def decode_content(entry: dict[str, Any]) -> bytes | None:
    """Return the content of an entry of `attached_files`, or `None` if it has none."""
    if "base64" in entry:
        return base64.b64decode(entry["base64"])
    return encode_text(entry["text"]) if "text" in entry else None
