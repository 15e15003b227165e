"""The process's limit on open files, which bounds its connections."""

import contextlib
import sys

_TARGET_LIMITS = (1_048_576, 65_536, 10_240)  # macOS refuses values that its hard limit seems to allow


def raise_open_files_limit() -> None:
    """Raise the soft limit as far as the system allows."""
    if sys.platform != "win32":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        for target in _TARGET_LIMITS:
            allowed = target if hard == resource.RLIM_INFINITY else min(target, hard)
            if get_open_files_limit() < allowed:
                with contextlib.suppress(ValueError, OSError):
                    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


def get_open_files_limit() -> int:
    if sys.platform != "win32":
        import resource

        soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if soft != resource.RLIM_INFINITY:
            return soft
    return _TARGET_LIMITS[0]
