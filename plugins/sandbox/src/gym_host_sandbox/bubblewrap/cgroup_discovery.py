"""Finds the cgroups in which this process may create children."""

import os
from pathlib import Path


def find_cgroups(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> dict[str, Path]:
    """Return `unified` for cgroup v2, or whichever of `memory` and `cpu` are writable for v1."""
    found: dict[str, Path] = {}
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers and (directory := _find_delegated_cgroup(root, root / path.lstrip("/"))):
            return {"unified": directory}
        for name in {"memory", "cpu"}.intersection(controllers.split(",")):
            if os.access((directory := root / name / path.lstrip("/")) / "tasks", os.W_OK):
                found[name] = directory
    return found


def _find_delegated_cgroup(root: Path, own: Path) -> Path | None:
    """A v2 cgroup with processes cannot have limited children, so use its parent unless that would escape a limit."""
    try:
        if _is_delegated(own):
            return own
        limits = (path.read_text() for path in own.glob("*.max") if path.stem in ("memory", "cpu"))
        is_unlimited = all(limit.startswith("max") for limit in limits)
        return own.parent if own != root and is_unlimited and _is_delegated(own.parent) else None
    except OSError:
        return None


def _is_delegated(directory: Path) -> bool:
    controllers = (directory / "cgroup.subtree_control").read_text().split()
    return "memory" in controllers and all(os.access(path, os.W_OK) for path in (directory, directory / "cgroup.procs"))
