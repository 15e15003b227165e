"""Expansion of user-supplied paths, and the prefix of temporary files."""

import os
from pathlib import Path

temporary_prefix = "gym-host-"
"""A worker gets its own from its parent, which removes what is left under it if the worker dies."""


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~`. An unknown `~user` is kept, as in a shell, whereas `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
