"""Stores the files that episodes attach, in a hidden directory beside the rollouts file.

Each line has a directory of its own with a random name, so a later attempt never overwrites an earlier one's files, and
the rollouts file can be renamed.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gym_host.episodes.attachments import ATTACHED_FILES, decode_content, get_attachments

_DIRECTORY = ".gym-host/files"
_STORED_PATH = re.compile(rf"{re.escape(_DIRECTORY)}/[0-9a-f]{{24}}/\d+-[\w.-]*", re.ASCII)
_UNSAFE_CHARACTERS = re.compile(r"[^\w.-]+", re.ASCII)
_MAX_NAME_LENGTH = 100


class AttachmentError(Exception):
    """The content of an attached file is not available."""


def store_attachments(rollouts_path: Path, rollout: dict[str, Any]) -> dict[str, Any]:
    """Write the content in `rollout`'s entries to files, and return a rollout whose entries have their `path`."""
    if not (entries := get_attachments(rollout)):
        return rollout
    directory, stored_entries = f"{_DIRECTORY}/{os.urandom(12).hex()}", []
    for index, entry in enumerate(entries):
        if "sha256" not in entry or (data := decode_content(entry)) is None:
            stored_entries.append(entry)
            continue
        path = f"{directory}/{index}-{_UNSAFE_CHARACTERS.sub('_', entry['name'])[-_MAX_NAME_LENGTH:]}"
        (rollouts_path.parent / directory).mkdir(parents=True, exist_ok=True)
        (rollouts_path.parent / path).write_bytes(data)
        digest = hashlib.sha256(data).hexdigest()
        redaction = {} if digest == entry["sha256"] else {"redacted": True}
        stored_entries.append({"name": entry["name"], "size": len(data), "sha256": digest, "path": path, **redaction})
    return {**rollout, ATTACHED_FILES: stored_entries}


def read_attachment(rollouts_path: Path, entry: Mapping[str, Any]) -> bytes:
    """Return the content of a stored entry. Its digest is checked, so a symlink cannot expose another file."""
    name = entry.get("name")
    if (path := _get_stored_path(rollouts_path, entry)) is None:
        raise AttachmentError(f"{name!r} was not stored, since it exceeded --max-attachment-bytes")
    try:
        data = path.read_bytes() if path.is_file() else None
    except OSError as error:
        raise AttachmentError(f"{name!r} cannot be read from {path}: {error.strerror}") from None
    if data is None:
        raise AttachmentError(f"{name!r} is not at {path}; keep the directory .gym-host beside the rollouts file")
    if hashlib.sha256(data).hexdigest() != entry.get("sha256"):
        raise AttachmentError(f"{name!r} has changed since it was stored at {path}")
    return data


def copy_attachments(source_path: Path, target_path: Path, rollout: Mapping[str, Any]) -> None:
    """Make the stored files of `rollout` available beside the rollouts file `target_path` too."""
    for entry in get_attachments(rollout):
        if (target := _get_stored_path(target_path, entry)) is None or target.exists():
            continue
        try:
            data = read_attachment(source_path, entry)
        except AttachmentError:  # its readers report that
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data)


def get_attachment_directories(rollouts_path: Path, rollout: Mapping[str, Any]) -> set[Path]:
    return {path.parent for entry in get_attachments(rollout) if (path := _get_stored_path(rollouts_path, entry))}


def remove_directories(directories: set[Path]) -> None:
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)


def _get_stored_path(rollouts_path: Path, entry: Mapping[str, Any]) -> Path | None:
    path = entry.get("path")
    return rollouts_path.parent / path if isinstance(path, str) and _STORED_PATH.fullmatch(path) else None
